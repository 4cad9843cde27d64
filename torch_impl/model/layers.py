"""Normalization, the feed-forward network (§3.3), residual connections, and encoder and decoder layers (§3.1)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from reference.config import NORM_EPSILON, ModelConfig
from reference.weights import Params
from torch_impl.model.attention import KeysAndValues, KeyValueCache, multi_head_attention
from torch_impl.model.embedding import RopeCosSin
from torch_impl.model.loss import linear_cross_entropy
from torch_impl.model.primitives import Compiler, dropout, linear, skip_compilation

# The residual stream between two sublayers, as returned by `Operations.add_update`. By default it is a tensor. The
# residual kernel returns the operands of the addition instead, and fuses the addition with the next norm.
Stream = Any


def layer_norm(params: Params, states_BTD: Tensor) -> Tensor:
    normed_BTD = F.layer_norm(states_BTD, states_BTD.shape[-1:], params["gain"], params.get("bias"), NORM_EPSILON)
    return normed_BTD


def rms_norm(params: Params, states_BTD: Tensor) -> Tensor:
    normed_BTD = F.rms_norm(states_BTD, states_BTD.shape[-1:], params["gain"], NORM_EPSILON)
    return normed_BTD


def norm(params: Params, config: ModelConfig, states_BTD: Tensor) -> Tensor:
    if config.norm == "layer":
        return layer_norm(params, states_BTD)
    return rms_norm(params, states_BTD)


def activate(params: Params, config: ModelConfig, states_BTD: Tensor, expanded_BTF: Tensor) -> Tensor:
    if config.activation == "relu":
        # Flatten first, so that the ReLU's output is the matrix that the next matmul saves for its backward pass.
        # Otherwise the compiler also saves a boolean mask, which is slow.
        return expanded_BTF.flatten(0, 1).relu().view_as(expanded_BTF)
    if config.activation == "gelu":
        return F.gelu(expanded_BTF, approximate="tanh")
    gates_BTF = linear(params["gate"], states_BTD)
    return F.silu(gates_BTF) * expanded_BTF


def feed_forward(params: Params, config: ModelConfig, states_BTD: Tensor) -> Tensor:
    expanded_BTF = linear(params["expand"], states_BTD)
    active_BTF = activate(params, config, states_BTD, expanded_BTF)
    kept_active_BTF = dropout(active_BTF, params.get("inner_keep"), config.inner_dropout)
    update_BTD = linear(params["contract"], kept_active_BTF)
    return update_BTD


def add_update(params: Params, config: ModelConfig, states_BTD: Tensor | None, update_BTD: Tensor) -> Stream:
    """Return `states_BTD` + dropout(`update_BTD`). For embeddings, which start the stream, `states_BTD` is None."""
    if states_BTD is None:
        return dropout(update_BTD, params.get("keep"), config.dropout)
    kept_update_BTD = dropout(update_BTD, params.get("keep"), config.dropout)
    summed_BTD = states_BTD + kept_update_BTD
    return summed_BTD


def normalize_stream(params: Params, config: ModelConfig, stream: Stream) -> tuple[Tensor, Tensor]:
    """Return the residual stream as a tensor, both before and after the norm."""
    return stream, norm(params, config, stream)


class Operations(NamedTuple):
    """The operations of the stacks that a Triton kernel in `torch_impl/kernels` can replace, and their compiler."""

    add_update: Callable[..., Stream] = add_update
    normalize_stream: Callable[..., tuple[Tensor, Tensor]] = normalize_stream
    multi_head_attention: Callable[..., Tensor] = multi_head_attention
    feed_forward: Callable[..., Tensor] = feed_forward
    linear_cross_entropy: Callable[..., Tensor] = linear_cross_entropy
    compiler: Compiler = skip_compilation


DEFAULT_OPS = Operations()


def read_residual(params: Params, config: ModelConfig, stream: Stream, ops: Operations) -> tuple[Tensor, Tensor]:
    """Return the residual stream as a tensor, and the sublayer's input, which pre-norm normalizes."""
    if config.norm_placement == "pre":
        return ops.normalize_stream(params["norm"], config, stream)
    return stream, stream


def add_residual(
    params: Params, config: ModelConfig, states_BTD: Tensor, update_BTD: Tensor, ops: Operations
) -> Stream:
    """The residual connection: add the sublayer's output `update_BTD` to `states_BTD`, and apply any post-norm."""
    stream = ops.add_update(params, config, states_BTD, update_BTD)
    if config.norm_placement == "post":
        return norm(params["norm"], config, stream)
    return stream


def self_attention_sublayer(
    params: Params,
    config: ModelConfig,
    stream: Stream,
    may_attend_BTT: Tensor,
    rope_cos_sin: RopeCosSin | None,
    cache: KeyValueCache | None,
    ops: Operations,
) -> Stream:
    states, inputs_BTD = read_residual(params, config, stream, ops)
    update_BTD = ops.multi_head_attention(
        params, config, inputs_BTD, inputs_BTD, may_attend_BTS=may_attend_BTT, rope_cos_sin=rope_cos_sin, cache=cache
    )
    return add_residual(params, config, states, update_BTD, ops=ops)


def cross_attention_sublayer(
    params: Params,
    config: ModelConfig,
    stream: Stream,
    memory: Tensor | KeysAndValues,
    may_attend_BTS: Tensor,
    ops: Operations,
) -> Stream:
    states, inputs_BTD = read_residual(params, config, stream, ops)
    update_BTD = ops.multi_head_attention(
        params, config, inputs_BTD, memory, may_attend_BTS=may_attend_BTS, rope_cos_sin=None
    )
    return add_residual(params, config, states, update_BTD, ops=ops)


def feed_forward_sublayer(params: Params, config: ModelConfig, stream: Stream, ops: Operations) -> Stream:
    states, inputs_BTD = read_residual(params, config, stream, ops)
    update_BTD = ops.feed_forward(params, config, inputs_BTD)
    return add_residual(params, config, states, update_BTD, ops=ops)


def encoder_layer(
    params: Params,
    config: ModelConfig,
    stream: Stream,
    may_attend_BSS: Tensor,
    rope_cos_sin: RopeCosSin | None,
    ops: Operations = DEFAULT_OPS,
) -> Stream:
    """Self-attention, then the position-wise feed-forward network (§3.1)."""
    self_attention_output_BSD = self_attention_sublayer(
        params["self_attention"], config, stream, may_attend_BSS, rope_cos_sin=rope_cos_sin, cache=None, ops=ops
    )
    output_BSD = feed_forward_sublayer(params["feed_forward"], config, self_attention_output_BSD, ops)
    return output_BSD


def decoder_layer(
    params: Params,
    config: ModelConfig,
    stream: Stream,
    may_attend_BTT: Tensor,
    memory: Tensor | KeysAndValues,
    may_attend_BTS: Tensor,
    rope_cos_sin: RopeCosSin | None,
    cache: KeyValueCache | None = None,
    ops: Operations = DEFAULT_OPS,
) -> Stream:
    """Masked self-attention, then encoder-decoder attention, then the position-wise feed-forward network (§3.1)."""
    self_attention_output_BTD = self_attention_sublayer(
        params["self_attention"], config, stream, may_attend_BTT, rope_cos_sin=rope_cos_sin, cache=cache, ops=ops
    )
    cross_attention_output_BTD = cross_attention_sublayer(
        params["cross_attention"], config, self_attention_output_BTD, memory, may_attend_BTS=may_attend_BTS, ops=ops
    )
    output_BTD = feed_forward_sublayer(params["feed_forward"], config, cross_attention_output_BTD, ops)
    return output_BTD
