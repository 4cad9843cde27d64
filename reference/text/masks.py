"""Masks: single characters that replace the protected parts of a line while it is parsed.

Masks are code points from Unicode's unassigned planes 4 to 13. Each role has its own range, which is written for use
in a regular expression's character class.
"""

from collections import Counter

from reference.errors import require
from reference.text.patterns import compile_lazily
from reference.text.spans import Constraint, Span

_FIRST_MASK = 0x40000
_MASKS_PER_ROLE = 0x1A000


def _format_range(role_index: int) -> str:
    first = _FIRST_MASK + role_index * _MASKS_PER_ROLE
    return f"{chr(first)}-{chr(first + _MASKS_PER_ROLE - 1)}"


NOUN = _format_range(0)  # a span inside a sentence
OPAQUE = _format_range(1)  # recognized syntax, whose role syntax.py decides from its context
CONNECTOR = _format_range(2)  # a symbol between two nouns, such as the slash in 入力/出力
OPENING = _format_range(3)
CLOSING = _format_range(4)
BOUNDARY = _format_range(5)  # syntax that ends a sentence, and is copied at its position
MASK = f"{NOUN[0]}-{BOUNDARY[-1]}"
ANY_MASK = compile_lazily(f"([{MASK}])")


def has_role(character: str, role: str) -> bool:
    return role[0] <= character <= role[-1]


def is_delimiter(character: str) -> bool:
    """Return whether `character` is an opening, closing or boundary mask."""
    return OPENING[0] <= character <= BOUNDARY[-1]


class MaskTable:
    """The masks of one line, with the source text and the span of each."""

    def __init__(self) -> None:
        self.spans: dict[str, Span] = {}
        self.pair_names: dict[str, str] = {}  # an opening mask pairs with a closing mask of the same name
        self._sources: dict[int, str] = {}  # in the format of `str.translate`
        self._masks: dict[tuple[str, str, str, Span], str] = {}
        self._mask_counts = Counter[str]()

    def add(self, role: str, source: str, span: Span | None = None, pair_name: str = "") -> str:
        """Return a mask in the range `role` for `source`. By default, its span is copied exactly and in order."""
        span = span or Span(source)
        key = (role, source, pair_name, span)
        if key not in self._masks:
            require(
                self._mask_counts[role] < _MASKS_PER_ROLE,
                f"a line has over {_MASKS_PER_ROLE:,} different tags or symbols: split it into shorter lines",
            )
            mask = chr(ord(role[0]) + self._mask_counts[role])
            self._mask_counts[role] += 1
            self._masks[key] = mask
            self._sources[ord(mask)] = source
            self.spans[mask] = span
            self.pair_names[mask] = pair_name
        return self._masks[key]

    def unmask(self, masked: str) -> str:
        return masked.translate(self._sources) if self._sources else masked

    def get_constraint(self, masked: str) -> Constraint:
        """Return the constraint of a span that encloses `masked`: it may move only if all the masks inside may."""
        if any(self.spans[mask].constraint is Constraint.IN_ORDER for mask in ANY_MASK.findall(masked)):
            return Constraint.IN_ORDER
        return Constraint.ONCE
