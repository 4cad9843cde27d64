"""Parsing and formatting amounts. An amount is a value, with an optional unit or counter, and an optional bound."""

import re
from decimal import Decimal
from typing import NamedTuple

from reference.text.bounds import Bound, find_bound
from reference.text.dates import DAY_COUNT, DAY_OF_MONTH, classify_days
from reference.text.languages import HAN_SCRIPT_LANGUAGES, UNSPACED_LANGUAGES, get_base_code
from reference.text.numerals import Numeral, convert_separators, find_numerals, format_number
from reference.text.patterns import compile_lazily
from reference.text.units import (
    PERCENT,
    UnitMatch,
    disambiguate_unit,
    format_unit,
    match_currency_before,
    match_unit_after,
)

_ERA_OFFSETS = {"令和": 2018, "平成": 1988, "昭和": 1925, "大正": 1911, "明治": 1867}
_PREFIX = compile_lazily(
    rf"""(?: (?P<approximate>[数何几幾]) | (?P<era>{"|".join(_ERA_OFFSETS)})\ ?
           | (?P<minus>−|マイナス|氷点下|零下|负|負|minus\ |(?<![0-9]\ )(?<![^ ぁ-ゖ(（=:：、「])-)?
             (?P<percent>百分之)? )$""",
    re.VERBOSE,
)
_MAX_PREFIX_LENGTH = 8
_TENTHS = compile_lazily("割(?![りるっれ0-9])|成(?![员分功为])")
_RANGE = compile_lazily(" ?(?:[-–—~～〜至到]|から|to|à) ?")
_DISCOUNT = compile_lazily("引き?|の?(?:割引き?|値引き?)|オフ| ?(?:OFF|[Oo]ff|discount)")
_CLOCK_SUFFIX = compile_lazily(r" ?(?:時(?!間)|[点點时]|:[0-9]|[ap]\.?m|h\b)")

# What a number counts, in Japanese and Chinese. A translation may omit a counter, but not change it to another.
_COUNTER_PATTERNS = {
    "year": "[周週]?年(?!生|级)",
    "month count": "[かヶヵカケ箇个個]月",
    "month": "月",
    "day": "日",  # refined by `classify_days`
    DAY_COUNT: "天",
    "week": "[週周]|个?星期",
    "clock hour": "時(?!間)|点钟",
    "hour count": "時間|个?小[时時]",
    "minute": "分[間钟鐘]",
    "second": "秒",
    "age": "[歳岁歲]",
    "repetition": "[回次遍]",
    "person": "人",
    "pill": "[錠片粒]",
}
_COUNTER = compile_lazily(f" ?(?:{'|'.join(map('({})'.format, _COUNTER_PATTERNS.values()))})")
# Kanji numerals are certainly an amount only before a counter. Small ones also start names, such as 六本木.
_ANY_COUNTER = compile_lazily(
    "[かヶカケ箇]月|時間|週間|小时|分钟|ページ|[人名個个枚本冊台匹頭回件歳岁才年月日天時分秒倍錠杯階泊章条位张つ]"
)
_COMPOUND_CONTINUATION = compile_lazily(r"[^\W\0-\u4dff間目前後后半以未程頃分生代〇一二三四五六七八九十百千]")
_IDIOM = compile_lazily(
    "十二?分(?!間|後|前|ほど|おき|钟)|[二三]枚目|八つ当|四つん|[千万]歳|十人十|二の次|二人[はのがにをでともき]|三つ[子編]|三日月"
)
_KANJI_RANGE = compile_lazily("[一二两三四五六七八九]{2,3}[十百千万]*")  # 二三日 is two or three days
# Numbers that translations omit: 11:00 is 11点, 2人とも is 都, and 1つは is "one is".
_OPTIONAL_NUMBER = compile_lazily("(?<=:)00|[2二][人つ]とも|1つ[はとで]")


