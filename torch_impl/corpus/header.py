"""Header detection: find a table's header row, and the columns that it assigns to the source and the target."""

import re

from reference.text.normalization import normalize
from torch_impl.corpus.languages import find_language_labels, get_language_filter
from torch_impl.corpus.options import ReadOptions

Header = tuple[str, ...]

_LABEL_SUFFIX = r"([-_ ]?(text|sentence|segment|string|term|lang|language|文|文本|语言|言語|テキスト))?"
_SOURCE_LABEL = re.compile(
    f"(source|src|original|orig|input|before|msgid|text|sentence|term|word|源|ソース|入力|输入){_LABEL_SUFFIX}"
    "|原[文語语句]|(翻[訳译譯]|[訳译譯])[前元]|用語|術語|术语|単語|单词|見出し語"
)
_TARGET_LABEL = re.compile(
    f"(target|tgt|trg|translation|translated|reference|output|after|msgstr|目标|ターゲット|出力|输出){_LABEL_SUFFIX}"
    "|(翻|対|参照|参考)?[訳译譯]([文語语句後后先]|結果|结果)?"
)
_NUMBERED_LABEL = re.compile(r"(column|col|field|sentence|text|列)[-_ ]?(\d+|[ab])")


def to_label(cell: str) -> str:
    """Normalize and lowercase `cell`, for comparison with header names."""
    return normalize(cell[:200]).lower()


def find_named_columns(header: Header, langs: tuple[str, str]) -> tuple[list[int], list[int]]:
    """Return the source and the target column indices that `header` labels by language, or else by role."""
    source_indices = find_language_labels(header, langs[0]) or _find_matching_labels(header, _SOURCE_LABEL)
    target_indices = find_language_labels(header, langs[1]) or _find_matching_labels(header, _TARGET_LABEL)
    return source_indices, target_indices


def find_header(first_rows: list[Header], options: ReadOptions) -> tuple[Header, int | None]:
    """Return the header among `first_rows` (empty if there is none), and its index, or None if every row is data."""
    requested_labels = {to_label(column) for column in options.columns or () if not column.isdecimal()}
    for index, row in enumerate(first_rows):
        if requested_labels and requested_labels <= set(row):
            return row, index

    for index, row in enumerate(first_rows):
        source_indices, target_indices = find_named_columns(row, options.langs)
        if not source_indices or not target_indices:
            continue
        pairs = [(_get_cell(cells, source_indices[0]), _get_cell(cells, target_indices[0])) for cells in first_rows]
        if 2 * pairs.count(pairs[index]) > len(first_rows) + 1:  # Some exports repeat the language codes in every row.
            break
        if any(_is_sentence_pair(pair, options.langs) for pair in pairs[:index]):  # A row below a pair is data.
            header = row if has_language_labels(row, options.langs) else ()
            return header, None
        next_index = index + 1  # A row of roles (原文, 訳文) may precede a row of languages (ja, zh).
        if next_index < len(first_rows) and has_language_labels(first_rows[next_index], options.langs):
            return first_rows[next_index], next_index
        return row, index

    if first_rows and len(set(filter(_NUMBERED_LABEL.fullmatch, first_rows[0]))) > 1:
        return first_rows[0], 0
    return (), None


def has_language_labels(row: Header, langs: tuple[str, str]) -> bool:
    return all(find_language_labels(row, lang) for lang in langs)


def _find_matching_labels(header: Header, pattern: re.Pattern[str]) -> list[int]:
    return [index for index, label in enumerate(header) if pattern.fullmatch(label)]


def _get_cell(cells: Header, index: int) -> str:
    return cells[index] if index < len(cells) else ""


def _is_sentence_pair(texts: tuple[str, str], langs: tuple[str, str]) -> bool:
    """Return whether `texts` could be in `langs`, in either order."""
    is_source_language, is_target_language = map(get_language_filter, langs)
    return any(is_source_language(source) and is_target_language(target) for source, target in (texts, texts[::-1]))
