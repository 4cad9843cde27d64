"""Each component of the PyTorch twin in isolation, through the public `check` function."""

import pytest
import torch
from hypothesis import settings

from parity_tests import check
from parity_tests.checker.component.arguments import ArgumentSampler, ArgumentSpec
from parity_tests.checker.component.catalog import COMPONENTS
from reference.config import END, PAD, ModelConfig
from reference.trace import trace
from torch_impl.model import attention, embedding, layers, loss, model, primitives
from torch_impl.parity.compare import assert_within_tolerance, compare_arrays


def make_positions(length, device=None):
    return torch.arange(length, device=device)[None]


def run_both_attention_branches(queries, keys, values, may_attend):
    """Assert that the fused and unfused branches agree, and return the fused result."""
    fused = attention.attention(queries, keys, values, may_attend[:, 0])
    unfused = attention.attention(queries, keys, values, may_attend[:, 0], keep_BHTS=torch.ones_like(may_attend))
    torch.testing.assert_close(unfused, fused, rtol=0, atol=1e-10 * max(1.0, fused.abs().max().item()))
    return fused


def multi_head_attention(states, context, may_attend, query, key, value, output, heads):
    weights = {"query": query, "key": key, "value": value, "output": output}
    params = {name: {"weight": weight} for name, weight in weights.items()}
    config = ModelConfig(width=len(query), heads=heads)
    return attention.multi_head_attention(params, config, states, context, may_attend[:, 0], rope_cos_sin=None)


def rotate(heads):
    config = ModelConfig(width=heads.shape[-1], heads=1)
    positions = make_positions(heads.shape[2], heads.device)
    return embedding.rotate(heads, embedding.compute_rope_cos_sin(config, positions, heads.dtype))


def embed(ids, table):
    config = ModelConfig(width=table.shape[1], heads=1, positions="sinusoidal")
    return embedding.embed({"table": table}, config, ids, make_positions(ids.shape[1], ids.device))


def feed_forward(states, expand_weight, expand_bias, contract_weight, contract_bias):
    params = {
        "expand": {"weight": expand_weight, "bias": expand_bias},
        "contract": {"weight": contract_weight, "bias": contract_bias},
    }
    return layers.feed_forward(params, ModelConfig(), states)


def mean_loss(logits, labels, smoothing):
    token_count = (labels != PAD).sum()
    return loss.token_losses(logits, labels, smoothing).sum() / token_count


TWIN_COMPONENTS = {
    "softmax": primitives.softmax,
    "attention": run_both_attention_branches,
    "attention_with_empty_rows": run_both_attention_branches,
    "multi_head_attention": multi_head_attention,
    "causal_mask": lambda length: attention.causal_mask(length, torch.device("cpu")),
    "padding_mask": lambda ids: attention.padding_mask(torch.ones_like(ids[:, :1]), (ids != PAD).long()),
    "layer_norm": lambda states, gain, bias: layers.layer_norm({"gain": gain, "bias": bias}, states),
    "rms_norm": lambda states, gain: layers.rms_norm({"gain": gain}, states),
    "feed_forward": feed_forward,
    "embed": embed,
    "sinusoids": lambda length, width: embedding.sinusoids(make_positions(length), width)[0],
    "rotate": rotate,
    "dropout": primitives.dropout,
    "loss": mean_loss,
}


@pytest.mark.hypothesis
@pytest.mark.parametrize("name", COMPONENTS)
def test_component_matches_the_oracle(name, device):
    def run_on_device(*arguments):
        device_arguments = [value.to(device) if isinstance(value, torch.Tensor) else value for value in arguments]
        return TWIN_COMPONENTS[name](*device_arguments)

    check(name, run_on_device, arrays="torch", examples=settings().max_examples)


@pytest.mark.parametrize("name", ["sinusoids", "embed", "rotate"])
def test_positional_encodings_match_in_float64(name):
    """This is stricter than `check`, which allows a float32 table of angles."""
    sampler = ArgumentSampler(ArgumentSpec({"B": 2, "H": 2, "T": 300, "P": 3, "F": 7}))
    arguments = COMPONENTS[name].sample_arguments(sampler).values()
    torch_arguments = [value if isinstance(value, int) else torch.tensor(value) for value in arguments]
    actual = TWIN_COMPONENTS[name](*torch_arguments)
    assert_within_tolerance([compare_arrays(name, actual, COMPONENTS[name].oracle(*arguments))])


def test_a_padding_query_attends_to_every_key():
    query_segments = torch.tensor([[1, 1, 2, 0]])
    may_attend = attention.padding_mask(query_segments, torch.tensor([[1, 2, 2]]))
    assert may_attend.int().tolist() == [[[1, 0, 0], [1, 0, 0], [0, 1, 1], [1, 1, 1]]]


def test_segment_ids_and_positions_follow_from_a_packed_rows_ids():
    segment_ids, positions = model.locate_source_tokens(torch.tensor([[7, 8, END, END, 9, END, PAD]]))
    assert segment_ids.tolist() == [[1, 1, 1, 2, 3, 3, 0]]
    assert positions[:, :-1].tolist() == [[0, 1, 2, 0, 0, 1]]


def test_quantize_uses_the_full_int8_range_and_accepts_a_zero_row():
    quantized, scales = primitives.quantize(torch.tensor([[254.0, -254, 3.2], [0, 0, 0]]))
    assert quantized.tolist() == [[127, -127, 2], [0, 0, 0]]
    assert scales[0] == 2
    assert scales[1] > 0


@pytest.mark.parametrize("is_training", [False, True])
def test_attention_is_fused_except_when_training_on_a_cpu(is_training, device):
    heads = torch.ones(1, 1, 2, 8, device=device, requires_grad=is_training)
    may_attend = torch.ones(1, 2, 2, dtype=torch.bool, device=device)
    traced = trace(lambda _: attention.attention(heads, heads, heads, may_attend), {})
    assert ("weights" in traced) == (is_training and device.type == "cpu")
