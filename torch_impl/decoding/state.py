"""The state that beam search keeps on the device between the steps of one batch."""

import math
from collections.abc import Callable

import numpy as np

from reference.batch import pad_sequences
from reference.config import BEGIN, PAD, SearchConfig
from torch_impl.decoding.interface import Array, BeamState, Decoder, SearchConstraints

MAX_TABLE_COLUMNS = 80

# How much the capacity grows at a time. Attention also reads the unused cache entries, which favors small increments.
# Growing copies the cache and invalidates a CUDA graph, which favors large ones.
CUDA_GRAPH_GROWTH_STEPS = 16
MIN_GROWTH_STEPS = 4
MIN_GROWTH_ENTRIES = 8


class SearchState:
    """The beams, constraints and key-value caches of one batch.

    Their shapes change only when the capacity grows or rows are removed. In between, a GPU replays one CUDA graph.
    """

    def __init__(self, decoder: Decoder, sources: list[list[int]], banned_V: np.ndarray, search: SearchConfig) -> None:
        self.decoder = decoder
        self.step_count = 0
        self.source_indices_B = np.arange(len(sources))  # each row's index in `sources`
        self.growth_steps = _get_growth_steps(decoder, search.beam)

        source_BS = pad_sequences(sources)
        self.memory = decoder.encode_source(decoder.to_device(source_BS))
        self.caches = [self._make_zeros(array, self.growth_steps * search.beam) for array in self.memory]

        constraints = _build_constraints(sources, source_BS, banned_V, search)
        self.constraints = SearchConstraints(*map(decoder.to_device, constraints))

        # Search starts from one live hypothesis. It is padded to the beam size if a CUDA graph needs static shapes, or
        # if the vocabulary is too small for its extensions to fill the beam.
        hypothesis_count = search.beam if decoder.graphs or search.beam > len(banned_V) else 1
        beams = _build_initial_beams(len(sources), hypothesis_count, search.beam, step_capacity=self.growth_steps)
        self.beams = BeamState(*map(decoder.to_device, beams))
        self._replay: Callable[[], None] | None = None

    @property
    def is_full(self) -> bool:
        return self.step_count == self.beams.ids_BWT.shape[2]

    def decode_step(self) -> None:
        if self.is_full:
            self._grow_capacity()
        if self.decoder.graphs is None:
            self.beams = self._compute_next_beams()
        elif self.decoder.graphs.needs_warm_up:
            self.decoder.graphs.warm_up(self._update_beams_in_place)
        else:
            self._replay = self._replay or self.decoder.graphs.capture(self._update_beams_in_place)
            self._replay()
        self.step_count += 1

    def keep_rows(self, is_kept_B: np.ndarray) -> None:
        """Remove the rows where `is_kept_B` is False. The last rows replace them, so the others are not copied."""
        kept_count = np.count_nonzero(is_kept_B)
        destination_rows_N = np.flatnonzero(~is_kept_B[:kept_count])
        moved_rows_N = kept_count + np.flatnonzero(is_kept_B[kept_count:])
        self.source_indices_B[destination_rows_N] = self.source_indices_B[moved_rows_N]
        self.source_indices_B = self.source_indices_B[:kept_count]

        destination_rows_N = self.decoder.to_device(destination_rows_N)
        moved_rows_N = self.decoder.to_device(moved_rows_N)

        def compact_rows(array: Array) -> Array:
            array[destination_rows_N] = array[moved_rows_N]
            return array[:kept_count]

        self.beams = self.beams.map_batched(compact_rows)
        self.constraints = self.constraints.map_batched(compact_rows)
        self.memory = [compact_rows(array) for array in self.memory]
        self.caches = [compact_rows(cache) for cache in self.caches]
        self._replay = None

    def _grow_capacity(self) -> None:
        self.beams = self.beams._replace(
            ids_BWT=self._append_zeros(self.beams.ids_BWT, self.growth_steps),
            finished_ids_BWT=self._append_zeros(self.beams.finished_ids_BWT, self.growth_steps),
        )
        entry_count = self.growth_steps * self.beams.tokens_BW.shape[1]
        if self.decoder.graphs:
            is_ancestor_BWS = self._append_zeros(self.beams.is_ancestor_BWS, entry_count)
            self.beams = self.beams._replace(is_ancestor_BWS=is_ancestor_BWS)
            self.caches = [self._append_zeros(cache, entry_count) for cache in self.caches]
        else:
            self._compact_caches(entry_count)
        self._replay = None

    def _compact_caches(self, free_count: int) -> None:
        """Keep only the cache entries that live hypotheses attend to, followed by `free_count` free entries.

        Hypotheses share most of their ancestors, and attention on a CPU is limited by memory bandwidth.
        """
        decoder = self.decoder
        is_live_BW = np.isfinite(decoder.to_host(self.beams.cumulative_log_probs_BW))
        is_ancestor_BWS = decoder.to_host(self.beams.is_ancestor_BWS) & is_live_BW[..., None]
        is_used_BS = is_ancestor_BWS.any(axis=1)
        used_count = is_used_BS.sum(axis=1).max()
        kept_indices_B1S = np.argsort(~is_used_BS, axis=1, stable=True)[:, None, :used_count]

        padding = (0, 0), (0, 0), (0, free_count)
        kept_ancestors_BWS = np.take_along_axis(is_ancestor_BWS, kept_indices_B1S, axis=2)
        self.beams = self.beams._replace(
            cache_offset_1=decoder.to_device(np.array([used_count])),
            is_ancestor_BWS=decoder.to_device(np.pad(kept_ancestors_BWS, padding)),
        )

        # The free entries become copies of entry 0. Their values do not matter, because they are masked.
        batch_size, head_count, capacity, head_width = self.caches[0].shape
        offsets_BH1 = np.arange(batch_size * head_count).reshape(batch_size, head_count, 1) * capacity
        flat_indices_BHS = decoder.to_device(offsets_BH1 + np.pad(kept_indices_B1S, padding))
        self.caches = [cache.reshape(-1, head_width)[flat_indices_BHS] for cache in self.caches]

    def _append_zeros(self, array: Array, count: int) -> Array:
        return self.decoder.xp.concat([array, self._make_zeros(array, count)], axis=2)

    def _make_zeros(self, like: Array, length: int) -> Array:
        """Return zeros like `like`, but with size `length` on axis 2, which indexes steps or cache entries."""
        shape = (*like.shape[:2], length, *like.shape[3:])
        return self.decoder.xp.zeros(shape, dtype=like.dtype, device=like.device)

    def _compute_next_beams(self) -> BeamState:
        return self.decoder.decode_step(self.beams, self.constraints, [*self.memory, *self.caches])

    def _update_beams_in_place(self) -> None:
        for current, updated in zip(self.beams, self._compute_next_beams(), strict=True):
            current.copy_(updated)


