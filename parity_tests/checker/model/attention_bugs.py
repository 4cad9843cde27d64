"""Matches the output of an attention against the known bugs in masks, the softmax and the scale."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from parity_tests.checker.known_bugs import CAUSAL_MASK_BUGS, MASKING_BUGS, SCALE_BUGS, SOFTMAX_BUGS, masked_softmax
from parity_tests.checker.model.attention_operands import AttentionOperands
from parity_tests.checker.model.steps import Defect, find_node
from parity_tests.checker.model.subgraphs import is_contraction
from parity_tests.checker.recorder import Node
from parity_tests.checker.tolerance import is_close
from reference.attention import causal_mask
from reference.primitives import Bools, Floats

SOFTMAX_OPS = ("softmax", "safe_softmax", "exp")
_LATE_SCALE_BUG = "with the 1/√d scale applied after the softmax"
MAX_SEARCH_LENGTH = 32  # short inputs are checked first, and trying every bug on a long one takes minutes


class AttentionMasks(NamedTuple):
    is_query_BT: Bools  # False at padding
    is_key_BS: Bools
    is_causal: bool
    is_self_attention: bool

    def build_expected_mask(self) -> Bools:
        may_attend_BTS = np.broadcast_to(self.is_key_BS[:, None], (*self.is_query_BT.shape, self.is_key_BS.shape[1]))
        return may_attend_BTS & causal_mask(may_attend_BTS.shape[1]) if self.is_causal else may_attend_BTS


class AttentionMatch(NamedTuple):
    """A way to compute attention. `mask_bug` and `weights_bug` are descriptions, or empty if that part is correct."""

    mask_bug: str
    weights_bug: str
    scale: float


def match_known_attention(
    operands: AttentionOperands, actual_BHTK: Floats, masks: AttentionMasks, operand_scale: float, tolerance: float
) -> AttentionMatch | None:
    """Return the match with the fewest bugs. `operand_scale` has already been applied to the queries and keys."""
    queries_BHTK = operands.queries.values_BHTK
    products_BHTS = queries_BHTK @ operands.keys.values_BHTK.mT
    values_BHSK = operands.values.values_BHTK
    _, head_count, _, head_width = queries_BHTK.shape
    ratios = [1.0, *(compute_ratio(head_width, head_count) for compute_ratio in SCALE_BUGS.values())]
    scales = list(dict.fromkeys(ratio / math.sqrt(head_width) / operand_scale for ratio in ratios))
    scales.append(
        _estimate_scale(products_BHTS[0], values_BHSK[0], actual_BHTK[0], masks.build_expected_mask()[0], scales[0])
    )
    candidates = []
    weights_bugs = ["", *MASKING_BUGS, *SOFTMAX_BUGS, _LATE_SCALE_BUG]
    for weights_bug, (mask_bug, mask_BTS), scale in itertools.product(weights_bugs, iterate_masks(masks), scales):
        bug_count = bool(weights_bug) + bool(mask_bug) + (scale != scales[0])
        if bug_count <= (2 if products_BHTS.shape[-1] <= MAX_SEARCH_LENGTH else 1):
            candidates.append((bug_count, AttentionMatch(mask_bug, weights_bug, scale), mask_BTS))
    for _, match, mask_BTS in sorted(candidates, key=lambda candidate: candidate[0]):
        is_compared_BT = masks.is_query_BT
        if (
            match.weights_bug in SOFTMAX_BUGS
        ):  # these depend on the scores of padding, which each model fills differently
            is_compared_BT = is_compared_BT & masks.is_key_BS.all(axis=1, keepdims=True)
        actual = np.nan_to_num(actual_BHTK.swapaxes(1, 2)[is_compared_BT])  # a fully masked row may give NaN
        for weights_BHTS in _iterate_weights(match.weights_bug, products_BHTS * match.scale, mask_BTS, head_width):
            expected = (weights_BHTS @ values_BHSK).swapaxes(1, 2)[is_compared_BT]
            if is_close(actual, expected, tolerance):
                return match
    return None


def _estimate_scale(
    products_HTS: Floats, values_HSK: Floats, actual_HTK: Floats, may_attend_TS: Bools, scale: float
) -> float:
    """Refine `scale` by Gauss-Newton steps, so that correct attention gives `actual_HTK` as nearly as possible."""
    for _ in range(12):
        weights_HTS = masked_softmax(scale * products_HTS, may_attend_TS)
        mean_products_HT1 = (weights_HTS * products_HTS).sum(axis=-1, keepdims=True)
        derivative_HTK = weights_HTS * (products_HTS - mean_products_HT1) @ values_HSK
        update = np.sum(derivative_HTK * (actual_HTK - weights_HTS @ values_HSK)) / np.sum(derivative_HTK**2)
        scale = float(np.clip(scale + update, scale / 2, scale * 2))
    return scale


def _iterate_weights(bug: str, scores_BHTS: Floats, may_attend_BTS: Bools, head_width: int) -> Iterator[Floats]:
    may_attend_B1TS = may_attend_BTS[:, None]
    if bug == _LATE_SCALE_BUG:
        yield masked_softmax(scores_BHTS * math.sqrt(head_width), may_attend_B1TS) / math.sqrt(head_width)
    elif bug:
        yield (MASKING_BUGS | SOFTMAX_BUGS)[bug](scores_BHTS, may_attend_B1TS)
    else:
        yield masked_softmax(scores_BHTS, may_attend_B1TS)
        if not may_attend_BTS.any(axis=-1).all():  # with a finite fill, a fully masked row averages all the values
            yield masked_softmax(scores_BHTS, may_attend_B1TS, fill=-1e9)


def iterate_masks(masks: AttentionMasks) -> Iterator[tuple[str, Bools]]:
    """Yield the correct masks with an empty description, and then the buggy ones with theirs."""
    expected_BTS = masks.build_expected_mask()
    all_true_BTS = np.ones_like(expected_BTS)
    is_key_B1S = masks.is_key_BS[:, None]
    _, query_count, key_count = expected_BTS.shape
    yield "", expected_BTS
    if not masks.is_causal:
        yield "attention without the source's padding mask", all_true_BTS
        yield (
            "a causal mask where the whole sequence should be visible",
            expected_BTS & np.tri(query_count, key_count, dtype=bool),
        )
        if masks.is_self_attention:
            yield "a padding mask on the queries, not the keys", all_true_BTS & masks.is_query_BT[:, :, None]
        return
    causal_BTS = all_true_BTS & causal_mask(query_count)
    is_right_padded = masks.is_key_BS[:, 0].all()  # then the causal mask alone also hides the padding
    yield "" if is_right_padded else "a causal mask without a padding mask, which left padding needs", causal_BTS
    buggy_masks = {f"a causal mask {bug}": build_mask(query_count) for bug, build_mask in CAUSAL_MASK_BUGS.items()}
    buggy_masks["a decoder without a causal mask (for an encoder, pass causal=False)"] = all_true_BTS
    for description, mask in buggy_masks.items():
        yield description, all_true_BTS & mask & is_key_B1S
        yield description, all_true_BTS & mask
    yield "a padding mask that is inverted", causal_BTS & ~is_key_B1S


def list_attention_defects(match: AttentionMatch, nodes: list[Node]) -> list[Defect]:
    """Return the bugs in `match`, each at the most likely of `nodes`."""
    softmax_node = find_node(nodes, SOFTMAX_OPS, nodes[0])
    earlier_nodes = [node for node in nodes if node.index < softmax_node.index and node.input_names]
    mask_node = find_node(earlier_nodes, ("masked_fill", "where", "add"), softmax_node)
    defects = []
    if match.mask_bug:
        triangle = find_node(reversed(mask_node.get_ancestors(stop=is_contraction)), ("tril", "triu"), mask_node)
        related_location = mask_node.location.caller if triangle is mask_node else triangle.location
        defects.append(Defect(match.mask_bug, mask_node, "masked", related_location))
    if match.weights_bug in MASKING_BUGS:
        defects.append(
            Defect(f"attention {match.weights_bug}", find_node(nodes, ("masked_fill",), mask_node), "masked")
        )
    elif match.weights_bug:
        choice = "no_softmax" if match.weights_bug == "without the softmax" else ""  # as in linear attention
        defects.append(Defect(f"attention {match.weights_bug}", softmax_node, "weights", choice=choice))
    return defects
