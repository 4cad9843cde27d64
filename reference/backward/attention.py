"""The backward pass of attention. A matrix product C = A B gives dA = dC Bᵀ and dB = Aᵀ dC."""

import math

from reference.attention import merge_heads, split_heads
from reference.backward.embedding import rotate_backward
from reference.backward.primitives import dropout_backward, linear_backward, softmax_backward
from reference.backward.tape import Tape
from reference.config import ModelConfig
from reference.primitives import Floats


def attention_backward(tape: Tape, dropout_rate: float, d_mixed_BHTK: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the gradients of the queries, the keys and the values."""
    queries_BHTK = tape["placed_queries_BHTK"]
    keys_BHSK = tape["placed_keys_BHSK"]
    values_BHSK = tape["value_heads_BHSK"]
    weights_BHTS = tape["weights_BHTS"]
    kept_weights_BHTS = tape["kept_weights_BHTS"]
    head_width = queries_BHTK.shape[-1]

    d_value_heads_BHSK = kept_weights_BHTS.swapaxes(-1, -2) @ d_mixed_BHTK
    d_kept_weights_BHTS = d_mixed_BHTK @ values_BHSK.swapaxes(-1, -2)
    d_weights_BHTS = dropout_backward(tape.get("inner_keep"), dropout_rate, d_kept_weights_BHTS)
    d_masked_BHTS = softmax_backward(weights_BHTS, d_weights_BHTS)
    d_scores_BHTS = d_masked_BHTS  # a masked score has the weight 0, so its gradient is 0 already
    d_products_BHTS = d_scores_BHTS / math.sqrt(head_width)
    d_placed_queries_BHTK = d_products_BHTS @ keys_BHSK
    d_placed_keys_BHSK = d_products_BHTS.swapaxes(-1, -2) @ queries_BHTK
    return d_placed_queries_BHTK, d_placed_keys_BHSK, d_value_heads_BHSK


def multi_head_attention_backward(
    tape: Tape, config: ModelConfig, states_BTD: Floats, context_BSD: Floats, rotary: bool, d_update_BTD: Floats
) -> tuple[Floats, Floats]:
    """Return the gradients of `states_BTD` and `context_BSD`.

    `split_heads` and `merge_heads` are inverse permutations, so each is the backward pass of the other.
    """
    d_merged_BTD = linear_backward(tape["output"], tape["merged_BTD"], d_update_BTD)
    d_head_outputs_BHTK = split_heads(d_merged_BTD, config.heads)
    d_placed_queries_BHTK, d_placed_keys_BHSK, d_value_heads_BHSK = attention_backward(
        tape, config.inner_dropout, d_head_outputs_BHTK
    )
    d_key_heads_BHSK = rotate_backward(d_placed_keys_BHSK) if rotary else d_placed_keys_BHSK
    d_query_heads_BHTK = rotate_backward(d_placed_queries_BHTK) if rotary else d_placed_queries_BHTK
    d_values_BSD = merge_heads(d_value_heads_BHSK)
    d_keys_BSD = merge_heads(d_key_heads_BHSK)
    d_queries_BTD = merge_heads(d_query_heads_BHTK)
    d_context_via_values_BSD = linear_backward(tape["value"], context_BSD, d_values_BSD)
    d_context_via_keys_BSD = linear_backward(tape["key"], context_BSD, d_keys_BSD)
    d_context_BSD = d_context_via_values_BSD + d_context_via_keys_BSD
    d_states_BTD = linear_backward(tape["query"], states_BTD, d_queries_BTD)
    return d_states_BTD, d_context_BSD
