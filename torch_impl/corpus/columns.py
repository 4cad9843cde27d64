"""Column detection: select the source column and the target column of a table."""

import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

from reference.errors import InputError
from torch_impl.corpus.entry import Entry
from torch_impl.corpus.header import Header, find_header, find_named_columns, to_label
from torch_impl.corpus.languages import (
    LETTER,
    SIMPLIFIED,
    find_language_labels,
    get_language_filter,
    is_in_charset,
    is_likely_language,
)
from torch_impl.corpus.options import ReadOptions
from torch_impl.corpus.statuses import STATUS_LABELS, get_table_status

Row = tuple[int, list[str]]  # The line number and the cells.

SAMPLE_ROW_COUNT = 1000  # Format and column detection read this many rows from the start of a file.
_MAX_HEADER_ROWS = 20
_URL_OR_PATH = re.compile(
    r"""  [a-z]+:// | www\. | [\w.-]+\.[a-z]{2,}/ | [\w.+-]+@[\w-]+\.[a-z]  # URL or email address
        | [a-z]:\\ | \.*/\S+/ | \S+[/\\]\S+\.[a-z]{2,4}$                    # file path
    """,
    re.VERBOSE | re.IGNORECASE,
)
_COLUMNS_REMEDY = "Pass --columns SRC TGT, as header names or numbers counted from 1"


def read_table(
    rows: Iterable[Row], table_name: str, options: ReadOptions, *, header: Header = (), row_unit: str = "line"
) -> Iterator[Entry]:
    """Select the columns eagerly, from the first rows, and return a lazy iterator over the entries.

    If `header` is empty, it is detected from the first rows. `row_unit` is what the row numbers count, for messages.
    """
    rows = iter(rows)
    non_blank_rows = (row for row in rows if "".join(row[1]).strip())
    sample = list(islice(non_blank_rows, SAMPLE_ROW_COUNT))
    if not header:
        header, sample = _split_header(sample, table_name, options)
    if not sample:
        return iter(())

    width_counts = Counter(len(cells) for _, cells in sample)
    column_count = len(header) or max(width_counts, key=lambda width: (width_counts[width], width))
    status_columns = {index: label for index, label in enumerate(header) if label in STATUS_LABELS}
    if options.columns:
        max_width = max(column_count, *width_counts)
        source_index = _resolve_column(options.columns[0], header, max_width, table_name)
        target_index = _resolve_column(options.columns[1], header, max_width, table_name)
    else:
        columns = [_get_non_blank_cells(sample, index) for index in range(column_count)]
        for index in status_columns:
            columns[index] = []
        source_index, target_index = _detect_columns(header, columns, table_name, options.langs)
    if source_index == target_index:
        raise InputError(f"{table_name}: source and target are both column {source_index + 1}. {_COLUMNS_REMEDY}")
    return _iterate_entries(
        chain(sample, rows),
        source_index,
        target_index,
        status_columns=status_columns,
        max_cell_count=None if options.columns else column_count,
        location=f"{table_name}, {row_unit}",
    )


def _get_non_blank_cells(rows: list[Row], column_index: int) -> list[str]:
    return [cells[column_index] for _, cells in rows if column_index < len(cells) and cells[column_index].strip()]


def _split_header(sample: list[Row], table_name: str, options: ReadOptions) -> tuple[Header, list[Row]]:
    """Return the header and the data rows of `sample`, and report the skipped title rows on stderr."""
    first_rows = [tuple(map(to_label, cells)) for _, cells in sample[:_MAX_HEADER_ROWS]]
    header, header_index = find_header(first_rows, options)
    if header_index is None:  # Without a header row, the titles are the leading rows that contain no separator.
        title_count = next((index for index, cells in enumerate(first_rows) if len(cells) > 1), 0)
        data_start = title_count
    else:
        title_count = header_index
        data_start = header_index + 1
    for line_number, cells in sample[:title_count]:
        title = " ".join(cells).strip()[:40]
        print(f"{table_name}, line {line_number}: skipped as a title: {title!r}", file=sys.stderr)
    return header, sample[data_start:]


def _iterate_entries(
    rows: Iterator[Row],
    source_index: int,
    target_index: int,
    *,
    status_columns: dict[int, str],
    max_cell_count: int | None,
    location: str,
) -> Iterator[Entry]:
    """Yield an entry for every non-blank row. Raise InputError if a row has text beyond `max_cell_count` cells."""
    min_cell_count = max(source_index, target_index, *status_columns) + 1
    for number, cells in rows:
        if len(cells) < min_cell_count:
            cells += [""] * min_cell_count
        elif max_cell_count and len(cells) > max_cell_count and "".join(cells[max_cell_count:]).strip():
            raise InputError(
                f"{location} {number}: {len(cells)} cells in a table of {max_cell_count} columns. A sentence may "
                f"contain the separator. To read such rows anyway, pass --columns {source_index + 1} {target_index + 1}"
            )
        status = ""
        for index in status_columns:
            status = status or get_table_status(status_columns[index], cells[index])
        if cells[source_index].strip() or "".join(cells).strip():
            yield Entry(location, number, cells[source_index], cells[target_index], status)


