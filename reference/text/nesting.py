"""Tracking the brackets and quotation marks of a line's syntax, whatever language that syntax is from."""

import unicodedata
from typing import NamedTuple

from reference.text.masks import OPAQUE, MaskTable, has_role

_CLOSERS = {
    "(": ")",
    "[": "]",
    "{": "}",
    "<": ">",
    "［": "］",
    "｛": "｝",
    "＜": "＞",
    '"': '"',
    "'": "'",
    '\\"': '\\"',
    "\\'": "\\'",
}
_MAX_UNCLOSED_BRACKETS = 8  # that a closing bracket may skip to reach its partner


class RunBrackets(NamedTuple):
    """The brackets and quotation marks of one run of syntax."""

    unmatched: list[int]  # the indices of those whose partner is outside the run
    enclosed: set[int]  # the indices of all characters in or between two that match
    depth_before: int
    depth_after: int


class NestingTracker:
    def __init__(self, masks: MaskTable) -> None:
        self._masks = masks
        self._expected_closing_brackets: list[str] = []

    def is_closed_by(self, text: str) -> bool:
        """Return whether `text` contains the character that closes the innermost open bracket."""
        return bool(self._expected_closing_brackets) and self._expected_closing_brackets[-1] in text

    def match_brackets(self, run: str) -> RunBrackets:
        """Match the brackets of the line's next `run` with each other, and with those that earlier runs left open."""
        depth_before = len(self._expected_closing_brackets)
        open_indices: list[int] = []  # of the brackets at the top of `_expected_closing_brackets` that `run` opened
        unmatched: list[int] = []
        enclosed_ranges: list[tuple[int, int]] = []
        for index, mark, following in self._list_marks(run):
            if mark in self._expected_closing_brackets[-_MAX_UNCLOSED_BRACKETS:]:
                while self._expected_closing_brackets.pop() != mark:
                    del open_indices[-1:]
                if open_indices:
                    enclosed_ranges.append((open_indices.pop(), index))
                else:
                    unmatched.append(index)
            elif closing_bracket := _get_closing_bracket(mark, following):
                self._expected_closing_brackets.append(closing_bracket)
                open_indices.append(index)
        return RunBrackets(
            unmatched=unmatched + open_indices,
            enclosed=_merge_ranges(enclosed_ranges),
            depth_before=depth_before,
            depth_after=len(self._expected_closing_brackets),
        )

    def _list_marks(self, run: str) -> list[tuple[int, str, str]]:
        """Return each character of `run` that may be a bracket, with its index and the next character.

        Opaque masks are expanded. An escaped quote includes its backslash, and an apostrophe in a word is omitted.
        """
        text = " "
        indices = []
        for index, character in enumerate(run):
            source = self._masks.unmask(character) if has_role(character, OPAQUE) else character
            text += source
            indices += [index] * len(source)
        text += "\0"
        marks = []
        for position, index in enumerate(indices):
            previous = text[position]
            character = text[position + 1]
            following = text[position + 2]
            if character in "\"'" and previous == "\\":
                marks.append((index, previous + character, following))
            elif character != "'" or not (previous.isalnum() and following.isalnum()):
                marks.append((index, character, following))
        return marks


def _get_closing_bracket(mark: str, following: str) -> str:
    """Return the text that closes `mark`, or "" if it opens nothing."""
    if mark == "<" and following in " =":  # a comparison
        return ""
    if mark in _CLOSERS:
        return _CLOSERS[mark]
    return chr(ord(mark) + 1) if unicodedata.category(mark) == "Ps" else ""


def _merge_ranges(ranges: list[tuple[int, int]]) -> set[int]:
    """Return the indices in the inclusive `ranges`, in linear time although they may be nested."""
    indices: set[int] = set()
    next_index = 0
    for first, last in sorted(ranges):
        indices.update(range(max(first, next_index), last + 1))
        next_index = max(next_index, last + 1)
    return indices
