"""Gradient clipping, AdamW, Muon and the learning-rate schedule.

Every value that changes between steps is a tensor, so that the update can be captured in a CUDA graph.
"""

import math
from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from reference.recipe import Recipe
from torch_impl.model.primitives import Compiler
from torch_impl.training.loss_scale import LossScale
from torch_impl.training.parameters import FlatParameters, get_aligned_size

NEWTON_SCHULZ_STEPS = 5


def compute_learning_rate_factor(step: int, fraction_done: float, warmup_steps: int, decay_fraction: float) -> float:
    """Return the warmup-stable-decay factor at `step`, counted from 1. It decays over the last `decay_fraction`."""
    warmup_factor = step / warmup_steps if warmup_steps else 1.0
    decay_factor = (1.0 - fraction_done) / decay_fraction if decay_fraction else 1.0
    return min(1.0, warmup_factor, decay_factor)


def compute_gradient_divisor(gradient: Tensor, token_count_1: Tensor, max_norm: float) -> Tensor:
    """Return the divisor that turns the summed `gradient` into the mean per token, clipped to `max_norm` if not 0."""
    if not max_norm:
        return token_count_1
    if gradient.is_cpu:  # on a CPU, vector_norm sums sequentially and loses precision
        norm = gradient.square().sum().sqrt()
    else:
        norm = torch.linalg.vector_norm(gradient, dtype=token_count_1.dtype)
    return token_count_1.maximum(norm / max_norm)


class ParameterSlice(NamedTuple):
    """The same index range of the four flat buffers."""

    master: Tensor
    working: Tensor
    gradient: Tensor
    first_moment: Tensor  # Adam's first moment, or Muon's momentum


class UpdateScalars(NamedTuple):
    """The scalars that all parameters share in one update."""

    gradient_divisor: Tensor
    learning_rate: Tensor
    bias_correction1: Tensor  # 1 − beta1 ** step
    bias_correction2: Tensor  # 1 − beta2 ** step
    is_finite: Tensor | float  # 0 after a float16 overflow, which leaves both moments unchanged


def apply_adamw(
    parameters: ParameterSlice, second_moment: Tensor, scalars: UpdateScalars, recipe: Recipe, *, weight_decay: float
) -> None:
    """Update both moments and the weights in place (Loshchilov and Hutter, 2019)."""
    gradient = parameters.gradient / scalars.gradient_divisor
    parameters.first_moment.lerp_(gradient, (1.0 - recipe.beta1) * scalars.is_finite)
    second_moment.lerp_(gradient.square_(), (1.0 - recipe.beta2) * scalars.is_finite)
    denominator = (second_moment / scalars.bias_correction2).sqrt_().add_(recipe.epsilon)
    apply_update(
        parameters,
        parameters.first_moment / denominator,
        step_size=scalars.learning_rate / scalars.bias_correction1,
        decay_factor=scalars.learning_rate * weight_decay,
    )


def apply_nesterov_momentum(parameters: ParameterSlice, out: Tensor, scalars: UpdateScalars, momentum: float) -> None:
    """Update Muon's momentum in place, and write the Nesterov update direction to `out`."""
    gradient = parameters.gradient / scalars.gradient_divisor
    parameters.first_moment.lerp_(gradient, (1.0 - momentum) * scalars.is_finite)
    out.copy_(gradient.lerp_(parameters.first_moment, momentum))


def orthogonalize_matrices(matrices_NRC: Tensor, dtype: torch.dtype) -> Tensor:
    """Run Muon's Newton–Schulz iteration in `dtype` on N matrices of R rows and C columns (Jordan et al., 2024)."""
    row_count, column_count = matrices_NRC.shape[1:]
    is_tall = row_count > column_count
    norms_N11 = torch.linalg.vector_norm(matrices_NRC, dim=(1, 2), keepdim=True)
    estimate = (matrices_NRC / (norms_N11 + 1e-7)).to(dtype)
    # This scale matches the RMS of Adam's update. It is folded into the last matmul.
    final_scale = 0.2 * math.sqrt(max(row_count, column_count))
    for iteration in range(1, NEWTON_SCHULZ_STEPS + 1):
        scale = final_scale if iteration == NEWTON_SCHULZ_STEPS else 1.0
        gram = estimate.mT @ estimate if is_tall else estimate @ estimate.mT  # the smaller of the two Gram matrices
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        if is_tall:
            estimate = torch.baddbmm(estimate, estimate, polynomial, beta=3.4445 * scale, alpha=scale)
        else:
            estimate = torch.baddbmm(estimate, polynomial, estimate, beta=3.4445 * scale, alpha=scale)
    return estimate


def apply_update(parameters: ParameterSlice, direction: Tensor, *, step_size: Tensor, decay_factor: Tensor) -> None:
    """Subtract `step_size * direction + decay_factor * weights` from the master weights.

    It also updates the working copy and zeroes the gradient, so that `torch.compile` fuses all three into one pass.
    """
    parameters.master.sub_((parameters.master * decay_factor).addcmul_(direction, step_size))
    parameters.working.copy_(parameters.master)
    parameters.gradient.zero_()


