# mypy: allow-untyped-defs
"""The output projection and cross-entropy. One kernel computes the loss and overwrites the logits with its gradient."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from reference.config import PAD
from reference.weights import Params
from torch_impl.kernels import Kernel, KernelContext

BLOCK_SIZE = 8192  # the number of logits that a program loads at a time


def linear_cross_entropy(params: Params, states_BTD: Tensor, labels_BT: Tensor, smoothing: float) -> Tensor:
    """Replace `Operations.linear_cross_entropy`."""
    states_ND = states_BTD.flatten(0, 1)
    losses_N = _FusedLinearCrossEntropy.apply(states_ND, params["weight"], labels_BT.flatten(), smoothing)
    return losses_N.view_as(labels_BT)


def get_requirements(context: KernelContext) -> dict[str, bool]:
    return {"no biases": not context.config.biases}


KERNEL = Kernel(replaces={"linear_cross_entropy": linear_cross_entropy}, get_requirements=get_requirements)


class _FusedLinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states_ND: Tensor, weight_VD: Tensor, labels_N: Tensor, smoothing: float) -> Tensor:
        logits_NV = F.linear(states_ND, weight_VD)
        losses_N = torch.empty_like(labels_N, dtype=torch.float32)
        grid = (len(labels_N),)
        _cross_entropy_kernel[grid](
            logits_NV, labels_N, losses_N, smoothing, PAD=PAD, V=len(weight_VD), BLOCK_SIZE=BLOCK_SIZE, num_warps=8
        )
        ctx.save_for_backward(states_ND, weight_VD, logits_NV)  # `logits_NV` now holds the logits' gradient
        return losses_N

    @staticmethod
    def backward(ctx: Any, d_losses_N: Tensor) -> tuple[Tensor, Tensor, None, None]:
        states_ND, weight_VD, d_logits_NV = ctx.saved_tensors
        d_losses_N1 = d_losses_N[:, None].to(states_ND.dtype)
        d_states_ND = (d_logits_NV @ weight_VD).mul_(d_losses_N1)
        d_weight_VD = d_logits_NV.T @ (states_ND * d_losses_N1)
        return d_states_ND, d_weight_VD, None, None


@triton.jit
def _cross_entropy_kernel(
    logits, labels, losses, smoothing, PAD: tl.constexpr, V: tl.constexpr, BLOCK_SIZE: tl.constexpr
):
    """Write one token's loss to `losses`, and overwrite its row of `logits` with that loss's gradient, p − q."""
    token = tl.program_id(0).to(tl.int64)
    row = logits + token * V
    label = tl.load(labels + token).to(tl.int32)
    label_logit = tl.load(row + label).to(tl.float32)

    # The first loop computes an online logsumexp, and the sum of the logits for label smoothing.
    running_max = -float("inf")
    sum_exp = 0.0
    sum_logits = 0.0
    for start in range(0, V, BLOCK_SIZE):
        ids_V = start + tl.arange(0, BLOCK_SIZE)
        logits_V = tl.load(row + ids_V, ids_V < V, -float("inf"), eviction_policy="evict_last").to(tl.float32)
        new_max = tl.maximum(running_max, tl.max(logits_V))
        sum_exp = sum_exp * tl.exp(running_max - new_max) + tl.sum(tl.exp(logits_V - new_max))
        running_max = new_max
        sum_logits = sum_logits + tl.sum(tl.where(ids_V < V, logits_V, 0.0))
    logsumexp = running_max + tl.log(sum_exp)
    is_non_padding = (label != PAD).to(tl.float32)
    tl.store(
        losses + token, (logsumexp - (1.0 - smoothing) * label_logit - smoothing / V * sum_logits) * is_non_padding
    )

    # The second loop writes the gradient. Its loads hit the GPU's cache, where "evict_last" has kept the logits.
    for start in range(0, V, BLOCK_SIZE):
        ids_V = start + tl.arange(0, BLOCK_SIZE)
        logits_V = tl.load(row + ids_V, ids_V < V, eviction_policy="evict_first").to(tl.float32)
        target_probs_V = tl.where(ids_V == label, 1.0 - smoothing + smoothing / V, smoothing / V)
        tl.store(row + ids_V, (tl.exp(logits_V - logsumexp) - target_probs_V) * is_non_padding, ids_V < V)
