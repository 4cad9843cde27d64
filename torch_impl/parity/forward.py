"""Comparisons of every traced intermediate tensor of the forward pass."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from reference import model as oracle
from reference.config import PAD
from reference.trace import TracedTensor, trace
from reference.weights import nest
from torch_impl.model import model as twin
from torch_impl.parity.cases import Case, NamedArrays
from torch_impl.parity.compare import Comparison, compare_arrays, to_array


def to_tensors(arrays: NamedArrays, device: torch.device) -> dict[str, torch.Tensor]:
    return {name: torch.as_tensor(array, device=device) for name, array in arrays.items()}


def build_oracle_call(case: Case, masks: NamedArrays) -> tuple[Any, ...]:
    """Return the oracle's `forward` function, followed by its arguments for `case` and the dropout `masks`."""
    params = nest(case.weights | masks)
    return oracle.forward, params, case.config, case.batch.source_BS, case.batch.target_BT


def build_twin_call(case: Case, masks: NamedArrays, device: torch.device) -> tuple[Any, ...]:
    """Return the twin's `forward` function, followed by its arguments for `case` and the dropout `masks`."""
    params = nest(to_tensors(case.weights | masks, device))
    source_BS = torch.as_tensor(case.batch.source_BS, device=device)
    target_BT = torch.as_tensor(case.batch.target_BT, device=device)
    return twin.forward, params, case.config, source_BS, target_BT


def build_non_padding_mask(name: str, traced: TracedTensor, case: Case) -> np.ndarray:
    """Return a mask with the shape of `traced` that is True where neither the query nor the key position is padding."""
    source_mask_BS = case.batch.source_BS != PAD
    target_mask_BT = case.batch.target_BT != PAD
    is_encoder = name.startswith("encoder")
    has_source_keys = is_encoder or "cross_attention" in name or name == "memory"
    axis_masks = {
        "T": source_mask_BS if is_encoder else target_mask_BT,
        "S": source_mask_BS if has_source_keys else target_mask_BT,
    }
    mask = np.ones(traced.value.shape, dtype=bool)
    for axis_index, axis in enumerate(traced.axes):
        if axis in axis_masks:
            broadcast_axes = [index for index in range(1, mask.ndim) if index != axis_index]
            mask &= np.expand_dims(axis_masks[axis], broadcast_axes)
    return mask


def compare_non_padding(name: str, actual: torch.Tensor, expected: TracedTensor, case: Case) -> Comparison:
    """Compare at non-padding positions only. The twins' values at padding positions differ, and are never used."""
    mask = build_non_padding_mask(name, expected, case)
    actual_values = to_array(actual)
    if actual_values.shape == mask.shape:  # otherwise `compare_arrays` reports the shape mismatch
        actual_values = np.where(mask, actual_values, 0.0)
    return compare_arrays(name, actual_values, np.where(mask, expected.value, 0.0))


def compare_forward(case: Case, device: torch.device) -> Iterator[Comparison]:
    """Compare in float64, first with dropout masks (the twin's unfused attention) and then without them (SDPA)."""
    for masks in (case.sample_masks(all_sites=True), {}):
        expected = trace(*build_oracle_call(case, masks))
        actual = trace(*build_twin_call(case, masks, device))
        for name, traced in expected.items():
            if name in actual or name == "output.logits":
                comparison = compare_non_padding(name, actual[name].value, traced, case)
                if not comparison.passed:
                    comparison = comparison._replace(replay_command=case.format_replay_command(name))
                yield comparison
