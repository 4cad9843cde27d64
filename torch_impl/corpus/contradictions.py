"""Filters for pairs whose two sides disagree in their numbers or placeholders.

Each filter starts with a cheap test that most pairs pass, because parsing every pair would double the cleaning time.
"""

import re

from reference.text.consistency import find_unmatched_numbers
from reference.text.placeholders import find_placeholders

# 一 is omitted because it is usually an article or part of a word, and 兆 because its value depends on the region.
_NUMERAL = re.compile("[0-9二两三四五六七八九十](?:,?[0-9])*[百千万萬億亿]*")
_NUMERAL_VARIANTS = str.maketrans(dict(zip("二两三四五六七八九萬億", "223456789万亿", strict=True)) | {"十": "10"})
_PRINTF_POSITION = re.compile(r"(?<=%)[0-9]+\$")
# Braces that contain anything but an ASCII name and a format specification are code or text, which may be translated.
_BRACE_ARGUMENT = re.compile(r"[$#%]?\{+ ?((?:[$\w][\w.-]*)?)(?:[:!][!-z]*)? ?\}+", re.ASCII)
_URL = re.compile(r"://[!-~]+")


def has_contradictory_numbers(source: str, target: str, langs: tuple[str, str]) -> bool:
    """Return whether each side has a number that the other lacks. A number on one side only is a loose translation."""
    source_numerals = _NUMERAL.findall(source)
    if not source_numerals:
        return False
    target_numerals = _NUMERAL.findall(target)
    if not target_numerals or source_numerals == target_numerals:
        return False
    source_values = {numeral.translate(_NUMERAL_VARIANTS) for numeral in source_numerals}
    target_values = {numeral.translate(_NUMERAL_VARIANTS) for numeral in target_numerals}
    if source_values <= target_values or target_values <= source_values:
        return False
    only_in_source, only_in_target = find_unmatched_numbers(source, target, langs)
    return bool(only_in_source and only_in_target)


def has_contradictory_placeholders(source: str, target: str) -> bool:
    """Return whether the two sides take different format arguments, in any order."""
    if "%" not in source and "{" not in source and "%" not in target and "{" not in target:
        return False
    return _get_format_arguments(source) != _get_format_arguments(target)


def _get_format_arguments(text: str) -> tuple[list[str], set[str]]:
    """Return the sorted anonymous arguments of `text`, and the names of the others, which a translation may repeat."""
    anonymous_arguments = []
    names = set()
    positional_arguments = set()
    for placeholder in find_placeholders(_URL.sub("", text)):  # Percent-encoding resembles printf.
        if brace_match := _BRACE_ARGUMENT.fullmatch(placeholder):
            if brace_match[1]:
                names.add(brace_match[1])
            else:
                anonymous_arguments.append("{}")
        elif placeholder.startswith("%("):
            names.add(placeholder)
        elif "{" not in placeholder and placeholder not in positional_arguments:
            # A translation reorders "%s %d" as "%2$d %1$s", so only the conversion characters are compared.
            anonymous_arguments.append(placeholder[-1])
            if _PRINTF_POSITION.search(placeholder):
                positional_arguments.add(placeholder)
    return sorted(anonymous_arguments), names