class Amount(NamedTuple):
    start: int
    end: int  # `start` and `end` include the sign and the unit, but not the counter or the bound
    text: str
    numeral: Numeral
    value: Decimal
    equivalents: frozenset[Decimal | str]  # `value` and its other readings: 15 for 午後3時, "30.0 off" for 七折
    is_certain: bool  # False if it may be part of a name or an idiom, which a translation need not keep
    unit: UnitMatch | None = None
    counters: frozenset[str] = frozenset()  # the possible kinds of the counter that follows it
    bound: Bound | None = None

    @property
    def units(self) -> frozenset[str]:
        return self.unit.units if self.unit else frozenset()


def find_amounts(text: str, language: str) -> list[Amount]:
    """Return the amounts in normalized `text`, in order."""
    amounts: list[Amount] = []
    for numeral in find_numerals(text, language):
        if not amounts or numeral.start >= amounts[-1].end:  # the 2 of km2 is part of a unit
            amounts.append(_parse_amount(numeral, text, language))
    for index in range(len(amounts) - 1):
        low, high = amounts[index : index + 2]
        if _RANGE.fullmatch(text, low.end, high.start):
            amounts[index : index + 2] = _complete_range(low, high, language)
    return amounts


def _complete_range(low: Amount, high: Amount, language: str) -> tuple[Amount, Amount]:
    """Add the readings that each end takes from the other: in 3〜5万円, 3 is 30,000; in 1995-96, 96 is 1996."""
    unscaled = next(find_numerals(high.numeral.text.rstrip("千万萬億亿兆"), language), high.numeral).value
    if unscaled and low.numeral.is_digits_only:
        low = low._replace(equivalents=low.equivalents | {low.value * high.numeral.value / unscaled})
    if 1000 <= low.value < 10_000 and high.value < 100:
        high = high._replace(equivalents=high.equivalents | {low.value // 100 * 100 + high.value})
    if not low.unit and not low.counters and high.unit:
        low = low._replace(unit=high.unit)
    return low, high


def _parse_amount(numeral: Numeral, text: str, language: str) -> Amount:
    currency = match_currency_before(text, numeral.start, language)
    prefix_end = currency.start if currency else numeral.start
    prefix = _PREFIX.search(text, max(0, prefix_end - _MAX_PREFIX_LENGTH), prefix_end)
    assert prefix
    is_approximate = bool(prefix["approximate"]) and numeral.text[0] in "十百千万億亿兆"  # 数百, but not 人数5名
    start = prefix_end if prefix["approximate"] and not is_approximate else prefix.start()
    end, value, unit = numeral.end, numeral.value, currency
    if suffix_unit := match_unit_after(text, end, language):
        end, unit = suffix_unit.end, disambiguate_unit(suffix_unit, text)
    elif prefix["percent"] or text.startswith("折", end):
        unit = UnitMatch(end, end, "%", frozenset([PERCENT]))
    elif value <= 10 and _TENTHS.match(text, end):
        unit = UnitMatch(end, end + 1, "%", frozenset([PERCENT]))
        end, value = unit.end, value * 10
    if prefix["minus"]:
        value = value.copy_negate()
    if prefix["era"] and text[end : end + 2].lstrip().startswith("年"):
        value += _ERA_OFFSETS[prefix["era"]]

    is_percentage = unit is not None and PERCENT in unit.units
    equivalents = _list_equivalents(value, text[start - 1 : start], text[end : end + 9], is_percentage=is_percentage)
    is_certain = _is_required_amount(numeral, text, language, has_unit=unit is not None)
    if is_approximate and value < 10**8:  # 数百 may become "many", but 数兆 must not become 数亿
        is_certain = False
    if text.startswith("折", end):  # Chinese states the fraction that is paid, and other languages the discount
        end, is_certain = end + 1, False
    elif is_percentage and (discount := _DISCOUNT.match(text, end)):
        end = discount.end()
    return Amount(
        start=start,
        end=end,
        text=text[start:end],
        numeral=numeral,
        value=value,
        equivalents=equivalents,
        is_certain=is_certain,
        unit=unit,
        counters=frozenset() if unit else _find_counters(value, text, start, end, language),
        bound=find_bound(text, start, end, language),
    )


def _find_counters(value: Decimal, text: str, start: int, end: int, language: str) -> frozenset[str]:
    match = _COUNTER.match(text, end)
    if not match or not match.lastindex:
        return frozenset()
    counter = list(_COUNTER_PATTERNS)[match.lastindex - 1]
    if counter == "day":
        return classify_days(value, text, start, match.end(), language)
    return frozenset([counter])


def _is_required_amount(numeral: Numeral, text: str, language: str, *, has_unit: bool) -> bool:
    """Return whether `numeral` is certainly an amount that a translation must keep."""
    if _OPTIONAL_NUMBER.match(text, numeral.start):
        return False
    if numeral.has_digits:
        return True
    if get_base_code(language) not in HAN_SCRIPT_LANGUAGES or numeral.text in ("一", "万", "零"):
        return False
    if _KANJI_RANGE.fullmatch(numeral.text) or _IDIOM.match(text, numeral.start):
        return False
    counter = _ANY_COUNTER.match(text, numeral.end)
    is_long = len(numeral.text) > 2
    if has_unit or (counter and is_long):
        return True
    if counter:
        return not _COMPOUND_CONTINUATION.match(text, counter.end())
    return is_long and numeral.value > 10**4


def _list_equivalents(value: Decimal, before: str, after: str, *, is_percentage: bool) -> frozenset[Decimal | str]:
    """Return the readings of `value`, given the character `before` the amount and the text `after` it."""
    if after.startswith("折"):
        paid_percent = value * 10 if value < 10 else value
        return frozenset([f"{float(100 - paid_percent)} off"])
    equivalents: set[Decimal | str] = {value}
    if is_percentage:
        discount_percent = value if _DISCOUNT.match(after) else 100 - value
        equivalents.add(f"{float(discount_percent)} off")
    if before == "-":  # a dash or a minus sign
        equivalents.add(-value)
    if value <= 24 and _CLOCK_SUFFIX.match(after):
        equivalents |= {value + 12, value - 12}
    if "半" in after[1:3]:
        equivalents.add(value + Decimal("0.5"))
    if after.lstrip(" ").startswith(("年代", "s")) and value < 10_000:
        equivalents |= {value % 100, value // 100 + 1}  # 1980年代 is 20世纪80年代
    return frozenset(equivalents)


def is_discount(amount: Amount) -> bool:
    return PERCENT in amount.units and bool(_DISCOUNT.search(amount.text))


def is_day_of_month(amount: Amount) -> bool:
    return amount.counters == {DAY_OF_MONTH}


def format_amount(amount: Amount, langs: tuple[str, str]) -> str:
    """Return the sign, number and unit of `amount` as the target language, `langs[1]`, writes them."""
    numeral, unit, target_language = amount.numeral, amount.unit, langs[1]
    if is_discount(amount):
        return _format_discount(amount.value, target_language)
    if numeral.is_digits_only and abs(amount.value) == numeral.value:
        number = convert_separators(numeral.text, *langs)
    else:
        number = format_number(abs(amount.value), target_language)
    if amount.text[0] in "数何几幾":
        number = _format_approximation(number, target_language)
    sign = "-" if amount.value < 0 else ""
    if unit is None or not amount.start <= unit.start <= amount.end:  # the lower end of a range has no unit of its own
        return sign + number
    if unit.end <= numeral.start:
        return sign + unit.name + number
    name = format_unit(unit, target_language)
    separator = " " if name[0].isalpha() and get_base_code(target_language) not in UNSPACED_LANGUAGES else ""
    return sign + number + separator + name


def _format_discount(percent: Decimal, language: str) -> str:
    if get_base_code(language) == "zh" and 0 < percent <= 90:
        paid_percent = f"{(100 - percent).normalize():f}"
        return f"{paid_percent.removesuffix('0')}折"
    return f"-{format_number(percent, language)}%"


def _format_approximation(number: str, language: str) -> str:
    """Return 数百亿 for the `number` 100亿, or >100 in a language without that form."""
    if get_base_code(language) not in HAN_SCRIPT_LANGUAGES:
        return f">{number}"
    multipliers = ["", "十", "百", "千"]
    return "数" + re.sub("^1(0*)", lambda match: multipliers[min(3, len(match[1]))], number)
