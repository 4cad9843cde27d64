"""Parsing and formatting numbers that are written in digits, in kanji, in words, or in a mixture."""

import functools
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import NamedTuple

from reference.text.languages import HAN_SCRIPT_LANGUAGES, get_base_code, is_traditional
from reference.text.patterns import compile_lazily

MAX_VALUE = 10**24  # a run of kanji numerals with a larger value is not a number
_KANJI_TO_DIGITS = str.maketrans("〇零一二两兩三四五六七八九壱弐点・", "001222345678912..", ", ")
_KANJI_EXPONENTS = {"十": 1, "百": 2, "千": 3, "万": 4, "萬": 4, "億": 8, "亿": 8, "兆": 12}
_SCALE_EXPONENTS = {
    "en": {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12},
    "fr": {"mille": 3, "million": 6, "milliard": 9, "billion": 12},
    "de": {"tausend": 3, "million": 6, "milliarde": 9, "billion": 12},
    "es": {"mil": 3, "millón": 6, "millones": 6, "mil millones": 9, "billón": 12, "billones": 12},
}
_NUMBER_WORDS = {  # in order of value, from 0
    "en": "zero one|first|once|january two|second|twice|both|february three|third|march four|fourth|april "
    "five|fifth|may six|sixth|june seven|seventh|july eight|eighth|august nine|ninth|september ten|tenth|october "
    "eleven|november twelve|dozen|december thirteen fourteen fifteen sixteen seventeen eighteen nineteen twenty",
    "fr": "zéro un|une deux trois quatre cinq six sept huit neuf dix onze douze",
    "de": "null eins|ein|eine zwei drei vier fünf sechs sieben acht neun zehn elf zwölf",
    "es": "cero uno|un|una dos tres cuatro cinco seis siete ocho nueve diez once doce",
}
_DECIMAL_COMMA_LANGUAGES = set("fr de es it pt nl sv da no fi pl cs hu ro tr vi id ru uk be bg mk el".split())  # noqa: SIM905
_DIGITS_ONLY = compile_lazily("[0-9][0-9., ]*")


class Numeral(NamedTuple):
    start: int
    end: int
    text: str
    value: Decimal

    @property
    def has_digits(self) -> bool:
        return "0" <= self.text[0] <= "9"

    @property
    def is_digits_only(self) -> bool:
        """Whether `text` has only digits and separators, and no scale word such as 万 or million."""
        return bool(_DIGITS_ONLY.fullmatch(self.text))


def has_scale_words(language: str) -> bool:
    """Return whether the words for thousand, million and so on are known for `language`."""
    return get_base_code(language) in HAN_SCRIPT_LANGUAGES or get_base_code(language) in _SCALE_EXPONENTS


def find_numerals(text: str, language: str) -> Iterator[Numeral]:
    """Yield everything in `text` that can be parsed as a number, including the 八 of 八百屋."""
    code = get_base_code(language)
    word_values = _get_word_values(code)
    for match in _compile_numeral_pattern(language).finditer(text):
        if code in HAN_SCRIPT_LANGUAGES:
            value = _parse_kanji_number(match[0], code)
        elif match[1]:
            exponent = _SCALE_EXPONENTS.get(code, {}).get((match[2] or "").casefold(), 0)
            value = _parse_digits(match[1], code) * 10**exponent
        elif match[0].lower() in word_values:
            value = Decimal(word_values[match[0].lower()])
        else:  # matched only through Unicode case folding, as ſix is
            continue
        numeral = Numeral(match.start(), match.end(), match[0], value)
        if numeral.is_digits_only or value < MAX_VALUE:
            yield numeral


def format_number(value: Decimal, language: str) -> str:
    """Return `value` as `language` writes it: 1.4万 in Chinese, and 14,000 in English."""
    if get_base_code(language) in HAN_SCRIPT_LANGUAGES:
        for exponent, name in _get_myriad_names(language).items():
            if value >= 10**exponent and value % 10 ** (exponent - 2) == 0:
                return f"{(value / 10**exponent).normalize():f}{name}"
    digits = f"{value.normalize():,f}" if value >= 10_000 else f"{value.normalize():f}"
    return convert_separators(digits, "en", language)


def _get_myriad_names(language: str) -> dict[int, str]:
    if is_traditional(language):
        return {12: "兆", 8: "億", 4: "萬"}
    if get_base_code(language) == "ja":
        return {12: "兆", 8: "億", 4: "万"}
    return {12: "万亿", 8: "亿", 4: "万"}


