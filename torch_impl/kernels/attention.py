# mypy: allow-untyped-defs
"""Fused attention over packed rows: RoPE, the mask, the softmax and both matmuls.

A row is short enough for one Triton program to hold a whole head. So, unlike in FlashAttention, the softmax needs no
running maximum, and the backward pass needs no saved statistics and no atomic additions.

In the Triton functions, N is the block size to which T and S are padded.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from reference.config import ModelConfig
from reference.weights import Params
from torch_impl.kernels import Kernel, KernelContext
from torch_impl.model.embedding import RopeCosSin

WARPS_BY_BLOCK_SIZE = {64: 4, 128: 8}


def multi_head_attention(
    params: Params,
    config: ModelConfig,
    states_BTD: Tensor,
    context_BSD: Tensor,
    may_attend_BTS: Tensor,
    rope_cos_sin: RopeCosSin | None,
    cache: None = None,
) -> Tensor:
    """Replace `Operations.multi_head_attention`. Projections of the same input are fused into one matmul."""

    def fused_linear(inputs_BTD: Tensor, *names: str) -> Tensor:
        weights = [params[name]["weight"] for name in names]
        return F.linear(inputs_BTD, torch.cat(weights))

    if context_BSD is states_BTD:
        projections = [fused_linear(states_BTD, "query", "key", "value")]
    else:
        projections = [F.linear(states_BTD, params["query"]["weight"]), fused_linear(context_BSD, "key", "value")]
    merged_BTD = _FusedAttention.apply(may_attend_BTS, rope_cos_sin, config, *projections)
    return F.linear(merged_BTD, params["output"]["weight"])


def get_requirements(context: KernelContext) -> dict[str, bool]:
    config = context.config
    square = (config.width, config.width)
    max_row_length = 128 if context.shared_memory >= 2**17 else 64  # rows of 128 tokens use 113 KiB of shared memory
    return {
        "four square matrices and no other weights": context.has_only_matrices(
            "self_attention", query=square, key=square, value=square, output=square
        ),
        "no inner dropout": not config.inner_dropout,
        "heads 32 or 64 wide": config.head_width in (32, 64),
        f"rows of at most {max_row_length} tokens": context.row_length <= max_row_length,
    }


KERNEL = Kernel(replaces={"multi_head_attention": multi_head_attention}, get_requirements=get_requirements)


class _FusedAttention(torch.autograd.Function):
    """Compute the merged heads from `projections`, whose last axes concatenate the queries, keys and values."""

    @staticmethod
    def forward(
        ctx: Any, may_attend_BTS: Tensor, rope_cos_sin: RopeCosSin | None, config: ModelConfig, *projections: Tensor
    ) -> Tensor:
        batch_size, query_length, key_length = may_attend_BTS.shape
        block_size = min(size for size in WARPS_BY_BLOCK_SIZE if size >= max(query_length, key_length))
        padded_mask_BTN = may_attend_BTS
        if key_length < block_size:
            padded_mask_BTN = F.pad(may_attend_BTS, (0, block_size - key_length))
        mask_bytes_BTN = padded_mask_BTN.view(torch.uint8)
        cosines = sines = None
        rope_stride = 0
        if rope_cos_sin:
            cosines, signed_sines = rope_cos_sin
            sines = signed_sines[..., 1, :]
            rope_stride = cosines.stride(2)

        def launch_kernel(merged: Tensor, gradients: Sequence[Tensor | None], projections: Sequence[Tensor]) -> None:
            queries, keys, values = _split_projections(projections)
            grid = (batch_size * config.heads,)
            _attention_kernel[grid](
                merged, *gradients,
                queries, keys, values, queries.stride(1), keys.stride(1), mask_bytes_BTN, cosines, sines, rope_stride,
                T=query_length, S=key_length, H=config.heads, K=config.head_width, N=block_size,
                num_warps=WARPS_BY_BLOCK_SIZE[block_size],
            )  # fmt: skip

        merged_BTD = projections[0].new_empty(batch_size, query_length, config.width)
        launch_kernel(merged_BTD, gradients=[None, None, None], projections=projections)
        ctx.save_for_backward(*projections)
        ctx.launch_kernel = launch_kernel
        return merged_BTD

    @staticmethod
    def backward(ctx: Any, d_merged_BTD: Tensor) -> tuple[Tensor | None, ...]:
        d_projections = [torch.empty_like(projection) for projection in ctx.saved_tensors]
        ctx.launch_kernel(d_merged_BTD, gradients=_split_projections(d_projections), projections=ctx.saved_tensors)
        return None, None, None, *d_projections


def _split_projections(projections: Sequence[Tensor]) -> list[Tensor]:
    """Return views of the queries, the keys and the values in `projections`."""
    width = sum(projection.shape[-1] for projection in projections) // 3
    views: list[Tensor] = []
    for projection in projections:
        views += projection.split(width, dim=-1)
    return views


@triton.jit
def _get_tile_offsets(tokens_N, stride, WIDTH: tl.constexpr):
    """Return the offsets of the first `WIDTH` elements of each token."""
    return tokens_N[:, None] * stride + tl.arange(0, WIDTH)[None, :]


@triton.jit
def _load_head(head, stride, tokens_N, in_bounds_N1, cosines, sines, rope_stride, K: tl.constexpr):
    """Load one head of `tokens_N`, with RoPE unless `cosines` is None.

    RoPE leaves the two halves of the features interleaved. That permutation does not change any dot product.
    """
    if cosines is None:
        loaded_NK = tl.load(head + _get_tile_offsets(tokens_N, stride, K), in_bounds_N1, 0.0)
    else:
        pointers_NP = head + _get_tile_offsets(tokens_N, stride, K // 2)
        rope_offsets_NP = _get_tile_offsets(tokens_N, rope_stride, K // 2)
        x_NP = tl.load(pointers_NP, in_bounds_N1, 0.0)
        y_NP = tl.load(pointers_NP + K // 2, in_bounds_N1, 0.0)
        cosines_NP = tl.load(cosines + rope_offsets_NP, in_bounds_N1, 0.0).to(tl.float32)
        sines_NP = tl.load(sines + rope_offsets_NP, in_bounds_N1, 0.0).to(tl.float32)
        rotated_NP2 = tl.join(x_NP * cosines_NP - y_NP * sines_NP, y_NP * cosines_NP + x_NP * sines_NP)
        loaded_NK = rotated_NP2.to(head.dtype.element_ty).reshape(tokens_N.shape[0], K)
    return loaded_NK


@triton.jit
def _store_gradient(gradient_NK, head, stride, tokens_N, in_bounds_N1, cosines, sines, rope_stride, K: tl.constexpr):
    """The backward pass of `_load_head`: apply the inverse rotation, if any, and store the gradient."""
    if cosines is None:
        tl.store(head + _get_tile_offsets(tokens_N, stride, K), gradient_NK, in_bounds_N1)
    else:
        pointers_NP = head + _get_tile_offsets(tokens_N, stride, K // 2)
        rope_offsets_NP = _get_tile_offsets(tokens_N, rope_stride, K // 2)
        d_x_NP, d_y_NP = gradient_NK.reshape(tokens_N.shape[0], K // 2, 2).split()
        cosines_NP = tl.load(cosines + rope_offsets_NP, in_bounds_N1)
        sines_NP = tl.load(sines + rope_offsets_NP, in_bounds_N1)
        tl.store(pointers_NP, d_x_NP * cosines_NP + d_y_NP * sines_NP, in_bounds_N1)
        tl.store(pointers_NP + K // 2, d_y_NP * cosines_NP - d_x_NP * sines_NP, in_bounds_N1)


@triton.jit
def _get_token_indices(length, H: tl.constexpr, N: tl.constexpr):
    """Return the batch-wide indices of the tokens in this program's row, and a mask of those within `length`."""
    tokens_N = (tl.program_id(0) // H).to(tl.int64) * length + tl.arange(0, N)
    in_bounds_N1 = (tl.arange(0, N) < length)[:, None]
    return tokens_N, in_bounds_N1


@triton.jit(do_not_specialize=["T", "S"])
def _attention_kernel(
    merged, d_queries, d_keys, d_values,
    queries, keys, values, query_stride, key_stride, may_attend, cosines, sines, rope_stride, T, S,
    H: tl.constexpr, K: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """Compute one head of one row, in the forward pass if `d_queries` is None and otherwise in the backward pass.

    The forward pass writes `merged`. The backward pass reads the output's gradient from `merged`, recomputes the
    attention weights, and writes `d_queries`, `d_keys` and `d_values`.
    """
    head = tl.program_id(0) % H * K  # the offset of this head's first feature
    tokens_T, in_bounds_T1 = _get_token_indices(T, H, N)
    tokens_S, in_bounds_S1 = _get_token_indices(S, H, N)
    queries_TK = _load_head(queries + head, query_stride, tokens_T, in_bounds_T1, cosines, sines, rope_stride, K)
    keys_SK = _load_head(keys + head, key_stride, tokens_S, in_bounds_S1, cosines, sines, rope_stride, K)
    values_SK = tl.load(values + head + _get_tile_offsets(tokens_S, key_stride, K), in_bounds_S1, 0.0)
    if d_queries is not None:  # load early, so that the softmax hides the memory latency
        d_mixed_TK = tl.load(merged + head + _get_tile_offsets(tokens_T, H * K, K), in_bounds_T1, 0.0)

    may_attend_TS = tl.load(may_attend + _get_tile_offsets(tokens_T, N, N), in_bounds_T1, 0) != 0
    scores_TS = tl.dot(queries_TK, keys_SK.T) * (K**-0.5 * 1.4426950408889634)  # e^x = 2^(x log₂ e)
    masked_TS = tl.where(may_attend_TS, scores_TS, -1e30)
    exponentials_TS = tl.exp2(masked_TS - tl.max(masked_TS, 1, keep_dims=True))
    weights_TS = exponentials_TS * (1.0 / tl.sum(exponentials_TS, 1, keep_dims=True))

    if d_queries is None:
        pointers_TK = merged + head + _get_tile_offsets(tokens_T, H * K, K)
        mixed_TK = tl.dot(weights_TS.to(values_SK.dtype), values_SK)
        tl.store(pointers_TK, mixed_TK, in_bounds_T1)
    else:
        d_weights_TS = tl.dot(d_mixed_TK, values_SK.T)
        d_scores_TS = weights_TS * (d_weights_TS - tl.sum(weights_TS * d_weights_TS, 1, keep_dims=True))
        d_products_TS = (d_scores_TS * K**-0.5).to(keys_SK.dtype)
        d_values_SK = tl.dot(weights_TS.to(keys_SK.dtype).T, d_mixed_TK)
        tl.store(d_values + head + _get_tile_offsets(tokens_S, key_stride, K), d_values_SK, in_bounds_S1)
        d_queries_TK = tl.dot(d_products_TS, keys_SK)
        _store_gradient(
            d_queries_TK, d_queries + head, query_stride, tokens_T, in_bounds_T1, cosines, sines, rope_stride, K
        )
        d_keys_SK = tl.dot(d_products_TS.T, queries_TK)
        _store_gradient(d_keys_SK, d_keys + head, key_stride, tokens_S, in_bounds_S1, cosines, sines, rope_stride, K)
