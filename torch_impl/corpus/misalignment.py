"""Misalignment detection: find a run of rows whose targets are not the translations of their sources.

A sentence and its translation have similar lengths, and share numbers, names, cognates and Han characters. These
features give a similarity score, which approximates a log-likelihood ratio. A CUSUM test then accumulates the evidence
of consecutive rows that the sources are more similar to other rows' targets than to their own.
"""

import math
import random
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import chain, product
from typing import NamedTuple

from reference.text.languages import HAN
from torch_impl.corpus.entry import Entry
from torch_impl.corpus.languages import are_language_codes, compute_weighted_length, is_translation_task

PROBE_SIZE = 50  # Rows that are always scored, out of each block.
CONTEXT_SIZE = 200  # Rows on either side of a suspicious probe that are scored too.
MAX_SHIFT = 10
PROBE_THRESHOLD = -4.0  # The total evidence of an aligned probe of sentences is about -15.
EVIDENCE_THRESHOLD = 14.0  # A log-likelihood ratio: about a million to one.

# The test for scrambled rows compares these two hypotheses about the fraction of rows that are mismatched.
TOLERATED_FRACTION = 0.1
SCRAMBLED_FRACTION = 0.4

_LENGTH_GAP_STD = 0.18  # Of the difference in log length between a sentence and its translation.
_MAX_LENGTH_PENALTY = 4.0  # Some valid translations are much longer or shorter than their source.
_SHARED_TOKEN_WEIGHT = 2.5
_CHANCE_OVERLAP_RATE = 0.005  # The probability that a source token equals a token of an unrelated target.
_MAX_SHIFT_EVIDENCE = 1.5  # Per row, so that a few rows cannot decide.
_SHIFT_PENALTY = 0.3  # Per row, so that the total evidence falls where neither alignment is better.
_MIN_SENTENCE_LENGTH = 36  # The weighted length of both sides together.
_MAX_SCORED_CHARACTERS = 200
_MIN_COOCCURRENCES = 4
_MIN_DICE_COEFFICIENT = 0.3
_MIN_LIFT = 3  # Co-occurrences of two tokens, relative to the number expected by chance.
# A Han character, a number, a mark, or a stem: the first letters of a word in an alphabet, in katakana or in hangul.
_LETTER = "[a-zà-öø-\u0dff\u10a0-\u10ff\u1e00-\u1effァ-ー]"
_TOKEN = re.compile(rf"{HAN.pattern}|\d+|[?!%]|(?<!{_LETTER}){_LETTER}{{3,4}}|(?<![가-힣])[가-힣]{{1,2}}")


class Misalignment(NamedTuple):
    first_entry: Entry
    description: str


class _Run(NamedTuple):
    evidence: float
    start_index: int


class _Features(NamedTuple):
    log_length: float
    tokens: set[str]


def find_misalignment(
    entries: list[Entry], langs: tuple[str, str], *, is_exhaustive: bool = False
) -> Misalignment | None:
    """Return the start of the most evident run of shifted or scrambled rows in `entries`, or None if there is none.

    Scoring every row is too slow for a large corpus. So each stage runs only if the previous one finds evidence: score
    the probe whose lengths correlate least, then the rows around it, then all rows, to locate the start.
    `is_exhaustive` skips to the last stage.
    """
    entries = [entry for entry in entries if entry.source and entry.target and not entry.status]
    if not are_language_codes(langs) or len(entries) < EVIDENCE_THRESHOLD / _MAX_SHIFT_EVIDENCE:
        return None
    if is_exhaustive:
        return _test_alignment(entries, langs)
    probe_start = _find_least_correlated_probe(entries)
    probe = _AlignmentScorer(entries[probe_start : probe_start + PROBE_SIZE])
    if sum(probe.compute_scrambling_evidence(negative_count=6)) < PROBE_THRESHOLD:
        return None
    context = entries[max(0, probe_start - CONTEXT_SIZE) : probe_start + PROBE_SIZE + CONTEXT_SIZE]
    if misalignment := _test_alignment(context, langs):
        return _test_alignment(entries, langs) or misalignment
    return None