def _resolve_column(column: str, header: Header, column_count: int, table_name: str) -> int:
    """Return the index of `column`, which is a value of --columns: a header name or a number counted from 1."""
    if column.isdecimal() and 1 <= int(column) <= column_count:
        return int(column) - 1
    if header.count(to_label(column)) == 1:
        return header.index(to_label(column))
    if header:
        available = f"the columns {[cell[:30] for cell in header[:20]]}"
    else:
        available = f"{column_count} columns and no recognized header"
    raise InputError(f"{table_name}: --columns {column!r} does not name exactly one column. The file has {available}")


def _detect_columns(
    header: Header, columns: list[list[str]], table_name: str, langs: tuple[str, str]
) -> tuple[int, int]:
    """Return the source and target column indices, from the languages in `header` or else from the script."""
    source_indices = find_language_labels(header, langs[0])
    target_indices = find_language_labels(header, langs[1])
    if len(source_indices) == len(target_indices) == 1:
        return source_indices[0], target_indices[0]

    # Labels such as "source" and "target" identify the text columns, but not the language of either.
    source_indices, target_indices = find_named_columns(header, langs)
    if source_indices and target_indices:
        candidates = list(dict.fromkeys(source_indices + target_indices))
    else:
        candidates = _find_text_columns(columns)
    candidates.sort(key=lambda index: (index in target_indices) - (index in source_indices))  # Sources first.
    if len(candidates) < 2:
        raise InputError(
            f"{table_name}: found no second column of text. Put a tab or a comma between source and target, "
            "or pass two line-aligned files as consecutive arguments"
        )

    texts_by_column = {}
    for index in candidates:
        texts_by_column[index] = {cell[:200] for cell in columns[index]}
    if column_indices := _detect_columns_by_script(texts_by_column, langs):
        return column_indices
    examples = ", ".join(f"{index + 1}: {columns[index][0][:20]!r}" for index in candidates[:8] if columns[index])
    raise InputError(
        f"{table_name}: cannot determine which columns hold {langs[0]} and {langs[1]} ({examples}). "
        f"{_COLUMNS_REMEDY}, or other --langs. If the text looks garbled, check --encoding"
    )


def _find_text_columns(columns: list[list[str]]) -> list[int]:
    """Return the indices of the columns that are not URLs or paths, without the numeric ones if two others remain."""
    indices = [index for index, cells in enumerate(columns) if cells and not _is_majority(_URL_OR_PATH.match, cells)]
    alphabetic_indices = [index for index in indices if _is_majority(LETTER.search, columns[index])]
    return alphabetic_indices if len(alphabetic_indices) > 1 else indices


def _is_majority(predicate: Callable[[str], object], cells: list[str]) -> bool:
    match_count = sum(bool(predicate(cell[:200].strip())) for cell in cells)
    return 2 * match_count > len(cells)


def _detect_columns_by_script(texts_by_column: dict[int, set[str]], langs: tuple[str, str]) -> tuple[int, int] | None:
    """Return the indices of the two columns that best match `langs`, or None if the result is ambiguous.

    Only distinct texts are counted, so a column of repeated category labels scores low.
    """
    scores: dict[tuple[int, int], float] = {}
    target_counts = _count_language_matches(texts_by_column, langs[1])
    for source_index, source_count in _count_language_matches(texts_by_column, langs[0]).most_common(3):
        for target_index, target_count in target_counts.most_common(3):
            if source_index != target_index:
                # Smoothing by 0.5 lets one language decide when no text matches the other.
                scores[source_index, target_index] = (source_count + 0.5) * (target_count + 0.5)
    best, runner_up = sorted(scores, key=scores.__getitem__, reverse=True)[:2]
    if len(texts_by_column) > 2 and scores[runner_up] > scores[best] / 2:
        return None

    source_index, target_index = best
    if scores[runner_up] == scores[best]:
        source_index, target_index = texts_by_column
        # A tie, as for 信 and 手紙, keeps the column order, unless only the Japanese column would be all Simplified.
        is_simplified = {
            lang: is_in_charset("".join(texts), SIMPLIFIED)
            for lang, texts in zip(langs, texts_by_column.values(), strict=True)
        }
        if is_simplified.get("ja") is True and is_simplified.get("zh") is False:
            return None
    has_source_text = any(map(get_language_filter(langs[0]), texts_by_column[source_index]))
    has_target_text = any(map(get_language_filter(langs[1]), texts_by_column[target_index]))
    return (source_index, target_index) if has_source_text and has_target_text else None


def _count_language_matches(texts_by_column: dict[int, set[str]], lang: str) -> Counter[int]:
    """Return, for each column index, the number of its texts that are likely to be in `lang`."""
    match_counts: Counter[int] = Counter()
    for index, texts in texts_by_column.items():
        match_counts[index] = sum(is_likely_language(text, lang) for text in texts)
    return match_counts
