"""Cross-entropy with label smoothing (§5.4)."""

from typing import Any

import torch
from torch import Tensor

from reference.config import PAD
from reference.weights import Params
from torch_impl.model.primitives import linear, upcast


def log_softmax(logits_NV: Tensor) -> Tensor:
    return upcast(logits_NV).log_softmax(dim=-1)


def token_losses(logits_BTV: Tensor, labels_BT: Tensor, smoothing: float) -> Tensor:
    """Return each token's smoothed cross-entropy, in at least float32, or 0 where the label is padding."""
    losses_BT = SmoothedCrossEntropy.apply(logits_BTV, labels_BT, smoothing)
    return losses_BT


class SmoothedCrossEntropy(torch.autograd.Function):
    """Cross-entropy with the analytic gradient p − q: one pass over the logits, where autograd would take several."""

    @staticmethod
    def forward(ctx: Any, logits_BTV: Tensor, labels_BT: Tensor, smoothing: float) -> Tensor:
        upcast_logits_BTV = upcast(logits_BTV)
        logsumexp_BT = upcast_logits_BTV.logsumexp(dim=-1)
        label_logit_BT = upcast(logits_BTV.gather(-1, labels_BT[..., None])[..., 0])
        ctx.save_for_backward(logits_BTV, labels_BT, logsumexp_BT)
        ctx.smoothing = smoothing
        smoothed_BT = logsumexp_BT - (1.0 - smoothing) * label_logit_BT - smoothing * upcast_logits_BTV.mean(dim=-1)
        return torch.where(labels_BT != PAD, smoothed_BT, 0.0)

    @staticmethod
    def backward(ctx: Any, d_losses_BT: Tensor) -> tuple[Tensor, None, None]:
        logits_BTV, labels_BT, logsumexp_BT = ctx.saved_tensors
        d_smoothed_BT1 = (d_losses_BT * (labels_BT != PAD))[..., None]
        labels_BT1 = labels_BT[..., None]

        def compute_gradient(logits_BTN: Tensor, target_prob: float) -> Tensor:
            predicted_probs_BTN = (logits_BTN - logsumexp_BT[..., None]).exp_()
            return predicted_probs_BTN.sub_(target_prob).mul_(d_smoothed_BT1).to(logits_BTV.dtype)

        # The target distribution q is uniform except at the label, whose gradient is computed apart and scattered in.
        uniform_prob = ctx.smoothing / logits_BTV.shape[-1]
        label_prob = uniform_prob + 1.0 - ctx.smoothing
        d_label_logit_BT1 = compute_gradient(logits_BTV.gather(-1, labels_BT1), label_prob)
        d_logits_BTV = compute_gradient(logits_BTV, uniform_prob)
        return d_logits_BTV.scatter_(-1, labels_BT1, d_label_logit_BT1), None, None


def linear_cross_entropy(params: Params, states_BTD: Tensor, labels_BT: Tensor, smoothing: float) -> Tensor:
    """The output projection and `token_losses`, compiled together so that float32 logits are never materialized."""
    return token_losses(linear(params, states_BTD), labels_BT, smoothing)
