"""Two-dimensional bin packing: assigning pairs to rows, with little padding on both the source and the target side.

A pair's size is its source length and its target length. Pairs of equal size are interchangeable, so a row's pattern is
chosen from the size histogram and repeated while pairs of those sizes remain. The search time grows with the number of
distinct sizes, not with the number of pairs.
"""

from collections import Counter

import numpy as np

MAX_UNITS_PER_ROW = 128  # longer rows quantize lengths to units of several tokens, to bound the number of sizes

Size = tuple[int, int]  # the source length and the target length, in units


def assign_rows(lengths_N2: np.ndarray, is_required_N: np.ndarray, row_lengths_2: np.ndarray) -> np.ndarray:
    """Return each pair's row index, or −1 if it has none. Every required pair gets a row; other pairs fill gaps."""
    tokens_per_unit_2 = np.ceil(row_lengths_2 / MAX_UNITS_PER_ROW).astype(int)
    capacity_2 = row_lengths_2 // tokens_per_unit_2
    # Sizes are rounded up, so that a row cannot overflow. A size that then exceeds the capacity takes the whole side.
    sizes_N2 = np.minimum(np.ceil(lengths_N2 / tokens_per_unit_2).astype(int), capacity_2)
    histogram = SizeHistogram(sizes_N2, capacity_2)

    rows_N = np.full(len(lengths_N2), -1)
    row_count = 0
    for first_size in histogram.get_sizes_longest_first(is_required_N):
        while histogram.counts_ST[first_size]:
            pattern = histogram.plan_row(first_size)
            repeat_count = min(histogram.counts_ST[size] // count for size, count in pattern.items())
            for size, count in pattern.items():
                pair_indices = histogram.pop_pairs(size, repeat_count * count)
                rows_N[pair_indices] = row_count + np.arange(len(pair_indices)) // count
            row_count += repeat_count
    return rows_N


class SizeHistogram:
    """The unassigned pairs, grouped by size. An `_ST` array is indexed by source size and target size."""

    def __init__(self, sizes_N2: np.ndarray, capacity_2: np.ndarray) -> None:
        self.capacity: Size = (int(capacity_2[0]), int(capacity_2[1]))
        shape = tuple(capacity_2 + 1)
        self._flat_indices_N = np.ravel_multi_index(tuple(sizes_N2.T), shape)  # into a flattened `_ST` array
        self.counts_ST = np.bincount(self._flat_indices_N, minlength=np.prod(shape)).reshape(shape)

        # After sorting, the pairs of each size are a contiguous range, which `pop_pairs` consumes from the start.
        self._sorted_pairs_N = np.argsort(self._flat_indices_N, kind="stable")
        self._range_ends_ST = self.counts_ST.cumsum().reshape(shape)

        # The fraction of a row's source and target capacity that each size occupies.
        source_fractions_ST, target_fractions_ST = np.indices(shape) / np.reshape(shape, (2, 1, 1))
        self._max_fraction_ST = np.maximum(source_fractions_ST, target_fractions_ST)
        self._total_fraction_ST = source_fractions_ST + target_fractions_ST
        self._imbalance_ST = source_fractions_ST - target_fractions_ST

    def get_sizes_longest_first(self, mask_N: np.ndarray) -> list[Size]:
        """Return the distinct sizes of the pairs in `mask_N`. Long pairs go first, while most sizes can fill gaps."""
        flat_indices = np.unique(self._flat_indices_N[mask_N])
        order = np.argsort(-self._max_fraction_ST.flat[flat_indices], kind="stable")
        return [divmod(flat_index, self.counts_ST.shape[1]) for flat_index in flat_indices[order].tolist()]

    def plan_row(self, first_size: Size) -> Counter[Size]:
        """Greedily fill a row that starts with `first_size`, and return its number of pairs of each size."""
        pattern: Counter[Size] = Counter()
        remaining_capacity = self.capacity
        size: Size | None = first_size
        while size is not None:
            pattern[size] += 1
            self.counts_ST[size] -= 1  # restored below; it prevents the pattern from using a pair twice
            remaining_capacity = (remaining_capacity[0] - size[0], remaining_capacity[1] - size[1])
            size = self._find_best_fit(remaining_capacity)
        for size, count in pattern.items():
            self.counts_ST[size] += count
        return pattern

    def _find_best_fit(self, remaining_capacity: Size) -> Size | None:
        """Return a large available size whose imbalance matches `remaining_capacity`, or None if no size fits."""
        candidates = np.s_[: remaining_capacity[0] + 1, : remaining_capacity[1] + 1]
        mismatch_ST = np.abs(self._imbalance_ST[candidates] - self._imbalance_ST[remaining_capacity])
        scores_ST = np.where(self.counts_ST[candidates], self._total_fraction_ST[candidates] - mismatch_ST, -np.inf)
        best_size = divmod(int(scores_ST.argmax()), scores_ST.shape[1])
        return best_size if self.counts_ST[best_size] else None

    def pop_pairs(self, size: Size, count: int) -> np.ndarray:
        """Remove `count` pairs of `size` from the histogram, and return their indices."""
        start = self._range_ends_ST[size] - self.counts_ST[size]
        self.counts_ST[size] -= count
        return self._sorted_pairs_N[start : start + count]
