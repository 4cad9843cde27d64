"""The oracle's components as plain functions of arrays, with the arguments that `check` passes to a user's function."""

from typing import Any

from reference import attention as reference_attention
from reference import embedding, layers
from reference.config import ModelConfig
from reference.primitives import Bools, Floats, Ints


def attention(queries: Floats, keys: Floats, values: Floats, may_attend: Bools) -> Floats:
    return reference_attention.attention(queries, keys, values, may_attend[:, 0])


def multi_head_attention(states: Floats, context: Floats, may_attend: Bools, *weights_and_head_count: Any) -> Floats:
    *weights, head_count = weights_and_head_count
    names = ("query", "key", "value", "output")
    params = {name: {"weight": weight} for name, weight in zip(names, weights, strict=True)}
    config = ModelConfig(width=states.shape[-1], heads=head_count)
    return reference_attention.multi_head_attention(params, config, states, context, may_attend[:, 0], rotary=False)


def layer_norm(states: Floats, gain: Floats, bias: Floats) -> Floats:
    return layers.layer_norm({"gain": gain, "bias": bias}, states)


def rms_norm(states: Floats, gain: Floats) -> Floats:
    return layers.rms_norm({"gain": gain}, states)


def feed_forward(states: Floats, expand: Floats, expand_bias: Any, contract: Floats, contract_bias: Any) -> Floats:
    params = {
        "expand": {"weight": expand, "bias": expand_bias},
        "contract": {"weight": contract, "bias": contract_bias},
    }
    return layers.feed_forward(params, ModelConfig(), states)


def embed(ids: Ints, table: Floats, is_scaled: bool = True, has_positions: bool = True) -> Floats:
    positions: Any = "sinusoidal" if has_positions else "rotary"  # `embed` adds nothing for RoPE
    config = ModelConfig(width=table.shape[1], heads=1, scale_embeddings=is_scaled, positions=positions)
    return embedding.embed({"table": table}, config, ids)
