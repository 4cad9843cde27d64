"""Parity of the two twins in float64, for every intermediate and every weight's gradient."""

import cProfile
import shlex
import subprocess
import sys

import pytest
import torch
from hypothesis import given

from parity_tests.strategies import cases, cases_for_gradients, rates
from reference.config import ModelConfig
from reference.errors import ParityError
from reference.trace import trace
from torch_impl.parity.cases import Case
from torch_impl.parity.compare import assert_within_tolerance, compare_arrays
from torch_impl.parity.forward import build_oracle_call, build_twin_call, compare_forward
from torch_impl.parity.gradients import compare_gradients
from torch_impl.runs.check import check_settings

CPU = torch.device("cpu")
SMALL_CONFIG = ModelConfig(vocab_size=9, width=4, heads=2, ffn_width=3, encoder_layers=1)


@given(case=cases())
def test_every_intermediate_matches(case, device):
    assert_within_tolerance(compare_forward(case, device))


@given(case=cases_for_gradients(pairs=(1, 2)), smoothing=rates)
def test_every_weights_gradient_matches(case, smoothing, device):
    assert_within_tolerance(compare_gradients(case, smoothing, device, per_weight=True))


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_gradients_match_when_the_logits_are_in_the_thousands(smoothing, device):
    case = Case(SMALL_CONFIG.with_overrides({"tied_embeddings": False}), ((3, 4), (1, 2)))
    case.weights["output.weight"] *= 3000
    assert_within_tolerance(compare_gradients(case, smoothing, device, per_weight=True))


@pytest.mark.parametrize("positions", ["sinusoidal", "rotary"])
def test_late_positions_match(positions, device):
    config = SMALL_CONFIG.with_overrides({"positions": positions, "heads": 1, "decoder_layers": 1})
    assert_within_tolerance(compare_forward(Case(config, ((3, 600),)), device))


def test_the_bundled_weights_pass_the_check(device):
    result = check_settings(None, None, {}, str(device))
    assert result["passed"], result
    assert len(result["checks"]) == 6 + (device.type == "cpu")  # a CPU also checks the exported decoder


@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_the_twins_trace_the_same_names(norm):
    case = Case(SMALL_CONFIG.with_overrides({"norm": norm}), ((2, 3),))
    masks = case.sample_masks(all_sites=True)
    oracle_names = trace(*build_oracle_call(case, masks)).keys()
    twin_names = trace(*build_twin_call(case, masks, CPU)).keys()
    assert "decoder.1.cross_attention.weights" in twin_names
    assert twin_names <= oracle_names
    # The PyTorch twin's norms are fused operators, and its attention masks are for packed rows.
    only_in_oracle = {name.rpartition(".")[2] for name in oracle_names - twin_names}
    assert only_in_oracle <= {"mean", "centered", "variance", "mean_square", "normalized", "may_attend"}


def test_a_trace_is_in_the_order_of_computation_and_leaves_no_hook():
    names = list(trace(*build_oracle_call(Case(SMALL_CONFIG, ((2, 3),)), {})))
    stages = ["norm.normed", "inputs", "queries", "placed_keys", "scores", "weights", "merged", "summed"]
    indices = [names.index(f"decoder.1.self_attention.{stage}") for stage in stages]
    assert indices == sorted(indices)
    assert sys.getprofile() is None


def test_a_trace_works_under_a_profiler_and_restores_cprofile():
    call = build_oracle_call(Case(SMALL_CONFIG, ((2, 3),)), {})
    with torch.profiler.profile(with_stack=True):
        names = trace(*call).keys()
    with cProfile.Profile() as profile:
        assert trace(*call).keys() == names
        shlex.split("")
    assert shlex.split.__code__ in [entry.code for entry in profile.getstats()]


def test_a_mismatch_reports_the_index_the_values_and_the_error_ratio():
    with pytest.raises(ParityError, match=r"x differs: at index \[1\], got 2.000000001, expected 2 .* 5 times"):
        assert_within_tolerance([compare_arrays("x", [1, 2.000000001], [1, 2])])


def test_the_replay_command_stops_in_both_twins():
    command = Case(SMALL_CONFIG, ((2, 3),)).format_replay_command("decoder.1.cross_attention.scores")
    arguments = [sys.executable, *shlex.split(command)[1:]]
    pdb_input = "p type(products_BHTS).__name__\ncontinue\n" * 2
    output = subprocess.run(arguments, input=pdb_input, capture_output=True, encoding="utf-8", check=True).stdout
    assert output.count("-> scores_BHTS = ") == 2
    assert output.index("'ndarray'") < output.index("'Tensor'")
