"""Infers an attention's scale, soft cap, mask window, position bias and sinks by replaying it with scaled queries."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from parity_tests.checker.known_bugs import masked_softmax
from parity_tests.checker.tolerance import get_position_tolerance, is_close
from reference.attention import attention
from reference.primitives import Bools, Floats

LEARNED_BIAS = "a learned relative position bias"
ALIBI_SIGN_BUG = "ALiBi with its sign flipped, so that distant tokens get the most weight"


class AttentionVariant(NamedTuple):
    """softmax(mask(soft_cap(scale · Q Kᵀ) + bias)) V. A sink is an extra score, per head, whose key has no value."""

    may_attend_BTS: Bools
    scale: float = 1.0
    soft_cap: float | None = None
    bias_HTS: Floats | None = None
    sinks_H: Floats | None = None
    mask_description: str = ""
    bias_description: str = ""

    def compute_weights(self, products_BHTS: Floats) -> Floats:
        scores_BHTS = self.scale * products_BHTS
        if self.soft_cap:
            scores_BHTS = self.soft_cap * np.tanh(scores_BHTS / self.soft_cap)
        if self.bias_HTS is not None:
            scores_BHTS = scores_BHTS + self.bias_HTS
        may_attend_B1TS = self.may_attend_BTS[:, None]
        weights_BHTS = masked_softmax(scores_BHTS, may_attend_B1TS)
        if self.sinks_H is None:
            return weights_BHTS
        log_totals_BHT = np.logaddexp.reduce(np.where(may_attend_B1TS, scores_BHTS, -np.inf), axis=-1)
        return weights_BHTS / (1 + np.exp(self.sinks_H[:, None] - log_totals_BHT))[..., None]

    def compute_outputs(self, queries_BHTK: Floats, keys_BHSK: Floats, values_BHSK: Floats) -> Floats:
        if self.soft_cap or self.bias_HTS is not None or self.sinks_H is not None:
            return self.compute_weights(queries_BHTK @ keys_BHSK.mT) @ values_BHSK
        scale_ratio = self.scale * math.sqrt(queries_BHTK.shape[-1])  # the oracle divides by √K itself
        return attention(queries_BHTK * scale_ratio, keys_BHSK, values_BHSK, self.may_attend_BTS)


class AttentionProbe(NamedTuple):
    """`compute_weights(factor)` returns the model's attention weights for queries multiplied by `factor`."""

    compute_weights: Callable[[float], Floats]
    products_BHTS: Floats
    may_attend_BTS: Bools  # the padding mask, and the causal mask if there should be one
    is_query_BT: Bools  # False at padding
    is_self_attention: bool
    has_parameters: bool  # a trainable tensor is used between the two matmuls
    tolerance: float

    def is_close_at_queries(self, actual_BHTN: Floats, expected_BHTN: Floats, variant: AttentionVariant) -> bool:
        """Compare the weights or the outputs of the queries that are not padding."""
        tolerance = self.tolerance
        if variant.bias_HTS is not None:  # a bias grows with the distance, and so does its rounding error in float32
            tolerance = max(tolerance, get_position_tolerance(variant.bias_HTS.shape[-1]))
        actual = actual_BHTN.swapaxes(1, 2)[self.is_query_BT]
        return is_close(actual, expected_BHTN.swapaxes(1, 2)[self.is_query_BT], tolerance)

    def matches(self, variant: AttentionVariant, actual_BHTS: Floats, factor: float) -> bool:
        """Return whether `variant` gives the weights `actual_BHTS` for queries multiplied by `factor`."""
        return self.is_close_at_queries(actual_BHTS, variant.compute_weights(factor * self.products_BHTS), variant)


def infer_variant(probe: AttentionProbe) -> AttentionVariant | None:
    """Return the variant that gives the model's weights for zero, small and large queries, or None."""
    base_weights_BHTS = probe.compute_weights(0.0)
    variant: AttentionVariant | None = AttentionVariant(probe.may_attend_BTS)
    if probe.is_self_attention:
        variant = _infer_mask_and_bias(probe, base_weights_BHTS)
    if variant is None or not probe.matches(variant, base_weights_BHTS, factor=0.0):
        return None
    is_visible_BHTS = (base_weights_BHTS > 1e-20) & probe.is_query_BT[:, None, :, None]
    centered_products = _center_rows(probe.products_BHTS, is_visible_BHTS)
    # Measure the scale on the smallest scores that the precision allows, where a soft cap has no effect.
    factor = 1e-3 / centered_products.std()
    if base_weights_BHTS.dtype != np.float64:
        factor = (0.1 if probe.tolerance < 1e-3 else 4.0) / centered_products.std()
    weights_BHTS = probe.compute_weights(factor).astype(np.float64)
    centered_scores = _center_rows(np.log(weights_BHTS / base_weights_BHTS), is_visible_BHTS)
    scale = float(centered_scores @ centered_products / (centered_products @ centered_products) / factor)
    is_linear = is_close(centered_scores, scale * factor * centered_products, max(1e-2, 10 * probe.tolerance))
    if not (is_linear and scale > 0):
        return None
    variant = variant._replace(scale=scale)
    # The recorded scores may be too small for a nonlinearity to show, so also compare at a standard deviation of 2.
    factor = 2 / (scale * centered_products.std())
    weights_BHTS = probe.compute_weights(factor)
    if probe.matches(variant, weights_BHTS, factor):
        return variant
    variant = _infer_soft_cap(probe, variant)
    return variant if probe.matches(variant, weights_BHTS, factor) else None


