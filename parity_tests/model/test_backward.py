"""The analytic gradients of reference/backward, compared with complex-step derivatives and with autograd."""

import inspect
import shlex
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from parity_tests.mutants.injection import inject_source
from parity_tests.strategies import cases_for_gradients, configs, rates
from reference.backward import attention as attention_backward
from reference.backward import options, training
from reference.debugger.toy import create_toy_session, get_differentiable_config
from reference.errors import ParityError
from torch_impl.model import attention as twin_attention
from torch_impl.parity.cases import Case
from torch_impl.parity.compare import assert_within_tolerance
from torch_impl.parity.gradients import (
    compare_directional_derivative,
    compare_gradients,
    compare_intermediate_gradients,
    compute_analytic_gradients,
)
from torch_impl.training.step import TrainStep

CPU = torch.device("cpu")
# The paper's norms, positions and biases, and other values that differ from the defaults.
PAPER_OVERRIDES = {
    "norm": "layer",
    "norm_placement": "post",
    "positions": "sinusoidal",
    "biases": True,
    "final_norm": False,
}
PAPER_OVERRIDES |= {"tied_embeddings": False, "activation": "gelu", "dropout": 0.1, "inner_dropout": 0.2}
SMALL_CONFIG = get_differentiable_config().with_overrides(
    {"vocab_size": 9, "width": 8, "heads": 2, "ffn_width": 3, "encoder_layers": 1, "decoder_layers": 2}
)
LENGTHS = ((3, 4), (2, 1))
DEFAULT_CASE = Case(SMALL_CONFIG, LENGTHS)
PAPER_CASE = Case(SMALL_CONFIG.with_overrides(PAPER_OVERRIDES), LENGTHS)
SWIGLU_CASE = Case(SMALL_CONFIG.with_overrides({"activation": "swiglu"}), LENGTHS)
supported_cases = cases_for_gradients(
    config=configs(**{name: st.sampled_from(values) for name, values in options.get_supported_values().items()}),
    pairs=(1, 2),
)


@given(case=supported_cases, smoothing=rates)
@example(case=PAPER_CASE, smoothing=0.1)
@example(case=SWIGLU_CASE, smoothing=0.0)
def test_every_weights_analytic_gradient_matches_the_complex_step(case, smoothing):
    gradients = compute_analytic_gradients(case, smoothing)
    for name in gradients:
        assert_within_tolerance([compare_directional_derivative(name, [name], gradients, case, smoothing)])


@given(case=supported_cases, smoothing=rates)
def test_every_intermediates_analytic_gradient_matches_autograd(case, smoothing):
    assert_within_tolerance(compare_intermediate_gradients(case, smoothing, CPU))


def test_gradients_are_compared_in_the_order_of_the_backward_pass():
    comparisons = compare_intermediate_gradients(PAPER_CASE, 0.1, CPU)
    names = [comparison.name.removeprefix("gradient of ") for comparison in comparisons]
    stages = ["output.logits", "decoder.1.feed_forward.active", "decoder.1.cross_attention.weights"]
    stages += ["decoder.1.cross_attention.scores", "decoder.0.self_attention.keys", "encoder.embedding.rows"]
    assert [name for name in names if name in stages] == stages


def inject_bug(module, old, new):
    source = inspect.getsource(module)
    assert source.count(old) == 1
    return inject_source(module, source.replace(old, new))


def get_gradient_error(case):
    """Return the `ParityError` message for a twin whose softmax has the correct output but half the gradient."""
    bug = inject_bug(twin_attention, "softmax(masked_BHTS)", "softmax(masked_BHTS.detach() / 2 + masked_BHTS / 2)")
    with bug, pytest.raises(ParityError) as failure:
        assert_within_tolerance(compare_gradients(case, 0.1, CPU, per_weight=False))
    return str(failure.value)


@pytest.mark.slow
def test_a_failure_names_the_first_wrong_gradient_and_its_replay_stops_there():
    message = get_gradient_error(DEFAULT_CASE)
    assert message.startswith("gradient of decoder.1.cross_attention.masked differs")
    arguments = [sys.executable, *shlex.split(message.splitlines()[-1])[1:]]
    pdb_input = "show(d_weights_BHTS)\ncontinue\nshow(scores_BHTS)\ncontinue\n"
    output = subprocess.run(arguments, input=pdb_input, capture_output=True, encoding="utf-8", check=True).stdout
    assert output.index("-> d_masked_BHTS = ") < output.index("-> masked_BHTS = ")
    assert output.count("_BHTS  B=2 H=2 T=4 S=3") == 2


def test_without_an_analytic_derivative_a_failure_names_a_weight(monkeypatch):
    monkeypatch.setitem(options.CHOICES, "activation", ["relu"])
    assert get_gradient_error(SWIGLU_CASE).startswith("gradient of decoder.1.cross_attention.key.weight differs")


@pytest.mark.parametrize(("old", "new"), [(" / math.sqrt(head_width)", ""), ('"merged_BTD"', '"renamed_BTD"')])
def test_an_outdated_analytic_derivative_causes_no_failure_or_wrong_attribution(old, new):
    with inject_bug(attention_backward, old, new):
        assert_within_tolerance(compare_gradients(DEFAULT_CASE, 0.1, CPU, per_weight=False))
        assert get_gradient_error(DEFAULT_CASE).startswith("gradient of decoder.1.cross_attention.key.weight differs")


MUON_OVERRIDES = {"optimizer": "muon", "warmup_steps": 3, "decay_fraction": 0.5, "weight_decay": 0.1, "smoothing": 0.1}


@pytest.mark.parametrize(
    "overrides", [{}, PAPER_OVERRIDES, MUON_OVERRIDES | {"activation": "swiglu"}], ids=["default", "paper", "muon"]
)
def test_both_twins_train_with_the_same_losses(overrides, monkeypatch):
    weights, config, recipe, batch, _ = create_toy_session(overrides)
    twin_recipe = recipe.with_overrides({"precision": "float64", "compile": "never"})
    step = TrainStep(config, twin_recipe, weights, CPU, batch.shape)
    masks = []
    losses = []
    for completed_steps in range(recipe.steps):
        tensors = step.accumulate(batch, [completed_steps])
        masks.append({name: mask.numpy().astype(bool) for name, mask in tensors.masks.by_name.items()})
        losses.append(tensors.losses_BT.sum().item() / np.count_nonzero(batch.labels_BT))
        step.update(completed_steps + 1, completed_steps / recipe.steps)
    monkeypatch.setattr(training, "sample_dropout_masks", lambda *_: masks.pop(0))
    expected = [loss for loss, _ in training.train(weights, config, recipe, batch)]
    assert expected[-1] < expected[0] / 2
    assert losses == pytest.approx(expected, rel=0, abs=1e-8)


def test_dropout_masks_match_the_dropout_rate():
    _, config, _, batch, _ = create_toy_session({"dropout": 0.25, "width": 64})
    masks = training.sample_dropout_masks(config, batch, np.random.default_rng(0))
    assert np.mean([mask.mean() for mask in masks.values()]) == pytest.approx(0.75, abs=0.02)
