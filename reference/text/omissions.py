"""Detecting that a translation omits items of a list, a parenthesis, or a large part of the sentence."""

import re
from difflib import SequenceMatcher
from typing import NamedTuple

from reference.text.languages import HAN_SCRIPT_LANGUAGES, KANA, get_base_code
from reference.text.patterns import compile_lazily

SPAN_MARKER = "\0"  # replaces each span in the outline of a sentence
MIN_LONG_SENTENCE_SIZE = 60
MIN_SIZE_RATIO = 0.5  # translators seldom shorten a long sentence to less than this fraction of its size
OMISSION_SIZE_RATIO = 0.7  # below this, a translation that lacks a word or a bracket has omitted its content
MIN_SIMILARITY = 0.6  # between a Latin word and a corrupted copy of it

_LATIN_WORD = compile_lazily("[a-z][a-z0-9]*")
# A list item is a short noun: it ends in kanji, katakana or a span, or is a hiragana word other than a connective.
_CONNECTIVE = (
    "また|そして|しかし|ただし|つまり|なお|および|または|あるいは|さらに|たとえば|もし|まず|でも"
    "|はい|いいえ|ええ|ああ|あの"
)
_NOUN = r"(?:[^\Wぁ-ゖ]|[\0・]){1,12}+"
_NOUN_ENDING = "[ぁ-ゖ]{1,2}?(?<![がはにのでとへもてしらばりくきをずれみけえめ])"  # the ねぎ of 玉ねぎ, but no particle
_ITEM = rf"(?:{_NOUN}(?:{_NOUN_ENDING})??|(?!(?:{_CONNECTIVE})、)[ぁ-ゖー]{{2,6}}?)"
_FIRST_ITEM = rf"(?:(?<![^\Wぁ-ゖ])(?![ぁ-ゖ])|(?<![^、：「（はがに])){_ITEM}"
_LIST_END = "(?=[をがはにのでとも]|など|から|[。）」]|$)"
_SHORT_NOUN = r"(?:[^\Wぁ-ゖ]|\0){1,8}+"
_LIST_PATTERNS = {  # by separator. A middle dot after katakana is part of a name
    "、": rf"{_FIRST_ITEM}(?:、{_ITEM}(?=、))++、{_ITEM}{_LIST_END}",
    "と": rf"(?<![^\Wぁ-ゖ]){_SHORT_NOUN}(?:と{_SHORT_NOUN}){{2,}}+",
    "・": rf"(?<![^\Wぁ-ゖ]){_SHORT_NOUN}(?:(?<![ァ-ー\0])・{_SHORT_NOUN}){{2,}}+",
}
_LIST_SEPARATOR = compile_lazily("[、，,;；/·・和与與及或跟](?![和以及或]|等[等。，的]|等$)|还有|\\b(?:and|or)\\b")
_BRACKETED = compile_lazily("（[^（）]+）|\\([^()]+\\)|『[^『』]+』")
_ANY_OPENING_BRACKET = compile_lazily('[（(《“「『"‘]')
_EMPTY_CLAUSE = compile_lazily(r"(?:^|[，、,。]) ?[，、。]|^,|“ ?”|（ ?）|《 ?》")
_EMPTY_SOURCE_CLAUSE = compile_lazily(r"(?:^|[，、,。]) ?[，、。,]|[「『“\"（(] ?[」』”\"）)]")
_DENSE_RUN = compile_lazily("[\u4e00-\u9fff가-힣\\0]+")  # Han characters, Hangul and spans
_KANA_RUN = compile_lazily(f"{KANA.pattern}+")


class Omission(NamedTuple):
    """A range of a sentence's outline that the translation does not have in full."""

    start: int
    end: int
    list_separator: str = ""  # if it is empty, the range is a pair of brackets with its content


def find_omission(outline: str, translation: str, langs: tuple[str, str]) -> Omission | None:
    """Return a list in `outline` that has more items than `translation`, or brackets that `translation` lacks."""
    if get_base_code(langs[0]) == "ja":
        # The last two items may be joined by a conjunction, which is listed for Chinese and English only.
        tolerance = 0 if get_base_code(langs[1]) in (*HAN_SCRIPT_LANGUAGES, "en") else 1
        for separator, pattern in _LIST_PATTERNS.items():
            for match in re.finditer(pattern, outline) if outline.count(separator) > 1 else []:
                if len(_LIST_SEPARATOR.findall(translation)) + tolerance < match[0].count(separator):
                    return Omission(match.start(), match.end(), separator)
    bracketed = list(_BRACKETED.finditer(outline))
    if len(_ANY_OPENING_BRACKET.findall(translation)) < len(bracketed):
        for match in bracketed:
            if any(map(str.isalpha, match[0])) and is_omitted(match[0], outline, translation):
                return Omission(match.start(), match.end())
    return None


def is_omitted(part: str, source: str, translation: str) -> bool:
    """Return whether `translation`, which does not have `part` of `source` as written, is too short to translate it."""
    return estimate_size(translation) < OMISSION_SIZE_RATIO * (estimate_size(source) - estimate_size(part))


def is_word_corrupted(words: str, source: str, translation: str) -> bool:
    """Return whether `translation` has an altered copy of `words`: V for EV, CTR for CT, or Let Be for Let It Be."""
    actual_words = set(_LATIN_WORD.findall(translation.lower()))
    new_words = actual_words - set(_LATIN_WORD.findall(source.lower()))
    expected_words = _LATIN_WORD.findall(words.lower())
    if 1 < len(actual_words.intersection(expected_words)) < len(set(expected_words)):
        return True
    return any(
        actual in expected or expected in actual or SequenceMatcher(a=expected, b=actual).ratio() >= MIN_SIMILARITY
        for expected in expected_words
        for actual in new_words
    )


def is_incomplete(source: str, translation: str, langs: tuple[str, str]) -> bool:
    """Return whether `translation` has an empty clause, or is much shorter than a long `source`."""
    if _EMPTY_CLAUSE.search(translation) and not _EMPTY_SOURCE_CLAUSE.search(source):
        return True
    if get_base_code(langs[0]) == get_base_code(langs[1]):
        return False
    if 3 * len(source) < MIN_LONG_SENTENCE_SIZE:  # only for speed: no character has a size above 3
        return False
    source_size = estimate_size(source)
    return source_size >= MIN_LONG_SENTENCE_SIZE and estimate_size(translation) < MIN_SIZE_RATIO * source_size


def estimate_size(text: str) -> float:
    """Return the approximate number of Latin letters that would convey as much as `text`."""
    dense_count = sum(map(len, _DENSE_RUN.findall(text)))
    kana_count = sum(map(len, _KANA_RUN.findall(text)))
    return len(text) + 2 * dense_count + kana_count / 2
