"""Cross-entropy with label smoothing (§5.4)."""

import numpy as np

from reference.config import PAD
from reference.primitives import Floats, Ints


def log_softmax(logits_NV: Floats) -> Floats:
    """xᵢ − log Σ exp(xⱼ) over the last axis, which stays finite where softmax(x) underflows to zero."""
    shifted_NV = logits_NV - logits_NV.max(axis=-1, keepdims=True)
    sum_N1 = np.exp(shifted_NV).sum(axis=-1, keepdims=True)
    return shifted_NV - np.log(sum_N1)


def token_losses(logits_BTV: Floats, labels_BT: Ints, smoothing: float) -> Floats:
    """Return each token's cross-entropy −Σ q log p, or 0 where the label is padding.

    The target distribution q gives 1 − `smoothing` to the label, and spreads `smoothing` uniformly over the vocabulary.
    """
    log_probs_BTV = log_softmax(logits_BTV)
    label_log_prob_BT1 = np.take_along_axis(log_probs_BTV, labels_BT[:, :, None], axis=-1)
    mean_log_prob_BT = log_probs_BTV.mean(axis=-1)
    smoothed_BT = -(1.0 - smoothing) * label_log_prob_BT1[:, :, 0] - smoothing * mean_log_prob_BT
    losses_BT = np.where(labels_BT != PAD, smoothed_BT, 0.0)
    return losses_BT


def mean_loss(logits_BTV: Floats, labels_BT: Ints, smoothing: float) -> np.float64:
    """Return the mean of `token_losses` over the non-padding tokens of the whole batch, not over its sentences."""
    losses_BT = token_losses(logits_BTV, labels_BT, smoothing)
    token_count = int(np.count_nonzero(labels_BT != PAD))
    return losses_BT.sum() / max(token_count, 1)
