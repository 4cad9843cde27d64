"""Splitting a sentence that the model cannot translate whole without losing something."""

import re
from collections.abc import Collection, Iterable
from itertools import groupby, pairwise

from reference.text.languages import has_words
from reference.text.omissions import Omission
from reference.text.patterns import compile_lazily
from reference.text.punctuation import BRACKETS, localize_punctuation
from reference.text.spans import Constraint, Sentence, Span
from reference.text.verification import to_outline

_COMMA_OR_BRACKET = compile_lazily(f"([、，；]|[,;] )|[{''.join(BRACKETS)}{''.join(BRACKETS.values())}]")
_PHRASE_BOUNDARY = compile_lazily("(?<=[ぁ-ゖ])(?=[^ぁ-ゖ。、！？」』）)])|(?<=[、，,;:：] )|(?<=[、，：])")
# A case particle has no meaning without its noun, so it is removed from the start of a segment.
_LEADING_PUNCTUATION = compile_lazily(r"(?:を|[がは](?![ぁ-ゖ]))?([\s、，,。:：;；]*)")


def is_translatable(sentence: Sentence, language: str) -> bool:
    """Return whether `sentence` has words of `language` outside its spans."""
    return any(isinstance(part, str) and has_words(part, language) for part in sentence)


def split_at_comma(sentence: Sentence, language: str) -> tuple[Sentence, Sentence] | None:
    """Split `sentence` at the comma nearest its middle and outside brackets. Return None if there is no such comma."""
    outline = to_outline(sentence)
    commas = []
    depth = 0
    for match in _COMMA_OR_BRACKET.finditer(outline):
        if match[1]:
            sides = (outline[: match.start()], outline[match.end() :])
            if depth == 0 and all(has_words(side, language) for side in sides):
                commas.append(match)
        elif match[0] != '"':
            depth = depth + 1 if match[0] in BRACKETS else max(0, depth - 1)
    if not commas:
        return None
    middle_comma = min(commas, key=lambda comma: abs(2 * comma.end() - len(outline)))
    first, _, second = _split_at(sentence, middle_comma.span())
    return first, second


def split_at_spans(sentence: Sentence, lost: Collection[int]) -> list[Sentence]:
    """Split `sentence` into two or more segments, at the spans whose indices are `lost`.

    A lost span starts a segment, with its phrase if possible. After repeated splits, it is a segment by itself.
    """
    outline = to_outline(sentence)
    positions = [len(to_outline(sentence[:index])) for index in lost]
    boundaries = [0, *(match.start() for match in _PHRASE_BOUNDARY.finditer(outline)), len(outline)]
    phrase_starts = {max(boundary for boundary in boundaries if boundary <= position) for position in positions}
    phrase_ends = {min(boundary for boundary in boundaries if boundary > position) for position in positions}
    span_ends = {position + 1 for position in positions}
    for candidates in (phrase_starts, phrase_ends, set(positions), span_ends):
        if interior := candidates - {0, len(outline)}:
            return _split_at(sentence, sorted(interior))
    raise AssertionError(f"a translatable sentence has text outside its spans, but {sentence!r} does not")


def wrap_omission_in_span(sentence: Sentence, omission: Omission, language: str) -> Sentence:
    """Replace the range of `omission` with a span whose items, or whose content, are translated separately."""
    before, omitted, after = _split_at(sentence, [omission.start, omission.end])
    outline = to_outline(omitted)
    is_ordered = any(isinstance(part, Span) and part.constraint is Constraint.IN_ORDER for part in omitted)
    span = Span("", Constraint.IN_ORDER if is_ordered else Constraint.ONCE)
    if omission.list_separator:
        positions = [index for match in re.finditer(omission.list_separator, outline) for index in match.span()]
        separator = "、" if localize_punctuation("。", language) == "。" else ", "
        parts = _split_at(omitted, positions)
        span = span._replace(inner=tuple(separator if index % 2 else part for index, part in enumerate(parts)))
    else:
        _, content, _ = _split_at(omitted, [1, len(outline) - 1])
        opening = localize_punctuation(outline[0], language)
        closing = localize_punctuation(outline[-1], language)
        span = span._replace(opening=opening, closing=closing, inner=(content,))
    return (*before, span, *after)


def strip_punctuation(segment: Sentence) -> tuple[str, Sentence, str]:
    """Return the punctuation at the start of `segment`, the rest of it, and the punctuation at its end."""
    parts = list(segment)
    leading = trailing = ""
    if isinstance(parts[0], str) and (match := _LEADING_PUNCTUATION.match(parts[0])):
        leading = match[1]
        parts[0] = parts[0][match.end() :]
    if isinstance(last := parts[-1], str):
        stripped = last.rstrip(" 、，,;:：")
        trailing = last[len(stripped) :]
        parts[-1] = stripped
    return leading, tuple(part for part in parts if part), trailing


def _split_at(sentence: Sentence, positions: Iterable[int]) -> list[Sentence]:
    """Split `sentence` at `positions`, which are indices into its outline."""
    elements: list[str | Span] = []
    for part in sentence:
        elements += [part] if isinstance(part, Span) else part
    return [_join_characters(elements[start:end]) for start, end in pairwise([0, *positions, len(elements)])]


def _join_characters(elements: list[str | Span]) -> Sentence:
    parts: list[str | Span] = []
    for is_span, group in groupby(elements, lambda element: isinstance(element, Span)):
        if is_span:
            parts.extend(group)
        else:
            parts.append("".join(map(str, group)))
    return tuple(parts)
