"""Incremental decoding with a key-value cache, as functions of tensors.

The W hypotheses of a sentence are W query positions of one batch row. They share the source's keys and values, and each
step writes W entries of the row's cache. A mask selects the entries that are a hypothesis's ancestors, so reordering
the beam reorders that mask and never copies the cache.
"""

from collections.abc import Sequence

from torch import Tensor

from reference.config import ModelConfig
from reference.weights import Params
from torch_impl.model.attention import KeyValueCache, project_keys_and_values
from torch_impl.model.model import decoder_stack, encode, project


def encode_source(params: Params, config: ModelConfig, source_BS: Tensor) -> list[Tensor]:
    """Run the encoder, and return every decoder layer's cross-attention inputs as [keys 0, values 0, keys 1, ...]."""
    memory_BSD = encode(params["encoder"], config, source_BS)
    key_values = []
    for index in range(config.decoder_layers):
        attention_params = params["decoder"][str(index)]["cross_attention"]
        keys_BHSK, values_BHSK = project_keys_and_values(attention_params, config, memory_BSD, None)
        key_values += [keys_BHSK.contiguous(), values_BHSK.contiguous()]
    return key_values


def compute_next_logits(
    params: Params,
    config: ModelConfig,
    tokens_BW: Tensor,
    *,
    position_1: Tensor,
    write_indices_W: Tensor,
    is_ancestor_BWS: Tensor,
    source_mask_B1S: Tensor,
    key_values: Sequence[Tensor],
) -> Tensor:
    """Return the logits of the token after `tokens_BW`, and write its keys and values at `write_indices_W`.

    `key_values` is the result of `encode_source`, followed by the self-attention caches in the same order.
    """
    pairs = list(zip(key_values[::2], key_values[1::2], strict=True))
    memories = pairs[: config.decoder_layers]
    caches = [KeyValueCache(keys, values, write_indices_W) for keys, values in pairs[config.decoder_layers :]]
    states_BWD = decoder_stack(
        params["decoder"],
        config,
        tokens_BW,
        positions_BT=position_1[None],
        may_attend_BTT=is_ancestor_BWS,
        memories=memories,
        may_attend_BTS=source_mask_B1S,
        caches=caches,
    )
    return project(params["output"], states_BWD)
