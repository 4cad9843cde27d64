"""Scaled dot-product attention, multi-head attention, and the padding and causal masks (§3.2)."""

import math

import numpy as np

from reference.config import PAD, ModelConfig
from reference.embedding import rotate
from reference.primitives import Bools, Floats, Ints, dropout, linear, softmax
from reference.weights import Params


def padding_mask(ids_BS: Ints) -> Bools:
    """Return a (B, 1, S) mask that lets every query attend to every key that is not padding."""
    is_non_padding_BS = ids_BS != PAD
    return is_non_padding_BS[:, None, :]


def causal_mask(length: int) -> Bools:
    """Return a (T, T) mask that lets the query at position t attend to the keys at positions 0 to t (§3.2.3)."""
    positions_T = np.arange(length)
    return positions_T[None, :] <= positions_T[:, None]


def attention(
    queries_BHTK: Floats,
    keys_BHSK: Floats,
    values_BHSK: Floats,
    may_attend_BTS: Bools,
    keep_BHTS: Bools | None = None,
    dropout_rate: float = 0.0,
) -> Floats:
    """Scaled dot-product attention: softmax(Q Kᵀ / √d_k) V, a weighted average of the values (§3.2.1, equation 1)."""
    head_width = queries_BHTK.shape[-1]
    products_BHTS = queries_BHTK @ keys_BHSK.swapaxes(-1, -2)
    scores_BHTS = products_BHTS / math.sqrt(head_width)
    masked_BHTS = np.where(may_attend_BTS[:, None], scores_BHTS, -np.inf)
    weights_BHTS = softmax(masked_BHTS)
    kept_weights_BHTS = dropout(weights_BHTS, keep_BHTS, dropout_rate)
    mixed_BHTK = kept_weights_BHTS @ values_BHSK
    return mixed_BHTK


def split_heads(states_BTD: Floats, head_count: int) -> Floats:
    """Reshape (B, T, D) to (B, H, T, K). Each head gets K consecutive features."""
    batch_size, length, width = states_BTD.shape
    heads_BTHK = states_BTD.reshape(batch_size, length, head_count, width // head_count)
    return heads_BTHK.swapaxes(1, 2)


def merge_heads(heads_BHTK: Floats) -> Floats:
    """Concatenate the heads, from (B, H, T, K) to (B, T, D): the inverse of `split_heads`."""
    batch_size, head_count, length, head_width = heads_BHTK.shape
    heads_BTHK = heads_BHTK.swapaxes(1, 2)
    return heads_BTHK.reshape(batch_size, length, head_count * head_width)


def multi_head_attention(
    params: Params, config: ModelConfig, states_BTD: Floats, context_BSD: Floats, may_attend_BTS: Bools, rotary: bool
) -> Floats:
    """Concat(head₁, …, head_H) W_Oᵀ, where each head attends with its slice of the projections (§3.2.2).

    The queries are projected from `states_BTD`, and the keys and values from `context_BSD`. In self-attention, those
    are the same array. With `rotary`, RoPE is applied to the queries and the keys.
    """
    queries_BTD = linear(params["query"], states_BTD)
    keys_BSD = linear(params["key"], context_BSD)
    values_BSD = linear(params["value"], context_BSD)
    query_heads_BHTK = split_heads(queries_BTD, config.heads)
    key_heads_BHSK = split_heads(keys_BSD, config.heads)
    value_heads_BHSK = split_heads(values_BSD, config.heads)
    placed_queries_BHTK = rotate(query_heads_BHTK) if rotary else query_heads_BHTK
    placed_keys_BHSK = rotate(key_heads_BHSK) if rotary else key_heads_BHSK
    head_outputs_BHTK = attention(
        placed_queries_BHTK,
        placed_keys_BHSK,
        value_heads_BHSK,
        may_attend_BTS,
        keep_BHTS=params.get("inner_keep"),
        dropout_rate=config.inner_dropout,
    )
    merged_BTD = merge_heads(head_outputs_BHTK)
    update_BTD = linear(params["output"], merged_BTD)
    return update_BTD