def convert_separators(digits: str, source_language: str, target_language: str) -> str:
    """Convert the decimal and group separators of `digits`: 1,234.5 in English is 1 234,5 in French."""
    source_has_comma = get_base_code(source_language) in _DECIMAL_COMMA_LANGUAGES
    target_has_comma = get_base_code(target_language) in _DECIMAL_COMMA_LANGUAGES
    if source_has_comma == target_has_comma:
        return digits
    ungrouped = _remove_group_separators(digits, get_base_code(source_language))
    grouped = ungrouped if len(ungrouped) == len(digits) else f"{Decimal(ungrouped):,f}"
    return grouped.replace(",", " ").replace(".", ",") if target_has_comma else grouped


@functools.cache
def _compile_numeral_pattern(language: str) -> re.Pattern[str]:
    code = get_base_code(language)
    digits = r"[0-9]++(?:,[0-9]{3}(?![0-9]))*(?:\.[0-9]+)?"
    if code in _DECIMAL_COMMA_LANGUAGES:
        digits = r"(?:[1-9][0-9]{0,2}(?:[. ][0-9]{3}(?![0-9]))+|[0-9]++)(?:[.,][0-9]+)?"
    if code not in HAN_SCRIPT_LANGUAGES:
        scales = _join_alternatives(_SCALE_EXPONENTS.get(code, {}))
        words = _join_alternatives(_get_word_values(code))
        return re.compile(rf"({digits})(?: ({scales})(?:s|n|en)?\b)?|\b(?:{words})\b", re.IGNORECASE)
    # In Simplified Chinese, 兆 is the prefix mega. 千克 and 百分 are units, and 千葉 is a place name.
    trillion = "兆" if code == "ja" or is_traditional(language) else ""
    scale = f"(?:[十万萬億亿{trillion}]|百(?![分貨科帕])|千(?![克米瓦卡赫焦帕葉代]|字节))"
    kanji = "[〇零一二两兩三四五六七八九壱弐]"
    mixed = f"{digits}(?: ?{scale}{{1,3}}(?:(?: ?{digits}|{kanji}) ?{scale}{{1,3}}){{0,9}}(?:零?{digits})?)?"
    weekday = f"(?<=[周期])[一二三四五六](?={kanji}|十.?点)"  # 周三两点 is two numbers: Wednesday, at two
    kanji_only = f"(?:{kanji}|{scale}){{1,40}}(?:[点・]{kanji}+(?![十分刻])[万萬億亿兆]*)?"
    return re.compile(f"{mixed}|{weekday}|{kanji_only}")


def _join_alternatives(words: Iterable[str]) -> str:
    """Return a pattern for any of `words` that tries a word before its prefixes. Without words, it never matches."""
    return "|".join(sorted(words, reverse=True)) or "(?!)"


@functools.cache
def _get_word_values(code: str) -> dict[str, int]:
    synonyms_by_value = enumerate(_NUMBER_WORDS.get(code, "").split())
    return {word: value for value, synonyms in synonyms_by_value for word in synonyms.split("|")}


def _remove_group_separators(digits: str, code: str) -> str:
    """Return `digits` without group separators, and with a period as the decimal separator."""
    if code not in _DECIMAL_COMMA_LANGUAGES:
        return digits.replace(",", "")
    if re.fullmatch(r"[1-9][0-9]{0,2}(?:[. ][0-9]{3})+(?:,[0-9]+)?", digits):
        digits = digits.replace(".", "")
    return digits.replace(" ", "").replace(",", ".")


def _parse_digits(digits: str, code: str) -> Decimal:
    ungrouped = _remove_group_separators(digits, code)
    return Decimal(ungrouped.replace(".", "", ungrouped.count(".") - 1))


def _parse_kanji_number(text: str, code: str) -> Decimal:
    """Parse `text` recursively. Its largest multiplier scales everything before it: 3万亿, 1億2千万."""
    multipliers = [character for character in text if character in _KANJI_EXPONENTS]
    if not multipliers:
        return Decimal(text.translate(_KANJI_TO_DIGITS) or 0)
    largest = max(multipliers, key=_KANJI_EXPONENTS.__getitem__)
    before, _, after = text.rpartition(largest)
    scale = 10 ** _KANJI_EXPONENTS[largest]
    coefficient = _parse_kanji_number(before, code) if before.strip() else Decimal(1)
    remainder = _parse_kanji_number(after, code)
    if code != "ja" and len(after) == 1 and not after.isascii():  # in Chinese, 一万二 is 12,000
        remainder *= scale // 10
    return coefficient * scale + remainder
