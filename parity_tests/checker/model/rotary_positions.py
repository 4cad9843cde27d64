"""Verifies the angles by which an attention's queries and keys were rotated."""

from typing import NamedTuple

import numpy as np

from parity_tests.checker import known_bugs
from parity_tests.checker.model import labels as label_fields
from parity_tests.checker.model.steps import Defect, Kind, Step, StepGraph
from parity_tests.checker.tolerance import get_position_tolerance
from reference.embedding import position_angles
from reference.primitives import Bools, Floats, Ints

_ELEMENTWISE_KINDS = {Kind.SCALE, Kind.NORM, Kind.CLAMP}
_COMMON_BASES = (10_000, 50_000, 100_000, 500_000, 1_000_000)


class HeadRotation(NamedTuple):
    """The rotation of queries, keys or values. `partners_HK` is -1 where the partner is in another head."""

    step: Step
    angles_BHTK: Floats
    partners_HK: Ints


def find_rotation_steps(graph: StepGraph, labels: Ints) -> dict[int, Step]:
    """Map the index of each step in `labels` to the rotation that its elements went through, if there is one."""
    roots = {step.index: step.get_chain(_ELEMENTWISE_KINDS)[-1] for step in graph.get_steps(labels)}
    return {index: root for index, root in roots.items() if root.kind is Kind.ROTATION}


def gather_rotation(graph: StepGraph, labels_BHTK: Ints) -> HeadRotation:
    """Return the rotation of the elements of `labels_BHTK`, some of which must have been rotated."""
    rotation_steps = find_rotation_steps(graph, labels_BHTK)
    head_count, head_width = labels_BHTK.shape[1::2]
    angles_BHTK = np.zeros(labels_BHTK.shape)
    partners_HK = np.tile(np.arange(head_width), (head_count, 1))
    for index, step in rotation_steps.items():
        is_rotated_BHTK = label_fields.get_step_indices(labels_BHTK) == index
        labels = labels_BHTK[is_rotated_BHTK]
        indices = label_fields.get_rows(labels), label_fields.get_positions(labels), label_fields.get_features(labels)
        angles_BHTK[is_rotated_BHTK] = step.details.angles_BTF[indices]
        is_rotated_HK = is_rotated_BHTK[0, :, 0]
        features_HK = np.where(is_rotated_HK, label_fields.get_features(labels_BHTK[0, :, 0]), -1)
        is_partner_HKK = step.details.partners_F[features_HK][:, :, None] == features_HK[:, None, :]
        step_partners_HK = np.where(is_partner_HKK.any(axis=-1), is_partner_HKK.argmax(axis=-1), -1)
        partners_HK = np.where(is_rotated_HK, step_partners_HK, partners_HK)
    return HeadRotation(step, angles_BHTK, partners_HK)


def verify_rotation(queries: HeadRotation, keys: HeadRotation, non_padding_BT: Bools) -> str | Defect:
    """Return the description of the rotary positions, or their defect."""
    tolerance = max(2 * queries.step.details.tolerance, get_position_tolerance(non_padding_BT.shape[1]))
    unexplained = Defect(
        "each rotary angle to be position · frequency", queries.step.node, "placed_queries", is_unexplained=True
    )
    if np.isnan(queries.angles_BHTK[0]).any() or np.isnan(keys.angles_BHTK[0]).any():
        return unexplained  # a pair of zeros has no angle
    bug = _find_layout_bug(queries, keys, non_padding_BT, tolerance)
    if bug:
        return Defect(f"rotary embedding {bug}", keys.step.node, "placed_keys", keys.step.node.location.caller)
    partners_K = queries.partners_HK[0]
    first_features_P = np.flatnonzero(partners_K > np.arange(len(partners_K)))
    phases_BHTP = np.exp(1j * queries.angles_BHTK[..., first_features_P])
    phases_TP = phases_BHTP[0, 0]  # row 0 has no padding
    frequencies_P = np.angle((phases_TP[1:] / phases_TP[:-1]).mean(axis=0))
    node = queries.step.node
    if bug := _find_frequency_bug(phases_TP, frequencies_P, tolerance):
        return Defect(f"rotary embedding {bug}", node, "placed_queries", node.location.caller)
    if np.abs(phases_BHTP[0] - phases_TP).max() > tolerance:
        description = "rotary embedding applied before the split into heads, so that each head has other frequencies"
        return Defect(description, node, "placed_queries", node.location.caller, choice="rotary_per_head")
    for phases_HTP, non_padding_T in zip(phases_BHTP, non_padding_BT, strict=True):
        phases_HTP = phases_HTP[:, non_padding_T]
        expected_TP = np.exp(1j * np.arange(non_padding_T.sum())[:, None] * frequencies_P)
        if not np.abs(phases_HTP / phases_HTP[:, :1] - expected_TP).max() <= 2 * tolerance:
            return unexplained
    return _describe_rotation(partners_K, first_features_P, np.abs(frequencies_P), tolerance)


