"""The backward passes of normalization, the feed-forward network, residual connections and layers."""

import math

import numpy as np

from reference.backward.attention import multi_head_attention_backward
from reference.backward.primitives import dropout_backward, linear_backward
from reference.backward.tape import Tape
from reference.config import NORM_EPSILON, ModelConfig
from reference.layers import silu
from reference.primitives import Floats


def layer_norm_backward(tape: Tape, d_normed_BTD: Floats) -> Floats:
    """LayerNorm is invariant to scaling and shifting its input, so the gradient loses its components along both."""
    normalized_BTD = tape["normalized_BTD"]
    if "bias" in tape:
        tape["d_bias"] += d_normed_BTD.sum(axis=(0, 1))
    tape["d_gain"] += np.sum(d_normed_BTD * normalized_BTD, axis=(0, 1))
    d_normalized_BTD = d_normed_BTD * tape["gain"]
    projection_BT1 = np.mean(d_normalized_BTD * normalized_BTD, axis=-1, keepdims=True)
    orthogonal_BTD = d_normalized_BTD - projection_BT1 * normalized_BTD
    d_centered_BTD = orthogonal_BTD / np.sqrt(tape["variance_BT1"] + NORM_EPSILON)
    mean_gradient_BT1 = d_centered_BTD.mean(axis=-1, keepdims=True)
    return d_centered_BTD - mean_gradient_BT1


def rms_norm_backward(tape: Tape, d_normed_BTD: Floats) -> Floats:
    """RMSNorm is invariant to scaling its input, so the gradient loses its component along the normalized input."""
    normalized_BTD = tape["normalized_BTD"]
    tape["d_gain"] += np.sum(d_normed_BTD * normalized_BTD, axis=(0, 1))
    d_normalized_BTD = d_normed_BTD * tape["gain"]
    projection_BT1 = np.mean(d_normalized_BTD * normalized_BTD, axis=-1, keepdims=True)
    orthogonal_BTD = d_normalized_BTD - projection_BT1 * normalized_BTD
    return orthogonal_BTD / np.sqrt(tape["mean_square_BT1"] + NORM_EPSILON)


def norm_backward(tape: Tape, config: ModelConfig, d_normed_BTD: Floats) -> Floats:
    if config.norm == "layer":
        return layer_norm_backward(tape, d_normed_BTD)
    return rms_norm_backward(tape, d_normed_BTD)


def gelu_backward(values_NF: Floats, d_outputs_NF: Floats) -> Floats:
    """The product rule on x · Φ(x), with tanh′ = 1 − tanh²."""
    tanh_input_NF = math.sqrt(2 / math.pi) * (values_NF + 0.044715 * values_NF**3)
    tanh_NF = np.tanh(tanh_input_NF)
    cdf_NF = (1.0 + tanh_NF) / 2
    tanh_input_derivative_NF = math.sqrt(2 / math.pi) * (1.0 + 3 * 0.044715 * values_NF**2)
    cdf_derivative_NF = (1.0 - tanh_NF**2) / 2 * tanh_input_derivative_NF
    return d_outputs_NF * (cdf_NF + values_NF * cdf_derivative_NF)


def silu_backward(values_NF: Floats, d_outputs_NF: Floats) -> Floats:
    """The product rule on x · σ(x), with σ′ = σ (1 − σ)."""
    sigmoid_NF = (1.0 + np.tanh(values_NF / 2)) / 2
    sigmoid_derivative_NF = sigmoid_NF * (1.0 - sigmoid_NF)
    return d_outputs_NF * (sigmoid_NF + values_NF * sigmoid_derivative_NF)


def activate_backward(
    tape: Tape, config: ModelConfig, states_BTD: Floats, d_active_BTF: Floats
) -> tuple[Floats | float, Floats]:
    """Return the gradients of `states_BTD`, which only SwiGLU's gate uses, and of `expanded_BTF`."""
    expanded_BTF = tape["expanded_BTF"]
    if config.activation == "relu":
        return 0.0, d_active_BTF * (expanded_BTF > 0.0)
    if config.activation == "gelu":
        return 0.0, gelu_backward(expanded_BTF, d_active_BTF)
    gates_BTF = tape["gates_BTF"]
    d_gates_BTF = silu_backward(gates_BTF, d_active_BTF * expanded_BTF)
    d_states_BTD = linear_backward(tape["gate"], states_BTD, d_gates_BTF)
    return d_states_BTD, d_active_BTF * silu(gates_BTF)


