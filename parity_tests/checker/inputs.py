"""Random inputs for a user's model."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

from reference.config import END
from reference.primitives import Bools, Ints

Batch = dict[str, np.ndarray]  # "target", after "source" if the model has one
PaddingSide = Literal["left", "right"]


class BatchShape(NamedTuple):
    row_count: int
    source_length: int
    target_length: int


class FeatureFormat(NamedTuple):
    """A source of float features, such as a spectrogram. `length` is set if the model accepts only one."""

    width: int
    is_channels_first: bool
    length: int | None = None


class InputSampler:
    """Samples seeded batches. Set `vocabulary_sizes` and `reserved_ids` once the model's tables are known."""

    def __init__(self, input_names: Iterable[str], pad: int | None, padding_side: PaddingSide = "right") -> None:
        self.pad = pad
        self.padding_side = padding_side
        self.vocabulary_sizes = dict.fromkeys(input_names, 3)
        self.reserved_ids = {pad or 0}
        self.feature_format: FeatureFormat | None = None
        self.rng = np.random.default_rng(0)

    def sample_batch(self, shape: BatchShape) -> Batch:
        """Return a batch without padding."""
        batch: Batch = {}
        for name in self.vocabulary_sizes:
            length = shape.source_length if name == "source" else shape.target_length
            if name == "source" and self.feature_format:
                batch[name] = self._sample_features(self.feature_format, shape.row_count, length)
            else:
                batch[name] = self._sample_ids(self.vocabulary_sizes[name], shape.row_count, length)
        return batch

    def add_padding(self, batch: Batch) -> Batch:
        """Return `batch` with i padding tokens in row i. At least two tokens remain, and features are not padded."""
        padded_batch = dict(batch)
        for name, ids_BT in batch.items():
            if self.pad is None or ids_BT.ndim != 2:
                continue
            row_count, length = ids_BT.shape
            lengths_B = np.maximum(length - np.arange(row_count), 2)
            is_kept_BT = np.arange(length) < lengths_B[:, None]
            if self.padding_side == "left":
                is_kept_BT = is_kept_BT[:, ::-1]
            padded_batch[name] = np.where(is_kept_BT, ids_BT, self.pad)
        return padded_batch

    def build_non_padding_mask(self, ids_BT: Ints) -> Bools:
        return ids_BT != (-1 if self.pad is None else self.pad)

    def _sample_ids(self, vocabulary_size: int, row_count: int, length: int) -> Ints:
        """Return ids that differ from their neighbors. The smallest ids are often special, and are left out."""
        first_id = END + 1 if vocabulary_size > 12 else 0
        candidate_ids = np.setdiff1d(np.arange(first_id, vocabulary_size), list(self.reserved_ids))
        return np.stack([np.resize(self.rng.permutation(candidate_ids), length) for _ in range(row_count)])

    def _sample_features(self, feature_format: FeatureFormat, row_count: int, length: int) -> np.ndarray:
        features_BSF = self.rng.standard_normal((row_count, feature_format.length or length, feature_format.width))
        return features_BSF.swapaxes(1, 2) if feature_format.is_channels_first else features_BSF