def _find_layout_bug(queries: HeadRotation, keys: HeadRotation, non_padding_BT: Bools, tolerance: float) -> str | None:
    if (queries.partners_HK < 0).any() or (keys.partners_HK < 0).any():
        return "applied before the split into heads, so that a pair spans two heads"
    phases_BHTK = np.exp(1j * queries.angles_BHTK)
    if np.abs(phases_BHTK[0] - phases_BHTK[0, :, :1]).max() <= tolerance:  # the same at every position
        if np.abs(phases_BHTK[0, :, 0] - phases_BHTK[0, 0, 0]).max() > tolerance:
            return "with positions counted along the heads, not along the sequence"
        if np.nanmax(np.abs(phases_BHTK[:, 0, 0] - phases_BHTK[0, 0, 0])) > tolerance:
            return "with positions counted along the batch, not along the sequence"
        return known_bugs.CONSTANT_POSITION
    if (queries.partners_HK != keys.partners_HK).any():
        return "that pairs the features of the queries and of the keys differently"
    errors_BT = np.abs(phases_BHTK - np.exp(1j * keys.angles_BHTK)).max(axis=(1, 3))
    if errors_BT[non_padding_BT].max() > 2 * tolerance:
        return "that rotates the queries and the keys by different angles"
    return None


def _find_frequency_bug(phases_TP: np.ndarray, frequencies_P: Floats, tolerance: float) -> str | None:
    if repetition := known_bugs.describe_repeated_positions(np.hstack([phases_TP.real, phases_TP.imag])):
        return repetition
    pair_count = len(frequencies_P)
    if pair_count > 1 and np.ptp(np.abs(frequencies_P)) <= tolerance:
        return "with one frequency for all pairs, as when an integer division floors the exponent to 0"
    for base in _COMMON_BASES:
        flipped_frequencies = 1 / position_angles(2, 2 * pair_count, base)[1, :3]
        if pair_count > 1 and np.allclose(np.cos(frequencies_P[:3]), np.cos(flipped_frequencies), atol=1e-3):
            return "with the exponent's sign flipped, so that the frequencies grow"
    return None


def _describe_rotation(partners_K: Ints, first_features_P: Ints, frequencies_P: Floats, tolerance: float) -> str:
    pair_count = len(first_features_P)
    is_interleaved = pair_count > 1 and (partners_K[first_features_P] == first_features_P + 1).all()
    parts = ["interleaved pairs" if is_interleaved else "pairs in halves"]
    if pair_count > 1:
        base = float(f"{frequencies_P[1] ** -pair_count:.3g}")
        expected_P = position_angles(2, 2 * pair_count, base)[1]
        is_geometric = np.allclose(frequencies_P, expected_P, rtol=5e-3, atol=min(tolerance, 1e-6))
        parts.append(f"base {base:,.0f}" if is_geometric else "scaled frequencies")
    if 2 * pair_count < len(partners_K):
        parts.append(f"on {2 * pair_count / len(partners_K):.0%} of the features")
    return f"rotary positions ({', '.join(parts)})"
