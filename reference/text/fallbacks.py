"""Translating one line: search, verify, and fall back until nothing is lost.

Each step is a generator that yields its search requests, and resumes when their results are available. The logic for
one line is therefore sequential, while the searches of all lines run in a few large batches.
"""

import heapq
from collections.abc import Generator, Iterable, Sequence
from typing import Any, NamedTuple

from reference.config import SearchConfig
from reference.text.omissions import Omission
from reference.text.punctuation import get_sentence_separator, localize_punctuation, strip_final_punctuation
from reference.text.spans import SENTENCE_GAP, Layout, Sentence, Span
from reference.text.splitting import (
    is_translatable,
    split_at_comma,
    split_at_spans,
    strip_punctuation,
    wrap_omission_in_span,
)
from reference.text.translation import (
    BEAM_FALLBACK,
    CLAUSE_FALLBACK,
    LENGTH_LIMIT_WARNING,
    PLACEHOLDER_FALLBACK,
    SEGMENT_FALLBACK,
    Translation,
)
from reference.text.units import is_ambiguous
from reference.text.verification import MaskedSource, join_parts

SEGMENT_WARNING = "{!r} was translated in separate segments, to keep {}: check the wording"
AMBIGUOUS_UNIT_WARNING = "the unit of {!r} may be {}, and the sentence does not say which: check the translation"
MAX_WARNINGS_PER_LINE = 20


class SearchRequest(NamedTuple):
    text: str
    n_best: int


type Task[T] = Generator[list[SearchRequest], None, T]


class _Attempt(NamedTuple):
    """The result of translating a sentence whole."""

    translations: list[Translation]  # those that pass, or else those that only have warnings
    lost: frozenset[int] = frozenset()  # the indices of the spans that the best hypothesis lost
    omission: Omission | None = None


def gather[T](tasks: Sequence[Task[T]]) -> Task[list[T]]:
    """Run `tasks` concurrently, and yield their requests together. Return their results, in order."""
    results: list[Any] = [None] * len(tasks)
    pending = list(enumerate(tasks))
    while pending:
        requests: list[SearchRequest] = []
        still_pending = []
        for index, task in pending:
            try:
                requests += next(task)
                still_pending.append((index, task))
            except StopIteration as stop:
                results[index] = stop.value
        pending = still_pending
        if requests:
            yield requests
    return results


