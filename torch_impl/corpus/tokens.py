"""Sentence pairs as token ids, in memory or memory-mapped from disk."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Self

import numpy as np

from reference.runtime.atomic import atomic_write
from reference.runtime.tokenizer import ModelTokenizer

IDS_FILE = "ids.bin"
LENGTHS_FILE = "lengths.bin"
CHUNK_SIZE = 20_000  # Pairs processed at a time, which bounds memory use.


@dataclass
class TokenPairs:
    """The token ids of N sentence pairs, concatenated into one flat array."""

    ids: np.ndarray  # Source 0, target 0, source 1, and so on. Every sequence ends with END.
    lengths_N2: np.ndarray  # The source length and the target length of each pair.

    @classmethod
    def from_sequences(cls, sequences: Sequence[Sequence[int]]) -> Self:
        """Build from `sequences` of token ids that alternate between source and target."""
        lengths = np.fromiter(map(len, sequences), np.int32, count=len(sequences))
        ids = np.fromiter(chain.from_iterable(sequences), np.int32, count=lengths.sum())
        return cls(ids, lengths.reshape(-1, 2))

    @classmethod
    def encode(cls, pairs: Iterable[Sequence[str]], tokenizer: ModelTokenizer) -> Self:
        """Tokenize the source and the target of every pair in `pairs`."""
        sentences = list(chain.from_iterable(pairs))
        source_ids = tokenizer.encode(sentences[0::2])
        target_ids = tokenizer.encode_target(sentences[1::2])
        return cls.from_sequences(list(chain.from_iterable(zip(source_ids, target_ids, strict=True))))

    @classmethod
    @contextmanager
    def open_memmap(cls, directory: Path) -> Iterator[Self]:
        """Memory-map the ids that `write_tokens` wrote to `directory`.

        The mapping is released on exit even if the caller keeps a reference to the pairs, because Windows cannot delete
        a mapped file.
        """
        lengths_N2 = np.fromfile(directory / LENGTHS_FILE, np.int32).reshape(-1, 2)
        pairs = cls(np.asarray(np.memmap(directory / IDS_FILE, np.int32, mode="r")), lengths_N2)
        try:
            yield pairs
        finally:
            pairs.ids = np.zeros(0, np.int32)

    @property
    def target_token_count(self) -> int:
        return int(self.lengths_N2[:, 1].sum())

    def build_target_token_mask(self, vocab_size: int) -> np.ndarray:
        """Return a mask of length `vocab_size` that is True for every token id that occurs in a target."""
        mask_V = np.zeros(vocab_size, bool)
        offset = 0
        for first_pair in range(0, len(self), CHUNK_SIZE):
            lengths_N2 = self.lengths_N2[first_pair : first_pair + CHUNK_SIZE]
            is_target = np.tile([False, True], len(lengths_N2)).repeat(lengths_N2.ravel())
            chunk_ids = self.ids[offset : offset + len(is_target)]
            mask_V[chunk_ids[is_target]] = True
            offset += len(is_target)
        return mask_V

    def __len__(self) -> int:
        return len(self.lengths_N2)


def write_tokens(pairs: Iterable[Sequence[str]], tokenizer: ModelTokenizer, directory: Path) -> None:
    """Tokenize `pairs`, `CHUNK_SIZE` at a time, and write their ids and lengths to `directory`."""
    remaining_pairs = iter(pairs)
    with atomic_write(directory / LENGTHS_FILE) as lengths_file, atomic_write(directory / IDS_FILE) as ids_file:
        while chunk := TokenPairs.encode(islice(remaining_pairs, CHUNK_SIZE), tokenizer):
            lengths_file.write(chunk.lengths_N2.tobytes())
            ids_file.write(chunk.ids.tobytes())
