# mypy: allow-untyped-defs
"""Dropout, the residual addition and the next norm, fused into one forward kernel and one backward kernel.

In this module's shape suffixes, N counts tokens, P counts the programs of the backward kernel, and G counts gains.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from reference.config import NORM_EPSILON, ModelConfig
from reference.weights import STACKS, Params, iterate_sublayers
from torch_impl.kernels import Kernel, KernelContext

TOKENS_PER_PROGRAM = 32  # in the backward kernel
TILE_ELEMENTS = 2048  # the number of elements that a program loads at a time


class DeferredAdd(NamedTuple):
    """The residual stream `states_BTD` + dropout(`update_BTD`), with the addition deferred until the next norm."""

    states_BTD: Tensor | None
    update_BTD: Tensor
    keep_BTD: Tensor | None


def add_update(params: Params, config: ModelConfig, states_BTD: Tensor | None, update_BTD: Tensor) -> DeferredAdd:
    """Replace `Operations.add_update`. This only collects the operands for `normalize_stream`."""
    return DeferredAdd(states_BTD, update_BTD, keep_BTD=params.get("keep"))


def normalize_stream(params: Params, config: ModelConfig, stream: DeferredAdd) -> tuple[Tensor, Tensor]:
    """Replace `Operations.normalize_stream`. Return the sum, both before and after the norm."""
    return _FusedAddNorm.apply(*stream, params["gain_per_program"], config)


def expand_gains(config: ModelConfig, weights: Mapping[str, Tensor], token_count: int) -> dict[str, Tensor]:
    """Return a (P, D) view of every norm's gain, with one row for each program of the backward kernel.

    Each program writes a partial gradient for its row. Autograd then sums the rows of all the gains in one reduction.
    """
    paths = list(STACKS)
    for stack in STACKS:
        paths += [sublayer.path for sublayer in iterate_sublayers(config, stack)]
    gains_GD = torch.stack([weights[f"{path}.norm.gain"] for path in paths])
    program_count = triton.cdiv(token_count, TOKENS_PER_PROGRAM)
    gains_GPD = gains_GD[:, None].expand(-1, program_count, -1)
    return {f"{path}.norm.gain_per_program": gain_PD for path, gain_PD in zip(paths, gains_GPD.unbind(), strict=True)}


def get_requirements(context: KernelContext) -> dict[str, bool]:
    config = context.config
    return {
        "pre-norm with a final norm": config.norm_placement == "pre" and config.final_norm,
        "RMSNorm, or LayerNorm without biases": config.norm == "rms" or (config.norm == "layer" and not config.biases),
    }


KERNEL = Kernel(
    replaces={"add_update": add_update, "normalize_stream": normalize_stream},
    get_requirements=get_requirements,
    get_weight_views=expand_gains,
)


class _FusedAddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, states: Tensor | None, update: Tensor, keep: Tensor | None, gain_PD: Tensor, config: ModelConfig
    ) -> tuple[Tensor, Tensor]:
        summed = torch.empty_like(update)
        normed = torch.empty_like(update)
        token_count = update.numel() // config.width
        constants = _get_kernel_constants(config)
        grid = (triton.cdiv(token_count, constants["TILE_ROWS"]),)
        _add_norm_forward_kernel[grid](summed, normed, states, update, keep, gain_PD, N=token_count, **constants)
        ctx.save_for_backward(summed, keep, gain_PD)
        ctx.set_materialize_grads(False)
        ctx.config = config
        ctx.token_count = token_count
        return summed, normed

    @staticmethod
    def backward(ctx: Any, d_summed: Tensor | None, d_normed: Tensor) -> tuple[Tensor | None, ...]:
        summed, keep, gain_PD = ctx.saved_tensors
        d_states = torch.empty_like(summed) if ctx.needs_input_grad[0] else None
        d_update = torch.empty_like(summed)
        d_gain_PD = gain_PD.new_empty(gain_PD.shape)
        grid = (len(gain_PD),)
        _add_norm_backward_kernel[grid](
            d_states, d_update, d_gain_PD, d_summed, d_normed.contiguous(), summed, keep, gain_PD,
            N=ctx.token_count, TOKENS_PER_PROGRAM=TOKENS_PER_PROGRAM, **_get_kernel_constants(ctx.config),
        )  # fmt: skip
        return d_states, d_update, None, d_gain_PD, None


def _get_kernel_constants(config: ModelConfig) -> dict[str, Any]:
    """Return the `tl.constexpr` arguments that both kernels take."""
    block_size = triton.next_power_of_2(config.width)
    return {
        "DROPOUT_SCALE": 1 / (1 - config.dropout),
        "IS_CENTERED": config.norm == "layer",
        "EPSILON": NORM_EPSILON,
        "D": config.width,
        "BLOCK_SIZE": block_size,
        "TILE_ROWS": min(TOKENS_PER_PROGRAM, max(1, TILE_ELEMENTS // block_size)),
    }


@triton.jit
def _normalize_rows(summed_ND, in_bounds_ND, IS_CENTERED: tl.constexpr, EPSILON: tl.constexpr, D: tl.constexpr):
    """Return LayerNorm (if `IS_CENTERED`) or RMSNorm without the gain, and each row's reciprocal std or RMS."""
    if IS_CENTERED:
        summed_ND = tl.where(in_bounds_ND, summed_ND - tl.sum(summed_ND, 1, keep_dims=True) / D, 0.0)
    rstd_N1 = tl.rsqrt(tl.sum(summed_ND * summed_ND, 1, keep_dims=True) / D + EPSILON)
    return summed_ND * rstd_N1, rstd_N1


