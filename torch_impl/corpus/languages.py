"""Language identification from a label (a header, a key or a file suffix) or from the script of a text."""

import re
from collections.abc import Callable
from functools import lru_cache

from reference.text.languages import HAN, KANA, NAMES, get_base_code, get_script_pattern

LETTER = re.compile(r"[^\W\d_]")
_HAN_RUN = re.compile(f"{HAN.pattern}+")
_KANA_RUN = re.compile(f"{KANA.pattern}+")
# National character sets distinguish Han characters: 这 is only Simplified, 這 Traditional, and 駅 Japanese.
SIMPLIFIED = "gb2312"
TRADITIONAL = "big5"
JAPANESE = "sjis_2004"
_ROLE = "(text|sentence|translation|source|target|src|tgt|原文|訳文?|译文|翻訳|翻译|文)"


@lru_cache(maxsize=1024)
def find_language_labels(labels: tuple[str, ...], lang: str) -> list[int]:
    """Return the indices of the `labels` that equal `lang`, or else of variants such as `ja-JP` and `Japanese text`."""
    code = _normalize_label(lang)
    normalized_labels = [_normalize_label(label) for label in labels]
    if code in normalized_labels:
        return [index for index, label in enumerate(normalized_labels) if label == code]
    base_code = get_base_code(lang)
    subtags = "" if "-" in code else "(-[a-z0-9]+)*"  # zh matches zh-TW, but zh-CN does not.
    language = f"({re.escape(base_code)}|{NAMES.get(base_code, '(?!)')}){subtags}"
    pattern = re.compile(rf"({_ROLE}[- ])?{language}([- ]?{_ROLE}| ?[(（].*)?|{_ROLE} ?[(（]{language}[)）]")
    return [index for index, label in enumerate(normalized_labels) if pattern.fullmatch(label)]


def _normalize_label(label: str) -> str:
    return label.strip().lower().replace("_", "-")


def are_language_codes(langs: tuple[str, str]) -> bool:
    """Return whether both `langs` look like ISO 639 codes. Labels such as `src tgt` do not."""
    return all(len(code) in (2, 3) and code not in ("src", "tgt", "trg") for code in map(get_base_code, langs))


def is_translation_task(langs: tuple[str, str]) -> bool:
    """Return whether `langs` are two different languages, so that a target must have the same content as its source."""
    return are_language_codes(langs) and get_base_code(langs[0]) != get_base_code(langs[1])


def get_language_filter(lang: str) -> Callable[[str], object]:
    """Return a predicate that is true for text that could be in `lang`.

    It is lenient, because software text is mostly Latin and Japanese can be all kanji.
    """
    script = get_script_pattern(lang)
    if script is None:
        return bool
    return {"ja": _could_be_japanese, "zh": _could_be_chinese}.get(get_base_code(lang), script.search)


def is_likely_language(text: str, lang: str) -> bool:
    """Return whether `text` is likely to be in `lang`. Stricter than `get_language_filter`, for column detection."""
    script = get_script_pattern(lang)
    if script is None:
        return bool(LETTER.search(text))
    if not script.search(text):
        return False
    has_kana = bool(KANA.search(text))
    if get_base_code(lang) == "ja":
        return has_kana or is_in_charset(text, JAPANESE)
    if get_base_code(lang) == "zh":
        return not has_kana and (is_in_charset(text, SIMPLIFIED) or is_in_charset(text, TRADITIONAL))
    return not has_kana


def is_in_charset(text: str, charset: str) -> bool:
    """Return whether `charset` can encode every Han character of `text`."""
    return b"?" not in "".join(_HAN_RUN.findall(text)).encode(charset, "replace")


def compute_weighted_length(text: str) -> int:
    """Return the length of `text` in Latin letters, counting a Han character as 3 and a kana as 2."""
    han_count = len("".join(_HAN_RUN.findall(text)))
    kana_count = len("".join(_KANA_RUN.findall(text)))
    return len(text) + 2 * han_count + kana_count


def _could_be_japanese(text: str) -> bool:
    if KANA.search(text):
        return True
    han_characters = HAN.findall(text)
    return bool(han_characters) and not any(map(_is_simplified_only, han_characters))


def _is_simplified_only(character: str) -> bool:
    return is_in_charset(character, SIMPLIFIED) and not is_in_charset(character, JAPANESE)


def _could_be_chinese(text: str) -> bool:
    if KANA.search(text):  # Chinese may quote a Japanese word.
        return len(HAN.findall(text)) > len(KANA.findall(text))
    return bool(HAN.search(text))
