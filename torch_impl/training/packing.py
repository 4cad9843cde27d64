"""Sequence packing: several pairs share a row, so batches have little padding and few distinct shapes.

N is the number of sentence pairs. An axis of size 2 holds the source and then the target.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from reference.batch import Batch, BatchShape
from reference.config import BEGIN, PAD
from reference.recipe import Recipe
from torch_impl.corpus.tokens import TokenPairs
from torch_impl.training.bin_packing import assign_rows

SOURCE, TARGET = 0, 1


class BatchPlan(NamedTuple):
    """The corpus indices of a batch's pairs, and the row of each pair. `rows_N` is sorted."""

    shape: BatchShape
    pairs_N: np.ndarray
    rows_N: np.ndarray


def round_up(value: float, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple


def compute_default_shape(lengths_N2: np.ndarray, batch_tokens: int) -> BatchShape:
    """Return a shape of about `batch_tokens` target positions, whose rows are long enough for 90% of the pairs.

    The source and target lengths have the same ratio as the corpus's mean lengths.
    """
    mean_lengths_2 = lengths_N2.mean(axis=0)
    ratios_2 = mean_lengths_2 / mean_lengths_2.max()
    required_lengths_N = (lengths_N2 / ratios_2).max(axis=1)
    required_length = max(32, np.quantile(required_lengths_N, 0.9, method="lower"))
    max_length = 2 ** math.ceil(math.log2(required_length))
    source_length = max(8, 2 * round(max_length * ratios_2[SOURCE] / 2))
    target_length = max(8, 2 * round(max_length * ratios_2[TARGET] / 2))
    return BatchShape(max(1, round(batch_tokens / target_length)), source_length, target_length)


class BatchSampler:
    """Splits a corpus into batches. Their order depends only on `seed`, so the step number determines the batch."""

    def __init__(
        self,
        data: TokenPairs,
        shape: BatchShape,
        seed: int = 0,
        *,
        is_packed: bool = True,
        is_bidirectional: bool = False,
    ) -> None:
        self.data = data
        self.shape = shape
        self.seed = seed
        self.is_packed = is_packed
        self.lengths_N2 = data.lengths_N2
        self._offsets_N2 = data.lengths_N2.cumsum(dtype=np.int64).reshape(-1, 2) - data.lengths_N2  # into `data.ids`
        if is_bidirectional:
            self.lengths_N2 = np.concatenate([self.lengths_N2, self.lengths_N2[:, ::-1]])
            self._offsets_N2 = np.concatenate([self._offsets_N2, self._offsets_N2[:, ::-1]])

        # A bucket holds all the rows of one shape. Every epoch shuffles them and splits them into batches.
        if is_packed:
            self._buckets = self._pack_buckets()
        else:
            indices_N = np.arange(len(self.lengths_N2))
            self._buckets = [BatchPlan(shape, pairs_N=indices_N, rows_N=indices_N)]
        self.steps_per_epoch = sum(_count_batches(bucket) for bucket in self._buckets)
        self._plan_epoch_cached = functools.lru_cache(maxsize=1)(self.plan_epoch)

    def with_both_directions(self) -> "BatchSampler":
        """Return a sampler that also has every pair with its source and target swapped."""
        return BatchSampler(self.data, self.shape, self.seed, is_packed=self.is_packed, is_bidirectional=True)

    def get_plan(self, batch_index: int) -> BatchPlan:
        """Return the plan of the batch at `batch_index`, which counts from 0 across epochs."""
        epoch, index_in_epoch = divmod(batch_index, self.steps_per_epoch)
        return self._plan_epoch_cached(epoch)[index_in_epoch]

    def get_max_length(self, plan: BatchPlan) -> int:
        """Return the length of the longest source or target in `plan`."""
        return self.lengths_N2[plan.pairs_N].max()

    def plan_epoch(self, epoch: int) -> list[BatchPlan]:
        """Return the shuffled batches of `epoch`, which hold every pair once."""
        rng = np.random.default_rng([self.seed, epoch])
        plans = []
        for bucket in self._buckets:
            row_count = bucket.rows_N.max() + 1
            batch_count = _count_batches(bucket)
            if self.is_packed:  # rows are distributed evenly, so that the last batch is not nearly empty
                first_rows = np.arange(batch_count) * row_count // batch_count
            else:
                first_rows = np.arange(batch_count) * bucket.shape.rows
            shuffled_rows_N = rng.permutation(row_count)[bucket.rows_N]
            order_N = np.argsort(shuffled_rows_N, kind="stable")
            batch_boundaries = shuffled_rows_N[order_N].searchsorted(first_rows[1:])
            for first_row, indices in zip(first_rows, np.split(order_N, batch_boundaries), strict=True):
                plans.append(BatchPlan(bucket.shape, bucket.pairs_N[indices], shuffled_rows_N[indices] - first_row))
        return [plans[index] for index in rng.permutation(len(plans))]

    def collate(self, plan: BatchPlan, micro_batch_count: int = 1) -> list[Batch]:
        """Return the token ids of `plan`, split by rows into `micro_batch_count` batches of equal shape."""
        row_count = round_up(plan.shape.rows, micro_batch_count)
        if self.is_packed:
            source_length, target_length = plan.shape.source_length, plan.shape.target_length
        else:
            source_length = target_length = round_up(self.get_max_length(plan), 16)
        source_BS = np.full((row_count, source_length), PAD)
        labels_BT = np.full((row_count, target_length), PAD)
        self._write_ids(source_BS, plan, SOURCE)
        start_columns_N = self._write_ids(labels_BT, plan, TARGET)

        # The decoder's input is the labels shifted right, with BEGIN at the start of every pair.
        target_BT = np.full_like(labels_BT, PAD)
        target_BT[:, 1:] = np.where(labels_BT[:, 1:] == PAD, PAD, labels_BT[:, :-1])
        target_BT[plan.rows_N, start_columns_N] = BEGIN

        micro_batches = []
        for index in range(micro_batch_count):
            rows = slice(index, None, micro_batch_count)
            micro_batches.append(Batch(source_BS[rows].copy(), target_BT[rows].copy(), labels_BT[rows].copy()))
        return micro_batches

    def _write_ids(self, ids_BT: np.ndarray, plan: BatchPlan, side: int) -> np.ndarray:
        """Write one `side` of the plan's pairs into their rows of `ids_BT`, and return each pair's start column."""
        lengths_N = self.lengths_N2[plan.pairs_N, side]
        preceding_tokens_N = lengths_N.cumsum() - lengths_N
        first_pair_in_row_N = plan.rows_N.searchsorted(plan.rows_N)
        start_columns_N = preceding_tokens_N - preceding_tokens_N[first_pair_in_row_N]

        # These arrays have one element per token.
        positions = np.arange(lengths_N.sum()) - preceding_tokens_N.repeat(lengths_N)
        corpus_indices = self._offsets_N2[plan.pairs_N, side].repeat(lengths_N) + positions
        rows = plan.rows_N.repeat(lengths_N)
        columns = start_columns_N.repeat(lengths_N) + positions
        ids_BT[rows, columns] = self.data.ids[corpus_indices]
        return start_columns_N

    def _pack_buckets(self) -> list[BatchPlan]:
        """Assign every pair to a row, and return the rows grouped by shape, longest first.

        A pair that exceeds `self.shape` starts a row 2, 4, ... times as long, and shorter pairs fill the remainder.
        """
        length_ratios_N = (self.lengths_N2 / self.shape[1:]).max(axis=1)
        doubling_counts_N = np.ceil(np.log2(length_ratios_N)).clip(0).astype(int)
        shapes = [self.shape]
        for _ in range(doubling_counts_N.max()):
            shapes.append(shapes[-1].with_doubled_length())

        buckets = []
        unassigned_pairs = np.random.default_rng(self.seed).permutation(len(self.lengths_N2))
        for doubling_count, shape in reversed(list(enumerate(shapes))):
            is_required = doubling_counts_N[unassigned_pairs] == doubling_count
            if not is_required.any():
                continue
            rows = assign_rows(self.lengths_N2[unassigned_pairs], is_required, np.array(shape[1:]))
            is_assigned = rows >= 0
            buckets.append(BatchPlan(shape, unassigned_pairs[is_assigned], rows[is_assigned]))
            unassigned_pairs = unassigned_pairs[~is_assigned]
        return buckets


def _count_batches(bucket: BatchPlan) -> int:
    row_count = int(bucket.rows_N.max()) + 1
    return math.ceil(row_count / bucket.shape.rows)


def build_batch_sampler(recipe: Recipe, data: TokenPairs) -> BatchSampler:
    """Return an unpacked sampler of `recipe.batch_pairs` pairs if that is set, or else a packed one."""
    if recipe.batch_pairs:
        shape = BatchShape(min(recipe.batch_pairs, len(data)), 32, 32)
        return BatchSampler(data, shape, recipe.seed, is_packed=False)
    return BatchSampler(data, compute_default_shape(data.lengths_N2, recipe.batch_tokens), recipe.seed)


def get_micro_batch_shape(shape: BatchShape, micro_batch_count: int) -> BatchShape:
    return shape._replace(rows=math.ceil(shape.rows / micro_batch_count))
