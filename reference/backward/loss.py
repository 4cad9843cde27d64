"""The start of the backward pass: the gradient of the loss with respect to the logits."""

import numpy as np

from reference.config import PAD
from reference.primitives import Floats, Ints, softmax


def token_losses_backward(logits_BTV: Floats, labels_BT: Ints, smoothing: float, d_losses_BT: Floats) -> Floats:
    """The gradient of cross-entropy is p − q: the predicted distribution minus the smoothed target distribution."""
    vocab_size = logits_BTV.shape[-1]
    d_smoothed_BT = np.where(labels_BT != PAD, d_losses_BT, 0.0)
    predicted_probs_BTV = softmax(logits_BTV)
    one_hot_BTV = np.arange(vocab_size) == labels_BT[:, :, None]
    target_probs_BTV = (1.0 - smoothing) * one_hot_BTV + smoothing / vocab_size
    difference_BTV = predicted_probs_BTV - target_probs_BTV
    d_logits_BTV = difference_BTV * d_smoothed_BT[:, :, None]
    return d_logits_BTV


def mean_loss_backward(logits_BTV: Floats, labels_BT: Ints, smoothing: float) -> Floats:
    """Return the gradient of `mean_loss`. In a mean over n tokens, each token's loss has the gradient 1/n."""
    token_count = int(np.sum(labels_BT != PAD))
    d_losses_BT = np.ones(labels_BT.shape) / max(token_count, 1)
    return token_losses_backward(logits_BTV, labels_BT, smoothing, d_losses_BT)
