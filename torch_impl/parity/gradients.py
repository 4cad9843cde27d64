"""Comparisons of the twin's autograd gradients with derivatives of the oracle's forward pass."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from reference import loss as oracle
from reference.backward.complex_step import compute_directional_derivative
from reference.backward.loss import token_losses_backward
from reference.backward.model import backward
from reference.backward.options import find_unsupported_options
from reference.backward.tape import get_gradient_name, get_gradients, record_tape
from reference.debugger.gradients import trace_gradients
from reference.model import forward
from reference.trace import trace
from reference.weights import get_weight_specs, nest
from torch_impl.model import loss as twin_loss
from torch_impl.model import model as twin
from torch_impl.parity.cases import Case, NamedArrays
from torch_impl.parity.compare import Comparison, compare_arrays, to_array
from torch_impl.parity.forward import compare_non_padding, to_tensors


def compute_oracle_losses(case: Case, arrays: NamedArrays, smoothing: float) -> np.ndarray:
    """Return the oracle's loss for each target token. `arrays` holds the weights and any dropout masks."""
    source_BS, target_BT, labels_BT = case.batch
    logits_BTV = forward(nest(arrays), case.config, source_BS, target_BT)
    return oracle.token_losses(logits_BTV, labels_BT, smoothing)


def compute_twin_gradients(
    case: Case,
    arrays: NamedArrays,
    smoothing: float,
    cotangent_BT: np.ndarray,
    *,
    device: torch.device,
    dtype: torch.dtype,
) -> NamedArrays:
    """Return each weight's gradient of `sum(losses * cotangent_BT)`, from the eager, unpacked twin in `dtype`."""
    tensors = to_tensors(arrays, device)
    leaves = {name: tensors[name].to(dtype).requires_grad_() for name in case.weights}
    params = nest(tensors | leaves)
    source_BS, target_BT, labels_BT = to_tensors(case.batch._asdict(), device).values()
    losses_BT = twin.compute_token_losses(
        params, case.config, source_BS, target_BT, labels_BT=labels_BT, smoothing=smoothing
    )
    return {name: to_array(gradient) for name, gradient in _backpropagate(losses_BT, cotangent_BT, leaves).items()}


