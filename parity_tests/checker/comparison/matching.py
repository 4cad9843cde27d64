"""Pairs the activations of two forward passes by their values, whatever their names, axis order and constant scale."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from parity_tests.checker.comparison.baseline import Baseline, to_unmasked_array
from parity_tests.checker.recorder import Node
from torch_impl.parity.compare import rms

_MAX_PERMUTED_AXES = 5
_PROBE_SIZE = 32
_ELEMENT_ERROR_FACTOR = 8  # the largest error of a single element, as a multiple of the RMS tolerance


class Match(NamedTuple):
    """`actual` equals `factor` times `expected`, after a permutation of the axes."""

    expected: Node
    actual: Node
    factor: float


class ActivationMatcher:
    """Finds the counterparts of expected activations, from `baseline`, among `actual_activations`, and vice versa."""

    def __init__(self, baseline: Baseline, actual_activations: Iterable[Node]) -> None:
        self.baseline = baseline
        self._expected_by_size = _group_by_size(baseline.activations)
        self._actual_by_size = _group_by_size(actual_activations)
        self._get_fingerprint = functools.cache(self._compute_fingerprint)

    def find_expected(self, actual: Node) -> Match | None:
        return _select_best(self.match(node, actual) for node in self._expected_by_size[_get_size(actual)])

    def find_actual(self, expected: Node) -> Match | None:
        return _select_best(self.match(expected, node) for node in self._actual_by_size[_get_size(expected)])

    def match(self, expected: Node, actual: Node) -> Match | None:
        """Return the match between two nodes, or None if their values differ by more than a positive factor."""
        if _get_size(expected) != _get_size(actual) or not _get_size(actual):
            return None
        expected_rms, expected_ends = self._get_fingerprint(expected)
        actual_rms, actual_ends = self._get_fingerprint(actual)
        tolerance = self.baseline.get_tolerance(expected)
        element_tolerance = _ELEMENT_ERROR_FACTOR * tolerance / expected_rms
        for expected_end, actual_end in zip(expected_ends, actual_ends, strict=True):
            if not abs(actual_end - expected_end) <= element_tolerance * (1 + abs(expected_end)):
                return None
        factor = actual_rms / expected_rms
        probe_indices = np.random.default_rng(0).integers(_get_size(actual), size=_PROBE_SIZE)
        for expected_values, actual_values in _iterate_layouts(self._get_values(expected), self._get_values(actual)):
            probe_errors = actual_values.flat[probe_indices] / factor - expected_values.flat[probe_indices]
            if rms(probe_errors) > _ELEMENT_ERROR_FACTOR * tolerance:
                continue
            for candidate_factor in (1.0, factor):
                if rms(actual_values.ravel() / candidate_factor - expected_values.ravel()) <= tolerance:
                    return Match(expected, actual, candidate_factor)
        return None

    def _get_values(self, node: Node) -> np.ndarray:
        return self.baseline.get_value(node) if node in self.baseline.activations else to_unmasked_array(node.tensor)

    def _compute_fingerprint(self, node: Node) -> tuple[float, list[float]]:
        """Return the RMS, and the first and last elements divided by it. No permutation of the axes changes these."""
        values = self._get_values(node)
        values_rms = rms(values) or 1.0
        return values_rms, [float(values.flat[0]) / values_rms, float(values.flat[-1]) / values_rms]


def _get_size(node: Node) -> int:
    return node.tensor.numel() * (2 if node.tensor.is_complex() else 1)


def _group_by_size(nodes: Iterable[Node]) -> dict[int, list[Node]]:
    groups = defaultdict(list)
    for node in sorted(nodes, key=lambda node: node.index):
        groups[_get_size(node)].append(node)
    return groups


def _select_best(matches: Iterable[Match | None]) -> Match | None:
    """Return the first match with a factor of 1 or, if there is none, the last match."""
    best_match = None
    for best_match in filter(None, matches):
        if best_match.factor == 1:
            break
    return best_match


def _iterate_layouts(expected: np.ndarray, actual: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield both arrays, with the axes of one of them in each possible order."""
    for permuted_expected in _iterate_permutations(expected):
        yield permuted_expected, actual
    for permuted_actual in _iterate_permutations(actual):
        yield expected, permuted_actual


def _iterate_permutations(values: np.ndarray) -> Iterator[np.ndarray]:
    values = values.squeeze()
    if values.ndim > _MAX_PERMUTED_AXES:
        yield values
        return
    for axes in itertools.permutations(range(values.ndim)):
        yield values.transpose(axes)
