"""Sequence packing and the batch sampler."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from parity_tests.strategies import seeds
from reference.batch import BatchShape
from reference.config import BEGIN, END, PAD
from torch_impl.corpus.tokens import TokenPairs
from torch_impl.training.bin_packing import assign_rows
from torch_impl.training.packing import BatchSampler, compute_default_shape


def make_distinct_pairs(lengths):
    """Return pairs with these (source, target) `lengths`. Each pair repeats a token id that no other pair has."""
    sequences = []
    for token_id, pair_lengths in enumerate(lengths, start=END + 1):
        for length in pair_lengths:
            sequences.append([token_id] * (length - 1) + [END])
    return TokenPairs.from_sequences(sequences)


def split_sequences(row):
    """Remove the padding from `row`, and split it after every END."""
    ids = row[row != PAD]
    ends = np.flatnonzero(ids == END) + 1
    return [tuple(sequence) for sequence in np.split(ids, ends)[:-1]]


def iterate_rows(sampler, epoch, micro_batch_count=1):
    """Yield the source, target and labels of every row in `epoch`."""
    for plan in sampler.plan_epoch(epoch):
        for batch in sampler.collate(plan, micro_batch_count):
            yield from zip(*batch, strict=True)


@given(
    lengths=st.lists(st.tuples(st.integers(1, 70), st.integers(1, 70)), min_size=1, max_size=40),
    seed=seeds,
    is_packed=st.booleans(),
    micro_batch_count=st.integers(1, 3),
)
def test_epoch_contains_every_pair_exactly_once(lengths, seed, is_packed, micro_batch_count):
    data = make_distinct_pairs(lengths)
    sampler = BatchSampler(data, BatchShape(3, 24, 16), seed, is_packed=is_packed)
    assert len(sampler.plan_epoch(1)) == sampler.steps_per_epoch
    pair_counts = Counter()
    for source, target, labels in iterate_rows(sampler, 1, micro_batch_count):
        pair_counts.update(zip(split_sequences(source), split_sequences(labels), strict=True))
        shifted_labels = []
        for ids in split_sequences(labels):
            shifted_labels += [BEGIN, *ids[:-1]]
        assert target[target != PAD].tolist() == shifted_labels
    sequences = split_sequences(data.ids)
    assert pair_counts == Counter(zip(sequences[::2], sequences[1::2], strict=True))


def test_packed_batches_have_little_padding_and_mostly_two_shapes():
    rng = np.random.default_rng(0)
    source_lengths = rng.lognormal(3, 0.6, 20_000)
    target_lengths = source_lengths * rng.lognormal(-0.1, 0.2, 20_000)
    lengths_N2 = np.stack([source_lengths, target_lengths], axis=1).astype(np.int32) + 1
    sampler = BatchSampler(TokenPairs(np.zeros(0), lengths_N2), compute_default_shape(lengths_N2, 4096))
    shapes = [plan.shape for plan in sampler.plan_epoch(0)]
    position_count = sum(shape.rows * (shape.source_length + shape.target_length) for shape in shapes)
    assert lengths_N2.sum() / position_count > 0.95
    assert (shapes.count(sampler.shape) + shapes.count(sampler.shape.with_doubled_length())) / len(shapes) > 0.93


def test_unpacked_batches_have_one_pair_per_row():
    sampler = BatchSampler(make_distinct_pairs([(3, 4)] * 20), BatchShape(8, 32, 32), is_packed=False)
    assert sorted(len(plan.pairs_N) for plan in sampler.plan_epoch(0)) == [4, 8, 8]


def test_random_access_to_batches_matches_sequential_access():
    sampler = BatchSampler(make_distinct_pairs([(9, 9)] * 30), BatchShape(2, 24, 24))
    batches = [sampler.get_plan(index).pairs_N.tolist() for index in range(30)]
    for index in (29, 11, 0):
        assert sampler.get_plan(index).pairs_N.tolist() == batches[index]
    assert batches[: sampler.steps_per_epoch] != batches[sampler.steps_per_epoch : 2 * sampler.steps_per_epoch]


@pytest.mark.parametrize("is_packed", [True, False])
def test_batch_contents_differ_between_seeds_and_epochs(is_packed):
    def get_batch_contents(seed, epoch):
        sampler = BatchSampler(make_distinct_pairs([(9, 9)] * 60), BatchShape(5, 24, 24), seed, is_packed=is_packed)
        return {frozenset(plan.pairs_N.tolist()) for plan in sampler.plan_epoch(epoch)}

    batch_contents = get_batch_contents(seed=0, epoch=0)
    assert batch_contents == get_batch_contents(seed=0, epoch=0)
    assert batch_contents.isdisjoint(get_batch_contents(seed=0, epoch=1))
    assert batch_contents.isdisjoint(get_batch_contents(seed=1, epoch=0))


def test_bidirectional_epoch_contains_every_pair_once_in_each_direction():
    data = TokenPairs.from_sequences([[5, END], [6, 7, END], [8, 9, 10, END], [END]])
    sampler = BatchSampler(data, BatchShape(2, 8, 8), is_bidirectional=True)
    pair_counts = Counter()
    for source, _, labels in iterate_rows(sampler, 0):
        pair_counts.update(zip(split_sequences(source), split_sequences(labels), strict=True))
    source1, target1, source2, target2 = split_sequences(data.ids)
    assert pair_counts == Counter([(source1, target1), (target1, source1), (source2, target2), (target2, source2)])


def test_rows_with_quantized_lengths_never_overflow():
    row_lengths_2 = np.array([700, 333])
    lengths_N2 = np.random.default_rng(0).integers(1, row_lengths_2 + 1, (3000, 2))
    rows_N = assign_rows(lengths_N2, np.ones(3000, dtype=bool), row_lengths_2)
    token_counts_B2 = np.stack([np.bincount(rows_N, lengths_N) for lengths_N in lengths_N2.T], axis=1)
    assert (token_counts_B2 <= row_lengths_2).all()
    assert (token_counts_B2.mean(axis=0) / row_lengths_2 > 0.8).all()