def _backpropagate(
    losses_BT: torch.Tensor, cotangent_BT: np.ndarray, inputs: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Return the gradient of `sum(losses_BT * cotangent_BT)` for each of `inputs`. An unused input's is zero."""
    loss = (losses_BT * torch.as_tensor(cotangent_BT, device=losses_BT.device)).sum()
    gradients = torch.autograd.grad(loss, list(inputs.values()), materialize_grads=True)
    return dict(zip(inputs, gradients, strict=True))


def compare_gradients(case: Case, smoothing: float, device: torch.device, *, per_weight: bool) -> Iterator[Comparison]:
    """Compare with the complex-step derivative along a random direction in all weights, and each if `per_weight`.

    An error in one gradient propagates to every gradient computed from it, so a failure names the first wrong gradient
    in backward order: an intermediate tensor's if the oracle's analytic backward pass is valid, otherwise a weight's.
    """
    arrays = case.weights | case.sample_masks()
    cotangent_BT = sample_cotangent(case)
    gradients = compute_twin_gradients(case, arrays, smoothing, cotangent_BT, device=device, dtype=torch.float64)
    overall = compare_directional_derivative(
        "all the weights", list(case.weights), gradients, case=case, smoothing=smoothing
    )
    if not overall.passed and _is_analytic_backward_valid(case, smoothing):
        yield from compare_intermediate_gradients(case, smoothing, device)
    if per_weight or not overall.passed:
        for name in reversed(get_weight_specs(case.config)):
            yield compare_directional_derivative(name, [name], gradients, case=case, smoothing=smoothing)
    yield overall


def sample_cotangent(case: Case) -> np.ndarray:
    """Return a random coefficient for each token's loss. With equal coefficients, gradient errors could cancel."""
    rng = np.random.default_rng([case.seed, 3])
    return rng.standard_normal(case.batch.labels_BT.shape)


def compare_directional_derivative(
    label: str, names: list[str], gradients: NamedArrays, case: Case, smoothing: float
) -> Comparison:
    """Compare `gradients` with the oracle's complex-step derivative along a random direction in the weights `names`."""
    rng = np.random.default_rng([case.seed, 6])
    directions = {name: rng.standard_normal(gradients[name].shape, dtype=np.float32) for name in names}
    compute_losses = partial(compute_oracle_losses, case, smoothing=smoothing)
    derivatives_BT = compute_directional_derivative(compute_losses, case.weights | case.sample_masks(), directions)
    terms_BT = derivatives_BT * sample_cotangent(case)
    actual = sum(np.sum(gradients[name] * directions[name]) for name in names)
    # The terms may cancel. Appending their L1 norm to both arrays makes the tolerance relative to that norm.
    l1_norm = np.abs(terms_BT).sum()
    return compare_arrays(f"gradient of {label}", [actual, l1_norm], [terms_BT.sum(), l1_norm])


def build_backward_arguments(case: Case, smoothing: float) -> tuple[Any, ...]:
    """Return the arguments of the oracle's `backward` that follow `tape`."""
    source_BS, target_BT, labels_BT = case.batch
    logits_BTV = forward(nest(case.weights | case.sample_masks()), case.config, source_BS, target_BT)
    d_logits_BTV = token_losses_backward(logits_BTV, labels_BT, smoothing, sample_cotangent(case))
    return case.config, source_BS, target_BT, d_logits_BTV


def compute_analytic_gradients(case: Case, smoothing: float) -> NamedArrays:
    """Return each weight's gradient from the oracle's analytic backward pass."""
    tape = record_tape(case.weights, case.sample_masks(), case.config, case.batch.source_BS, case.batch.target_BT)
    backward(tape, *build_backward_arguments(case, smoothing))
    return get_gradients(tape, case.weights)


def _is_analytic_backward_valid(case: Case, smoothing: float) -> bool:
    """Return whether reference/backward/ matches the forward pass, which a user may edit without updating it."""
    if find_unsupported_options(case.config):
        return False
    try:
        gradients = compute_analytic_gradients(case, smoothing)
    except (KeyError, ValueError):  # an intermediate tensor was renamed or reshaped
        return False
    comparison = compare_directional_derivative(
        "the analytic backward pass", list(gradients), gradients, case=case, smoothing=smoothing
    )
    return comparison.passed


def compare_intermediate_gradients(case: Case, smoothing: float, device: torch.device) -> Iterator[Comparison]:
    """Compare each intermediate tensor's autograd gradient with its analytic gradient, starting from the logits."""
    expected = trace_gradients(case.weights, case.sample_masks(), *build_backward_arguments(case, smoothing))
    actual = _compute_twin_intermediate_gradients(case, smoothing, device)
    forward_names = {get_gradient_name(name): name for name in actual}
    for gradient_name, traced in expected.items():
        if gradient_name not in forward_names:
            continue
        name = forward_names[gradient_name]
        comparison = compare_non_padding(name, actual[name], traced, case)._replace(name=f"gradient of {name}")
        if not comparison.passed:
            replay_command = f"{case.format_replay_command(gradient_name)} --smoothing {smoothing}"
            comparison = comparison._replace(replay_command=replay_command)
        yield comparison


def _compute_twin_intermediate_gradients(case: Case, smoothing: float, device: torch.device) -> dict[str, torch.Tensor]:
    tensors = to_tensors(case.weights | case.sample_masks(), device)
    for name in case.weights:
        tensors[name].requires_grad_()
    source_BS, target_BT, labels_BT = to_tensors(case.batch._asdict(), device).values()
    recorded = trace(twin.forward, nest(tensors), case.config, source_BS, target_BT)
    # Autograd sums a tensor's gradient over all its uses. If it has several trace names, that sum is the first name's.
    first_names = {id(traced.value): name for name, traced in reversed(recorded.items())}
    intermediates = {name: recorded[name].value for name in first_names.values() if recorded[name].value.requires_grad}
    losses_BT = twin_loss.token_losses(intermediates["output.logits"], labels_BT, smoothing)
    return _backpropagate(losses_BT, sample_cotangent(case), intermediates)
