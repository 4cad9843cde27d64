"""JSON corpora: JSON Lines, and the common layouts of a single JSON document."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from reference.errors import InputError
from torch_impl.corpus.entry import Entry
from torch_impl.corpus.files import MAX_LINE_LENGTH, CorpusFile
from torch_impl.corpus.header import find_named_columns, to_label
from torch_impl.corpus.languages import get_language_filter
from torch_impl.corpus.options import ReadOptions
from torch_impl.corpus.records import read_records
from torch_impl.corpus.statuses import STATUS_LABELS

KeyPath = tuple[str | int, ...]  # The object keys and array indices that lead to a value.

# In a single document, a comma would separate a closing bracket from the opening bracket on the next line.
_JSON_LINES_START = re.compile(r"\s*+[^\r\n]*[\]}][ \t]*[\r\n]\s*[\[{]")
_SINGLE_LINE_OBJECT = re.compile(r"\s*+\{[^\r\n]*+\s*+")
_ASCII_WORD = re.compile(r"[\w.:/@-]+", re.ASCII)
_IDENTIFIER_SYNTAX = re.compile(r"\w[_.:/]\w|[a-z][A-Z]|[0-9]")
_METADATA_KEY = re.compile("[a-z_]+")  # Such as "version" in {"version": 2, "entries": {...}}.
_LAYOUT_REMEDY = 'Convert it to an array of objects such as {"ja": "猫", "zh": "猫"}'


def read_json(file: CorpusFile, options: ReadOptions) -> Iterator[Entry]:
    """Stream `file` if it is JSON Lines, with one record per line. Otherwise parse it as one document."""
    remaining_chunks = file.read_text_chunks()
    prefix = ""
    for chunk in remaining_chunks:
        prefix += chunk
        if len(prefix) > MAX_LINE_LENGTH:
            break
    chunks = chain([prefix], remaining_chunks)
    is_single_record = file.name.suffix.lower() != ".json" and _SINGLE_LINE_OBJECT.fullmatch(prefix)
    if is_single_record or _JSON_LINES_START.match(prefix) or not prefix.strip():
        lines = chain.from_iterable(file.split_lines(chunks))
        records = ((number, _parse_json(line, file, number)) for number, line in enumerate(lines, 1) if line.strip())
        return read_records(records, file, options)
    document = _parse_json("".join(chunks), file, first_line_number=1)
    try:
        document_records = _extract_records(document, file, options)
    except RecursionError:
        raise InputError(f"{file}: its JSON is nested too deeply. {_LAYOUT_REMEDY}") from None
    return read_records(enumerate(document_records, 1), file, options, row_unit="record")


def _parse_json(text: str, file: CorpusFile, first_line_number: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line_number = first_line_number + getattr(error, "lineno", 1) - 1
        remedy = "The file must be one JSON document, or have one complete record per line"
        raise InputError(f"{file}, line {line_number}: bad JSON ({getattr(error, 'msg', error)}). {remedy}") from None


def _extract_records(document: Any, file: CorpusFile, options: ReadOptions) -> list[Any]:
    """Return the records of `document`, each an object or an array that holds a source and its target."""
    if isinstance(document, list) and (not document or _is_record_array(document)):
        return document
    if isinstance(document, list) and len(document) == 2:  # JSON Lines with a single record.
        return [document]
    if not isinstance(document, dict):
        content = "an array of single values" if isinstance(document, list) else "a single value"
        raise InputError(f"{file}: holds {content}, not sentence pairs. {_LAYOUT_REMEDY}")

    labeled_records = []
    for fields in _find_labeled_objects(document, options):
        labeled_records += _join_by_key_path(fields, file)
    # One match in a larger document is metadata, or a mapping that translates words such as "input" and "output".
    if len(labeled_records) > 1 or (labeled_records and len(list(_iterate_leaves(document))) <= 3):
        return labeled_records

    record_arrays = dict(_find_record_arrays(document))
    if len(record_arrays) > 1:  # One of them may be a test set.
        names = [".".join(map(str, path)) for path in record_arrays][:10]
        raise InputError(f"{file}: holds several arrays of records, {names}. Save the one to read as a separate file")
    if record_arrays:
        [records] = record_arrays.values()
        return records
    return _read_mapping(document, file, options.langs)


def _is_record_array(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(element, list | dict) for element in value)


def _find_record_arrays(parent: dict[str, Any], path: KeyPath = ()) -> Iterator[tuple[KeyPath, list[Any]]]:
    """Yield the arrays of records at any depth of nested objects, as in {"data": [...]}."""
    for key, value in parent.items():
        if _is_record_array(value):
            yield (*path, key), value
        elif isinstance(value, dict):
            yield from _find_record_arrays(value, (*path, key))


def _find_labeled_objects(parent: dict[str, Any], options: ReadOptions) -> Iterator[dict[str, Any]]:
    """Yield the text and status fields of each object that labels both sides, as in {"bye": {"ja": ..., "zh": ...}}."""
    labels = tuple(map(to_label, parent))
    requested_labels = set(map(to_label, options.columns or ()))
    source_indices, target_indices = find_named_columns(labels, options.langs)
    if requested_labels and requested_labels <= set(labels):
        text_labels = requested_labels
    elif source_indices and target_indices:
        text_labels = {labels[index] for index in source_indices + target_indices}
    else:
        for value in parent.values():
            if isinstance(value, dict):
                yield from _find_labeled_objects(value, options)
        return
    yield {key: value for key, value in parent.items() if to_label(key) in (*text_labels, *STATUS_LABELS)}


def _join_by_key_path(fields: dict[str, Any], file: CorpusFile) -> list[dict[str, Any]]:
    """Return one record for each key path under the values of `fields`.

    The values may be strings (one record), parallel arrays, or trees of messages, as in an i18next resource bundle.
    """
    array_lengths = {key: len(value) for key, value in fields.items() if isinstance(value, list)}
    records: dict[KeyPath, dict[str, Any]] = {}
    for key, value in fields.items():
        for path, leaf in _iterate_leaves(value):
            records.setdefault(path, {})[key] = leaf
    if len(set(array_lengths.values())) > 1:
        raise InputError(f"{file}: its parallel arrays have different lengths, {array_lengths}. Add the missing rows")
    return list(records.values())


def _iterate_leaves(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    if isinstance(value, dict | list):
        children = value.items() if isinstance(value, dict) else enumerate(value)
        for key, child in children:
            yield from _iterate_leaves(child, (*path, key))
    else:
        yield path, value


def _read_mapping(document: dict[str, Any], file: CorpusFile, langs: tuple[str, str]) -> list[Any]:
    """Return a record for each key and its value. Raise InputError if the keys are message ids, not sentences."""
    has_nested_objects = any(isinstance(value, dict) for value in document.values())
    records = []
    message_ids = []
    for path, value in _iterate_leaves(document):
        keys = [key for key in path if isinstance(key, str)]
        if has_nested_objects and len(keys) == 1 and _METADATA_KEY.fullmatch(keys[0]):
            continue
        records.append([keys[-1], value])
        if _is_message_id(keys[-1], langs, is_nested=len(keys) > 1):
            message_ids.append(".".join(keys))
    if 2 * len(message_ids) > len(records):
        raise InputError(
            f"{file}: its keys, such as {message_ids[0][:40]!r}, are message ids rather than {langs[0]} text, so it "
            f'holds only one language. Combine both languages in one file, as {{"{langs[0]}": {{...}}, '
            f'"{langs[1]}": {{...}}}}'
        )
    return records


def _is_message_id(key: str, langs: tuple[str, str], *, is_nested: bool) -> bool:
    if not _ASCII_WORD.fullmatch(key):
        return False
    could_be_text = any(get_language_filter(lang)(key) for lang in langs)
    return is_nested or not could_be_text or bool(_IDENTIFIER_SYNTAX.search(key))
