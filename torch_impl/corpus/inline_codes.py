"""The inline codes of TMX and XLIFF segments: placeholders become text, and formatting is removed."""

import html
import re
from collections.abc import Mapping
from typing import Any

from reference.errors import InputError
from torch_impl.corpus.files import CorpusFile

MAX_PLACEHOLDER_LENGTH = 60  # A longer native code is the original document's markup, such as an image.
_FORMATTING_CODES = {"bpt", "ept", "it", "ut"}
_PLACEHOLDER_CODES = {"ph", "x"}
_EQUIVALENT_TEXT_ATTRIBUTES = ("equiv-text", "disp", "equiv")
_WHITESPACE_TYPES = {"lb", "pb", "cb", "x-tab", "xlf:lb", "xlf:pb"}  # Line, page and column breaks, and tabs.
_MEMOQ_VALUE = re.compile(r'<mq:\w+ [^<>]*?\bval="([^"]*)"')


def get_local_name(element: Any) -> str:
    """Return the tag of `element` without its namespace."""
    return element.tag.rpartition("}")[2]


def get_local_attributes(element: Any) -> dict[str, str]:
    """Return the attributes of `element` by their names without a namespace."""
    return {name.rpartition("}")[2]: value for name, value in element.items()}


class InlineCodeRenderer:
    """Converts the two sides of one segment to text. Placeholders without text get the same number on both sides."""

    def __init__(
        self, file: CorpusFile, original_data: Mapping[str, str] | None = None, *, keep_placeholders: bool
    ) -> None:
        self.file = file
        self.original_data = original_data or {}
        self.keep_placeholders = keep_placeholders
        self.numbers_by_id: dict[str | int, int] = {}
        self.anonymous_count = 0  # Of the placeholders on the current side that have no id, and so match by position.

    def render(self, element: Any) -> str:
        """Return the text of `element`, which is one side of the segment, or None if that side is missing."""
        self.anonymous_count = 0
        return "" if element is None else self._render_node(element)

    def _render_node(self, node: Any) -> str:
        if not isinstance(node.tag, str):  # An entity reference or a processing instruction.
            if str(node).startswith("&"):
                raise InputError(
                    f"{self.file}: uses the XML entity {str(node)[:30]!r}. Only the five predefined entities are read"
                )
            return ""
        local_name = get_local_name(node)
        if local_name in _FORMATTING_CODES:
            return ""
        if local_name in _PLACEHOLDER_CODES:
            return self._render_placeholder(node) if self.keep_placeholders else ""
        if self.keep_placeholders and _is_tracked_deletion(node):
            return ""
        return (node.text or "") + "".join(self._render_node(child) + (child.tail or "") for child in node)

    def _render_placeholder(self, element: Any) -> str:
        """Return the placeholder's native code, such as `%d`, or else `{1}`, `{2}` and so on."""
        if not _WHITESPACE_TYPES.isdisjoint(map(element.get, ("ctype", "type", "subType"))):
            return " "
        native_code = self._get_native_code(element)
        has_subflow = len(element) > 0  # The text of a footnote or an attribute, which is not part of the sentence.
        if native_code and len(native_code) <= MAX_PLACEHOLDER_LENGTH and not has_subflow:
            return native_code
        placeholder_id = element.get("x") or element.get("id")
        if placeholder_id is None:
            placeholder_id = self.anonymous_count
            self.anonymous_count += 1
        number = self.numbers_by_id.setdefault(placeholder_id, len(self.numbers_by_id) + 1)
        return f"{{{number}}}"

    def _get_native_code(self, element: Any) -> str:
        """Return the text that the placeholder `element` stands for in the original document, if the file has it."""
        if element.text:
            memoq_match = _MEMOQ_VALUE.match(element.text)
            return html.unescape(memoq_match[1]) if memoq_match else element.text
        # XLIFF 2 refers to its original data by `dataRef`, and Trados by the `id` of an `x` element.
        data_id = element.get("id") if get_local_name(element) == "x" else element.get("dataRef")
        candidates = [self.original_data.get(data_id), *map(element.get, _EQUIVALENT_TEXT_ATTRIBUTES)]
        return next(filter(None, candidates), "")


def _is_tracked_deletion(element: Any) -> bool:
    """Return whether `element` marks text that a reviewer deleted in Trados or memoQ."""
    return element.get("mtype") == "x-sdl-deleted" or get_local_attributes(element).get("tctype") == "del"
