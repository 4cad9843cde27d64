"""Comparisons of the production training step: packed, in the recipe's precision, and compiled or graph-replayed."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from reference.batch import Batch, BatchShape
from reference.config import PAD
from reference.model import forward
from reference.recipe import Recipe
from reference.trace import trace
from reference.weights import STACKS, get_dropout_sites, get_weight_specs, iterate_sublayers, nest
from torch_impl.corpus.tokens import TokenPairs
from torch_impl.devices.selection import PRECISIONS
from torch_impl.parity.cases import Case, NamedArrays
from torch_impl.parity.compare import GRADIENT_FACTOR, Comparison, compare_arrays, compare_low_precision, rms, to_array
from torch_impl.parity.gradients import compute_oracle_losses, compute_twin_gradients
from torch_impl.parity.rounding import downcast_arrays
from torch_impl.training.dropout import DropoutMasks
from torch_impl.training.packing import BatchPlan, BatchSampler
from torch_impl.training.step import TrainStep


def compare_step(
    case: Case, recipe: Recipe, device: torch.device, shape: BatchShape, kernels: Sequence[str] = ()
) -> Iterator[Comparison]:
    """Compare each token's loss and each weight's gradient, with the case's pairs packed in the first and last rows."""
    pair_count = len(case.lengths)
    pair_indices_N = np.arange(pair_count)
    rows_N = np.where(pair_indices_N < (pair_count + 1) // 2, 0, shape.rows - 1)
    plan = BatchPlan(shape, pair_indices_N, rows_N)
    arrays = case.weights | _sample_unpacked_masks(case, plan, device)

    step = TrainStep(case.config, recipe, case.weights, device, shape, kernels=kernels)
    # Warm up and capture with different ids and masks, so that a graph replay that ignores its inputs fails.
    warm_up_case = dataclasses.replace(case, seed=case.seed + 1)
    step.warm_up([_pack_batch(warm_up_case, plan)])
    packed_losses_BT = step.accumulate(_pack_batch(case, plan), [case.seed]).losses_BT

    yield from _compare_losses(step, case, arrays, _unpack_tensor(packed_losses_BT, "BT", case, plan))
    yield from _compare_step_gradients(step, case, arrays)


def _pack_batch(case: Case, plan: BatchPlan) -> Batch:
    sampler = BatchSampler(TokenPairs.from_sequences(case.sequences), plan.shape)
    [batch] = sampler.collate(plan)
    return batch


def _sample_unpacked_masks(case: Case, plan: BatchPlan, device: torch.device) -> NamedArrays:
    """Return the dropout masks that the training step samples for `case.seed`, with one sentence pair in each row."""
    packed_masks = DropoutMasks(case.config, plan.shape, device)
    packed_masks.sample([case.seed])
    sites = get_dropout_sites(case.config)
    masks = {}
    for name, packed_mask in packed_masks.by_name.items():
        masks[name] = _unpack_tensor(packed_mask, sites[name].axes, case, plan).astype(bool)
    return masks


def _unpack_tensor(packed: torch.Tensor, axes: str, case: Case, plan: BatchPlan) -> np.ndarray:
    """Copy each sentence pair's slice of `packed` to a separate, zero-padded row. `axes` is the shape suffix."""
    batch_shape = case.batch.shape
    sizes = {"B": len(case.lengths), "S": batch_shape.source_length, "T": batch_shape.target_length}
    unpacked = np.zeros([sizes.get(axis, size) for axis, size in zip(axes, packed.shape, strict=True)])
    lengths_N2 = np.array(case.lengths)
    for pair_index, row in enumerate(plan.rows_N):
        is_same_row = plan.rows_N[:pair_index] == row
        starts_2 = lengths_N2[:pair_index][is_same_row].sum(axis=0)
        ends_2 = starts_2 + lengths_N2[pair_index]
        spans = {"S": slice(starts_2[0], ends_2[0]), "T": slice(starts_2[1], ends_2[1])}
        packed_index = tuple(spans.get(axis, slice(None)) for axis in axes[1:])
        values = to_array(packed[row][packed_index])
        unpacked_index = tuple(slice(size) for size in values.shape)
        unpacked[pair_index][unpacked_index] = values
    return unpacked


def _compare_losses(step: TrainStep, case: Case, arrays: NamedArrays, losses_BT: np.ndarray) -> Iterator[Comparison]:
    """Compare `losses_BT` with the oracle's, and then check the token count and loss sum that `step` accumulated."""
    recipe = step.recipe
    non_padding_BT = case.batch.labels_BT != PAD
    expected_BT = compute_oracle_losses(case, arrays, recipe.smoothing)
    baseline_BT = compute_oracle_losses(case, downcast_arrays(arrays, recipe.precision), recipe.smoothing)
    yield compare_low_precision(
        "the step's losses",
        losses_BT[non_padding_BT],
        expected=expected_BT[non_padding_BT],
        baseline=baseline_BT[non_padding_BT],
        precision=recipe.precision,
    )
    loss_sum, token_count = step.parameters.loss_and_tokens
    expected_token_count = non_padding_BT.sum()
    yield compare_arrays("the step's token count", token_count, expected_token_count)
    sum_tolerance = expected_token_count * torch.finfo(loss_sum.dtype).eps * losses_BT.sum()  # one rounding per token
    yield compare_arrays("the step's summed loss", loss_sum, losses_BT.sum(), rms_tolerance=sum_tolerance)


def _compare_step_gradients(step: TrainStep, case: Case, arrays: NamedArrays) -> Iterator[Comparison]:
    """Compare with the eager twin's float64 gradients, which `compare_gradients` verifies against the oracle."""
    expected = _compute_eager_gradients(step, case, arrays, torch.float64)
    tolerances = {}
    if step.recipe.precision != "float64":
        tolerances = _compute_gradient_tolerances(step, case, arrays, expected)
    for name, gradient in step.parameters.get_views(step.parameters.gradient).items():
        yield compare_arrays(
            f"the step's gradient of {name}", gradient, expected[name], rms_tolerance=tolerances.get(name)
        )


def _compute_eager_gradients(step: TrainStep, case: Case, arrays: NamedArrays, dtype: torch.dtype) -> NamedArrays:
    """Return the eager, unpacked twin's gradients of the summed loss, multiplied by the loss scale of `step`."""
    loss_scale = step.optimizer.loss_scale
    cotangent_BT = np.full(case.batch.labels_BT.shape, loss_scale.scale.item() if loss_scale else 1.0)
    return compute_twin_gradients(case, arrays, step.recipe.smoothing, cotangent_BT, device=step.device, dtype=dtype)


def _compute_gradient_tolerances(
    step: TrainStep, case: Case, arrays: NamedArrays, expected: NamedArrays
) -> dict[str, float]:
    """Return each gradient's RMS tolerance, derived from the eager twin's error in the precision of `step`."""
    precision = step.recipe.precision
    unfused_arrays = case.sample_masks(all_sites=True) | arrays  # dropout masks select unfused attention
    baseline = _compute_eager_gradients(step, case, unfused_arrays, PRECISIONS[precision])
    baseline_errors = {name: rms(baseline[name] - expected[name]) for name in expected}
    # A small tensor's baseline error can be tiny by chance, so the median relative error is a lower bound.
    relative_errors = [baseline_errors[name] / max(rms(expected[name]), 1e-300) for name in expected]
    median_relative_error = float(np.median(relative_errors))

    # Rounding can flip the sign of a ReLU input near zero, which changes the gradient of a correct implementation.
    input_errors = _measure_relu_input_errors(case, arrays, precision)
    shifted_down = _compute_eager_gradients(step, case, _shift_biases(arrays, input_errors, sign=-1), torch.float64)
    shifted_up = _compute_eager_gradients(step, case, _shift_biases(arrays, input_errors, sign=1), torch.float64)

    tolerances = {}
    for name, spec in get_weight_specs(case.config).items():
        # A bias is an extra column of its matrix, so it gets at least that matrix's error. This matters for the key
        # bias, whose exact gradient is zero.
        matrix_error = baseline_errors.get(spec.matrix_name, 0.0)
        error = max(baseline_errors[name], matrix_error, median_relative_error * rms(expected[name]))
        sign_flip_error = rms(shifted_up[name] - expected[name]) + rms(shifted_down[name] - expected[name])
        tolerances[name] = max(GRADIENT_FACTOR * error, error + sign_flip_error)
    return tolerances


def _measure_relu_input_errors(case: Case, arrays: NamedArrays, precision: str) -> NamedArrays:
    """Map the bias name of each ReLU's input projection to the oracle's maximum error at that input in `precision`."""
    config = case.config
    if config.activation != "relu":
        return {}
    source_BS, target_BT, _ = case.batch
    expected = trace(forward, nest(arrays), config, source_BS, target_BT)
    baseline = trace(forward, nest(downcast_arrays(arrays, precision)), config, source_BS, target_BT)
    max_errors = {}
    for stack in STACKS:
        for path, kind, _ in iterate_sublayers(config, stack):
            if kind == "feed_forward":
                errors_BTF = to_array(baseline[f"{path}.expanded"].value) - expected[f"{path}.expanded"].value
                max_errors[f"{path}.expand.bias"] = np.full(config.ffn_width, np.abs(errors_BTF).max())
    return max_errors


def _shift_biases(arrays: NamedArrays, offsets: NamedArrays, sign: int) -> NamedArrays:
    """Return `arrays` with `sign * offsets` added. A bias that the model lacks is treated as zero."""
    return arrays | {name: arrays.get(name, 0.0) + sign * offset for name, offset in offsets.items()}
