"""The data structures that beam search exchanges with a decoder.

This module does not import torch, so that the ONNX Runtime decoder starts without it.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from torch_impl.devices.graphs import CudaGraphPool

Array = Any  # a torch tensor or a NumPy array, depending on the decoder


class BeamState(NamedTuple):
    """The arrays that a search step updates. T is the capacity in steps, and S the capacity of the key-value cache."""

    position_1: Array  # the number of tokens generated so far
    cache_offset_1: Array  # the first cache index that has not been written
    can_improve_B: Array  # whether a live hypothesis could still enter the n-best list
    tokens_BW: Array  # the last token of each hypothesis
    cumulative_log_probs_BW: Array  # −∞ marks a hypothesis that is not live
    ids_BWT: Array
    is_ancestor_BWS: Array  # True at the cache indices that hold the hypothesis's earlier tokens
    finished_scores_BW: Array  # the scores of the finished hypotheses, in descending order
    finished_ids_BWT: Array

    def map_batched(self, function: Callable[[Array], Array]) -> "BeamState":
        """Apply `function` to every field that has a batch axis, which is all but the first two."""
        return BeamState(*self[:2], *map(function, self[2:]))


class SearchConstraints(NamedTuple):
    """A `SearchConfig` and the banned tokens, as arrays for one batch of sources."""

    ban_bias_RC: Array  # the vocabulary as a table of R rows and C columns: −∞ for a banned token, otherwise 0
    banned_rows_N: Array  # the indices of the rows of `ban_bias_RC` that contain a banned token
    length_penalty_1: Array
    n_best_index_1: Array  # n_best − 1
    length_limits_B1: Array
    max_penalties_B1: Array  # the length penalty at the length limit
    source_mask_B1S: Array  # False at padding

    def map_batched(self, function: Callable[[Array], Array]) -> "SearchConstraints":
        """Apply `function` to every field that has a batch axis, which is all but the first four."""
        return SearchConstraints(*self[:4], *map(function, self[4:]))


class Decoder(NamedTuple):
    """The two functions that beam search calls, with a model's weights bound, and their array library."""

    encode_source: Callable[[Array], list[Array]]
    decode_step: Callable[[BeamState, SearchConstraints, Sequence[Array]], BeamState]
    xp: ModuleType = np  # the array namespace: NumPy or torch
    to_device: Callable[[np.ndarray], Array] = np.asarray
    to_host: Callable[[Array], np.ndarray] = np.asarray
    mode: Callable[[], AbstractContextManager[object]] = nullcontext  # the context manager that wraps a whole search
    graphs: "CudaGraphPool | None" = None