def feed_forward_backward(tape: Tape, config: ModelConfig, states_BTD: Floats, d_update_BTD: Floats) -> Floats:
    d_kept_active_BTF = linear_backward(tape["contract"], tape["kept_active_BTF"], d_update_BTD)
    d_active_BTF = dropout_backward(tape.get("inner_keep"), config.inner_dropout, d_kept_active_BTF)
    d_states_via_gate_BTD, d_expanded_BTF = activate_backward(tape, config, states_BTD, d_active_BTF)
    d_states_via_expand_BTD = linear_backward(tape["expand"], states_BTD, d_expanded_BTF)
    return d_states_via_gate_BTD + d_states_via_expand_BTD


def read_residual_backward(tape: Tape, config: ModelConfig, d_inputs_BTD: Floats) -> Floats:
    if config.norm_placement == "pre":
        return norm_backward(tape["norm"], config, d_inputs_BTD)
    return d_inputs_BTD


def add_residual_backward(tape: Tape, config: ModelConfig, d_output_BTD: Floats) -> tuple[Floats, Floats]:
    """Return the gradients of the residual path and of the sublayer's output. Both terms of a sum get its gradient.

    The residual path's gradient bypasses the sublayer, which keeps it from vanishing in a deep stack.
    """
    is_post_norm = config.norm_placement == "post"
    d_summed_BTD = norm_backward(tape["norm"], config, d_output_BTD) if is_post_norm else d_output_BTD
    d_kept_update_BTD = d_summed_BTD
    d_update_BTD = dropout_backward(tape.get("keep"), config.dropout, d_kept_update_BTD)
    return d_summed_BTD, d_update_BTD


def self_attention_sublayer_backward(tape: Tape, config: ModelConfig, d_output_BTD: Floats) -> Floats:
    """The input is both the queries' `states_BTD` and the keys' and values' `context_BSD`, so two gradients add."""
    inputs_BTD = tape["inputs_BTD"]
    rotary = config.positions == "rotary"
    d_residual_BTD, d_update_BTD = add_residual_backward(tape, config, d_output_BTD)
    d_query_inputs_BTD, d_context_inputs_BTD = multi_head_attention_backward(
        tape, config, inputs_BTD, inputs_BTD, rotary=rotary, d_update_BTD=d_update_BTD
    )
    d_inputs_BTD = d_query_inputs_BTD + d_context_inputs_BTD
    return d_residual_BTD + read_residual_backward(tape, config, d_inputs_BTD)


def cross_attention_sublayer_backward(
    tape: Tape, config: ModelConfig, memory_BSD: Floats, d_output_BTD: Floats
) -> tuple[Floats, Floats]:
    """Return the gradients of the states and of `memory_BSD`, which is the encoder's only path to the loss."""
    inputs_BTD = tape["inputs_BTD"]
    d_residual_BTD, d_update_BTD = add_residual_backward(tape, config, d_output_BTD)
    d_inputs_BTD, d_memory_BSD = multi_head_attention_backward(
        tape, config, inputs_BTD, memory_BSD, rotary=False, d_update_BTD=d_update_BTD
    )
    return d_residual_BTD + read_residual_backward(tape, config, d_inputs_BTD), d_memory_BSD


def feed_forward_sublayer_backward(tape: Tape, config: ModelConfig, d_output_BTD: Floats) -> Floats:
    d_residual_BTD, d_update_BTD = add_residual_backward(tape, config, d_output_BTD)
    d_inputs_BTD = feed_forward_backward(tape, config, tape["inputs_BTD"], d_update_BTD)
    return d_residual_BTD + read_residual_backward(tape, config, d_inputs_BTD)


def encoder_layer_backward(tape: Tape, config: ModelConfig, d_output_BSD: Floats) -> Floats:
    d_self_attention_output_BSD = feed_forward_sublayer_backward(tape["feed_forward"], config, d_output_BSD)
    d_states_BSD = self_attention_sublayer_backward(tape["self_attention"], config, d_self_attention_output_BSD)
    return d_states_BSD


def decoder_layer_backward(
    tape: Tape, config: ModelConfig, memory_BSD: Floats, d_output_BTD: Floats
) -> tuple[Floats, Floats]:
    d_cross_attention_output_BTD = feed_forward_sublayer_backward(tape["feed_forward"], config, d_output_BTD)
    d_self_attention_output_BTD, d_memory_BSD = cross_attention_sublayer_backward(
        tape["cross_attention"], config, memory_BSD, d_cross_attention_output_BTD
    )
    d_states_BTD = self_attention_sublayer_backward(tape["self_attention"], config, d_self_attention_output_BTD)
    return d_states_BTD, d_memory_BSD