def build_ban_table(banned_V: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Convert the mask `banned_V` to the fields `ban_bias_RC` and `banned_rows_N` of `SearchConstraints`."""
    column_count = max(size for size in range(1, MAX_TABLE_COLUMNS + 1) if len(banned_V) % size == 0)
    banned_RC = banned_V.reshape(-1, column_count)
    ban_bias_RC = np.where(banned_RC, -np.inf, 0).astype(np.float32)
    return ban_bias_RC, np.flatnonzero(banned_RC.any(axis=1))


def _get_growth_steps(decoder: Decoder, beam_size: int) -> int:
    if decoder.graphs:
        return CUDA_GRAPH_GROWTH_STEPS
    return max(MIN_GROWTH_STEPS, MIN_GROWTH_ENTRIES // beam_size)


def _build_constraints(
    sources: list[list[int]], source_BS: np.ndarray, banned_V: np.ndarray, search: SearchConfig
) -> SearchConstraints:
    length_limits = []
    max_penalties = []
    for source in sources:
        length_limit = search.get_length_limit(len(source))
        length_limits.append(length_limit)
        max_penalties.append(search.penalty(length_limit, len(source)))
    ban_bias_RC, banned_rows_N = build_ban_table(banned_V)
    return SearchConstraints(
        ban_bias_RC=ban_bias_RC,
        banned_rows_N=banned_rows_N,
        length_penalty_1=np.array([search.length_penalty], dtype=float),
        n_best_index_1=np.array([search.n_best - 1]),
        length_limits_B1=np.array(length_limits)[:, None],
        max_penalties_B1=np.array(max_penalties, dtype=float)[:, None],
        source_mask_B1S=(source_BS != PAD)[:, None],
    )


def _build_initial_beams(batch_size: int, hypothesis_count: int, beam_size: int, step_capacity: int) -> BeamState:
    cumulative_log_probs_BW = np.full((batch_size, hypothesis_count), -math.inf)
    cumulative_log_probs_BW[:, 0] = 0.0
    return BeamState(
        position_1=np.zeros(1, dtype=int),
        cache_offset_1=np.zeros(1, dtype=int),
        can_improve_B=np.ones(batch_size, dtype=bool),
        tokens_BW=np.full((batch_size, hypothesis_count), BEGIN),
        cumulative_log_probs_BW=cumulative_log_probs_BW,
        ids_BWT=np.zeros((batch_size, hypothesis_count, step_capacity), dtype=int),
        is_ancestor_BWS=np.zeros((batch_size, hypothesis_count, step_capacity * beam_size), dtype=bool),
        finished_scores_BW=np.full((batch_size, beam_size), -math.inf),
        finished_ids_BWT=np.zeros((batch_size, beam_size, step_capacity), dtype=int),
    )
