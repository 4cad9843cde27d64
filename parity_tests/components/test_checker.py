"""`parity_tests.check` on correct and buggy functions and modules, in float64 and in low precision."""

import math
import re
from datetime import timedelta
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import settings
from torch import nn

from parity_tests import check
from parity_tests.checker.component.arguments import ArgumentSpec
from parity_tests.checker.component.catalog import COMPONENTS
from parity_tests.checker.component.diagnosis import diagnose_component
from parity_tests.checker.component.under_test import DISTINCT_SIZES, ComponentUnderTest
from parity_tests.gallery import small_gpt, textbook, toy
from parity_tests.gallery.loading import load_model_file
from reference.errors import InputError, ParityError

KNOWN_BUGS = [
    (name, description)
    for name, component in COMPONENTS.items()
    for description in component.bugs
    if (name == "attention_with_empty_rows") == ("empty row" in description)
]


def textbook_attention(queries, keys, values, may_attend, scale_factor=1.0):
    scores = queries @ keys.transpose(-2, -1) * (scale_factor / math.sqrt(queries.size(-1)))
    weights = scores.masked_fill(~may_attend, -math.inf).softmax(dim=-1)
    return weights @ values, weights


def unscaled_attention(queries, keys, values, may_attend):
    return textbook_attention(queries, keys, values, may_attend, scale_factor=math.sqrt(queries.size(-1)))


def attention_with_detached_keys(queries, keys, values, may_attend):
    return textbook_attention(queries, keys.detach(), values, may_attend)


def attention_without_transpose(queries, keys, values, may_attend):
    return (queries @ keys).masked_fill(~may_attend, -1e9) @ values


def cross_entropy(logits, labels, smoothing):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=0, label_smoothing=smoothing)


def test_correct_functions_pass_with_numpy_or_torch():
    check("attention", textbook_attention)
    check("attention_with_empty_rows", F.scaled_dot_product_attention)
    check("rms_norm", lambda states, gain: states / np.sqrt(np.mean(states**2, -1, keepdims=True) + 1e-5) * gain)
    check("loss", cross_entropy)


def test_a_failure_names_the_bug_and_shows_a_shrunk_input():
    with pytest.raises(ParityError, match="matches attention without the 1/√d scale") as failure:
        check("attention", unscaled_attention)
    keys = re.search(r"keys = (.*?)values =", str(failure.value), re.DOTALL)[1]
    assert len(re.findall(r"\d\.", keys)) <= 8


@pytest.mark.parametrize(("name", "description"), KNOWN_BUGS)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_known_bug_is_detected_and_named(name, description):
    under_test = ComponentUnderTest(name, COMPONENTS[name].bugs[description], arrays="numpy")
    specs = [ArgumentSpec(DISTINCT_SIZES | {"S": 2}, seed, scale) for scale in (1.0, 1e3) for seed in range(3)]
    failing_spec = next(spec for spec in specs if under_test.describe_failure(spec))
    diagnosis = diagnose_component(under_test, under_test.sample_arguments(failing_spec))
    assert diagnosis == f"It matches {name} {description}."


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda scores: torch.softmax(scores.float(), -1), "float32's precision only"),
        (lambda scores: scores[0], "its shape is"),
        (lambda: None, r"softmax\(scores\) raised TypeError"),
        (lambda scores: scores * np.nan, "got nan"),
    ],
)
def test_precision_shape_signature_and_nan_errors_are_reported(function, message):
    with pytest.raises(ParityError, match=message):
        check("softmax", function)


def test_an_unknown_component_suggests_similar_names():
    with pytest.raises(InputError, match="did you mean layer_norm"):
        check("layernorm", print)


class CausalAttention(small_gpt.Block):
    forward = small_gpt.Block.self_attention


def build_float32_table(length, width, transform_positions=torch.clone):
    frequencies = torch.exp(torch.arange(0, width, 2) * -math.log(1e4) / width)
    angles = transform_positions(torch.arange(length))[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)


def layer_norm(states, gain, bias, epsilon=1e-5, transform_variance=torch.clone):
    centered = states - states.mean(-1, keepdim=True)
    variance = transform_variance(centered.square().mean(-1, keepdim=True))
    return centered / (variance + epsilon).sqrt() * gain + bias


def layer_norm_with_std(states, gain, bias):
    return (states - states.mean(-1, keepdim=True)) / (states.std(-1, keepdim=True) + 1e-6) * gain + bias


def feed_forward(states, expand, expand_bias, contract, contract_bias):
    return (states @ expand.T + expand_bias).relu() @ contract.T + contract_bias


def rotate(heads):
    sines, cosines = build_float32_table(*heads.shape[2:]).to(heads.dtype).unflatten(1, (-1, 2)).unbind(-1)
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cosines - second * sines, first * sines + second * cosines], dim=-1)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("sinusoids", build_float32_table),
        ("sinusoids", lambda length, width: build_float32_table(50, width)[None, torch.arange(length)]),
        ("causal_mask", nn.Transformer.generate_square_subsequent_mask),
        ("padding_mask", lambda ids: (ids[:, None] == 0) * -1e9),
        ("layer_norm", layer_norm),
        ("softmax", nn.Softmax(dim=-1)),
        ("layer_norm", nn.LayerNorm(12, eps=1e-6)),
        ("rms_norm", nn.RMSNorm(6).double()),
        ("multi_head_attention", nn.MultiheadAttention(8, 2, dropout=0.1)),
        ("multi_head_attention", textbook.Attention()),
        ("feed_forward", nn.Sequential(nn.Linear(6, 10), nn.GELU(), nn.Linear(10, 6))),
        ("multi_head_attention", CausalAttention()),
        ("embed", textbook.Embedding(vocab_size=9)),
    ],
)
def test_common_correct_implementations_pass(name, function):
    check(name, function, examples=20)


