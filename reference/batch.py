"""Batches of token ids for teacher forcing: the decoder's input is its labels, shifted right by one position."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reference.config import BEGIN, PAD


class BatchShape(NamedTuple):
    rows: int
    source_length: int
    target_length: int

    def with_doubled_length(self) -> "BatchShape":
        """Return a shape with half as many rows, each twice as long, so that it holds about as many tokens."""
        return BatchShape(max(1, self.rows // 2), 2 * self.source_length, 2 * self.target_length)


class Batch(NamedTuple):
    source_BS: NDArray[np.int64]  # the encoder's input
    target_BT: NDArray[np.int64]  # the decoder's input, which starts with BEGIN
    labels_BT: NDArray[np.int64]  # the token that the decoder must predict at each position

    @property
    def shape(self) -> BatchShape:
        return BatchShape(len(self.source_BS), self.source_BS.shape[1], self.target_BT.shape[1])


def pad_sequences(sequences: Sequence[Sequence[int]], extra_padding: int = 0) -> NDArray[np.int64]:
    """Stack `sequences`, padded on the right to the maximum length plus `extra_padding`."""
    length = max(map(len, sequences)) + extra_padding
    ids_BT = np.full((len(sequences), length), PAD)
    for row, ids in enumerate(sequences):
        ids_BT[row, : len(ids)] = ids
    return ids_BT


def make_batch(sources: Sequence[Sequence[int]], targets: Sequence[Sequence[int]], extra_padding: int = 0) -> Batch:
    """Build a batch with one sentence pair in each row. Every source and target must end with END."""
    shifted_targets = [[BEGIN, *ids[:-1]] for ids in targets]
    return Batch(
        source_BS=pad_sequences(sources, extra_padding),
        target_BT=pad_sequences(shifted_targets, extra_padding),
        labels_BT=pad_sequences(targets, extra_padding),
    )