class LineTranslator:
    """The caller that runs the tasks stores the hypotheses for each yielded request in `hypotheses`."""

    def __init__(self, langs: tuple[str, str], search: SearchConfig) -> None:
        self.langs = langs
        self.search = search
        self.hypotheses: dict[SearchRequest, list[Translation]] = {}

    def translate_layout(self, layout: Layout) -> Task[list[Translation]]:
        """Return the n best translations of `layout`, best first."""
        sentences = [part for part in layout if isinstance(part, tuple)]
        candidates = yield from gather([self._translate_sentence(sentence) for sentence in sentences])
        combinations = _select_best_combinations(candidates, self.search.n_best)
        return [self._assemble_line(layout, combination) for combination in combinations]

    def _assemble_line(self, layout: Layout, translations: Sequence[Translation]) -> Translation:
        remaining = iter(translations)
        output: list[str] = []
        has_gap = is_single_quoted = False
        for part in layout:
            if part is SENTENCE_GAP:
                has_gap = bool(output)
                continue
            if isinstance(part, str):
                text = part
                is_single_quoted = part.endswith("'")
            else:
                text = next(remaining).text
                if is_single_quoted and not any(
                    isinstance(span, Span) and (span.inner or "'" in span.full_text) for span in part
                ):
                    text = text.replace("'", "’")  # an apostrophe would end the string literal
            if text and has_gap:
                output.append(get_sentence_separator("".join(output[-2:]), self.langs[1]))
            if text:
                output.append(text)
                has_gap = False
        return _combine("".join(output), translations)

    def _translate_sentence(self, sentence: Sentence) -> Task[list[Translation]]:
        """Translate the nested text of `sentence` first. The sentence must then keep it, like any other span."""
        spans = {index: part for index, part in enumerate(sentence) if isinstance(part, Span)}
        if not spans:
            return (yield from self._translate_with_fallbacks(sentence))
        nested = {index: span for index, span in spans.items() if span.inner}
        results = yield from gather([self.translate_layout(span.inner) for span in nested.values()])
        extras = [translations[0] for translations in results]
        parts = list(sentence)
        for (index, span), translation in zip(nested.items(), extras, strict=True):
            parts[index] = span._replace(text=translation.text, inner=())
        if warnings := _warn_of_ambiguous_units(spans.values()):
            extras.append(Translation("", warnings=warnings))
        translations = yield from self._translate_with_fallbacks(tuple(parts))
        if not extras:
            return translations
        return [_combine(translation.text, [translation, *extras]) for translation in translations]

    def _translate_with_fallbacks(self, sentence: Sentence) -> Task[list[Translation]]:
        if not is_translatable(sentence, self.langs[0]):
            return [Translation(self._copy_sentence(sentence))]
        translations, lost, omission = yield from self._translate_whole(sentence)
        if omission:
            return [(yield from self._translate_omission(sentence, omission))]
        if translations and not (translations[0].warnings and self.search.keep_literals):
            return translations
        if clauses := split_at_comma(sentence, self.langs[0]):
            results = yield from gather([self._translate_with_fallbacks(clause) for clause in clauses])
            first, second = results[0][0], results[1][0]
            if not translations or not (first.warnings or second.warnings):
                text = strip_final_punctuation(first.text) + localize_punctuation("、", self.langs[1]) + second.text
                return [_combine(text, [first, second], CLAUSE_FALLBACK)]
        if translations:
            return translations[:1]
        return [(yield from self._translate_in_segments(sentence, lost))]

    def _copy_sentence(self, sentence: Sentence) -> str:
        parts = [localize_punctuation(part, self.langs[1]) if isinstance(part, str) else part for part in sentence]
        return join_parts(parts, self.langs[1])

    def _translate_whole(self, sentence: Sentence) -> Task[_Attempt]:
        """Try the best hypothesis, then the rest of the beam, then the next form of each span that was lost."""
        form_indices: dict[int, int] = {}
        n_best = self.search.n_best
        with_warnings: list[Translation] = []
        while True:
            source = MaskedSource(sentence, self.langs, form_indices)
            request = SearchRequest(source.text, n_best)
            yield [request]
            if not self.search.keep_literals and not source.spans:
                return _Attempt(self.hypotheses[request])
            attempt = self._verify_hypotheses(source, self.hypotheses[request], is_retry=bool(form_indices))
            passed = [translation for translation in attempt.translations if not translation.warnings]
            if attempt.omission or passed:
                return attempt._replace(translations=passed[: self.search.n_best])
            with_warnings = with_warnings or attempt.translations
            next_indices = {index: form_indices.get(index, 0) + 1 for index in attempt.lost}
            next_indices = {
                index: form for index, form in next_indices.items() if form < len(source.spans[index].forms)
            }
            if n_best < self.search.beam:  # not requested at first, because a search for one hypothesis ends sooner
                n_best = self.search.beam
            elif next_indices:
                form_indices |= next_indices
            else:
                return _Attempt(with_warnings, attempt.lost)

    def _verify_hypotheses(self, source: MaskedSource, hypotheses: list[Translation], *, is_retry: bool) -> _Attempt:
        """Return the `hypotheses` that lose no span, with their spans restored, and the errors of the best one."""
        results = [source.verify(hypothesis.text) for hypothesis in hypotheses]
        translations = []
        for rank, (hypothesis, result) in enumerate(zip(hypotheses, results, strict=True)):
            if result.lost or result.omission:
                continue
            fallbacks: tuple[str, ...] = ()
            if is_retry:
                fallbacks = (PLACEHOLDER_FALLBACK,)
            elif rank > 0:
                fallbacks = (BEAM_FALLBACK,)
            warnings = hypothesis.warnings + result.warnings
            translations.append(hypothesis._replace(text=result.text, warnings=warnings, fallbacks=fallbacks))
        return _Attempt(translations, results[0].lost, results[0].omission)

    def _translate_omission(self, sentence: Sentence, omission: Omission) -> Task[Translation]:
        """Translate the omitted list or parenthesis separately, and the sentence with a placeholder for it."""
        translations = yield from self._translate_sentence(wrap_omission_in_span(sentence, omission, self.langs[1]))
        if not omission.list_separator:
            return _combine(translations[0].text, translations[:1], PLACEHOLDER_FALLBACK)
        # A word without its context is often mistranslated.
        warning = SEGMENT_WARNING.format(MaskedSource(sentence, self.langs, {}).source, "every item of its list")
        return _combine(translations[0].text, [Translation("", warnings=(warning,)), translations[0]], SEGMENT_FALLBACK)

    def _translate_in_segments(self, sentence: Sentence, lost: frozenset[int]) -> Task[Translation]:
        """The last fallback. A span that is a segment by itself is not translated, so it cannot be lost or moved."""
        segments = [strip_punctuation(segment) for segment in split_at_spans(sentence, lost)]
        results = yield from gather([self._translate_with_fallbacks(core) for _, core, _ in segments])
        translations = [candidates[0] for candidates in results]
        parts: list[str | Span] = []
        for (leading, core, trailing), translation in zip(segments, translations, strict=True):
            is_address = bool(core) and isinstance(core[-1], Span) and core[-1].is_address
            parts.append(localize_punctuation(leading, self.langs[1]))
            parts.append(Span(translation.text, is_address=is_address))
            parts.append(localize_punctuation(trailing, self.langs[1]))
        combined = _combine(join_parts(parts, self.langs[1]), translations, SEGMENT_FALLBACK)
        source = MaskedSource(sentence, self.langs, {})
        lost_texts = ", ".join(repr(source.spans[index].full_text) for index in sorted(lost))
        warnings = [SEGMENT_WARNING.format(source.source, lost_texts)]
        if combined.reached_limit:
            warnings.append(LENGTH_LIMIT_WARNING)
        return combined._replace(warnings=tuple(warnings))


