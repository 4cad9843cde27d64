"""The XML formats of translation tools: TMX and XLIFF."""

from collections.abc import Iterator
from typing import Any

from reference.errors import InputError
from reference.runtime.console import escape_unprintable
from torch_impl.corpus.entry import Entry
from torch_impl.corpus.files import MAX_LINE_LENGTH, CorpusFile
from torch_impl.corpus.inline_codes import InlineCodeRenderer, get_local_name
from torch_impl.corpus.languages import find_language_labels
from torch_impl.corpus.options import ReadOptions
from torch_impl.corpus.records import read_records
from torch_impl.corpus.statuses import get_tmx_status, get_xliff_status

MAX_CHARACTERS_BETWEEN_UNITS = 50_000_000  # Trados embeds the original document in the header.
_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"


def read_tmx(file: CorpusFile, options: ReadOptions) -> Iterator[Entry]:
    """Yield one entry for each translation unit (`tu`), from its variants (`tuv`) in the two languages."""
    location = f"{file}, line"
    for unit in _iterate_elements(file, "tu"):
        variants = {variant.get(_XML_LANG) or variant.get("lang", ""): variant for variant in unit.iterfind("{*}tuv")}
        renderer = InlineCodeRenderer(file, keep_placeholders=not options.legacy_text)
        status = get_tmx_status(unit)
        texts = []
        for lang in options.columns or options.langs:
            codes = [list(variants)[index] for index in find_language_labels(tuple(variants), lang)]
            if len(codes) > 1:
                raise InputError(f"{file}: {lang} matches all of {codes}. Pass one of them in --langs")
            if codes:
                texts.append(renderer.render(variants[codes[0]].find("{*}seg")))
                status = status or get_tmx_status(variants[codes[0]])
            else:
                texts.append("")
        yield Entry(location, unit.sourceline, texts[0], texts[1], status=status)


def read_xliff(file: CorpusFile, options: ReadOptions) -> Iterator[Entry]:
    """Yield one entry for each segment of an XLIFF 1.2 or 2 file."""
    return read_records(_iterate_xliff_records(file, options), file, options)


def _iterate_xliff_records(file: CorpusFile, options: ReadOptions) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each segment's line number, and a record of its two texts, keyed by language, and its status."""
    original_data: dict[str, str] = {}  # The text of placeholders, by id. It precedes the segments that refer to it.
    for element in _iterate_elements(file, "trans-unit", "segment", "data", "tag"):
        if get_local_name(element) == "data":  # XLIFF 2
            original_data[element.get("id")] = element.text or ""
        elif get_local_name(element) == "tag":  # Trados
            original_data[element.get("id")] = element.findtext("{*}ph", "")
        else:
            source_label, target_label = _get_language_labels(element)
            for segment_id, source, target in _split_segments(element, options):
                renderer = InlineCodeRenderer(file, original_data, keep_placeholders=not options.legacy_text)
                record = {
                    source_label: renderer.render(source),
                    target_label: renderer.render(target),
                    "status": get_xliff_status(element, segment_id),
                }
                yield element.sourceline, record


def _get_language_labels(unit: Any) -> tuple[str, str]:
    """Return the source and target language codes that `unit` inherits, or else "source" and "target"."""
    attributes = {}
    for ancestor in unit.iterancestors():
        attributes.update(ancestor.items())
    source_label = attributes.get("source-language") or attributes.get("srcLang") or "source"
    target_label = attributes.get("target-language") or attributes.get("trgLang") or "target"
    if source_label == target_label:  # Some tools copy the source language into the target's attribute.
        return "source", "target"
    return source_label, target_label


def _split_segments(unit: Any, options: ReadOptions) -> list[tuple[str | None, Any, Any]]:
    """Return the id, source element and target element of each segment that XLIFF 1.2 marks in `unit`.

    A unit that is not segmented on both sides is one segment, with the id None.
    """
    source_markers = unit.findall("{*}seg-source//{*}mrk[@mtype='seg']")
    target_markers = {marker.get("mid"): marker for marker in unit.iterfind("{*}target//{*}mrk[@mtype='seg']")}
    if options.legacy_text or not source_markers or not target_markers:
        return [(None, unit.find("{*}source"), unit.find("{*}target"))]
    return [(marker.get("mid"), marker, target_markers.get(marker.get("mid"))) for marker in source_markers]


def _iterate_elements(file: CorpusFile, *local_names: str) -> Iterator[Any]:
    """Yield each complete element with one of `local_names`, then delete it, so that memory use is bounded."""
    from lxml import etree

    parser = etree.XMLPullParser(
        events=("start", "end"),
        tag=[f"{{*}}{name}" for name in local_names],
        resolve_entities=False,
        remove_comments=True,
    )
    depth = 0  # Of nested matches. Only the outermost is yielded.
    buffered_length = 0
    try:
        for chunk in file.read_text_chunks():
            parser.feed(chunk)
            buffered_length += len(chunk)
            for event, element in parser.read_events():
                depth += 1 if event == "start" else -1
                if depth == 0:
                    yield element
                    _delete_parsed_content(element)
                if depth == 0 or (depth == 1 and event == "start"):
                    buffered_length = 0
            max_length = MAX_LINE_LENGTH if depth else MAX_CHARACTERS_BETWEEN_UNITS
            if buffered_length > max_length:
                content = "a unit" if depth else "the content outside its units"
                raise InputError(f"{file}: {content} exceeds the limit of {max_length:,} characters")
        parser.close()
    except etree.XMLSyntaxError as error:
        raise InputError(f"{file}: not well-formed XML: {escape_unprintable(error)}") from None


def _delete_parsed_content(element: Any) -> None:
    """Clear `element`, and delete everything before it except its ancestors."""
    element.clear()
    for node in (element, *element.iterancestors()):
        while node.getprevious() is not None and node.getparent() is not None:
            del node.getparent()[0]
