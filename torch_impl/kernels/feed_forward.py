# mypy: allow-untyped-defs
"""The feed-forward network, with the ReLU and its gradient each fused into the epilogue of a matmul."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from reference.config import ModelConfig
from reference.weights import Params
from torch_impl.kernels import Kernel, KernelContext

TILE_SIZE = 128  # the rows, and the columns, of the output tile that one program computes
BLOCK_K = 64  # the block size along the matmul's reduction axis


def feed_forward(params: Params, config: ModelConfig, states_BTD: Tensor) -> Tensor:
    """Replace `Operations.feed_forward`."""
    states_ND = states_BTD.flatten(0, 1)
    update_ND = _FusedFeedForward.apply(states_ND, params["expand"]["weight"], params["contract"]["weight"])
    return update_ND.view_as(states_BTD)


def get_requirements(context: KernelContext) -> dict[str, bool]:
    config = context.config
    return {
        "a ReLU": config.activation == "relu",
        "two matrices and no other weights": context.has_only_matrices(
            "feed_forward", expand=(config.ffn_width, config.width), contract=(config.width, config.ffn_width)
        ),
        "no inner dropout": not config.inner_dropout,
        # Tiles are copied by the Tensor Memory Accelerator, new in Hopper, which needs rows aligned to 16 bytes.
        "a Hopper GPU or later": context.capability >= (9, 0),
        "widths that are multiples of 8": config.width % 8 == 0 and config.ffn_width % 8 == 0,
    }


KERNEL = Kernel(replaces={"feed_forward": feed_forward}, get_requirements=get_requirements)


class _FusedFeedForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states_ND: Tensor, expand_FD: Tensor, contract_DF: Tensor) -> Tensor:
        zero_bias_F = expand_FD.new_zeros(len(expand_FD))  # cuBLAS fuses a ReLU only together with a bias
        active_NF = torch._addmm_activation(zero_bias_F, states_ND, expand_FD.T)
        ctx.save_for_backward(states_ND, expand_FD, contract_DF, active_NF)
        return active_NF @ contract_DF.T

    @staticmethod
    def backward(ctx: Any, d_update_ND: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        states_ND, expand_FD, contract_DF, active_NF = ctx.saved_tensors
        width, ffn_width = contract_DF.shape
        d_expanded_NF = torch.empty_like(active_NF)
        grid = (triton.cdiv(ffn_width, TILE_SIZE) * triton.cdiv(len(states_ND), TILE_SIZE),)
        _gated_matmul_kernel[grid](
            TensorDescriptor.from_tensor(d_expanded_NF, [TILE_SIZE, TILE_SIZE]),
            TensorDescriptor.from_tensor(active_NF, [TILE_SIZE, TILE_SIZE]),
            TensorDescriptor.from_tensor(d_update_ND, [TILE_SIZE, BLOCK_K]),
            TensorDescriptor.from_tensor(contract_DF, [BLOCK_K, TILE_SIZE]),
            D=width,
            F=ffn_width,
            TILE_SIZE=TILE_SIZE,
            BLOCK_K=BLOCK_K,
            num_stages=2,
        )
        d_states_ND = d_expanded_NF @ expand_FD
        d_expand_FD = d_expanded_NF.T @ states_ND
        d_contract_DF = d_update_ND.T @ active_NF
        return d_states_ND, d_expand_FD, d_contract_DF


@triton.jit
def _gated_matmul_kernel(
    output, gate, left, right, D: tl.constexpr, F: tl.constexpr, TILE_SIZE: tl.constexpr, BLOCK_K: tl.constexpr
):
    """Write one tile of `output`: `left` @ `right` where `gate` is positive, and 0 elsewhere."""
    row = tl.program_id(0) // tl.cdiv(F, TILE_SIZE) * TILE_SIZE
    column = tl.program_id(0) % tl.cdiv(F, TILE_SIZE) * TILE_SIZE
    accumulator_NF = tl.zeros((TILE_SIZE, TILE_SIZE), tl.float32)
    for start in range(0, D, BLOCK_K):
        accumulator_NF = tl.dot(left.load([row, start]), right.load([start, column]), accumulator_NF)
    rounded_NF = accumulator_NF.to(output.dtype)
    gated_NF = tl.where(gate.load([row, column]) <= 0, 0.0, rounded_NF)
    output.store([row, column], gated_NF.to(output.dtype))