def _warn_of_ambiguous_units(spans: Iterable[Span]) -> tuple[str, ...]:
    warnings = []
    for span in spans:
        if span.amount and span.amount.unit and is_ambiguous(span.amount.unit):
            names = [unit.partition("-")[2] or unit for unit in sorted(span.amount.units)]
            warnings.append(AMBIGUOUS_UNIT_WARNING.format(span.amount.text, " or ".join(names)))
    return tuple(warnings)


def _combine(text: str, parts: Iterable[Translation], *fallbacks: str) -> Translation:
    """Return a Translation of `text` with the total score of `parts`, and their distinct warnings and fallbacks."""
    score = 0.0
    reached_limit = False
    warnings: tuple[str, ...] = ()
    for part in parts:
        score += part.score
        reached_limit = reached_limit or part.reached_limit
        if part.warnings or part.fallbacks:
            warnings = tuple(dict.fromkeys(warnings + part.warnings))[:MAX_WARNINGS_PER_LINE]
            fallbacks = tuple(dict.fromkeys(fallbacks + part.fallbacks))
    return Translation(text, score, reached_limit, warnings=warnings, fallbacks=fallbacks)


def _select_best_combinations(candidates: list[list[Translation]], n_best: int) -> list[list[Translation]]:
    """Return the `n_best` highest-scoring ways to choose one of `candidates[i]` for each sentence i."""
    if n_best == 1:
        return [[translations[0] for translations in candidates]]
    # Each combination is a linked list, last sentence first, so that extending one copies nothing.
    scored_lists: list[tuple[float, Any]] = [(0.0, None)]
    for translations in candidates:
        extended = [
            (score + translation.score, (translation, node))
            for score, node in scored_lists
            for translation in translations
        ]
        scored_lists = heapq.nlargest(n_best, extended, key=lambda scored_list: scored_list[0])
    combinations = []
    for _, node in scored_lists:
        combination = []
        while node:
            translation, node = node
            combination.append(translation)
        combinations.append(combination[::-1])
    return combinations