class Optimizer:
    """Applies Muon to the hidden matrices if `recipe.optimizer` is "muon", and AdamW to all other parameters."""

    def __init__(self, parameters: FlatParameters, recipe: Recipe, compiler: Compiler) -> None:
        self.parameters = parameters
        self.recipe = recipe
        self.compiler = compiler

        master = parameters.master
        muon_names = parameters.hidden_names if recipe.optimizer == "muon" else []
        matrix_start = min(parameters.offsets[name] for name, shape in parameters.shapes.items() if len(shape) == 2)
        muon_start = parameters.offsets[muon_names[0]] if muon_names else len(master)
        self._vector_span = slice(matrix_start)
        self._adamw_matrix_span = slice(matrix_start, muon_start)
        self._muon_span = slice(muon_start, None)
        self._muon_groups = [list(names) for _, names in groupby(muon_names, key=parameters.shapes.get)]

        self.learning_rate = master.new_zeros(())
        # Checkpoints store these keys. "mean" and "mean_square" are the first and second moments.
        self.state = {
            "step": master.new_zeros((), dtype=torch.float64),
            "mean": torch.zeros_like(master),
            "mean_square": master.new_zeros(muon_start),
        }
        self.loss_scale = LossScale(master.device) if recipe.precision == "float16" else None
        if self.loss_scale:
            self.state["loss_scale"] = self.loss_scale.scale
            self.state["good_steps"] = self.loss_scale.finite_step_count

    def update(self) -> None:
        """Apply the accumulated gradient at `self.learning_rate`, then zero it, the loss and the token count."""
        scalars = self._compute_update_scalars()
        self._run_adamw(apply_adamw, self._vector_span, scalars, weight_decay=0.0)
        compiled_adamw = self.compiler(apply_adamw)
        self._run_adamw(compiled_adamw, self._adamw_matrix_span, scalars, weight_decay=self.recipe.weight_decay)
        if self._muon_groups:
            self._run_muon(scalars)
        self.parameters.loss_and_tokens.zero_()

    def _compute_update_scalars(self) -> UpdateScalars:
        """Advance the step count and the loss scale, and return the scalars of this update."""
        gradient = self.parameters.gradient
        token_count_1 = self.parameters.loss_and_tokens[1:].clamp(min=1)
        is_finite: Tensor | float = 1.0
        if self.loss_scale is None:
            divisor = compute_gradient_divisor(gradient, token_count_1, self.recipe.clip_norm)
            learning_rate = self.learning_rate
            step = self.state["step"].add_(1)
        else:
            scale, is_finite = self.loss_scale.check_overflow(gradient)
            divisor = compute_gradient_divisor(gradient, token_count_1 * scale, self.recipe.clip_norm)
            learning_rate = self.learning_rate * is_finite
            step = self.state["step"].add_(is_finite).clamp(min=1)
        # Inside the compiled update, the bias corrections would be recomputed for every few elements.
        return UpdateScalars(
            gradient_divisor=divisor,
            learning_rate=learning_rate,
            bias_correction1=1.0 - self.recipe.beta1**step,
            bias_correction2=1.0 - self.recipe.beta2**step,
            is_finite=is_finite,
        )

    def _run_adamw(
        self, adamw: Callable[..., None], span: slice, scalars: UpdateScalars, *, weight_decay: float
    ) -> None:
        adamw(self._get_slice(span), self.state["mean_square"][span], scalars, self.recipe, weight_decay=weight_decay)

    def _run_muon(self, scalars: UpdateScalars) -> None:
        muon_parameters = self._get_slice(self._muon_span)
        # Before normalization, the momentum would underflow in float16.
        directions = torch.empty_like(self.parameters.master if self.loss_scale else self.parameters.working)
        muon_directions = directions[self._muon_span]
        self.compiler(apply_nesterov_momentum)(muon_parameters, muon_directions, scalars, self.recipe.momentum)
        for names in self._muon_groups:
            matrices_NRC = self._get_stacked_view(directions, names)
            matrices_NRC.copy_(orthogonalize_matrices(matrices_NRC, self.parameters.working.dtype))
        self.compiler(apply_update)(
            muon_parameters,
            muon_directions,
            step_size=scalars.learning_rate,
            decay_factor=scalars.learning_rate * self.recipe.weight_decay,
        )

    def _get_slice(self, span: slice) -> ParameterSlice:
        return ParameterSlice(
            master=self.parameters.master[span],
            working=self.parameters.working[span],
            gradient=self.parameters.gradient[span],
            first_moment=self.state["mean"][span],
        )

    def _get_stacked_view(self, flat_buffer: Tensor, names: list[str]) -> Tensor:
        """Return an (N, R, C) view of the matrices `names`, which have one shape and are adjacent in `flat_buffer`."""
        shape = self.parameters.shapes[names[0]]
        row_count, column_count = shape
        return flat_buffer.as_strided(
            size=(len(names), row_count, column_count),
            stride=(get_aligned_size(shape), column_count, 1),
            storage_offset=self.parameters.offsets[names[0]],
        )
