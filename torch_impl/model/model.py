"""The encoder-decoder Transformer (§3), on rows that hold one sentence pair or several packed pairs.

The masks and positions of a packed row follow from its ids: each source ends with END and each target starts with
BEGIN.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from reference.config import BEGIN, END, PAD, ModelConfig
from reference.weights import Params
from torch_impl.model.attention import KeysAndValues, KeyValueCache, causal_mask, padding_mask
from torch_impl.model.embedding import compute_rope_cos_sin, embed
from torch_impl.model.layers import DEFAULT_OPS, Operations, decoder_layer, encoder_layer
from torch_impl.model.primitives import linear


def locate_tokens(ids_BT: Tensor, is_first_BT: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's segment id and its position in that segment. `is_first_BT` marks where segments start.

    Segment ids number the sentence pairs of a row from 1, and are 0 for padding.
    """
    indices_T = torch.arange(ids_BT.shape[1], device=ids_BT.device)
    segment_starts_BT = (indices_T * is_first_BT).cummax(dim=1).values
    segment_ids_BT = is_first_BT.cumsum(dim=1) * (ids_BT != PAD)
    positions_BT = indices_T - segment_starts_BT
    return segment_ids_BT, positions_BT


def locate_source_tokens(source_BS: Tensor) -> tuple[Tensor, Tensor]:
    """Return the segment ids and positions of `source_BS`, where a segment starts at index 0 and after each END."""
    previous_BS = F.pad(source_BS, (1, 0), value=END)[:, :-1]
    return locate_tokens(source_BS, is_first_BT=previous_BS == END)


def encode(params: Params, config: ModelConfig, source_BS: Tensor, ops: Operations = DEFAULT_OPS) -> Tensor:
    """The encoder stack (§3.1). Return the memory: one contextual vector for each token of `source_BS`."""
    segment_ids, positions = locate_source_tokens(source_BS)
    may_attend = padding_mask(segment_ids, segment_ids)
    embeddings = embed(params["embedding"], config, source_BS, positions)
    embedded_BSD = ops.add_update(params["embedding"], config, states_BTD=None, update_BTD=embeddings)
    rope_cos_sin = compute_rope_cos_sin(config, positions, embeddings.dtype)
    layer = ops.compiler(encoder_layer)
    stream = embedded_BSD
    for index in range(config.encoder_layers):
        stream = layer(params[str(index)], config, stream, may_attend, rope_cos_sin=rope_cos_sin, ops=ops)
    memory_BSD = ops.normalize_stream(params["norm"], config, stream)[1] if config.final_norm else stream
    return memory_BSD


def decoder_stack(
    params: Params,
    config: ModelConfig,
    target_BT: Tensor,
    positions_BT: Tensor,
    may_attend_BTT: Tensor,
    memories: Sequence[Tensor | KeysAndValues],
    may_attend_BTS: Tensor,
    caches: Sequence[KeyValueCache | None],
    ops: Operations = DEFAULT_OPS,
) -> Tensor:
    """The decoder stack (§3.1), for training and cached decoding. `memories` and `caches` have one entry per layer."""
    embeddings = embed(params["embedding"], config, target_BT, positions_BT)
    embedded_BTD = ops.add_update(params["embedding"], config, states_BTD=None, update_BTD=embeddings)
    rope_cos_sin = compute_rope_cos_sin(config, positions_BT, embeddings.dtype)
    layer = ops.compiler(decoder_layer)
    stream = embedded_BTD
    for index, (memory, cache) in enumerate(zip(memories, caches, strict=True)):
        stream = layer(
            params[str(index)],
            config,
            stream,
            may_attend_BTT,
            memory=memory,
            may_attend_BTS=may_attend_BTS,
            rope_cos_sin=rope_cos_sin,
            cache=cache,
            ops=ops,
        )
    final_BTD = ops.normalize_stream(params["norm"], config, stream)[1] if config.final_norm else stream
    return final_BTD


def decode(
    params: Params,
    config: ModelConfig,
    target_BT: Tensor,
    memory_BSD: Tensor,
    source_BS: Tensor,
    ops: Operations = DEFAULT_OPS,
) -> Tensor:
    """Run the decoder on all of `target_BT` at once, as in teacher forcing, without a key-value cache."""
    segment_ids, positions = locate_tokens(target_BT, is_first_BT=target_BT == BEGIN)
    source_segment_ids, _ = locate_source_tokens(source_BS)
    may_attend_target = causal_mask(target_BT.shape[1], target_BT.device) & padding_mask(segment_ids, segment_ids)
    may_attend_source = padding_mask(segment_ids, source_segment_ids)
    return decoder_stack(
        params,
        config,
        target_BT,
        positions,
        may_attend_BTT=may_attend_target,
        memories=[memory_BSD] * config.decoder_layers,
        may_attend_BTS=may_attend_source,
        caches=[None] * config.decoder_layers,
        ops=ops,
    )


def project(params: Params, states_BTD: Tensor) -> Tensor:
    """The output projection to logits over the vocabulary (§3.4)."""
    logits_BTV = linear(params, states_BTD)
    return logits_BTV


def forward(params: Params, config: ModelConfig, source_BS: Tensor, target_BT: Tensor) -> Tensor:
    """Return the next-token logits at every position of `target_BT`."""
    memory_BSD = encode(params["encoder"], config, source_BS)
    states_BTD = decode(params["decoder"], config, target_BT, memory_BSD, source_BS=source_BS)
    return project(params["output"], states_BTD)


def compute_token_losses(
    params: Params,
    config: ModelConfig,
    source_BS: Tensor,
    target_BT: Tensor,
    labels_BT: Tensor,
    smoothing: float,
    ops: Operations = DEFAULT_OPS,
) -> Tensor:
    """Run the forward pass of training, and return the loss of each token of `labels_BT`."""
    memory_BSD = encode(params["encoder"], config, source_BS, ops)
    states_BTD = decode(params["decoder"], config, target_BT, memory_BSD, source_BS=source_BS, ops=ops)
    return ops.compiler(ops.linear_cross_entropy)(params["output"], states_BTD, labels_BT, smoothing)
