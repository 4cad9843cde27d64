"""Attention and its masks (§3.2), for both training on packed rows and decoding with a key-value cache."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from reference.config import ModelConfig
from reference.weights import Params
from torch_impl.model.embedding import RopeCosSin, rotate
from torch_impl.model.primitives import dropout, linear, softmax

# cuDNN is excluded: it takes about 115 ms to plan each new shape, and its masked backward pass can give NaN.
SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


KeysAndValues = tuple[Tensor, Tensor]


class KeyValueCache(NamedTuple):
    """The keys and values of one self-attention sublayer from earlier decoding steps."""

    keys_BHSK: Tensor
    values_BHSK: Tensor
    write_indices_W: Tensor  # the indices along S at which this step writes

    def extend(self, keys_BHWK: Tensor, values_BHWK: Tensor) -> KeysAndValues:
        """Write this step's keys and values in place at `write_indices_W`, and return the whole cache."""
        return (
            self.keys_BHSK.index_copy_(2, self.write_indices_W, keys_BHWK),
            self.values_BHSK.index_copy_(2, self.write_indices_W, values_BHWK),
        )


def padding_mask(query_segments_BT: Tensor, key_segments_BS: Tensor) -> Tensor:
    """Return a (B, T, S) mask that lets each query attend to the keys with the same segment id.

    Segment ids number the sentence pairs of a packed row from 1, and are 0 for padding. A padding query, whose output
    is unused, attends to every key, because some fused kernels give NaN for a fully masked row.
    """
    query_segments_BT1 = query_segments_BT[:, :, None]
    is_same_segment_BTS = query_segments_BT1 == key_segments_BS[:, None, :]
    is_padding_query_BT1 = query_segments_BT1 == 0
    return is_same_segment_BTS | is_padding_query_BT1


def causal_mask(length: int, device: torch.device) -> Tensor:
    """Return a (T, T) mask that lets the query at position t attend to the keys at positions 0 to t (§3.2.3)."""
    return torch.ones(length, length, dtype=torch.bool, device=device).tril()


def attention(
    queries_BHTK: Tensor,
    keys_BHSK: Tensor,
    values_BHSK: Tensor,
    may_attend_BTS: Tensor,
    keep_BHTS: Tensor | None = None,
    dropout_rate: float = 0.0,
) -> Tensor:
    """Scaled dot-product attention: softmax(Q Kᵀ / √d_k) V (§3.2.1).

    The fused kernel (SDPA) takes no dropout mask, does not expose the attention weights to a trace, and has a slow
    backward pass on a CPU. So the unfused branch runs if `keep_BHTS` is given, and for training on a CPU.
    """
    is_training_on_cpu = queries_BHTK.is_cpu and queries_BHTK.requires_grad
    if keep_BHTS is None and not is_training_on_cpu:
        mixed_BHTK = F.scaled_dot_product_attention(queries_BHTK, keys_BHSK, values_BHSK, may_attend_BTS[:, None])
        return mixed_BHTK
    products_BHTS = queries_BHTK @ keys_BHSK.mT
    scores_BHTS = products_BHTS / math.sqrt(queries_BHTK.shape[-1])
    # An additive mask: log 1 = 0 and log 0 = −∞. Compiled, it is several times as fast as a boolean select.
    masked_BHTS = scores_BHTS + may_attend_BTS[:, None].to(scores_BHTS.dtype).log()
    weights_BHTS = softmax(masked_BHTS)
    kept_weights_BHTS = dropout(weights_BHTS, keep_BHTS, dropout_rate)
    mixed_BHTK = kept_weights_BHTS @ values_BHSK
    return mixed_BHTK


def split_heads(states_BTD: Tensor, head_count: int) -> Tensor:
    """Reshape (B, T, D) to (B, H, T, K). Each head gets K consecutive features."""
    return states_BTD.view(*states_BTD.shape[:2], head_count, -1).transpose(1, 2)


def merge_heads(heads_BHTK: Tensor) -> Tensor:
    """Concatenate the heads, from (B, H, T, K) to (B, T, D): the inverse of `split_heads`."""
    return heads_BHTK.transpose(1, 2).flatten(2)


def project_keys_and_values(
    params: Params, config: ModelConfig, context_BSD: Tensor, rope_cos_sin: RopeCosSin | None
) -> KeysAndValues:
    """Project `context_BSD` to keys and values of shape (B, H, S, K). With `rope_cos_sin`, rotate the keys."""
    keys_BSD = linear(params["key"], context_BSD)
    values_BSD = linear(params["value"], context_BSD)
    key_heads_BHSK = split_heads(keys_BSD, config.heads)
    value_heads_BHSK = split_heads(values_BSD, config.heads)
    placed_keys_BHSK = rotate(key_heads_BHSK, rope_cos_sin) if rope_cos_sin else key_heads_BHSK
    return placed_keys_BHSK, value_heads_BHSK


def multi_head_attention(
    params: Params,
    config: ModelConfig,
    states_BTD: Tensor,
    context: Tensor | KeysAndValues,
    may_attend_BTS: Tensor,
    rope_cos_sin: RopeCosSin | None,
    cache: KeyValueCache | None = None,
) -> Tensor:
    """Multi-head attention (§3.2.2) from the queries of `states_BTD` to the keys and values of `context`.

    `context` is a (B, S, D) tensor or, in decoding, the memory's keys and values, which are projected only once.
    """
    queries_BTD = linear(params["query"], states_BTD)
    query_heads_BHTK = split_heads(queries_BTD, config.heads)
    placed_queries_BHTK = rotate(query_heads_BHTK, rope_cos_sin) if rope_cos_sin else query_heads_BHTK
    if isinstance(context, Tensor):
        keys, values = project_keys_and_values(params, config, context, rope_cos_sin)
    else:
        keys, values = context
    if cache is not None:
        keys, values = cache.extend(keys, values)
    head_outputs_BHTK = attention(
        placed_queries_BHTK,
        keys,
        values,
        may_attend_BTS,
        keep_BHTS=params.get("inner_keep"),
        dropout_rate=config.inner_dropout,
    )
    merged_BTD = merge_heads(head_outputs_BHTK)
    update_BTD = linear(params["output"], merged_BTD)
    return update_BTD
