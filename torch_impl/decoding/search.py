"""Batched beam search with a key-value cache. A sentence leaves the batch once its n-best list cannot improve."""

import math
from collections.abc import Callable

import numpy as np

from reference.config import END, Hypothesis, SearchConfig
from torch_impl.decoding.interface import BeamState, Decoder
from torch_impl.decoding.state import SearchState

# Removing rows invalidates a CUDA graph. So on a GPU, finished rows stay until the fraction of active rows falls below
# this value, or until the capacity must grow, which also invalidates the graph.
MIN_ACTIVE_FRACTION = 0.25

# Maps the token ids of sources to their n-best lists.
SearchFunction = Callable[[list[list[int]], SearchConfig], list[list[Hypothesis]]]


def beam_search(
    decoder: Decoder, sources: list[list[int]], banned_V: np.ndarray, search: SearchConfig
) -> list[list[Hypothesis]]:
    """Return the `search.n_best` best hypotheses of each source, in descending order of score."""
    results: dict[int, list[Hypothesis]] = {}
    with decoder.mode():
        state = SearchState(decoder, sources, banned_V, search)
        while len(state.source_indices_B):
            state.decode_step()
            is_active_B = decoder.to_host(state.beams.can_improve_B)
            if _should_remove_rows(state, is_active_B):
                finished_indices = state.source_indices_B[~is_active_B].tolist()
                results |= zip(finished_indices, _collect_finished(state.beams, search.n_best), strict=True)
                state.keep_rows(is_active_B)
    return [results[index] for index in range(len(sources))]


def _should_remove_rows(state: SearchState, is_active_B: np.ndarray) -> bool:
    if state.decoder.graphs and not state.is_full:
        return bool(np.count_nonzero(is_active_B) < MIN_ACTIVE_FRACTION * len(is_active_B))
    return not is_active_B.all()


def _collect_finished(beams: BeamState, n_best: int) -> list[list[Hypothesis]]:
    """Return the n-best list of every row whose search has finished."""
    is_finished_B = ~beams.can_improve_B
    scores_by_row = beams.finished_scores_BW[is_finished_B, :n_best].tolist()
    ids_by_row = beams.finished_ids_BWT[is_finished_B, :n_best].tolist()
    n_best_lists = []
    for row_scores, row_ids in zip(scores_by_row, ids_by_row, strict=True):
        hypotheses = []
        for score, ids in zip(row_scores, row_ids, strict=True):
            if score > -math.inf:
                hypotheses.append(Hypothesis(score, ids[: ids.index(END) + 1]))
        n_best_lists.append(hypotheses)
    return n_best_lists
