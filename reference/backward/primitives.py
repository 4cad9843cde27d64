"""The backward passes of linear layers, softmax and dropout."""

import numpy as np

from reference.backward.tape import Tape
from reference.primitives import Bools, Floats


def linear_backward(tape: Tape, inputs_BTD: Floats, d_outputs_BTF: Floats) -> Floats:
    """y = x Wᵀ + b gives dW = dyᵀ x, db = dy and dx = dy W. All tokens use W and b, so dW and db sum over them."""
    d_weight_FD = np.tensordot(d_outputs_BTF, inputs_BTD, axes=([0, 1], [0, 1]))
    tape["d_weight"] += d_weight_FD
    if "bias" in tape:
        tape["d_bias"] += d_outputs_BTF.sum(axis=(0, 1))
    d_inputs_BTD = d_outputs_BTF @ tape["weight"]
    return d_inputs_BTD


def softmax_backward(weights_NS: Floats, d_weights_NS: Floats) -> Floats:
    """p = softmax(x) gives dxᵢ = pᵢ (dpᵢ − Σ pⱼ dpⱼ). Because p sums to 1, adding a constant to dp has no effect."""
    weighted_mean_N1 = np.sum(weights_NS * d_weights_NS, axis=-1, keepdims=True)
    centered_NS = d_weights_NS - weighted_mean_N1
    return weights_NS * centered_NS


def dropout_backward(keep_ND: Bools | None, dropout_rate: float, d_outputs_ND: Floats) -> Floats:
    """Apply the forward pass's scale and mask to the gradient. A dropped value has the gradient 0."""
    if keep_ND is None:
        return d_outputs_ND
    d_kept_ND = d_outputs_ND / (1.0 - dropout_rate)
    return d_kept_ND * keep_ND
