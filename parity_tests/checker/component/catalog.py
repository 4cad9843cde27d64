"""The components that `check` supports, each with its arguments, its oracle and its known bugs."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

from parity_tests.checker import known_bugs
from parity_tests.checker.component import buggy_variants, oracles
from parity_tests.checker.component.arguments import Arguments, ArgumentSampler
from parity_tests.checker.component.buggy_variants import Function
from reference import attention, embedding, loss, primitives


class Component(NamedTuple):
    sample_arguments: Callable[[ArgumentSampler], Arguments]
    oracle: Function
    bugs: Mapping[str, Function]  # from a description to a function with the oracle's arguments


def _sample_attention_arguments(sampler: ArgumentSampler, allow_empty_rows: bool = False) -> Arguments:
    return {
        "queries": sampler.sample_activations("BHTK"),
        "keys": sampler.sample_activations("BHSK"),
        "values": sampler.sample_activations("BHSK"),
        "may_attend": sampler.sample_mask("B1TS", allow_empty_rows=allow_empty_rows),
    }


def _sample_multi_head_attention_arguments(sampler: ArgumentSampler) -> Arguments:
    return {
        "states": sampler.sample_activations("BTD"),
        "context": sampler.sample_activations("BSD"),
        "may_attend": sampler.sample_mask("B1TS"),
        "query": sampler.sample_weights("DD"),
        "key": sampler.sample_weights("DD"),
        "value": sampler.sample_weights("DD"),
        "output": sampler.sample_weights("DD"),
        "heads": sampler.sizes["H"],
    }


def _sample_rms_norm_arguments(sampler: ArgumentSampler) -> Arguments:
    return {"states": sampler.sample_activations("BTD"), "gain": sampler.sample_weights("D")}


def _sample_layer_norm_arguments(sampler: ArgumentSampler) -> Arguments:
    return _sample_rms_norm_arguments(sampler) | {"bias": sampler.sample_weights("D")}


def _sample_feed_forward_arguments(sampler: ArgumentSampler) -> Arguments:
    return {
        "states": sampler.sample_activations("BTD"),
        "expand": sampler.sample_weights("FD"),
        "expand_bias": sampler.sample_weights("F"),
        "contract": sampler.sample_weights("DF"),
        "contract_bias": sampler.sample_weights("D"),
    }


def _sample_embed_arguments(sampler: ArgumentSampler) -> Arguments:
    return {"ids": sampler.sample_ids("BT"), "table": sampler.sample_activations("VD")}


def _sample_dropout_arguments(sampler: ArgumentSampler) -> Arguments:
    values = sampler.sample_activations("BD")
    return {"values": values, "keep": sampler.sample_mask("BD", allow_empty_rows=True), "rate": 0.2}


def _sample_loss_arguments(sampler: ArgumentSampler) -> Arguments:
    return {"logits": sampler.sample_activations("BTV"), "labels": sampler.sample_ids("BT"), "smoothing": 0.1}


COMPONENTS: dict[str, Component] = {
    "softmax": Component(
        lambda sampler: {"scores": sampler.sample_activations("BS")}, primitives.softmax, buggy_variants.SOFTMAX
    ),
    "attention": Component(_sample_attention_arguments, oracles.attention, buggy_variants.ATTENTION),
    "attention_with_empty_rows": Component(
        functools.partial(_sample_attention_arguments, allow_empty_rows=True),
        oracles.attention,
        buggy_variants.ATTENTION_WITH_EMPTY_ROWS,
    ),
    "multi_head_attention": Component(
        _sample_multi_head_attention_arguments, oracles.multi_head_attention, buggy_variants.MULTI_HEAD_ATTENTION
    ),
    "causal_mask": Component(
        lambda sampler: {"length": sampler.sizes["T"]}, attention.causal_mask, known_bugs.CAUSAL_MASK_BUGS
    ),
    "padding_mask": Component(
        lambda sampler: {"ids": sampler.sample_ids("BS")}, attention.padding_mask, buggy_variants.PADDING_MASK
    ),
    # A norm has no table of bugs, because its variant and its ε are fitted to its outputs.
    "layer_norm": Component(_sample_layer_norm_arguments, oracles.layer_norm, {}),
    "rms_norm": Component(_sample_rms_norm_arguments, oracles.rms_norm, {}),
    "feed_forward": Component(_sample_feed_forward_arguments, oracles.feed_forward, buggy_variants.FEED_FORWARD),
    "embed": Component(_sample_embed_arguments, oracles.embed, buggy_variants.EMBED),
    "sinusoids": Component(
        lambda sampler: {"length": sampler.sizes["T"], "width": sampler.sizes["D"]},
        embedding.sinusoids,
        buggy_variants.SINUSOIDS,
    ),
    "rotate": Component(
        lambda sampler: {"heads": sampler.sample_activations("BHTK")}, embedding.rotate, buggy_variants.ROTATE
    ),
    "dropout": Component(_sample_dropout_arguments, primitives.dropout, buggy_variants.DROPOUT),
    "loss": Component(_sample_loss_arguments, loss.mean_loss, buggy_variants.LOSS),
}
