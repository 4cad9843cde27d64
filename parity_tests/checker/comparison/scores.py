"""Compares the attention scores of two models.

With small weights, attention is nearly uniform. Wrong queries or keys then change the output by less than 16-bit
rounding does, but they still change the scores completely.
"""

import numpy as np

from parity_tests.checker.comparison.baseline import Baseline
from parity_tests.checker.comparison.recording import Recording
from parity_tests.checker.dataflow import MAX_MASK_VALUE, SOFTMAX_OPS
from parity_tests.checker.recorder import Node
from reference.primitives import Bools, Floats
from torch_impl.parity.compare import rms

_MIN_RELATIVE_DIFFERENCE = 0.2  # only a gross difference counts, because the outputs agree
_TOLERANCE_FACTOR = 4


def find_different_scores(expected: Recording, actual: Recording, baseline: Baseline) -> tuple[Node, Node] | None:
    """Return the first expected and actual scores that differ. Return None if none do, or they cannot be paired."""
    expected_nodes = _list_scores(expected)
    actual_nodes = _list_scores(actual)
    if [node.tensor.shape for node in expected_nodes] != [node.tensor.shape for node in actual_nodes]:
        return None
    for expected_node, actual_node in zip(expected_nodes, actual_nodes, strict=True):
        is_unmasked_BHTS = (expected_node.value > MAX_MASK_VALUE) & (actual_node.value > MAX_MASK_VALUE)
        expected_BHTS = _normalize_scores(expected_node.value, is_unmasked_BHTS)
        actual_BHTS = _normalize_scores(actual_node.value, is_unmasked_BHTS)
        rounding_tolerance = _TOLERANCE_FACTOR * baseline.get_tolerance(expected_node)
        if rms(actual_BHTS - expected_BHTS) > max(_MIN_RELATIVE_DIFFERENCE * rms(expected_BHTS), rounding_tolerance):
            return expected_node, actual_node
    return None


def _list_scores(recording: Recording) -> list[Node]:
    softmax_nodes = [node for node in recording.nodes if node.op in SOFTMAX_OPS and node.tensor.ndim == 4]
    return [node.inputs[0] for node in softmax_nodes if node.inputs[0] in recording.activations]


def _normalize_scores(scores_BHTS: Floats, is_unmasked_BHTS: Bools) -> Floats:
    """Remove what does not affect the output: masked scores, each row's mean, and the order of the heads."""
    scores_BHTS = np.where(is_unmasked_BHTS, scores_BHTS, 0.0)
    key_counts_BHT1 = is_unmasked_BHTS.sum(axis=-1, keepdims=True).clip(min=1)
    centered_BHTS = scores_BHTS - scores_BHTS.sum(axis=-1, keepdims=True) / key_counts_BHT1
    return np.sort(centered_BHTS * is_unmasked_BHTS, axis=1)