@pytest.mark.parametrize(
    ("name", "function", "message"),
    [
        ("attention", attention_with_detached_keys, "wrong gradient for keys"),
        ("layer_norm", partial(layer_norm, transform_variance=torch.detach), "wrong gradient for states"),
        ("layer_norm", partial(layer_norm, transform_variance=torch.square), "with the variance squared."),
        ("layer_norm", partial(layer_norm, epsilon=1e-12), "with ε = 1e-12, not 1e-5."),
        ("layer_norm", partial(layer_norm, epsilon=0), "layer_norm without ε."),
        (
            "layer_norm",
            layer_norm_with_std,
            "n − 1, and with ε added after the square root, and with ε = 1e-6, not 1e-5.",
        ),
        ("rms_norm", partial(layer_norm, bias=0), "with the mean subtracted."),
        (
            "sinusoids",
            partial(build_float32_table, transform_positions=partial(torch.clamp, max=15)),
            "stop advancing after 15.",
        ),
        (
            "sinusoids",
            partial(build_float32_table, transform_positions=torch.ones_like),
            "one position for every token.",
        ),
        ("causal_mask", lambda length: nn.Transformer.generate_square_subsequent_mask(length).T, "transposed."),
        ("attention", attention_without_transpose, "RuntimeError.* on torch arrays"),
        ("softmax", lambda scores: scores.astype(float) @ scores, "ValueError.* on numpy arrays"),
        ("rms_norm", nn.LayerNorm(8), "which has RMSNorm"),
        ("feed_forward", toy.FeedForward(), "a norm or a residual connection of its own"),
        ("embed", nn.Embedding(9, 8), "without positions"),
    ],
)
def test_bugs_in_values_gradients_and_long_inputs_are_named(name, function, message):
    with pytest.raises(ParityError, match=message):
        check(name, function, examples=20)


def test_a_bug_in_a_module_is_reported_with_its_source_line():
    module = load_model_file("textbook", "head_outputs.transpose(1, 2).reshape", "head_outputs.reshape").Attention()
    with pytest.raises(ParityError, match=r"(?s)model.py:\d+.*head_outputs.reshape.*heads merged by a reshape alone"):
        check("multi_head_attention", module)


def test_an_unsupported_module_signature_lists_the_supported_ones():
    with pytest.raises(InputError, match=r"given \(states\), it raised TypeError"):
        check("feed_forward", nn.Bilinear(4, 4, 4))


LOW_PRECISION_FUNCTIONS = [
    ("softmax", partial(torch.softmax, dim=-1)),
    ("attention", textbook_attention),
    ("attention_with_empty_rows", F.scaled_dot_product_attention),
    ("layer_norm", layer_norm),
    ("feed_forward", feed_forward),
    ("rotate", rotate),
    ("loss", cross_entropy),
]


@pytest.mark.parametrize(("name", "function"), LOW_PRECISION_FUNCTIONS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_correct_functions_pass_in_low_precision(name, function, dtype):
    check(name, function, examples=10, dtype=dtype)


def attention_with_bfloat16_queries(queries, keys, values, may_attend):
    return textbook_attention(queries.bfloat16().to(keys.dtype), keys, values, may_attend)


@pytest.mark.parametrize(
    ("name", "function", "dtype", "message"),
    [
        ("attention", partial(textbook_attention, scale_factor=1.1), torch.bfloat16, r"the scale 1.1/√d"),
        ("attention", unscaled_attention, torch.float16, "without the 1/√d scale"),
        ("attention", attention_with_bfloat16_queries, torch.float32, "times the tolerance"),
        ("attention", attention_with_detached_keys, torch.bfloat16, "wrong gradient for keys"),
        ("layer_norm", partial(layer_norm, epsilon=1e-3), torch.bfloat16, "with ε = 1e-3"),
    ],
)
def test_bugs_are_named_in_low_precision(name, function, dtype, message):
    with pytest.raises(ParityError, match=message):
        check(name, function, examples=10, dtype=dtype)


def test_a_kernel_gets_the_requested_dtype_and_needs_no_backward_pass():
    dtypes = set()

    def softmax_kernel(scores):
        dtypes.add(scores.dtype)
        return scores.detach().softmax(dim=-1)

    check("softmax", softmax_kernel, examples=5, dtype=torch.bfloat16)
    assert dtypes == {torch.bfloat16}


class NormWithBfloat16Bug(nn.LayerNorm):
    def forward(self, states):
        return super().forward(states) * (1.2 if states.dtype == torch.bfloat16 else 1.0)


def test_a_module_is_also_run_in_the_requested_dtype():
    check("layer_norm", nn.LayerNorm(8), dtype=torch.bfloat16)
    with pytest.raises(ParityError, match="in bfloat16, though not in float64"):
        check("layer_norm", NormWithBfloat16Bug(8), dtype=torch.bfloat16)


def test_the_hypothesis_profile_does_not_limit_the_time_of_a_call():
    """At a deadline of one microsecond, every call is as late as the first call of a JIT-compiled kernel."""
    profile_name = settings.get_current_profile_name()
    settings.register_profile("strict_deadline", deadline=timedelta(microseconds=1), suppress_health_check=[])
    settings.load_profile("strict_deadline")
    try:
        check("softmax", partial(torch.softmax, dim=-1), examples=5)
    finally:
        settings.load_profile(profile_name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": torch.int8}, "dtype must be one of .* not torch.int8"),
        ({"dtype": torch.bfloat16, "arrays": "numpy"}, "NumPy has no bfloat16"),
        ({"arrays": "jax"}, "unknown value of arrays 'jax'"),
        ({"examples": 0}, "examples must be at least 1"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        check("softmax", print, **options)