def _find_least_correlated_probe(entries: list[Entry]) -> int:
    """Return the start index of the `PROBE_SIZE` rows whose source and target lengths have the lowest correlation."""
    source_lengths = [math.log(len(entry.source)) for entry in entries]
    target_lengths = [math.log(len(entry.target)) for entry in entries]

    def compute_correlation(start: int) -> float:
        rows = slice(start, start + PROBE_SIZE)
        try:
            return statistics.correlation(source_lengths[rows], target_lengths[rows])
        except statistics.StatisticsError:  # One side has a constant length.
            return 0.0

    last_start = max(0, len(entries) - PROBE_SIZE)
    return min([*range(0, last_start, PROBE_SIZE), last_start], key=compute_correlation)


def _test_alignment(entries: list[Entry], langs: tuple[str, str]) -> Misalignment | None:
    scorer = _AlignmentScorer(entries)
    scorer.translate_target_tokens()
    runs_by_shift = {}
    for shift in range(-MAX_SHIFT, MAX_SHIFT + 1):
        if shift:
            runs_by_shift[shift] = _find_strongest_run(scorer.compute_shift_evidence(shift))
    shift, run = max(runs_by_shift.items(), key=lambda item: item[1].evidence)
    if run.evidence > EVIDENCE_THRESHOLD:
        distance = "1 row" if abs(shift) == 1 else f"{abs(shift)} rows"
        direction = "below" if shift > 0 else "above"
        description = f"from about here, each translation is {distance} {direction} its source. Look for a missing line"
        return Misalignment(entries[run.start_index], description)
    if is_translation_task(langs):
        run = _find_strongest_run(scorer.compute_scrambling_evidence(negative_count=30))
        if run.evidence > EVIDENCE_THRESHOLD:
            description = "from about here, many targets match their source no better than other rows' targets do"
            return Misalignment(entries[run.start_index], description)
    return None


def _find_strongest_run(row_evidence: Sequence[float]) -> _Run:
    """Return the run of consecutive rows with the largest total evidence (the CUSUM statistic)."""
    strongest_run = _Run(0.0, 0)
    total = 0.0
    start_index = 0
    for index, evidence in enumerate(row_evidence):
        if total <= 0:
            total = 0.0
            start_index = index
        total += evidence
        if total > strongest_run.evidence:
            strongest_run = _Run(total, start_index)
    return strongest_run


def _extract_features(text: str) -> _Features:
    log_length = math.log(9 + compute_weighted_length(text))  # The offset reduces the variance of short texts.
    return _Features(log_length, set(_TOKEN.findall(text[:_MAX_SCORED_CHARACTERS].lower())))


def _learn_lexicon(source_token_sets: list[set[str]], target_token_sets: list[set[str]]) -> dict[str, str]:
    """Map each target token to the source token with the highest Dice coefficient, if they co-occur often enough."""
    source_counts = Counter(chain.from_iterable(source_token_sets))
    target_counts = Counter(chain.from_iterable(target_token_sets))
    cooccurrence_counts: Counter[tuple[str, str]] = Counter()
    for source_tokens, target_tokens in zip(source_token_sets, target_token_sets, strict=True):
        frequent_source_tokens = [token for token in source_tokens if source_counts[token] >= _MIN_COOCCURRENCES]
        frequent_target_tokens = [token for token in target_tokens if target_counts[token] >= _MIN_COOCCURRENCES]
        cooccurrence_counts.update(product(frequent_source_tokens, frequent_target_tokens))
    candidates = []
    for (source_token, target_token), count in cooccurrence_counts.items():
        if count >= _MIN_COOCCURRENCES:
            dice_coefficient = 2 * count / (source_counts[source_token] + target_counts[target_token])
            lift = count * len(source_token_sets) / (source_counts[source_token] * target_counts[target_token])
            if dice_coefficient >= _MIN_DICE_COEFFICIENT and lift > _MIN_LIFT:
                candidates.append((dice_coefficient, target_token, source_token))
    return {target_token: source_token for _, target_token, source_token in sorted(candidates)}  # The last one stays.


