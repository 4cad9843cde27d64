"""Hypothesis strategies. Each example is a few small numbers, so that a failure shrinks to a readable case."""

import dataclasses
import math
import typing

from hypothesis import reject
from hypothesis import strategies as st

from reference.config import ModelConfig, SearchConfig
from reference.errors import InputError
from reference.recipe import Recipe
from torch_impl.parity.cases import Case

seeds = st.integers(0, 2**32)
rates = st.sampled_from([0.0, 0.1, 0.5])


def setting_values(field):
    """Values for the dataclass `field`, chosen by its type, so that a new option is covered with no change here."""
    if choices := typing.get_args(field.type):
        return st.sampled_from(choices)
    strategies_by_type = {bool: st.booleans(), int: st.integers(1, 3), float: rates}
    return strategies_by_type[field.type] | st.just(field.default)


@st.composite
def configs(draw, head_widths=(1, 6), vocab_sizes=(5, 24), ffn_widths=(1, 9), **overrides):
    """`ModelConfig`s in which every option varies. `overrides` sets options to a value or to a strategy."""
    strategies = {field.name: setting_values(field) for field in dataclasses.fields(ModelConfig)}
    strategies |= {"vocab_size": st.integers(*vocab_sizes), "ffn_width": st.integers(*ffn_widths)}
    strategies |= {"heads": st.integers(1, 3), "encoder_layers": st.integers(1, 3), "decoder_layers": st.integers(1, 2)}
    for name, override in overrides.items():
        strategies[name] = override if isinstance(override, st.SearchStrategy) else st.just(override)
    settings = {name: draw(strategy) for name, strategy in strategies.items() if name != "width"}
    head_count = settings["heads"]
    head_width = draw(st.integers(*head_widths))
    if settings["norm"] == "layer":
        # Over two features, LayerNorm is nearly a step function, with a derivative of about 300. A stack of them
        # amplifies rounding errors beyond any tolerance, so the width must be at least 3.
        head_width = max(head_width, math.ceil(3 / head_count))
    encoded_width = head_width if settings["positions"] == "rotary" else head_count * head_width
    if encoded_width % 2:  # positional encodings need an even number of features
        head_width += 1
    try:
        return ModelConfig(width=head_count * head_width, **settings)
    except InputError:  # the options are incompatible
        reject()


def cases(config=None, pairs=(1, 4), lengths=(1, 7), weight_scale=(1.0, 1.0, 30.0), extra_padding=(0, 1, 9)):
    """`Case`s with a config from the strategy `config`. `pairs` and `lengths` are inclusive (min, max) ranges."""
    length = st.integers(*lengths)
    return st.builds(
        Case,
        configs() if config is None else config,
        st.lists(st.tuples(length, length), min_size=pairs[0], max_size=pairs[1]).map(tuple),
        seeds,
        st.sampled_from(extra_padding),
        st.sampled_from(weight_scale),
    )


def cases_for_gradients(**sizes):
    """Cases with a `weight_scale` of up to 5, which saturates the softmaxes.

    At a larger scale, cancellation leaves autograd's softmax gradient p · (g − Σ p g) with fewer than ten digits.
    """
    return cases(weight_scale=(1.0, 1.0, 5.0), **sizes)


def large_cases():
    """Cases for low precision, where the tolerance bounds a ratio of two errors that is stable only in large arrays."""
    config = configs(head_widths=(24, 40), vocab_sizes=(100, 200), ffn_widths=(96, 160))
    return cases(config, pairs=(4, 6), lengths=(12, 24), weight_scale=(1.0,))


@st.composite
def searches(draw):
    beam = draw(st.integers(1, 6))
    return SearchConfig(
        beam=beam,
        n_best=draw(st.integers(1, beam)),
        length_penalty=draw(st.sampled_from([1.0, 0.0, 0.6, 2.0])),
        penalty_ratio=draw(st.sampled_from([1.2, 9.0, 0.0])),
        limit_ratio=draw(st.sampled_from([0.0, 0.5, 1.0])),
        limit_extra=draw(st.integers(1, 5)),
    )


def recipes(precision):
    return st.builds(
        Recipe,
        optimizer=st.sampled_from(["adamw", "muon"]),
        learning_rate=st.sampled_from([1e-2, 0.3]),
        beta1=st.sampled_from([0.9, 0.0, 0.5]),
        beta2=st.sampled_from([0.98, 0.5]),
        epsilon=st.sampled_from([1e-9, 1e-3]),
        momentum=st.sampled_from([0.95, 0.0]),
        weight_decay=rates,
        warmup_steps=st.integers(0, 5),
        decay_fraction=st.sampled_from([0.0, 0.5, 1.0]),
        clip_norm=st.sampled_from([0.0, 1.0, 0.01]),
        smoothing=rates,
        precision=st.just(precision),
        compile=st.just("never"),
    )


# The default alphabet of `st.text` almost never produces kana.
EDGE_CASE_CHARACTERS = (
    "猫が好きですカタｶﾞ饕餮𠮷我喜欢。、，！？「」（）・ 　\t\r\n\u2028\u3099\u2581\u2585\ufffd\0\x1baZ09.!😀"
)
texts = st.text(st.sampled_from(EDGE_CASE_CHARACTERS) | st.characters(codec="utf-8"), max_size=40)
