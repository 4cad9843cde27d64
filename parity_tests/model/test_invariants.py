"""Invariants of any Transformer, tested on each twin independently of the other."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from parity_tests.strategies import cases, seeds
from reference import embedding as oracle_embedding
from reference import layers as oracle_layers
from reference import model as oracle
from reference.batch import BatchShape
from reference.config import END, PAD
from reference.weights import nest
from torch_impl.corpus.tokens import TokenPairs
from torch_impl.devices.selection import to_params
from torch_impl.model import layers as twin_layers
from torch_impl.model import model as twin
from torch_impl.parity.compare import assert_within_tolerance, compare_arrays, to_array
from torch_impl.training.packing import BatchPlan, BatchSampler

CPU = torch.device("cpu")


def compute_oracle_logits(case, source, target):
    return oracle.forward(nest(case.weights), case.config, source, target)


def compute_twin_logits(case, source, target):
    params = to_params(case.config, case.weights, CPU, "float64")
    return to_array(twin.forward(params, case.config, torch.tensor(source), torch.tensor(target)))


for_both_twins = pytest.mark.parametrize("compute_logits", [compute_oracle_logits, compute_twin_logits])


@for_both_twins
@given(case=cases(), split=st.integers(1, 6))
def test_future_tokens_cannot_change_past_logits(compute_logits, case, split):
    source, target, _ = case.batch
    changed_target = target.copy()
    changed_target[:, split:] = np.where(target[:, split:] == END + 1, END, END + 1)
    is_non_padding = target[:, :split] != PAD
    expected = compute_logits(case, source, target)[:, :split]
    actual = compute_logits(case, source, changed_target)[:, :split]
    assert np.array_equal(actual[is_non_padding], expected[is_non_padding])


@for_both_twins
@given(case=cases())
def test_a_pairs_logits_are_independent_of_padding_and_of_other_rows(compute_logits, case):
    source, target, _ = case.batch
    batched = compute_logits(case, source, target)
    for row, (source_length, target_length) in enumerate(case.lengths):
        [unbatched] = compute_logits(case, source[row : row + 1, :source_length], target[row : row + 1, :target_length])
        assert_within_tolerance([compare_arrays("logits", batched[row, :target_length], unbatched)])


@given(cases())
def test_packed_and_unpacked_pairs_have_the_same_logits(case):
    source_length, target_length = (np.sum(case.lengths, axis=0) + case.extra_padding).tolist()
    shape = BatchShape(1, source_length, target_length)
    pair_indices = np.arange(len(case.lengths))
    row_indices = np.zeros_like(pair_indices)
    sampler = BatchSampler(TokenPairs.from_sequences(case.sequences), shape)
    [packed] = sampler.collate(BatchPlan(shape, pair_indices, row_indices))
    unpacked = case.batch
    actual = compute_twin_logits(case, packed.source_BS, packed.target_BT)[packed.labels_BT != PAD]
    expected = compute_twin_logits(case, unpacked.source_BS, unpacked.target_BT)[unpacked.labels_BT != PAD]
    assert_within_tolerance([compare_arrays("logits", actual, expected)])


@given(cases(), seeds)
def test_an_encoder_layer_without_rope_is_permutation_equivariant(case, seed):
    config = dataclasses.replace(case.config, positions="sinusoidal")  # only `embed`, which is not called, adds them
    rng = np.random.default_rng(seed)
    states = rng.standard_normal((1, 5, config.width))
    permutation = rng.permutation(5)
    may_attend = np.ones((1, 1, 5), bool)
    oracle_params = nest(case.weights)["encoder"]["0"]
    twin_params = to_params(case.config, case.weights, CPU, "float64")["encoder"]["0"]

    def run_oracle_layer(inputs):
        return oracle_layers.encoder_layer(oracle_params, config, inputs, may_attend)

    def run_twin_layer(inputs):
        mask = torch.tensor(may_attend)
        return twin_layers.encoder_layer(twin_params, config, torch.tensor(inputs), mask, rope_cos_sin=None)

    for run_layer in (run_oracle_layer, run_twin_layer):
        actual = run_layer(states[:, permutation])
        expected = run_layer(states)[:, permutation]
        assert_within_tolerance([compare_arrays("states", actual, expected)])


@given(seeds, st.integers(1, 9))
def test_rotary_scores_depend_only_on_relative_position(seed, shift):
    query, key = np.random.default_rng(seed).standard_normal((2, 1, 1, 1, 6)).repeat(12, axis=3)
    [[scores]] = oracle_embedding.rotate(query) @ oracle_embedding.rotate(key).mT
    assert_within_tolerance([compare_arrays("scores", scores[shift:, shift:], scores[:-shift, :-shift])])
    assert scores[0, 0] != scores[0, shift]
