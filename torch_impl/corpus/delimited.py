"""Delimited text files: TSV, CSV and variants with other separators."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator
from copy import copy
from itertools import chain, islice, tee

from reference.errors import InputError
from reference.runtime.console import escape_unprintable
from torch_impl.corpus.columns import SAMPLE_ROW_COUNT, Row, read_table
from torch_impl.corpus.entry import Entry
from torch_impl.corpus.files import MAX_LINE_LENGTH, CorpusFile
from torch_impl.corpus.languages import LETTER
from torch_impl.corpus.options import ReadOptions

_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')
_TSV_CELL = re.compile(rf"(?:^|\t)({_QUOTED_CELL.pattern}(?=\t|\Z)|[^\t]*)")
# A multi-line cell may not contain a tab. Otherwise two unmatched quotes would merge all the rows between them.
_CLOSED_CELL = r'(?:"(?:[^"\t]|"")*+"|[^"\t\n]*+)'
_UNCLOSED_CELL = r'"(?:[^"\t]|"")*+'
_COMPLETE_ROW = re.compile(rf"(?:{_CLOSED_CELL}\t)*+{_CLOSED_CELL}")
_INCOMPLETE_ROW = re.compile(rf"(?:{_CLOSED_CELL}\t)*+{_UNCLOSED_CELL}")
_MAX_LINES_PER_ROW = 100
# For each format that is not a table, a pattern that matches one of its first two lines.
_FORMAT_SIGNATURES = {
    "HTML": r"<!doctype html|<html[^<>]*>\s*(<|$)",
    "XML": r"<\?xml|<!doctype|<(tmx|xliff|srcset|refset)\b|<\w[^<>]*>$",
    "JSON": r'\[?\s*\{\s*("[^"]*"\s*:|$)|\[$',
    "gettext": r'msgid "',
    "subtitles": r"webvtt|\d\d:\d\d:\d\d[,.]\d+ --> ",
    "RTF": r"\{\\rtf",
}


def read_delimited(file: CorpusFile, options: ReadOptions) -> Iterator[Entry]:
    """Read `file` as a table, detecting the separator from its first lines."""
    remaining_lines = file.read_lines()
    sample = list(islice(remaining_lines, SAMPLE_ROW_COUNT))
    _reject_structured_formats(sample, file)
    separator, _ = _detect_separator(sample)
    lines = chain(sample, remaining_lines)
    if separator == " ||| ":
        rows: Iterator[Row] = enumerate((line.split(separator) for line in lines), 1)
    elif separator == "\t":
        rows = _parse_tsv_rows(lines, sample, is_utf16="16" in file.encoding)
    else:
        rows = parse_csv_rows(lines, separator, file)
    return read_table(rows, str(file), options)


def is_single_column(file: CorpusFile) -> bool:
    """Return whether no separator splits the lines of `file` consistently."""
    sample = list(islice(file.read_lines(), SAMPLE_ROW_COUNT))
    _reject_structured_formats(sample, file)
    separator, line_fraction = _detect_separator(sample)
    # Sentences contain commas too, but not the same number in nearly every line.
    may_be_prose = separator == "," and file.name.suffix.lower() != ".csv"
    return line_fraction <= (0.8 if may_be_prose else 0.5)


def _reject_structured_formats(sample: list[str], file: CorpusFile) -> None:
    first_lines = [line.strip()[:200] for line in sample if line.strip()][:2]
    for format_name, signature in _FORMAT_SIGNATURES.items():
        if any("\t" not in line and re.match(signature, line, re.IGNORECASE) for line in first_lines):
            raise InputError(
                f"{file}: this is {format_name}, not a table. Convert it to TSV, "
                "or if it is TMX, XLIFF, JSON or gettext, rename it with the suffix .tmx, .xlf, .json or .po"
            )


def _detect_separator(sample: list[str]) -> tuple[str, float]:
    """Return the most likely separator, and the fraction of the lines in `sample` that are consistent with it."""
    lines = [line for line in sample if line.strip()] or [""]
    for separator in ("\t", " ||| "):
        line_fraction = sum(separator in line for line in lines) / len(lines)
        if line_fraction > 0.5:
            return separator, line_fraction
    unquoted_lines = [re.sub('"[^"]*"', "", line) for line in lines]
    line_fractions = {}
    for separator in "\t;|,":  # A tie selects the earlier separator, which is rarer inside sentences.
        histogram = Counter(line.count(separator) for line in unquoted_lines if separator in line)
        line_fractions[separator] = max(histogram.values(), default=0) / len(lines)
    return max(line_fractions.items(), key=lambda item: item[1])


def _parse_tsv_rows(lines: Iterator[str], sample: list[str], *, is_utf16: bool) -> Iterator[Row]:
    """Split `lines` at tabs, and unquote only the cells that a spreadsheet would have quoted.

    Spreadsheets quote TSV cells, whereas in a corpus the quotes are part of the text.
    """
    column_count = max([2, *(len(_TSV_CELL.findall(line)) for line in sample)])
    sample_rows = [cells for _, cells in _split_at_tabs(iter(sample), column_count)]
    quote_triggers = _detect_quote_triggers(sample_rows, is_utf16=is_utf16)
    if quote_triggers is None:
        rows = _split_at_tabs(lines, column_count)
        return ((number, [_unquote_cell(cell.lstrip(" ")) for cell in cells]) for number, cells in rows)

    def unquote_triggered_cells(cells: list[str]) -> list[str]:
        is_multiline = "\n" in "".join(cells)
        return [
            _unquote_cell(cell) if is_multiline or quote_triggers.intersection(cell[1:-1]) else cell for cell in cells
        ]

    return _split_at_tabs(lines, column_count, unquote_cells=unquote_triggered_cells)


def _detect_quote_triggers(rows: list[list[str]], *, is_utf16: bool) -> set[str] | None:
    """Return the characters for which the writer of `rows` quotes a cell, or None if every quoted cell is syntax."""
    all_cells = list(chain.from_iterable(rows))
    quoted_cells = [cell for cell in all_cells if _QUOTED_CELL.fullmatch(cell)]
    unquoted_cells = [cell for cell in all_cells if not _QUOTED_CELL.fullmatch(cell)]
    escaped_quote_count = sum('"' in cell[1:-1] for cell in quoted_cells)
    unescaped_quote_count = sum('"' in cell for cell in unquoted_cells)

    data_rows = rows[1:] if len(rows) > 3 else rows  # The header may be unquoted.
    text_cells = filter(LETTER.search, chain.from_iterable(data_rows))
    if len(quoted_cells) > 1 and all(map(_QUOTED_CELL.fullmatch, text_cells)):
        return None
    if not unescaped_quote_count and (is_utf16 or escaped_quote_count):
        return None
    if unescaped_quote_count > escaped_quote_count + 1:  # Not a spreadsheet, so "はい""いいえ" is two quotations.
        return {"\t"}
    if any("," in cell for cell in unquoted_cells):
        return {"\t", '"'}
    return {"\t", '"', ","}


def _unquote_cell(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if _QUOTED_CELL.fullmatch(cell) else cell


def _split_at_tabs(
    lines: Iterator[str], column_count: int, unquote_cells: Callable[[list[str]], list[str]] = list
) -> Iterator[Row]:
    """Yield the rows of `lines`. Those that contain a quote go through `unquote_cells`, which by default keeps them.

    A tab or a line break belongs to a quoted cell only if the row then has at most `column_count` cells.
    """
    [numbered_lines] = tee(enumerate(lines, 1), 1)  # Copying a tee iterator provides lookahead.
    for number, line in numbered_lines:
        if '"' not in line:
            yield number, line.split("\t")
            continue
        row = _join_continuation_lines(line, copy(numbered_lines), column_count)
        for _ in range(row.count("\n")):
            next(numbered_lines)
        cells = _TSV_CELL.findall(row) if row.count("\t") >= column_count else row.split("\t")
        yield number, unquote_cells(cells)


def _join_continuation_lines(line: str, lookahead: Iterator[tuple[int, str]], column_count: int) -> str:
    """Append lines from `lookahead` until the open quoted cell of `line` closes. Return `line` if no row results."""
    row = line
    for _, next_line in islice(lookahead, _MAX_LINES_PER_ROW):
        if not _INCOMPLETE_ROW.fullmatch(row) or len(row) > MAX_LINE_LENGTH:
            break
        row += "\n" + next_line
    return row if _COMPLETE_ROW.fullmatch(row) and row.count("\t") < column_count else line


def parse_csv_rows(lines: Iterator[str], separator: str, file: CorpusFile) -> Iterator[Row]:
    """Parse `lines` as strict CSV. A row's number is that of its first line."""
    terminated_lines = (line.replace("\r", " ") + "\n" for line in lines)
    reader = csv.reader(terminated_lines, delimiter=separator, skipinitialspace=True, strict=True)
    line_number = 1
    try:
        for cells in reader:
            yield line_number, cells
            line_number = reader.line_num + 1
    except csv.Error as error:
        remedy = 'Escape a quote as "" inside a quoted cell'
        raise InputError(f"{file}, line {line_number}: bad quoting ({escape_unprintable(error)}). {remedy}") from None
