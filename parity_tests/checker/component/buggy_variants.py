"""The known bugs as whole components. Each table maps a description to a function with the oracle's arguments."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from parity_tests.checker import known_bugs
from parity_tests.checker.component import oracles
from reference import embedding, loss, primitives
from reference.attention import merge_heads, padding_mask, split_heads
from reference.config import PAD
from reference.primitives import Bools, Floats, Ints

Function = Callable[..., Any]


def build_scaled_attention(compute_factor: Callable[[int, int], float]) -> Function:
    """Return attention whose scores are also multiplied by `compute_factor(head_width, head_count)`."""

    def attention(queries: Floats, keys: Floats, values: Floats, may_attend: Bools) -> Floats:
        factor = compute_factor(queries.shape[-1], queries.shape[1])
        return oracles.attention(queries * factor, keys, values, may_attend)

    return attention


def _build_attention(compute_weights: Callable[[Floats, Bools], Floats]) -> Function:
    """Return attention whose weights are `compute_weights(scores, may_attend)`."""

    def attention(queries: Floats, keys: Floats, values: Floats, may_attend: Bools) -> Floats:
        scores = queries @ keys.mT / math.sqrt(queries.shape[-1])
        return compute_weights(scores, may_attend) @ values

    return attention


def _build_multi_head_attention(
    split: Function = split_heads, attend: Function = oracles.attention, merge: Function = merge_heads
) -> Function:
    def multi_head_attention(states: Floats, context: Floats, may_attend: Bools, *remaining: Any) -> Floats:
        query_weight, key_weight, value_weight, output_weight, head_count = remaining
        queries = split(states @ query_weight.T, head_count)
        keys = split(context @ key_weight.T, head_count)
        values = split(context @ value_weight.T, head_count)
        return merge(attend(queries, keys, values, may_attend)) @ output_weight.T

    return multi_head_attention


def _attend_with_transposed_weights(states: Floats, context: Floats, may_attend: Bools, *remaining: Any) -> Floats:
    *weights, head_count = remaining
    transposed_weights = [weight.T for weight in weights]
    return oracles.multi_head_attention(states, context, may_attend, *transposed_weights, head_count)


def _softmax_without_max(scores: Floats) -> Floats:
    return np.exp(scores) / np.exp(scores).sum(axis=-1, keepdims=True)


def _feed_forward_without_relu(states: Floats, *weights: Floats) -> Floats:
    expand, expand_bias, contract, contract_bias = weights
    return (states @ expand.T + expand_bias) @ contract.T + contract_bias


def _feed_forward_without_biases(states: Floats, *weights: Floats) -> Floats:
    expand, _, contract, _ = weights
    return oracles.feed_forward(states, expand, expand_bias=0, contract=contract, contract_bias=0)


def _build_embed(build_table: Callable[[int, int], Floats]) -> Function:
    """Return `embed` with the position table `build_table(length, width)`."""
    return lambda ids, table: oracles.embed(ids, table, has_positions=False) + build_table(ids.shape[1], table.shape[1])


def _embed_with_positions_along_batch(ids: Ints, table: Floats) -> Floats:
    positions_B1D = embedding.sinusoids(len(ids), table.shape[1])[:, None]
    return oracles.embed(ids, table, has_positions=False) + positions_B1D


def _embed_with_scaled_positions(ids: Ints, table: Floats) -> Floats:
    return oracles.embed(ids, table, is_scaled=False) * math.sqrt(table.shape[1])


def _build_half_split_sinusoids(length: int, width: int) -> Floats:
    return known_bugs.to_half_split(embedding.sinusoids(length, width))


def _rotate_interleaved(heads: Floats) -> Floats:
    return known_bugs.to_interleaved(embedding.rotate(known_bugs.to_half_split(heads)))


def _rotate_backward(heads: Floats) -> Floats:
    """Swap the two features of each pair before and after RoPE, which negates the angle."""
    pair_count = heads.shape[-1] // 2
    return np.roll(embedding.rotate(np.roll(heads, pair_count, axis=-1)), pair_count, axis=-1)


def _compute_loss_smoothed_over_other_tokens(logits: Floats, labels: Ints, smoothing: float) -> Any:
    vocabulary_size = logits.shape[-1]
    return loss.mean_loss(logits, labels, smoothing * vocabulary_size / (vocabulary_size - 1))


def _compute_mean_over_all_positions(logits: Floats, labels: Ints, smoothing: float) -> Any:
    return loss.token_losses(logits, labels, smoothing).mean()


def _compute_mean_of_sentence_means(logits: Floats, labels: Ints, smoothing: float) -> Any:
    sentence_losses_B = loss.token_losses(logits, labels, smoothing).sum(axis=1)
    return np.mean(sentence_losses_B / (labels != PAD).sum(axis=1))


SOFTMAX: dict[str, Function] = {
    "without the maximum subtracted, so that exp overflows": _softmax_without_max,
    "over the first axis": lambda scores: primitives.softmax(scores.T).T,
}
_WEIGHT_BUGS = known_bugs.MASKING_BUGS | known_bugs.SOFTMAX_BUGS
ATTENTION: dict[str, Function] = {
    **{description: build_scaled_attention(factor) for description, factor in known_bugs.SCALE_BUGS.items()},
    **{description: _build_attention(compute_weights) for description, compute_weights in _WEIGHT_BUGS.items()},
}
ATTENTION_WITH_EMPTY_ROWS: dict[str, Function] = {
    **ATTENTION,
    "with a finite fill, which averages an empty row": _build_attention(
        functools.partial(known_bugs.masked_softmax, fill=-1e9)
    ),
}
MULTI_HEAD_ATTENTION: dict[str, Function] = {
    **{description: _build_multi_head_attention(attend=attend) for description, attend in ATTENTION.items()},
    known_bugs.SPLIT_BY_RESHAPE: _build_multi_head_attention(split=known_bugs.split_by_reshape),
    known_bugs.MERGED_BY_RESHAPE: _build_multi_head_attention(merge=known_bugs.merge_by_reshape),
    "with heads both split and merged by a reshape alone": _build_multi_head_attention(
        split=known_bugs.split_by_reshape, merge=known_bugs.merge_by_reshape
    ),
    "with weights as (inputs, outputs)": _attend_with_transposed_weights,
}
PADDING_MASK: dict[str, Function] = {"inverted (True means may attend)": lambda ids: ~padding_mask(ids)}
FEED_FORWARD: dict[str, Function] = {
    "without the ReLU": _feed_forward_without_relu,
    "with a second ReLU at the end": lambda *arguments: np.maximum(oracles.feed_forward(*arguments), 0),
    "without biases": _feed_forward_without_biases,
}
SINUSOIDS: dict[str, Function] = {
    **known_bugs.SINUSOID_BUGS,
    # A whole model trains equally well with these two tables, but they differ from the oracle's.
    "with all the sines before all the cosines": _build_half_split_sinusoids,
    "counted from position 1": lambda length, width: embedding.sinusoids(length + 1, width)[1:],
}
EMBED: dict[str, Function] = {
    **{f"with its sinusoids built {description}": _build_embed(build) for description, build in SINUSOIDS.items()},
    known_bugs.POSITIONS_ALONG_BATCH: _embed_with_positions_along_batch,
    "without the √d scale": functools.partial(oracles.embed, is_scaled=False),
    "without positions": functools.partial(oracles.embed, has_positions=False),
    "scaled after adding the positions": _embed_with_scaled_positions,
}
ROTATE: dict[str, Function] = {
    "with interleaved pairs, not halves (equally valid, but another layout)": _rotate_interleaved,
    "with the angles negated": _rotate_backward,
}
DROPOUT: dict[str, Function] = {
    "without the 1 / (1 − rate) scale": lambda values, keep, rate: values * keep,
    "with the mask inverted (True means keep)": lambda values, keep, rate: primitives.dropout(values, ~keep, rate),
}
LOSS: dict[str, Function] = {
    "without smoothing": lambda logits, labels, smoothing: loss.mean_loss(logits, labels, 0.0),
    "smoothed over the other V − 1 tokens, not all V": _compute_loss_smoothed_over_other_tokens,
    "divided by all positions, padding included": _compute_mean_over_all_positions,
    "as a mean of sentence means": _compute_mean_of_sentence_means,
}
