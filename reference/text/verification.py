"""The model's input for a sentence, and the verification of each hypothesis against the sentence's spans."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import NamedTuple

from reference.text.amounts import Amount, find_amounts
from reference.text.consistency import compare_amounts, find_implied_values
from reference.text.languages import HAN_SCRIPT_LANGUAGES, get_base_code
from reference.text.omissions import SPAN_MARKER, Omission, find_omission, is_incomplete, is_omitted, is_word_corrupted
from reference.text.patterns import compile_lazily
from reference.text.placeholders import format_placeholder
from reference.text.punctuation import needs_space_between, pair_quotation_marks, strip_final_punctuation
from reference.text.spans import Constraint, Form, Sentence, Span
from reference.text.units import PERCENT

EMPTY_WARNING = "the model gave no translation of {!r}, so it is copied"
INCOMPLETE_WARNING = "part of {!r} seems to be missing from its translation"
UNEXPECTED_NUMBER_WARNING = "the translation has {}, which the source does not"
UNEXPECTED_SYNTAX_WARNING = "the model added {!r}, which is left out"

# What is not prose in a hypothesis: an unknown placeholder, or a symbol with the name that it introduces.
_SYNTAX = compile_lazily(
    r"""(?<![A-Za-z0-9])X[0-9]+
      | (?!(?<=[0-9])\ ?%(?![A-Za-z])|[$£¥￥€]\ ?[0-9]|(?<=\w)[/~～〜+](?=\w))
        (?:[<{\\%&$]/?[A-Za-z0-9]*+[>};]?|[^\w\s\0.,;:!?'"()\-。、，．！？：；「」『』（）《》“”‘’«»„¿¡…‥—–―·•・°℃％€×≤≥▸™®©\u0300-\u0eff]|_)""",
    re.VERBOSE,
)
_SPACED_DATE = compile_lazily("([0-9]+) ?月 ?([0-9]+) ?[日号]")
_CONTENT_WORD = compile_lazily(r"[^\W\0-\u309f]|[^\W\d]{5}")  # more than the particles and です around a span
_QUOTED_SENTENCE_END = compile_lazily('[。！？][”」"]$')
_DIGIT = compile_lazily("[0-9]")
# Spans with these constraints are found in a hypothesis and replaced. The others are only checked.
_LOCATED_CONSTRAINTS = (Constraint.IN_ORDER, Constraint.ONCE, Constraint.AT_LEAST_ONCE)
_PADDING = "\1"  # fills the rest of a located span, so that the indices of the others do not change


class VerificationResult(NamedTuple):
    text: str  # the hypothesis with its spans restored
    lost: frozenset[int] = frozenset()  # the indices, in the sentence, of the spans whose constraint it violates
    warnings: tuple[str, ...] = ()
    omission: Omission | None = None


def to_outline(sentence: Sentence) -> str:
    """Return the text of `sentence`, with SPAN_MARKER for each span."""
    return "".join(part if isinstance(part, str) else SPAN_MARKER for part in sentence)


class MaskedSource:
    """A sentence as the model reads it. `form_indices` maps a span's index to one into its `forms`, by default 0."""

    def __init__(self, sentence: Sentence, langs: tuple[str, str], form_indices: Mapping[int, int]) -> None:
        self.sentence = sentence
        self.langs = langs
        self.spans = {index: part for index, part in enumerate(sentence) if isinstance(part, Span)}
        self.source = "".join(part if isinstance(part, str) else part.source or part.full_text for part in sentence)
        self.forms = {index: span.forms[form_indices.get(index, 0)] for index, span in self.spans.items()}
        self.placeholders = self._assign_placeholders() if self.spans else {}
        self.text = self._format_input() if self.placeholders else self.source

    def _assign_placeholders(self) -> dict[int, str]:
        """Return a distinct placeholder, which the sentence does not contain, for each span that needs one."""
        reserved = self.source + "".join(span.text for span in self.spans.values())
        candidates = {
            Form.NOUN: map(format_placeholder, count()),
            Form.NUMBER: map(str, count(42)),
            Form.DATE: (f"{(10 + index) % 12 + 1}月{23 + index // 12}日" for index in count()),
        }
        candidates[Form.QUANTITY] = candidates[Form.NUMBER]
        placeholders = {}
        for index, form in self.forms.items():
            if form is not Form.SOURCE:
                placeholders[index] = next(candidate for candidate in candidates[form] if candidate not in reserved)
        return placeholders

    def _format_input(self) -> str:
        text = ""
        for index, part in enumerate(self.sentence):
            segment = part if isinstance(part, str) else self.placeholders.get(index, part.source)
            if isinstance(part, Span) and part.amount and self.forms[index] is Form.QUANTITY:
                segment = _add_common_unit(segment, part.amount)
            is_at_placeholder = index in self.placeholders or index - 1 in self.placeholders
            if is_at_placeholder and needs_space_between(text, segment, self.langs[0]):
                text += " "
            text += segment
        return text

    def verify(self, hypothesis: str) -> VerificationResult:
        """Restore the spans in `hypothesis`, and report what it lost or added."""
        outline, order, lost = self._locate_spans(hypothesis) if self.spans else (hypothesis, [], set())
        outline, warnings = self._remove_unexpected_syntax(outline)
        outline = pair_quotation_marks(outline, self.text, self.langs[1])
        if self.text[-1].isalnum():
            outline = strip_final_punctuation(outline)
        source_outline = to_outline(self.sentence)
        if not any(map(str.isalnum, outline)) and (not order or _CONTENT_WORD.search(source_outline)):
            return VerificationResult(self.source, frozenset(self.spans), (EMPTY_WARNING.format(self.source),))

        segments = outline.split(SPAN_MARKER)
        spans = [self.spans[index] for index in order]
        if spans and _QUOTED_SENTENCE_END.search(spans[-1].full_text):
            segments[-1] = segments[-1].removeprefix("。")
        if _DIGIT.search(outline) or any(span.amount for span in self.spans.values()):
            lost_amounts, unbounded, unexpected = self._compare_amounts(segments, spans)
            # A placeholder's span gets the word for its bound, its `opening`, only if the model omitted the bound.
            lost |= lost_amounts | (unbounded - self.placeholders.keys())
            for position, index in enumerate(order):
                if spans[position].amount and index not in unbounded:
                    spans[position] = spans[position]._replace(opening="")
            warnings += map(UNEXPECTED_NUMBER_WARNING.format, unexpected)
        text = join_parts(_interleave(segments, spans), self.langs[1]) if spans else outline
        lost |= {
            index for index in self.spans.keys() - self.placeholders if self._is_word_lost(self.spans[index], text)
        }
        if is_incomplete(self.source, text, self.langs):
            warnings.append(INCOMPLETE_WARNING.format(self.source))
        omission = find_omission(source_outline, outline, self.langs)
        return VerificationResult(text, frozenset(lost), tuple(warnings), omission)

    def _locate_spans(self, hypothesis: str) -> tuple[str, list[int], set[int]]:
        """Return the outline of `hypothesis`, the indices of its spans in its order, and those of the lost spans."""
        hypothesis = self._standardize_placeholders(hypothesis)
        indices_by_needle: dict[str, list[int]] = defaultdict(list)
        for index, span in self.spans.items():
            if index in self.placeholders:
                indices_by_needle[self.placeholders[index]].append(index)
            elif span.constraint in _LOCATED_CONSTRAINTS:
                indices_by_needle[span.text].append(index)

        indices_by_start: dict[int, int] = {}
        lost: set[int] = set()
        for needle in sorted(indices_by_needle, key=len, reverse=True):
            indices = indices_by_needle[needle]
            starts = list(_find_occurrences(needle, hypothesis))
            may_repeat = (
                indices[0] not in self.placeholders and self.spans[indices[0]].constraint is Constraint.AT_LEAST_ONCE
            )
            if len(starts) < len(indices) or (len(starts) > len(indices) and not may_repeat):
                lost.update(indices)
            for position, start in enumerate(starts):
                indices_by_start[start] = indices[min(position, len(indices) - 1)]
                marker = SPAN_MARKER.ljust(len(needle), _PADDING)
                hypothesis = hypothesis[:start] + marker + hypothesis[start + len(needle) :]

        order = [indices_by_start[start] for start in sorted(indices_by_start)]
        ordered = [index for index in order if self.spans[index].constraint is Constraint.IN_ORDER]
        if ordered != sorted(ordered):
            lost.update(ordered)
        return hypothesis.replace(_PADDING, ""), order, lost

    def _standardize_placeholders(self, hypothesis: str) -> str:
        """Remove the spaces in date placeholders, and the translated units of quantity placeholders."""
        if Form.DATE in self.forms.values():
            hypothesis = _SPACED_DATE.sub(r"\1月\2日", hypothesis)
        if numbers := {self.placeholders[index] for index, form in self.forms.items() if form is Form.QUANTITY}:
            for amount in reversed(find_amounts(hypothesis, self.langs[1])):
                if amount.numeral.text in numbers:
                    replacement = amount.numeral.text if amount.unit else ""  # without its unit, it counts as lost
                    hypothesis = hypothesis[: amount.start] + replacement + hypothesis[amount.end :]
        return hypothesis

    def _is_word_lost(self, span: Span, translation: str) -> bool:
        """Return whether `span` is a word that the model read and that `translation` does not keep."""
        if span.constraint not in (Constraint.ANY_OCCURRENCE, Constraint.COPIED_OR_TRANSLATED):
            return False
        for word in (span.text, *span.synonyms):
            if list(_find_occurrences(word.lower(), translation.lower())):
                return False
        if span.constraint is Constraint.ANY_OCCURRENCE:
            return True
        return is_word_corrupted(span.text, self.source, translation) or is_omitted(span.text, self.source, translation)

    def _remove_unexpected_syntax(self, outline: str) -> tuple[str, list[str]]:
        """Remove the syntax that the model added: one `%s` too many would crash the program that prints the line."""
        warnings = []
        unlocated = [span.source for span in self.spans.values() if span.constraint not in _LOCATED_CONSTRAINTS]
        prose = to_outline(self.sentence) + " ".join(unlocated)

        def remove_unless_in_source(match: re.Match[str]) -> str:
            if match[0] in prose:
                return match[0]
            warnings.append(UNEXPECTED_SYNTAX_WARNING.format(match[0]))
            return ""

        while (cleaned := _SYNTAX.sub(remove_unless_in_source, outline)) != outline:
            outline = cleaned
        return outline, warnings

    def _compare_amounts(self, segments: list[str], spans: list[Span]) -> tuple[set[int], set[int], list[str]]:
        """Return the indices of the lost amounts and of those without their bound, and the unexpected numbers."""
        amounts = {index: span.amount for index, span in self.spans.items() if span.amount}
        translation = "".join(_interleave(segments, [span.text if span.amount else SPAN_MARKER for span in spans]))
        comparison = compare_amounts(list(amounts.values()), translation, self.langs)
        source_amounts = []
        if comparison.unexpected or comparison.repeated:  # they may be numerals of the source that are not spans
            source_amounts = find_amounts(self.source, self.langs[0])
            uncertain = [amount for amount in source_amounts if not amount.is_certain]
            comparison = compare_amounts([*amounts.values(), *uncertain], translation, self.langs)
        lost = {index for index, amount in amounts.items() if amount in comparison.missing + comparison.repeated}
        unbounded = {index for index, amount in amounts.items() if amount in comparison.unbounded}
        # Other source languages have number words that are not parsed, so digits in their translations may be right.
        if not comparison.unexpected or get_base_code(self.langs[0]) not in HAN_SCRIPT_LANGUAGES:
            return lost, unbounded, []
        source_values = {amount.value for amount in source_amounts}
        allowed_values = source_values | find_implied_values(self.source) | {0, 1}
        unexpected = [amount for amount in comparison.unexpected if amount.value not in allowed_values]
        return lost, unbounded, [amount.text for amount in unexpected if amount.numeral.has_digits]


def _add_common_unit(number: str, amount: Amount) -> str:
    """Return `number` with a unit that the model knows, of the same kind as the unit of `amount`."""
    if PERCENT in amount.units:
        return f"{number}%"
    return f"${number}" if all(map(str.isupper, amount.units)) else f"{number}kg"


def join_parts(parts: Iterable[str | Span], language: str) -> str:
    """Concatenate text and spans, with a space where two words would merge, and none between Han characters."""
    text = ""
    previous = Span("")
    for part in parts:
        span = part if isinstance(part, Span) else Span(part)
        segment = span.full_text
        if not segment:
            continue
        # A model puts spaces around a placeholder, as around a Latin word, even if the span turns out to be Chinese.
        left = previous.text.rstrip()[-1:] or text.rstrip()[-1:]
        right = span.text.lstrip()[:1]
        if get_base_code(language) in HAN_SCRIPT_LANGUAGES and not left.isascii() and not right.isascii():
            text = text.rstrip(" ")
            segment = segment.lstrip(" ")
        if needs_space_between(text, segment, language) or (previous.is_address and segment[0].isalnum()):
            text += " "
        text += segment
        previous = span
    return text


def _interleave[T](segments: list[str], separators: Sequence[T]) -> Iterator[str | T]:
    yield segments[0]
    for separator, segment in zip(separators, segments[1:], strict=True):
        yield separator
        yield segment


def _find_occurrences(needle: str, text: str) -> Iterator[int]:
    """Yield the start index of each occurrence of `needle` as a whole word: X1 does not occur in X12."""
    start = text.find(needle) if needle else -1
    while start >= 0:
        end = start + len(needle)
        is_joined_left = needs_space_between(text[start - 1 : start], needle, "ja")
        is_joined_right = needs_space_between(needle, text[end : end + 1], "ja")
        if not is_joined_left and not is_joined_right:
            yield start
        start = text.find(needle, end)
