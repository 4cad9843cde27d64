"""Linear layers, softmax and dropout: the operations that every other module uses. Start reading here.

Section numbers refer to "Attention Is All You Need" (Vaswani et al., 2017). In both twins, an array's name ends with
one letter for each of its axes:

    B  batch size                   D  model width (d_model)         V  vocabulary size
    S  source (or key) length       H  attention heads (h)           F  feed-forward width (d_ff)
    T  target (or query) length     K  head width (d_k = D / H)      P  feature pairs
    N  any leading axes             W  beam width                    1  an axis kept for broadcasting

In every mask, True means "may attend" or "keep".
"""

import numpy as np
from numpy.typing import NDArray

from reference.weights import Params

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]


def linear(params: Params, inputs_BTD: Floats) -> Floats:
    """x Wᵀ + b, where W has the shape (outputs, inputs) and the bias b is optional."""
    return inputs_BTD @ params["weight"].T + params.get("bias", 0.0)


def softmax(scores_NS: Floats) -> Floats:
    """exp(xᵢ) / Σ exp(xⱼ) over the last axis. A fully masked row, in which every score is −∞, gives zeros."""
    max_N1 = scores_NS.max(axis=-1, keepdims=True)
    is_fully_masked_N1 = max_N1 == -np.inf
    shifted_NS = scores_NS - np.where(is_fully_masked_N1, 0.0, max_N1)  # prevents overflow, and cancels in the ratio
    exponentials_NS = np.exp(shifted_NS)
    sum_N1 = exponentials_NS.sum(axis=-1, keepdims=True)
    return exponentials_NS / np.where(is_fully_masked_N1, 1.0, sum_N1)


def dropout(values_ND: Floats, keep_ND: Bools | None, dropout_rate: float) -> Floats:
    """Zero the values where `keep_ND` is False, and scale the rest to preserve the expected value (§5.4)."""
    if keep_ND is None:
        return values_ND
    kept_ND = values_ND * keep_ND
    return kept_ND / (1.0 - dropout_rate)
