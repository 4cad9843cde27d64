"""Japanese date notation: 20日 as a day of the month or a duration, and （月） as a weekday."""

import re
from decimal import Decimal

from reference.text.cldr import WEEKDAY_PREFIX, load_table
from reference.text.languages import get_base_code
from reference.text.patterns import compile_lazily
from reference.text.units import get_table_name

DAY_OF_MONTH, DAY_COUNT = "day of month", "day count"
WEEKDAY = compile_lazily(r"([月火水木金土日])曜(?:日|(?![^\W\0-ー午朝昼夕夜]))")  # not in a compound: 日曜大工

_WEEKDAYS = "月火水木金土日"
_ABBREVIATED_WEEKDAY = compile_lazily(
    rf"""(?: (?:日|[0-9０-９][-/／.][0-9０-９]{{1,2}})\ ?[（(] [{_WEEKDAYS}] (?=[）)・、])   # 6日（月）, 5/6(月)
           | (?<![^\Wぁ-ゖ]) [{_WEEKDAYS}] (?=[〜～~][{_WEEKDAYS}](?![^\Wぁ-ゖ0-9曜]))       # 月 in 月〜金
           | (?<![^\Wぁ-ゖ][{_WEEKDAYS}][〜～~]) (?<=[{_WEEKDAYS}曜][〜～~]) [{_WEEKDAYS}] (?![^\Wぁ-ゖ0-9]) )""",
    re.VERBOSE,
)
_MAY_HAVE_WEEKDAY = compile_lazily(f"[（(〜～~][{_WEEKDAYS}]")
_AFTER_MONTH = compile_lazily("(?<![かヶヵカケ箇个個])月の? ?$")
_BEFORE_DURATION = compile_lazily(
    "(?:約|およそ|あと|残り|[泊週計]|年間?|最[大長短低]で?|平均|過去|直近|連続"
    "|わずか|たった|丸|まる|休|後|期間[はをが]|日数[はをが]) ?$"
)
_AFTER_DURATION = compile_lazily(
    "間|後|前|以[内上下]|未満|目|分|半|[ほく]ど|[くぐ]らい|程|足らず|余|[あ当]たり|おき|ごと|毎|ぶり|連続|連休"
    "|[もがは]?(?:かか|掛か|経|た[っつち]|過ぎ)"
    "|かけ|続|遅|早|(?:に|で)? ?[0-9一二三四五六七八九十]+(?:回|度|個|錠|時間)"
    "|で(?![すしはもあ])|を[超要]|待|休[みんむ]|滞在"
)
_AFTER_FIRST_DAY = compile_lazily(
    "付|から|より|まで|以降|現在|[午未朝夜（(]|、[^0-9]|に(?![はも]?[0-9一二三四五何数])[^、。]{0,3}[行発開始施]"
)
_MAX_CONTEXT_LENGTH = 6


def classify_days(value: Decimal, text: str, start: int, end: int, language: str) -> frozenset[str]:
    """Return what `text[start:end]`, a number followed by 日, may denote: DAY_OF_MONTH, DAY_COUNT or both."""
    context_start = max(0, start - _MAX_CONTEXT_LENGTH)
    if not 1 <= value <= 31 or value % 1:
        return frozenset([DAY_COUNT])
    is_after_month = _AFTER_MONTH.search(text, context_start, start)
    if get_base_code(language) != "ja":
        return frozenset([DAY_OF_MONTH] if is_after_month else [DAY_OF_MONTH, DAY_COUNT])
    if is_after_month and not text.startswith("間", end):
        return frozenset([DAY_OF_MONTH])
    if _AFTER_DURATION.match(text, end) or _BEFORE_DURATION.search(text, context_start, start):
        return frozenset([DAY_COUNT])
    is_range_end = start > 0 and text[start - 1] in "-–~〜～"
    if is_range_end or (value == 1 and not _AFTER_FIRST_DAY.match(text, end)):
        return frozenset([DAY_OF_MONTH, DAY_COUNT])
    # This default is safe for an undetected duration too: Chinese 20日 can mean both, but 20天 is never a date.
    return frozenset([DAY_OF_MONTH])


def expand_weekdays(text: str) -> str:
    """Write abbreviated weekdays in full, so that 月 and 金 are not read as "month" and "gold"."""
    if not _MAY_HAVE_WEEKDAY.search(text):
        return text
    return _ABBREVIATED_WEEKDAY.sub(r"\g<0>曜日", text).replace("曜日・祝）", "曜日、祝日）")


def get_weekday_names(kanji: str, language: str) -> list[str]:
    """Return the names in `language` of the weekday that `kanji` abbreviates, full name first, or [] if unknown."""
    names = load_table(get_table_name(language)).get(f"{WEEKDAY_PREFIX}{_WEEKDAYS.index(kanji)}", [])
    return [*names, "星期天"] if "星期日" in names else names
