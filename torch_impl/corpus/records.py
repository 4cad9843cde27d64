"""Formats that a library parses into records or sheets: Parquet, gettext and Excel workbooks."""

import io
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

from reference.errors import InputError
from reference.runtime.console import escape_unprintable
from torch_impl.corpus.columns import SAMPLE_ROW_COUNT, Row, read_table
from torch_impl.corpus.entry import FUZZY, UNTRANSLATED, Entry
from torch_impl.corpus.files import CorpusFile, open_zip
from torch_impl.corpus.header import to_label
from torch_impl.corpus.options import ReadOptions

_MAX_EXCEL_ROWS = 1 << 20
_UNICODE_LINE_BREAK = re.compile("[\v\f\x1c-\x1e\x85\u2028\u2029]")  # polib splits lines at these characters too.


def read_records(
    records: Iterator[tuple[int, Any]], file: CorpusFile, options: ReadOptions, *, row_unit: str = "line"
) -> Iterator[Entry]:
    """Read `(number, record)` tuples as a table whose header is the keys of the first records."""
    location = f"{file}, {row_unit}"
    flat_records = ((number, _flatten_record(record, f"{location} {number}")) for number, record in records)
    sample = list(islice(flat_records, SAMPLE_ROW_COUNT))
    keys = list(dict.fromkeys(chain.from_iterable(record for _, record in sample)))

    def iterate_rows() -> Iterator[Row]:
        for number, record in chain(sample, flat_records):
            if record and record.keys().isdisjoint(keys):
                raise InputError(f"{location} {number}: has none of the earlier keys, {keys[:20]}. Split the file")
            yield number, [_to_cell(record.get(key)) for key in keys]

    return read_table(iterate_rows(), str(file), options, header=tuple(map(to_label, keys)), row_unit=row_unit)


def _flatten_record(record: Any, location: str) -> dict[str, Any]:
    """Return the fields of `record`, a list or a dict, under lowercase keys."""
    if isinstance(record, list):
        record = {f"column {number}": value for number, value in enumerate(record, 1)}
    if not isinstance(record, dict):
        raise InputError(f'{location}: not a JSON object, such as {{"ja": "猫", "zh": "猫"}}')
    if isinstance(record.get("translation"), dict):  # The layout of Hugging Face translation datasets.
        record |= record.pop("translation")
    return {key.lower(): value for key, value in record.items()}


def _to_cell(value: object) -> str:
    return "" if value is None or isinstance(value, list | dict) else str(value)


@contextmanager
def _convert_library_errors(file: CorpusFile, format_name: str, extra: str) -> Iterator[None]:
    """Raise InputError if the optional dependency `extra` is missing, or if it fails to parse `file`."""
    try:
        yield
    except ImportError:
        raise InputError(f"{file}: reading a {format_name} requires an extra: pip install '.[{extra}]'") from None
    except (KeyboardInterrupt, GeneratorExit, SystemExit):
        raise
    except BaseException as error:  # The parsers raise arbitrary types, and a Rust panic is not an Exception.
        raise InputError(f"{file}: not a readable {format_name}: {escape_unprintable(error)}") from None


def read_parquet(file: CorpusFile, options: ReadOptions) -> Iterator[Entry]:
    def iterate_records() -> Iterator[Any]:
        with _convert_library_errors(file, "Parquet file", extra="parquet"):
            from arro3 import io as arrow_io

            content = b"".join(file.read_byte_chunks())
            if not content.endswith(b"PAR1"):
                raise ValueError("it is truncated, or in another format")
            for batch in arrow_io.read_parquet(io.BytesIO(content)):
                yield from batch.to_struct_array().to_pylist()

    return read_records(enumerate(iterate_records(), 1), file, options, row_unit="row")


def read_gettext(file: CorpusFile, options: ReadOptions) -> Iterator[Entry]:
    """Read a PO file. Obsolete messages are ignored, and a plural message yields its first form."""
    text = _UNICODE_LINE_BREAK.sub(" ", "".join(file.read_text_chunks()))
    with _convert_library_errors(file, "gettext catalog", extra="gettext"):
        import polib

        catalog = polib.pofile(text + "\n")  # Without a line break, polib could interpret the text as a path.
    rows = []
    for message in catalog:
        if message.obsolete:
            continue
        translation = message.msgstr_plural.get(0, message.msgstr)
        status = "" if translation else UNTRANSLATED
        if message.fuzzy:
            status = FUZZY
            translation = "" if options.legacy_text else translation
        rows.append((message.linenum, [message.msgid, translation, status]))
    header = "msgid", to_label(catalog.metadata.get("Language") or "msgstr"), "status"
    return read_table(rows, str(file), options, header=header)


def read_workbook(file: CorpusFile, options: ReadOptions) -> Iterator[Entry]:
    """Read every visible sheet that holds a corpus, and report the others, such as a sheet of notes, on stderr."""
    content = b"".join(file.read_byte_chunks())
    with _convert_library_errors(file, "workbook", extra="xlsx"), warnings.catch_warnings(action="ignore"):
        import openpyxl

        open_zip(io.BytesIO(content), len(content)).close()  # Validates the compression ratio.
        workbook = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        visible_sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
        rows_by_title = {sheet.title: _read_sheet_rows(sheet) for sheet in visible_sheets}
    tables = []
    errors = []
    for title, rows in rows_by_title.items():
        try:
            tables.append(read_table(rows, f"{file}, sheet {title!r}", options, row_unit="row"))
        except InputError as error:
            errors.append(str(error))
    if errors and not tables:
        raise InputError("\n".join(errors))
    for message in errors:
        print(f"skipped {message}", file=sys.stderr)
    return chain.from_iterable(tables)


def _read_sheet_rows(sheet: Any) -> list[Row]:
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # Some writers record dimensions that would truncate the sheet.
    rows = []
    for number, values in enumerate(islice(sheet.values, _MAX_EXCEL_ROWS), 1):
        if values:
            rows.append((number, [unescape(_to_cell(value)) for value in values]))
    # The file omits trailing empty cells, so pad the rows to equal length.
    column_count = max((len(cells) for _, cells in rows[:SAMPLE_ROW_COUNT]), default=0)
    return [(number, cells + [""] * (column_count - len(cells))) for number, cells in rows]
