"""Splitting normalized text into sentences."""

import re
from collections.abc import Iterator

from reference.text.languages import HAN_SCRIPT_LANGUAGES, get_base_code, has_words
from reference.text.masks import NOUN
from reference.text.patterns import compile_lazily
from reference.text.punctuation import BRACKETS

MAX_SENTENCE_CHARACTERS = 200

_BRACKET = compile_lazily(f"[{''.join(BRACKETS)}{''.join(BRACKETS.values())}]")
_CLOSING_QUOTE = compile_lazily('(?<=[A-Za-z0-9.,!?])"')  # as in 13" or left." Any other " opens, unless one is open
_SENTENCE_END = compile_lazily(
    rf"""(?=[。！？．!?.])                              # only for speed
        (?: [。！？]
          | (?<![A-Za-z0-9])．                        # not 3．14 or www．example
          | (?<![ -~])[!?](?=[^\W\0-〾])               # not Yahoo!ニュース
          | (?<!\b[A-Z])(?<!\b[DMS][rst])(?<!\bMrs)(?<!\b\d)  # not J. Smith, Dr. Jones or 1. Item
            (?!(?<=[A-Za-z]).\ (?:[のがをにへ]|[はと][^ぁ-ゖ]))  # not Acme Inc. の社長
            [.!?](?=["'”)]*\ ["“]*(?:[^\W\d_a-zß-ÿа-я]|[{NOUN}]))
                                                      # before a space and a capital, so not os.path or e.g. this
        )[。！？!?]*["'」』）)”】]*""",
    re.VERBOSE,
)
# Text that continues the sentence after a quotation, as in 「行こう。」と言った。
_CONTINUATION = compile_lazily('(?<=[」』）)”】"])[ぁ-ゖ]|(?<=[！？!?])(?:と(?![てもにこき])|って)')
_CLAUSE_END = compile_lazily(r"[、，；：]|[,;:] ")
_SPACE = compile_lazily(" ")
# A period after Japanese, but not the dot of ファイル.txt or of を.NETで
_PERIOD_AFTER_JAPANESE = compile_lazily(
    rf"(?<=[^\W\0-〄０-ｚ]|[」）])[.．](?![.．A-Za-z0-9_*{NOUN}])|(?<=[たすだるい])[.．](?=[A-Z0-9])(?!NET)"
)


def split_sentences(text: str, language: str) -> list[str]:
    """Split `text` into sentences. Only spaces are removed, and a period after Japanese becomes 。

    A sentence that has words of `language` is at most MAX_SENTENCE_CHARACTERS long.
    """
    if get_base_code(language) in HAN_SCRIPT_LANGUAGES and ("." in text or "．" in text):
        text = _PERIOD_AFTER_JAPANESE.sub("。", text)
    if len(text) <= MAX_SENTENCE_CHARACTERS and not _SENTENCE_END.search(text, 0, len(text) - 1):
        return [text.strip()] if text.strip() else []
    sentences: list[str] = []
    for sentence in _split_outside_brackets(text):
        sentences += _split_to_max_length(sentence) if has_words(sentence, language) else [sentence]
    return [sentence.strip() for sentence in sentences if sentence.strip()]


def _split_outside_brackets(text: str) -> Iterator[str]:
    """Split at each sentence end that is not inside brackets or quotes shorter than MAX_SENTENCE_CHARACTERS."""
    is_enclosed = bytearray(len(text) + 1)
    ends = {match.end() for match in _SENTENCE_END.finditer(text)}
    starts_by_closing_bracket: dict[str, list[int]] = {closing_bracket: [] for closing_bracket in BRACKETS.values()}
    for match in _BRACKET.finditer(text):
        bracket, end = match[0], match.end()
        if (
            bracket in BRACKETS
            and not starts_by_closing_bracket.get(bracket)
            and not _CLOSING_QUOTE.match(text, match.start())
        ):
            starts_by_closing_bracket[BRACKETS[bracket]].append(end)
        elif starts_by_closing_bracket[bracket]:
            start = starts_by_closing_bracket[bracket].pop()
            if end - start < MAX_SENTENCE_CHARACTERS:
                is_enclosed[start:end] = b"\1" * (end - start)
                if _is_separate_sentence(text, start, end):
                    ends.add(end)
    start = 0
    for end in sorted(ends):
        if not is_enclosed[end] and not _CONTINUATION.match(text, end):
            yield text[start:end]
            start = end
    yield text[start:]


def _is_separate_sentence(text: str, start: int, end: int) -> bool:
    """Return whether brackets hold a heading (【重要】), or sentences without the last period (「雨だ。帰ろう」).

    `start` is the index after the opening bracket, and `end` is the index after the closing one.
    """
    opening = text[start - 1]
    before = text[max(0, start - 2) : start - 1]
    after = text[end : end + 1]
    is_complete = opening == "【" or (opening == "「" and "。" in text[start:end])
    return is_complete and before in "。！？」】" and after not in "、。，）)"


def _split_to_max_length(sentence: str) -> Iterator[str]:
    start = 0
    while len(sentence) - start > MAX_SENTENCE_CHARACTERS:
        end = _find_last_break(sentence, start, start + MAX_SENTENCE_CHARACTERS)
        yield sentence[start:end]
        start = end
    yield sentence[start:]


def _find_last_break(sentence: str, start: int, limit: int) -> int:
    """Return the index after the last sentence end before `limit`, or else clause end, or else space, or `limit`."""
    for pattern in (_SENTENCE_END, _CLAUSE_END, _SPACE):
        if ends := [match.end() for match in pattern.finditer(sentence, start, limit)]:
            return ends[-1]
    return limit
