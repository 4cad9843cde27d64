"""Punctuation and spaces, in the conventions of the target language."""

import unicodedata

from reference.text.languages import HAN_SCRIPT_LANGUAGES, UNSPACED_LANGUAGES, get_base_code, is_traditional
from reference.text.patterns import compile_lazily

BRACKETS = dict(zip('「『（(“【"', '」』）)”】"', strict=True))
_TO_LATIN = str.maketrans("。！？（）「」『』", ".!?()“”“”") | str.maketrans(
    {"、": ", ", "，": ", ", "：": ": ", "；": "; "}
)
_TO_SIMPLIFIED = str.maketrans("、「」『』", "，“”“”")
_TO_TRADITIONAL = str.maketrans("、“”", "，「」")
_TO_JAPANESE = str.maketrans("，“”", "、「」")
_QUOTATION_MARK = compile_lazily('[「」『』“”"]')
_FINAL_PUNCTUATION = compile_lazily("(?<![。．.，、,：:])[。．.，、,：:]+$")


def localize_punctuation(punctuation: str, language: str) -> str:
    """Convert `punctuation`, which is copied from the source, to the marks that `language` uses."""
    if get_base_code(language) not in HAN_SCRIPT_LANGUAGES:
        return punctuation.translate(_TO_LATIN)
    if get_base_code(language) == "ja":
        return punctuation.translate(_TO_JAPANESE)
    return punctuation.translate(_TO_TRADITIONAL if is_traditional(language) else _TO_SIMPLIFIED)


def pair_quotation_marks(translation: str, source: str, language: str) -> str:
    """Replace the quotation marks in `translation` with the paired ones of `language`, and remove unpaired ones.

    A straight quote that the model adds could end a JSON string, so it stays only if `source` has one too. Outside
    Chinese, only straight quotes are replaced.
    """
    replaced_marks = "「」『』“”" if get_base_code(language) == "zh" else ""
    if '"' not in source:
        replaced_marks += '"'
    indices = [match.start() for match in _QUOTATION_MARK.finditer(translation) if match[0] in replaced_marks]
    if not indices:
        return translation
    characters = list(translation)
    open_indices: list[int] = []
    for position, index in enumerate(indices):
        remaining_count = len(indices) - position
        if open_indices and (translation[index] not in "「『“" or len(open_indices) >= remaining_count):
            start = open_indices.pop()
            pair = translation[start] + translation[index]
            if pair != "「」" or "「" in source:  # some Chinese manuals put a button's name in 「」
                pair = localize_punctuation("“”", language)
            characters[start] = pair[0]
            characters[index] = pair[1]
        else:
            open_indices.append(index)
            characters[index] = ""  # restored if a later mark closes it
    return "".join(characters)


def strip_final_punctuation(translation: str) -> str:
    """Remove the period, comma or colon that a model adds even to the translation of a phrase."""
    return _FINAL_PUNCTUATION.sub("", translation).rstrip()


def get_sentence_separator(sentence: str, language: str) -> str:
    """Return the space that follows `sentence`. An unspaced `language` has none after non-ASCII punctuation."""
    has_final_punctuation = unicodedata.category(sentence[-1])[0] in "PS" and not sentence[-2:].isascii()
    return "" if has_final_punctuation and get_base_code(language) in UNSPACED_LANGUAGES else " "


def needs_space_between(left: str, right: str, language: str) -> bool:
    """Return whether `left` and `right` would read as one word or number if they were concatenated."""
    pair = left[-1:] + right[:1]
    return len(pair) == 2 and pair.isalnum() and (pair.isascii() or get_base_code(language) not in UNSPACED_LANGUAGES)