class _AlignmentScorer:
    """Scores any source of `entries` against any target."""

    def __init__(self, entries: list[Entry]) -> None:
        self.row_count = len(entries)
        self.sources = [_extract_features(entry.source) for entry in entries]
        self.targets = [_extract_features(entry.target) for entry in entries]
        row_features = zip(self.sources, self.targets, strict=True)
        self.median_length_gap = statistics.median(
            source.log_length - target.log_length for source, target in row_features
        )
        sample = entries[:: 1 + self.row_count // 10]
        median_length = statistics.median(compute_weighted_length(entry.source + entry.target) for entry in sample)
        self.has_sentences = median_length >= _MIN_SENTENCE_LENGTH

    def translate_target_tokens(self) -> None:
        """Replace target tokens using a lexicon learned from the rows, so that unrelated languages share tokens too."""
        lexicon = _learn_lexicon([side.tokens for side in self.sources], [side.tokens for side in self.targets])
        for index, target in enumerate(self.targets):
            self.targets[index] = target._replace(tokens={lexicon.get(token, token) for token in target.tokens})

    def compute_similarity(self, source_index: int, target_index: int, *, use_length: bool = True) -> float:
        source_length, source_tokens = self.sources[source_index]
        target_length, target_tokens = self.targets[target_index]
        expected_overlap = _CHANCE_OVERLAP_RATE * len(source_tokens) * len(target_tokens)
        similarity = _SHARED_TOKEN_WEIGHT * (len(source_tokens & target_tokens) - expected_overlap)
        if use_length:
            z_score = (source_length - target_length - self.median_length_gap) / _LENGTH_GAP_STD
            similarity -= min(z_score * z_score / 2, _MAX_LENGTH_PENALTY)
        return similarity

    @cached_property
    def unshifted_similarities(self) -> list[float]:
        return [self.compute_similarity(index, index) for index in range(self.row_count)]

    def compute_shift_evidence(self, shift: int) -> list[float]:
        """Return each row's evidence that translations are `shift` rows below their source (above, if negative)."""
        row_evidence = []
        for index in range(self.row_count - abs(shift)):
            shifted_similarity = self.compute_similarity(index + max(0, -shift), index + max(0, shift))
            gain = shifted_similarity - self.unshifted_similarities[index]
            row_evidence.append(max(-_MAX_SHIFT_EVIDENCE, min(gain, _MAX_SHIFT_EVIDENCE)) - _SHIFT_PENALTY)
        return row_evidence

    def compute_scrambling_evidence(self, negative_count: int) -> list[float]:
        """Return each row's log-likelihood ratio of `SCRAMBLED_FRACTION` to `TOLERATED_FRACTION`.

        A source's own target competes in a softmax with `negative_count` other targets. If the features cannot
        distinguish them, the evidence is 0. The lengths of single words are too weakly correlated to be used.
        """
        offsets = random.Random(0).sample(range(1, self.row_count), min(negative_count, self.row_count - 1))
        row_evidence = []
        for index in range(self.row_count):
            weights = [
                math.exp(self.compute_similarity(index, index - offset, use_length=self.has_sentences))
                for offset in (0, *offsets)
            ]
            odds = weights[0] * len(weights) / sum(weights)  # That this target is the translation.
            scrambled_likelihood = SCRAMBLED_FRACTION + (1 - SCRAMBLED_FRACTION) * odds
            tolerated_likelihood = TOLERATED_FRACTION + (1 - TOLERATED_FRACTION) * odds
            row_evidence.append(math.log(scrambled_likelihood / tolerated_likelihood))
        return row_evidence
