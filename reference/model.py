"""The encoder-decoder Transformer (§3, figure 1).

A source ends with END and a target starts with BEGIN. Both are padded on the right.
"""

from reference.attention import causal_mask, padding_mask
from reference.config import ModelConfig
from reference.embedding import embed
from reference.layers import decoder_layer, encoder_layer, norm
from reference.primitives import Floats, Ints, linear
from reference.weights import Params


def encode(params: Params, config: ModelConfig, source_BS: Ints) -> Floats:
    """The encoder stack (§3.1). Return the memory: one contextual vector for each token of `source_BS`."""
    embedded_BSD = embed(params["embedding"], config, source_BS)
    may_attend_B1S = padding_mask(source_BS)
    states = embedded_BSD
    for index in range(config.encoder_layers):
        states = encoder_layer(params[str(index)], config, states, may_attend_B1S)
    memory_BSD = norm(params["norm"], config, states) if config.final_norm else states
    return memory_BSD


def decode(params: Params, config: ModelConfig, target_BT: Ints, memory_BSD: Floats, source_BS: Ints) -> Floats:
    """The decoder stack (§3.1). The output at position t depends on `memory_BSD` and on target tokens 0 to t."""
    embedded_BTD = embed(params["embedding"], config, target_BT)
    target_length = target_BT.shape[1]
    may_attend_BTT = causal_mask(target_length) & padding_mask(target_BT)
    may_attend_B1S = padding_mask(source_BS)
    states = embedded_BTD
    for index in range(config.decoder_layers):
        states = decoder_layer(
            params[str(index)], config, states, may_attend_BTT, memory_BSD=memory_BSD, may_attend_BTS=may_attend_B1S
        )
    final_BTD = norm(params["norm"], config, states) if config.final_norm else states
    return final_BTD


def project(params: Params, states_BTD: Floats) -> Floats:
    """The output projection to logits over the vocabulary. If tied, its weight is the embedding table (§3.4)."""
    logits_BTV = linear(params, states_BTD)
    return logits_BTV


def forward(params: Params, config: ModelConfig, source_BS: Ints, target_BT: Ints) -> Floats:
    """Return the next-token logits at every position of `target_BT`."""
    memory_BSD = encode(params["encoder"], config, source_BS)
    states_BTD = decode(params["decoder"], config, target_BT, memory_BSD, source_BS=source_BS)
    return project(params["output"], states_BTD)