def _infer_soft_cap(probe: AttentionProbe, variant: AttentionVariant) -> AttentionVariant:
    """Return `variant` with the cap that huge scores saturate at. They are ±cap, so their range in a row is 2 · cap."""
    weights_HTS = probe.compute_weights(1e9)[0]
    scores_HTS = np.log(weights_HTS) - (0.0 if variant.bias_HTS is None else variant.bias_HTS)
    is_visible_TS = variant.may_attend_BTS[0]
    highest_HT = scores_HTS.max(axis=-1, where=is_visible_TS, initial=-np.inf)
    lowest_HT = scores_HTS.min(axis=-1, where=is_visible_TS, initial=np.inf)
    return variant._replace(soft_cap=float((highest_HT - lowest_HT).max() / 2))


def _center_rows(values_BHTS: Floats, is_visible_BHTS: Bools) -> Floats:
    """Return the visible values, each minus the mean of the visible values in its row."""
    return (values_BHTS - values_BHTS.mean(axis=-1, where=is_visible_BHTS, keepdims=True))[is_visible_BHTS]


def _infer_mask_and_bias(probe: AttentionProbe, base_weights_BHTS: Floats) -> AttentionVariant | None:
    """Read the mask, the bias and the sinks from row 0, which has no padding, of the weights for zero queries."""
    weights_HTS = base_weights_BHTS[0]
    is_visible_TS = (weights_HTS > 0).any(axis=0) & probe.may_attend_BTS[0]
    mask_description = _describe_mask(is_visible_TS, probe.may_attend_BTS[0])
    if mask_description is None:
        return None
    variant = AttentionVariant(probe.may_attend_BTS & is_visible_TS, mask_description=mask_description)
    diagonal_HT = np.diagonal(weights_HTS, axis1=1, axis2=2)
    bias_HTS = np.where(is_visible_TS, np.log(weights_HTS / diagonal_HT[..., None]), 0.0)
    if np.abs(bias_HTS).max() > probe.tolerance:
        bias_description = _describe_bias(probe, bias_HTS, is_visible_TS)
        if bias_description is None:
            return None
        return variant._replace(bias_HTS=bias_HTS, bias_description=bias_description)
    sink_weights_H = 1 - weights_HTS[:, 0].sum(axis=-1)
    if probe.has_parameters and sink_weights_H.min() > probe.tolerance:
        return variant._replace(sinks_H=np.log(sink_weights_H / diagonal_HT[:, 0]))
    return variant


def _describe_mask(is_visible_TS: Bools, may_attend_TS: Bools) -> str | None:
    """Describe how `is_visible_TS` restricts `may_attend_TS`. Return None unless it is a window or chunks."""
    if np.array_equal(is_visible_TS, may_attend_TS):
        return ""
    positions_T = np.arange(len(is_visible_TS))
    distances_TS = positions_T[:, None] - positions_T
    look_back = distances_TS[is_visible_TS].max(initial=0)
    look_ahead = -distances_TS[is_visible_TS].min(initial=0)
    is_bidirectional = may_attend_TS.all()
    if look_back == 0 or (is_bidirectional and (look_ahead == 0 or abs(look_back - look_ahead) > 1)):
        return None
    if np.array_equal(is_visible_TS, may_attend_TS & (distances_TS <= look_back) & (-distances_TS <= look_ahead)):
        return f"a sliding window of {look_back + look_ahead + 1} tokens"
    chunk_size = look_back + 1
    if np.array_equal(is_visible_TS, may_attend_TS & (positions_T[:, None] // chunk_size == positions_T // chunk_size)):
        return f"attention in chunks of {chunk_size} tokens"
    return None


def _describe_bias(probe: AttentionProbe, bias_HTS: Floats, is_visible_TS: Bools) -> str | None:
    """Describe a bias that is ALiBi, or a learned function of the head and the distance. Otherwise return None."""
    query_positions, key_positions = np.nonzero(is_visible_TS)
    distances_N = query_positions - key_positions
    bias_HN = bias_HTS[:, is_visible_TS]
    tolerance = max(probe.tolerance, 1e-5)
    slopes_H = -(bias_HN @ np.abs(distances_N)) / (distances_N @ distances_N)
    if is_close(bias_HN, -slopes_H[:, None] * np.abs(distances_N), tolerance):
        return "ALiBi" if slopes_H.min() >= -tolerance else ALIBI_SIGN_BUG
    bias_by_distance_HD = np.zeros((len(bias_HTS), 2 * len(is_visible_TS)))
    bias_by_distance_HD[:, distances_N] = bias_HN
    if probe.has_parameters and is_close(bias_HN, bias_by_distance_HD[:, distances_N], tolerance):
        return LEARNED_BIAS
    return None