@triton.jit(do_not_specialize=["N"])
def _add_norm_forward_kernel(
    summed, normed, states, update, keep, gain, N, DROPOUT_SCALE: tl.constexpr, IS_CENTERED: tl.constexpr,
    EPSILON: tl.constexpr, D: tl.constexpr, BLOCK_SIZE: tl.constexpr, TILE_ROWS: tl.constexpr,
):  # fmt: skip
    """Write `summed` = `states` + dropout(`update`) and `normed` = norm(`summed`), for `TILE_ROWS` tokens."""
    tokens_N1 = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    features_1D = tl.arange(0, BLOCK_SIZE)[None, :]
    offsets_ND = tokens_N1 * D + features_1D
    in_bounds_ND = (tokens_N1 < N) & (features_1D < D)
    accumulator_ND = tl.load(update + offsets_ND, in_bounds_ND, 0.0).to(tl.float32)
    if keep is not None:
        accumulator_ND *= tl.load(keep + offsets_ND, in_bounds_ND, 0) * DROPOUT_SCALE
    if states is not None:
        accumulator_ND += tl.load(states + offsets_ND, in_bounds_ND, 0.0)
    summed_ND = accumulator_ND.to(summed.dtype.element_ty)
    normalized_ND, _ = _normalize_rows(summed_ND.to(tl.float32), in_bounds_ND, IS_CENTERED, EPSILON, D)
    tl.store(summed + offsets_ND, summed_ND, in_bounds_ND)
    tl.store(normed + offsets_ND, normalized_ND * tl.load(gain + features_1D, features_1D < D), in_bounds_ND)


@triton.jit(do_not_specialize=["N"])
def _add_norm_backward_kernel(
    d_states, d_update, d_gain, d_summed, d_normed, summed, keep, gain, N,
    TOKENS_PER_PROGRAM: tl.constexpr, DROPOUT_SCALE: tl.constexpr, IS_CENTERED: tl.constexpr,
    EPSILON: tl.constexpr, D: tl.constexpr, BLOCK_SIZE: tl.constexpr, TILE_ROWS: tl.constexpr,
):  # fmt: skip
    """Write `d_states` and `d_update` for `TOKENS_PER_PROGRAM` tokens, and their partial sum of `d_gain`."""
    features_1D = tl.arange(0, BLOCK_SIZE)[None, :]
    gain_1D = tl.load(gain + features_1D, features_1D < D, 0.0)
    d_gain_ND = tl.zeros((TILE_ROWS, BLOCK_SIZE), tl.float32)
    for start in range(0, TOKENS_PER_PROGRAM, TILE_ROWS):
        tokens_N1 = tl.program_id(0).to(tl.int64) * TOKENS_PER_PROGRAM + start + tl.arange(0, TILE_ROWS)[:, None]
        offsets_ND = tokens_N1 * D + features_1D
        in_bounds_ND = (tokens_N1 < N) & (features_1D < D)
        summed_ND = tl.load(summed + offsets_ND, in_bounds_ND, 0.0).to(tl.float32)
        d_normed_ND = tl.load(d_normed + offsets_ND, in_bounds_ND, 0.0).to(tl.float32)
        d_residual_ND = 0.0 if d_summed is None else tl.load(d_summed + offsets_ND, in_bounds_ND)
        keep_ND = 1 if keep is None else tl.load(keep + offsets_ND, in_bounds_ND)
        normalized_ND, rstd_N1 = _normalize_rows(summed_ND, in_bounds_ND, IS_CENTERED, EPSILON, D)
        d_gain_ND += d_normed_ND * normalized_ND
        d_normalized_ND = d_normed_ND * gain_1D
        projection_N1 = tl.sum(d_normalized_ND * normalized_ND, 1, keep_dims=True) / D
        orthogonal_ND = d_normalized_ND - normalized_ND * projection_N1
        if IS_CENTERED:
            orthogonal_ND -= tl.sum(d_normalized_ND, 1, keep_dims=True) / D
        d_summed_ND = orthogonal_ND * rstd_N1 + d_residual_ND
        if d_states is not None:
            tl.store(d_states + offsets_ND, d_summed_ND, in_bounds_ND)
        tl.store(
            d_update + offsets_ND, d_summed_ND if keep is None else d_summed_ND * keep_ND * DROPOUT_SCALE, in_bounds_ND
        )
    tl.store(d_gain + tl.program_id(0) * D + features_1D, tl.sum(d_gain_ND, 0, keep_dims=True), features_1D < D)
