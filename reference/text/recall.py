"""The `numbers_kept` metric of `evaluate`.

The expected value, unit, counter and bound of each amount are read from the reference translation. The verifier's
reading of the source is not used, so an amount that it misreads, such as キロ or 20日, still counts as an error.
"""

from collections.abc import Sequence

from reference.text.amounts import Amount, find_amounts
from reference.text.bounds import is_bound_contradicted, is_bound_expressed
from reference.text.consistency import get_context
from reference.text.dates import DAY_OF_MONTH
from reference.text.normalization import normalize


def compute_amount_recall(
    sources: Sequence[str], outputs: Sequence[str], references: Sequence[str], langs: tuple[str, str]
) -> float | None:
    """Return the fraction of the references' amounts that `outputs` have, or None if there are no amounts.

    Only amounts whose value is in the source count, as a translator may convert a unit or add a number.
    """
    kept_count = expected_count = 0
    for source, output, reference in zip(sources, outputs, references, strict=True):
        source_amounts = [amount for amount in find_amounts(normalize(source), langs[0]) if amount.is_certain]
        if not source_amounts:
            continue
        output = normalize(output)
        output_amounts = find_amounts(output, langs[1])
        for expected in _select_expected(source_amounts, find_amounts(normalize(reference), langs[1])):
            expected_count += 1
            matches = [actual for actual in output_amounts if _is_match(expected, actual, output, langs[1])]
            if matches:
                output_amounts.remove(matches[0])
                kept_count += 1
    return kept_count / expected_count if expected_count else None


def _select_expected(source_amounts: list[Amount], reference_amounts: list[Amount]) -> list[Amount]:
    """Return one reference amount of equal value for each source amount that has one. Certain ones are preferred."""
    remaining = sorted(reference_amounts, key=lambda amount: not amount.is_certain)
    selected = []
    for source_amount in source_amounts:
        matches = [amount for amount in remaining if amount.equivalents & source_amount.equivalents]
        if matches:
            remaining.remove(matches[0])
            selected.append(matches[0])
    return selected


def _is_match(expected: Amount, actual: Amount, output: str, language: str) -> bool:
    if not expected.equivalents & actual.equivalents:
        return False
    if expected.unit and not expected.units & actual.units:
        return False
    # A bare 20日 in the reference is taken as a date, which 20天 is not.
    expected_counters = {DAY_OF_MONTH} if DAY_OF_MONTH in expected.counters else expected.counters
    if expected_counters and (actual.counters or actual.unit) and not expected_counters & actual.counters:
        return False
    if expected.bound is None:
        return True
    if is_bound_contradicted(expected.bound, output, actual.start, actual.end, language):
        return False
    return is_bound_expressed(expected.bound, get_context(actual, output), language)
