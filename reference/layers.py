"""Normalization, the feed-forward network (§3.3), residual connections, and encoder and decoder layers (§3.1)."""

import math

import numpy as np

from reference.attention import multi_head_attention
from reference.config import NORM_EPSILON, ModelConfig
from reference.primitives import Bools, Floats, dropout, linear
from reference.weights import Params


def layer_norm(params: Params, states_BTD: Floats) -> Floats:
    """LayerNorm: (x − mean) / √(variance + ε) · gain + bias, over each token's features (Ba et al., 2016)."""
    mean_BT1 = states_BTD.mean(axis=-1, keepdims=True)
    centered_BTD = states_BTD - mean_BT1
    variance_BT1 = np.mean(centered_BTD**2, axis=-1, keepdims=True)
    normalized_BTD = centered_BTD / np.sqrt(variance_BT1 + NORM_EPSILON)
    normed_BTD = normalized_BTD * params["gain"] + params.get("bias", 0.0)
    return normed_BTD


def rms_norm(params: Params, states_BTD: Floats) -> Floats:
    """RMSNorm: x / √(mean(x²) + ε) · gain, which is LayerNorm without centering (Zhang and Sennrich, 2019)."""
    mean_square_BT1 = np.mean(states_BTD**2, axis=-1, keepdims=True)
    normalized_BTD = states_BTD / np.sqrt(mean_square_BT1 + NORM_EPSILON)
    normed_BTD = normalized_BTD * params["gain"]
    return normed_BTD


def norm(params: Params, config: ModelConfig, states_BTD: Floats) -> Floats:
    """Apply LayerNorm, as in the paper, or RMSNorm, according to `config.norm`."""
    if config.norm == "layer":
        return layer_norm(params, states_BTD)
    return rms_norm(params, states_BTD)


def gelu(values_NF: Floats) -> Floats:
    """GELU: x Φ(x), with the tanh approximation of the standard normal CDF Φ (Hendrycks and Gimpel, 2016)."""
    tanh_input_NF = math.sqrt(2 / math.pi) * (values_NF + 0.044715 * values_NF**3)
    cdf_NF = (1.0 + np.tanh(tanh_input_NF)) / 2
    return values_NF * cdf_NF


def silu(values_NF: Floats) -> Floats:
    """SiLU: x σ(x). The sigmoid σ is computed with tanh, which cannot overflow."""
    sigmoid_NF = (1.0 + np.tanh(values_NF / 2)) / 2
    return values_NF * sigmoid_NF


def activate(params: Params, config: ModelConfig, states_BTD: Floats, expanded_BTF: Floats) -> Floats:
    """Apply ReLU, as in the paper, GELU or SwiGLU, which gates with a second projection (Shazeer, 2020)."""
    if config.activation == "relu":
        return np.maximum(expanded_BTF, 0.0)
    if config.activation == "gelu":
        return gelu(expanded_BTF)
    gates_BTF = linear(params["gate"], states_BTD)
    return silu(gates_BTF) * expanded_BTF


def feed_forward(params: Params, config: ModelConfig, states_BTD: Floats) -> Floats:
    """The position-wise feed-forward network: activation(x W₁ᵀ + b₁) W₂ᵀ + b₂ (§3.3, equation 2)."""
    expanded_BTF = linear(params["expand"], states_BTD)
    active_BTF = activate(params, config, states_BTD, expanded_BTF)
    kept_active_BTF = dropout(active_BTF, params.get("inner_keep"), config.inner_dropout)
    update_BTD = linear(params["contract"], kept_active_BTF)
    return update_BTD


def read_residual(params: Params, config: ModelConfig, states_BTD: Floats) -> Floats:
    """Return the input of a sublayer f. Pre-norm computes x + f(norm(x)); the paper's post-norm, norm(x + f(x))."""
    if config.norm_placement == "pre":
        return norm(params["norm"], config, states_BTD)
    return states_BTD


def add_residual(params: Params, config: ModelConfig, states_BTD: Floats, update_BTD: Floats) -> Floats:
    """The residual connection: add the sublayer's output `update_BTD`, after dropout, to `states_BTD` (§3.1, §5.4)."""
    kept_update_BTD = dropout(update_BTD, params.get("keep"), config.dropout)
    summed_BTD = states_BTD + kept_update_BTD
    if config.norm_placement == "post":
        return norm(params["norm"], config, summed_BTD)
    return summed_BTD


def self_attention_sublayer(params: Params, config: ModelConfig, states_BTD: Floats, may_attend_BTT: Bools) -> Floats:
    """Self-attention with its residual connection: queries, keys and values come from one sequence (§3.2.3)."""
    inputs_BTD = read_residual(params, config, states_BTD)
    rotary = config.positions == "rotary"
    update_BTD = multi_head_attention(params, config, inputs_BTD, inputs_BTD, may_attend_BTT, rotary=rotary)
    return add_residual(params, config, states_BTD, update_BTD)


def cross_attention_sublayer(
    params: Params, config: ModelConfig, states_BTD: Floats, memory_BSD: Floats, may_attend_BTS: Bools
) -> Floats:
    """Encoder-decoder attention with its residual connection: keys and values come from `memory_BSD` (§3.2.3).

    RoPE is never applied, because a target position and a source position have no meaningful relative position.
    """
    inputs_BTD = read_residual(params, config, states_BTD)
    update_BTD = multi_head_attention(params, config, inputs_BTD, memory_BSD, may_attend_BTS, rotary=False)
    return add_residual(params, config, states_BTD, update_BTD)


def feed_forward_sublayer(params: Params, config: ModelConfig, states_BTD: Floats) -> Floats:
    """The feed-forward network with its residual connection."""
    inputs_BTD = read_residual(params, config, states_BTD)
    update_BTD = feed_forward(params, config, inputs_BTD)
    return add_residual(params, config, states_BTD, update_BTD)


def encoder_layer(params: Params, config: ModelConfig, states_BSD: Floats, may_attend_BSS: Bools) -> Floats:
    """Self-attention, then the position-wise feed-forward network (§3.1)."""
    self_attention_output_BSD = self_attention_sublayer(params["self_attention"], config, states_BSD, may_attend_BSS)
    output_BSD = feed_forward_sublayer(params["feed_forward"], config, self_attention_output_BSD)
    return output_BSD


def decoder_layer(
    params: Params,
    config: ModelConfig,
    states_BTD: Floats,
    may_attend_BTT: Bools,
    memory_BSD: Floats,
    may_attend_BTS: Bools,
) -> Floats:
    """Masked self-attention, then encoder-decoder attention, then the position-wise feed-forward network (§3.1)."""
    self_attention_output_BTD = self_attention_sublayer(params["self_attention"], config, states_BTD, may_attend_BTT)
    cross_attention_output_BTD = cross_attention_sublayer(
        params["cross_attention"], config, self_attention_output_BTD, memory_BSD, may_attend_BTS=may_attend_BTS
    )
    output_BTD = feed_forward_sublayer(params["feed_forward"], config, cross_attention_output_BTD)
    return output_BTD
