"""Comparing the amounts of a source with those of its translation."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from reference.text.amounts import Amount, find_amounts, is_discount
from reference.text.bounds import is_bound_contradicted, is_bound_expressed
from reference.text.languages import HAN_SCRIPT_LANGUAGES, get_base_code
from reference.text.numerals import has_scale_words
from reference.text.patterns import compile_lazily
from reference.text.units import PERCENT, find_vague_units

_WORDS_FOR_ONE = "[每毎单単單首初唯独各逐整同头元]|ひと"
# Words that a correct translation may use instead of a number: 每天 for 1日, 半年 for 6か月.
_IMPLIED_VALUES = {
    _WORDS_FOR_ONE: ["1"],
    "[双雙俩両再对偶倍]|ふた|ダブル": ["2"],
    "半|half": ["0.5", "1", "2", "6", "12", "30", "50"],
    "[无没沒空]|ゼロ": ["0"],
    "全|百分之?百": ["100", "24"],
    "刻|季度|quarter": ["15", "3", "4", "25"],
    "世[纪紀]|century": ["100"],
    "一[两二]": ["1", "2"],
    "[两二]三": ["2", "3", "20", "30"],
    "一周|一个星期|1週間|a week": ["7"],
}
# A count may be spelled out, but a dose or a measurement in one of these units stays in digits.
_PRECISE_UNIT = compile_lazily("mass-(kilo|milli|micro)?gram|volume-milliliter|length-(centi|milli)meter")
# Other languages inflect unit names in ways that the tables lack, so only a different unit is an error in them.
_UNINFLECTED_LANGUAGES = HAN_SCRIPT_LANGUAGES | {"en"}
_CHINESE_DISCOUNT = compile_lazily("[折减減降省]|[优優]惠|便宜")
_BOUND_CONTEXT_LENGTH = 30
_CLAUSE_END = compile_lazily("[，。；！？]|[.;] ")


class AmountComparison(NamedTuple):
    missing: list[Amount]  # source amounts missing from the translation
    repeated: list[Amount]  # the source's amounts that the translation has too often
    unbounded: list[Amount]  # the source's amounts that the translation has without their bound
    unexpected: list[Amount]  # the translation's amounts that the source lacks


def find_unmatched_numbers(source: str, target: str, langs: tuple[str, str]) -> tuple[list[str], list[str]]:
    """Return the numbers that only `source` has, and the numbers that only `target` has. Both must be normalized.

    This is for corpus cleaning. It compares by value alone, because a loose translation may change a unit.
    """
    values = [amount._replace(unit=None, counters=frozenset(), bound=None) for amount in find_amounts(source, langs[0])]
    comparison = compare_amounts(values, target, langs)
    return [amount.text for amount in comparison.missing], [amount.text for amount in comparison.unexpected]


def compare_amounts(source_amounts: Sequence[Amount], translation: str, langs: tuple[str, str]) -> AmountComparison:
    """Pair each certain amount of the source with an equal one in `translation`, and report the differences."""
    target_amounts = find_amounts(translation, langs[1])
    unpaired = list(target_amounts)
    missing, unbounded = [], []
    for amount in source_amounts:
        if not amount.is_certain:
            continue
        candidates = [target for target in unpaired if _is_equal(amount, target, translation, langs)]
        if not candidates:
            missing.append(amount)
            continue
        best = max(candidates, key=lambda target: _rank_candidate(amount, target))
        unpaired.remove(best)
        if amount.bound and is_bound_contradicted(amount.bound, translation, best.start, best.end, langs[1]):
            missing.append(amount)
        elif amount.bound and not is_bound_expressed(amount.bound, get_context(best, translation), langs[1]):
            unbounded.append(amount)

    unpaired = [target for target in unpaired if target.is_certain]
    source_equivalents = {value for amount in source_amounts for value in amount.equivalents}
    unexpected = [target for target in unpaired if not target.equivalents & source_equivalents]
    if missing and not unexpected:
        unstated_rates = _select_unstated_rates(missing, translation, langs[1])
        implied = [amount for amount in missing if _is_implied(amount, target_amounts, translation, langs)]
        missing = [amount for amount in missing if amount in unstated_rates or amount not in implied]
    return AmountComparison(missing, _find_repeated(source_amounts, unpaired), unbounded, unexpected)


def get_context(amount: Amount, text: str) -> str:
    """Return the part of `text` around `amount`, within its clause, with \\0 in place of its number."""
    before = text[max(0, amount.start - _BOUND_CONTEXT_LENGTH) : amount.start]
    after = text[amount.end : amount.end + _BOUND_CONTEXT_LENGTH]
    suffix = amount.text[amount.numeral.end - amount.start :]  # the 多 of 100多公里 is a bound
    return _CLAUSE_END.split(before)[-1] + "\0" + suffix + _CLAUSE_END.split(after)[0]


def find_implied_values(text: str) -> set[Decimal]:
    """Return the values that words in `text`, such as 半 or "half", may stand for."""
    return {Decimal(value) for words, values in _IMPLIED_VALUES.items() if re.search(words, text) for value in values}


def _is_equal(source: Amount, target: Amount, translation: str, langs: tuple[str, str]) -> bool:
    is_digits_only = source.numeral.is_digits_only and target.numeral.is_digits_only
    if is_digits_only or all(map(has_scale_words, langs)):
        is_same_value = bool(source.equivalents & target.equivalents)
    else:  # one language's word for million is unknown, so only the significant digits can be compared
        is_same_value = source.value.normalize().as_tuple().digits == target.value.normalize().as_tuple().digits
    if not is_same_value:
        return False
    if source.counters and (target.counters or target.unit) and not source.counters & target.counters:
        return False
    if is_discount(source) and get_base_code(langs[1]) == "zh" and not _CHINESE_DISCOUNT.search(translation):
        return False  # 20%オフ is not 关闭20%
    if not source.unit:
        return True
    if source.numeral.has_digits and not target.numeral.has_digits and any(map(_PRECISE_UNIT.fullmatch, source.units)):
        return False
    if not target.unit and get_base_code(langs[1]) not in _UNINFLECTED_LANGUAGES:
        return True
    return bool(source.units & (target.units | find_vague_units(translation, target.numeral.end)))


def _rank_candidate(source: Amount, target: Amount) -> tuple[bool, ...]:
    return (
        source.value == target.value,
        source.units == target.units,
        bool(source.counters & target.counters),
        source.bound == target.bound,
        target.is_certain,
    )


def _is_implied(amount: Amount, target_amounts: list[Amount], translation: str, langs: tuple[str, str]) -> bool:
    """Return whether `translation` may state `amount` without a number of its own."""
    if amount.units - {PERCENT} or (amount.bound and amount.value > 1):
        return False
    is_often_merged = amount.value == 1 or _is_year(amount)  # a repeated 1 or year is often stated once
    if is_often_merged and any(_is_equal(amount, target, translation, langs) for target in target_amounts):
        return True
    if amount.value == 1 and get_base_code(langs[1]) not in HAN_SCRIPT_LANGUAGES:  # an indefinite article
        return True
    return amount.value in find_implied_values(translation)


def _select_unstated_rates(missing: list[Amount], translation: str, language: str) -> list[Amount]:
    """Return the `missing` amounts of 1 if they have more counters than `translation` has words that can replace 1.

    1日2回、1回2錠 needs both 每天 and 每次.
    """
    ones = [amount for amount in missing if amount.value == 1 and amount.counters]
    counter_count = len({amount.counters for amount in ones})
    if counter_count < 2 or get_base_code(language) not in HAN_SCRIPT_LANGUAGES:
        return []
    return ones if len(re.findall(_WORDS_FOR_ONE, translation)) < counter_count else []


def _is_year(amount: Amount) -> bool:
    return not amount.unit and 1900 < amount.value < 2100


def _find_repeated(source_amounts: Sequence[Amount], unpaired: list[Amount]) -> list[Amount]:
    """Return the source's amounts whose digits occur again among the `unpaired` amounts of the translation."""
    # A date range repeats its year or month: 3月1日から5日 is 3月1日至3月5日.
    extra_values = {
        target.value
        for target in unpaired
        if target.numeral.has_digits and "month" not in target.counters and not _is_year(target)
    }
    extra_values -= {amount.value for amount in source_amounts if not amount.is_certain} | {Decimal(0), Decimal(1)}
    return [amount for amount in source_amounts if amount.value in extra_values]
