"""Masking the boundaries between phrases that a model would merge or omit: list markers, labels and spaces."""

import re

from reference.text.dates import expand_weekdays
from reference.text.languages import HAN_SCRIPT_LANGUAGES, get_base_code
from reference.text.masks import BOUNDARY, NOUN, OPENING, MaskTable
from reference.text.particles import NOUN_CHARACTER, is_noun_letter, starts_with_particle
from reference.text.patterns import compile_lazily
from reference.text.spans import Span

_SEGMENT_START = f"(?<![^{OPENING}{BOUNDARY}])"
_LIST_MARKER = compile_lazily(
    rf"""{_SEGMENT_START}
        (?: [ \xa0\u3000]*+
            (?: (?:[-–—*+>]|[a-z][.)])[ ] | [・･]++ | \[[ xX]\]
              | (?:[(（]?[0-9０-９]{{1,3}}[)）]|[(（][a-zａ-ｚア-オ一二三四五][)）])(?!を|[のにがはと][^ぁ-ゖ])
              | [0-9０-９]{{1,3}}[.．](?![0-9０-９]) )
        )++""",
    re.VERBOSE,
)
# A file name or an identifier that contains Japanese: 議事録.docx, 資料/2024/報告.pdf, ユーザー_ID. In
# 設定ファイルconfig.json, the name starts at the Latin word.
_NAME_CHARACTER = rf"(?:(?!(?<=[^\0-~])[A-Za-z]{{2}}(?<![A-Z]{{2}}))(?:{NOUN_CHARACTER})|[-/\\](?=\w))"
_EXTENSION = r"(?<![^\Wぁ-ゖ][はがにのとで])(?:\.(?:[a-z][a-z0-9]{0,4}|(?!NET)[A-Z]{3,4})(?![A-Za-z]))++"
_NAME_PART = r"(?:[A-Za-z0-9]{1,30}+|[^\W\0-~ぁ-ゖ]{1,30}+[0-9]*+)"
_JAPANESE_NAME = (
    rf"(?<=[「『])[\w ・-]{{1,40}}+{_EXTENSION}(?=[」』])|(?![-/\\]){_NAME_CHARACTER}{{1,60}}+{_EXTENSION}"
    rf"|(?<![A-Za-z0-9_]){_NAME_PART}(?:_{_NAME_PART})++"
)
_MAY_HAVE_JAPANESE_NAME = compile_lazily(r"\.[A-Za-z]|_")
_KANA_IN_TITLE_BRACKETS = r"(?<=[^\W\0-ゖ])《[ぁ-ゖー]+》"
_SPACE = compile_lazily("(?<=[^ \u3000])[ \u3000]++(?=[^ \u3000])")
_CASE_PARTICLE = compile_lazily(
    r"(?:(?<!こんにち)(?<!こんばん)(?<!で)は|[がをにへ、]|(?<![ぁ-ゖ])[のとでもや]|[こそあど]の)$"
)
_WORD_SPLIT_MAX_MEAN_LENGTH = 2.5  # text with shorter space-separated units is tokenized, and has no phrase spaces


def mask_list_markers(text: str, masks: MaskTable) -> str:
    """Mask markers such as `1.`, `(a)` and ・ at the start of `text`, or after a boundary."""
    return _LIST_MARKER.sub(lambda match: masks.add(BOUNDARY, match[0]), text)


def mask_japanese_names(text: str, masks: MaskTable) -> str:
    """Mask the Japanese in `text` that must not be translated, and write abbreviated weekdays in full."""

    def mask_name(match: re.Match[str]) -> str:
        if match[0].isascii():
            return match[0]
        source = masks.unmask(match[0])
        return masks.add(NOUN, source, Span(source, masks.get_constraint(match[0])))

    if _MAY_HAVE_JAPANESE_NAME.search(text):
        text = re.sub(_JAPANESE_NAME, mask_name, text)
    if "《" in text:  # 新曲《さくら》 is a title and 薔薇《ばら》 is a reading, and a copy is right for both
        text = re.sub(_KANA_IN_TITLE_BRACKETS, mask_name, text)
    return expand_weekdays(text)


def mask_phrase_spaces(text: str, language: str, masks: MaskTable) -> str:
    """Mask the spaces that separate phrases in Japanese or Chinese, as subtitles do instead of punctuation."""
    if get_base_code(language) not in HAN_SCRIPT_LANGUAGES or not _SPACE.search(text):
        return text
    words = text.split()
    is_split_into_words = len(words) > 3 and len("".join(words)) < _WORD_SPLIT_MAX_MEAN_LENGTH * len(words)
    has_full_stop = "。" in text

    def mask_space(match: re.Match[str]) -> str:
        before, after = text[max(0, match.start() - 5) : match.start()], text[match.end()]
        if starts_with_particle(text, match.end()) or _CASE_PARTICLE.search(before):
            return match[0]
        if "\u3000" not in match[0]:  # technical writing also puts ASCII spaces around words and numbers
            is_between_letters = all(character.isalpha() and character >= "々" for character in before[-1] + after)
            is_inside_compound = is_noun_letter(before[-1]) and (
                has_full_stop or "ァ" <= before[-1] <= "ー" and "ァ" <= after <= "ー"
            )
            if not is_between_letters or is_inside_compound or is_split_into_words:
                return match[0]
        return masks.add(BOUNDARY, match[0])

    return _SPACE.sub(mask_space, text)
