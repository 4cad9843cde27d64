"""Cached, batched beam search in PyTorch, compared with the oracle's search."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from parity_tests.strategies import cases, configs, large_cases, searches, seeds
from reference import search as oracle
from reference.config import END, Hypothesis, ModelConfig, SearchConfig
from reference.weights import nest
from torch_impl.decoding import search as twin
from torch_impl.decoding.beams import masked_topk
from torch_impl.decoding.eager import build_eager_decoder
from torch_impl.decoding.scoring import compute_log_probs
from torch_impl.decoding.state import SearchState, build_ban_table
from torch_impl.devices.selection import to_params
from torch_impl.model.primitives import linear, quantize
from torch_impl.parity.cases import Case
from torch_impl.parity.compare import assert_within_tolerance, compare_arrays
from torch_impl.parity.decoding import compare_cache, compare_search

CPU = torch.device("cpu")
MIXED_LENGTH_CASE = Case(ModelConfig(vocab_size=40, width=8), ((2, 1), (9, 1), (5, 1)))
# One of the 4 best hypotheses finishes after the best one can no longer be outscored.
LATE_FINISH_CASE = Case(ModelConfig(vocab_size=9, width=8, encoder_layers=1, decoder_layers=1), ((3, 1),), seed=14)


def search_cases(**config_options):
    """Generate models that are wide enough that no two hypotheses tie, as NumPy and torch break ties differently."""
    config = configs(head_widths=(4, 6), **config_options)
    return cases(config, pairs=(1, 5), lengths=(1, 5), weight_scale=(1.0, 2.0))


def build_special_token_mask(case):
    return np.arange(case.config.vocab_size) < END


def run_twin_search(case, sources, search):
    decoder = build_eager_decoder(to_params(case.config, case.weights, CPU, "float64"), case.config)
    return twin.beam_search(decoder, sources, build_special_token_mask(case), search)


def run_oracle_search(case, source, search, algorithm=oracle.beam_search):
    return algorithm(nest(case.weights), case.config, source, build_special_token_mask(case), search)


def compute_forced_scores(case, source, targets, search):
    params = to_params(case.config, case.weights, CPU, "float64")
    log_probs = compute_log_probs(params, case.config, [source] * len(targets), targets)
    return log_probs / [search.penalty(len(ids), len(source)) for ids in targets]


def assert_same_hypotheses(actual, expected):
    assert [ids for _, ids in actual] == [ids for _, ids in expected]
    actual_scores = [score for score, _ in actual]
    expected_scores = [score for score, _ in expected]
    assert_within_tolerance([compare_arrays("scores", actual_scores, expected_scores)])


@example(case=MIXED_LENGTH_CASE, search=SearchConfig(beam=2))
@example(case=LATE_FINISH_CASE, search=SearchConfig(n_best=4))
@given(case=search_cases(vocab_sizes=(5, 140)), search=searches())
def test_cached_search_equals_the_oracles(case, search, device):
    assert_within_tolerance(compare_search(case, search, device))


@given(case=cases(lengths=(1, 14)))
def test_cached_logits_match_the_oracle(case, device):
    assert_within_tolerance(compare_cache(case, device, "float64"))


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@given(case=large_cases())
def test_low_precision_cached_logits_are_within_tolerance(precision, case, device):
    assert_within_tolerance(compare_cache(case, device, precision))


@given(large_cases())
def test_int8_cached_logits_are_within_tolerance(case):
    assert_within_tolerance(compare_cache(case, CPU, "int8"))


@example(MIXED_LENGTH_CASE)
@given(large_cases())
def test_int8_linear_output_is_independent_of_other_rows(case):
    output_params = to_params(case.config, case.weights, CPU, "int8")["output"]
    rng = np.random.default_rng(case.seed)
    states_B1D = torch.tensor(rng.standard_normal((5, 1, case.config.width))).float()
    row_outputs = [linear(output_params, row) for row in states_B1D.split(1)]
    assert linear(output_params, states_B1D).equal(torch.cat(row_outputs))


@pytest.mark.parametrize("magnitude", [2.0**-40, 2.0**40])
def test_int8_quantization_is_scale_invariant(magnitude):
    values = torch.tensor([[1.0, -0.25, 0.1]])
    quantized, scales = quantize(values * magnitude)
    assert quantized.tolist() == [[127, -32, 13]]
    assert scales.item() == pytest.approx(magnitude / 127, abs=0, rel=1e-6)


@given(search_cases(), searches())
def test_beam_size_one_is_greedy_search(case, search):
    search = search.with_overrides({"beam": 1, "n_best": 1})
    source = case.sources[0]
    expected = [run_oracle_search(case, source, search, algorithm=oracle.greedy_search)]
    assert_same_hypotheses(run_oracle_search(case, source, search), expected)
    assert_same_hypotheses(run_twin_search(case, [source], search)[0], expected)


@example(Case(ModelConfig(vocab_size=6, width=8), ((3, 1),)), SearchConfig(n_best=4))
@given(search_cases(vocab_sizes=(6, 6)), searches())
def test_a_wide_beam_is_exhaustive_search(case, search):
    """This fails if search stops while a live hypothesis could still enter the n-best list."""
    search = search.with_overrides({"beam": 24, "limit_ratio": 0, "limit_extra": 4})
    source = case.sources[0]
    all_targets = [[*ids, END] for length in range(4) for ids in itertools.product([4, 5], repeat=length)]
    scores = compute_forced_scores(case, source, all_targets, search)
    expected = sorted(map(Hypothesis, scores, all_targets), reverse=True)[: search.n_best]
    assert_same_hypotheses(run_oracle_search(case, source, search), expected)
    assert_same_hypotheses(run_twin_search(case, [source], search)[0], expected)


@given(search_cases(), searches())
def test_search_scores_equal_forced_decoding_scores(case, search):
    source = case.sources[0]
    [hypotheses] = run_twin_search(case, [source], search)
    forced_scores = compute_forced_scores(case, source, [ids for _, ids in hypotheses], search)
    assert_within_tolerance([compare_arrays("scores", [score for score, _ in hypotheses], forced_scores)])
    for _, ids in hypotheses:
        assert len(ids) <= search.get_length_limit(len(source))
        assert ids[-1] == END
        assert all(token_id > END for token_id in ids[:-1])


@given(search_cases(), searches())
def test_search_results_are_independent_of_the_batch(case, search):
    for source, hypotheses in zip(case.sequences, run_twin_search(case, case.sequences, search), strict=True):
        assert_same_hypotheses(hypotheses, run_twin_search(case, [source], search)[0])


@given(seeds, st.sampled_from([7, 83, 128, 300, 1000]), st.integers(1, 9), st.integers(0, 6))
def test_masked_topk_equals_topk_of_masked_values(seed, vocab_size, count, banned_count):
    values_BWV = torch.tensor(np.random.default_rng(seed).standard_normal((2, 3, vocab_size)))
    # Banning the top tokens of one hypothesis makes the bans affect the result.
    banned_V = np.isin(np.arange(vocab_size), values_BWV[0, 0].topk(banned_count).indices)
    ban_bias_RC, banned_rows_N = map(torch.from_numpy, build_ban_table(banned_V))
    top_values, tokens = masked_topk(values_BWV, ban_bias_RC, banned_rows_N, count)
    expected = values_BWV.masked_fill(torch.from_numpy(banned_V), -np.inf).topk(min(count, vocab_size))
    assert top_values.equal(expected.values)
    is_allowed = top_values.isfinite()
    assert tokens[is_allowed].equal(expected.indices[is_allowed])


def test_n_best_above_the_beam_size_is_rejected():
    with pytest.raises(ValueError, match="n_best must be between 1 and"):
        SearchConfig(beam=2, n_best=3)


def test_n_best_list_is_shorter_when_fewer_hypotheses_exist():
    case = Case(ModelConfig(vocab_size=9, width=8), ((3, 1),))
    [hypotheses] = run_twin_search(case, case.sources, SearchConfig(beam=4, n_best=3, limit_ratio=0, limit_extra=1))
    assert [ids for _, ids in hypotheses] == [[END]]


def test_a_sentence_leaves_the_batch_at_the_step_where_the_oracle_stops(monkeypatch):
    case = Case(ModelConfig(vocab_size=9, width=8), ((2, 1), (3, 1), (9, 1)), seed=1)
    search = SearchConfig(limit_extra=200)
    oracle_steps = []  # for each source, the prefix lengths that the oracle extended
    batch_sizes = []  # for each step of the twin
    compute_next_log_probs = oracle.compute_next_log_probs
    decode_step = SearchState.decode_step

    def record_oracle_step(params, config, prefix, *arguments, **keywords):
        oracle_steps[-1].add(len(prefix))
        return compute_next_log_probs(params, config, prefix, *arguments, **keywords)

    def record_batch_size(state):
        batch_sizes.append(len(state.beams.tokens_BW))
        decode_step(state)

    monkeypatch.setattr(oracle, "compute_next_log_probs", record_oracle_step)
    monkeypatch.setattr(SearchState, "decode_step", record_batch_size)
    for source in case.sources:
        oracle_steps.append(set())
        run_oracle_search(case, source, search)
    run_twin_search(case, case.sources, search)

    assert len(batch_sizes) == max(map(len, oracle_steps)) < 100
    for step, batch_size in enumerate(batch_sizes):
        assert batch_size == sum(step in steps for steps in oracle_steps)
    assert batch_sizes[0] > batch_sizes[-1]
