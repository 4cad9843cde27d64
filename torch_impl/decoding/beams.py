"""One step of beam search, as a function from tensors to tensors of the same shapes, for ONNX export and CUDA graphs.

A beam size of 1 is greedy search. Cumulative log-probabilities and scores are float64. In the shape suffixes, N counts
candidates, and R and C are the rows and columns of the vocabulary reshaped to a table.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from reference.config import END, ModelConfig
from reference.weights import Params
from torch_impl.decoding.interface import BeamState, SearchConstraints
from torch_impl.decoding.step import compute_next_logits
from torch_impl.model.loss import log_softmax


def decode_step(
    params: Params, config: ModelConfig, beams: BeamState, constraints: SearchConstraints, key_values: Sequence[Tensor]
) -> BeamState:
    """Extend `beams` by one token. The self-attention caches in `key_values` are updated in place."""
    length_1 = beams.position_1 + 1

    write_indices_W, is_ancestor_BWS = _allocate_cache_entries(beams)
    logits_BWV = compute_next_logits(
        params,
        config,
        beams.tokens_BW,
        position_1=beams.position_1,
        write_indices_W=write_indices_W,
        is_ancestor_BWS=is_ancestor_BWS,
        source_mask_B1S=constraints.source_mask_B1S,
        key_values=key_values,
    )
    log_probs_BWN, candidates_BWN = _propose_candidates(logits_BWV, constraints, length_1, _get_beam_size(beams))
    cumulative_log_probs_BW, tokens_BW, parents_BW = _select_best_candidates(beams, log_probs_BWN, candidates_BWN)
    ids_BWT = _append_tokens(beams, tokens_BW, parents_BW)

    has_ended_BW = tokens_BW == END
    scores_BW = _apply_length_penalty(cumulative_log_probs_BW, constraints, length_1)
    finished_scores_BW, finished_ids_BWT = _merge_finished(beams, has_ended_BW, scores_BW, ids_BWT)
    live_log_probs_BW = cumulative_log_probs_BW.masked_fill(has_ended_BW, -math.inf)

    return BeamState(
        position_1=length_1,
        cache_offset_1=beams.cache_offset_1 + write_indices_W.shape[0],
        can_improve_B=_can_improve(live_log_probs_BW, finished_scores_BW, constraints),
        tokens_BW=tokens_BW,
        cumulative_log_probs_BW=live_log_probs_BW,
        ids_BWT=ids_BWT,
        is_ancestor_BWS=_gather_hypotheses(is_ancestor_BWS, parents_BW),
        finished_scores_BW=finished_scores_BW,
        finished_ids_BWT=finished_ids_BWT,
    )


def _get_beam_size(beams: BeamState) -> int:
    """Read the beam size from the finished list, because the first step may have only one live hypothesis."""
    return beams.finished_scores_BW.shape[1]


def _allocate_cache_entries(beams: BeamState) -> tuple[Tensor, Tensor]:
    """Return the cache index that each hypothesis writes in this step, and the ancestor mask that includes it."""
    _, hypothesis_count, cache_capacity = beams.is_ancestor_BWS.shape
    device = beams.is_ancestor_BWS.device
    write_indices_W = beams.cache_offset_1 + torch.arange(hypothesis_count, device=device)
    is_write_index_WS = torch.arange(cache_capacity, device=device) == write_indices_W[:, None]
    return write_indices_W, beams.is_ancestor_BWS | is_write_index_WS


def _propose_candidates(
    logits_BWV: Tensor, constraints: SearchConstraints, length_1: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """Return the log-probabilities and ids of each hypothesis's top `count` tokens. At the length limit, force END."""
    log_probs_BWV = log_softmax(logits_BWV)
    log_probs_BWN, tokens_BWN = masked_topk(log_probs_BWV, constraints.ban_bias_RC, constraints.banned_rows_N, count)
    is_at_limit_B11 = (constraints.length_limits_B1 == length_1)[..., None]
    is_first_N = torch.arange(tokens_BWN.shape[2], device=logits_BWV.device) == 0
    forced_end_BWN = torch.where(is_first_N, log_probs_BWV[..., END, None], -math.inf)
    return torch.where(is_at_limit_B11, forced_end_BWN, log_probs_BWN), tokens_BWN.masked_fill(is_at_limit_B11, END)


def _select_best_candidates(
    beams: BeamState, log_probs_BWN: Tensor, candidates_BWN: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the cumulative log-probability, last token and parent index of each hypothesis in the next beam."""
    extended_log_probs_BWN = beams.cumulative_log_probs_BW[..., None] + log_probs_BWN
    cumulative_log_probs_BW, indices_BW = _stable_topk(extended_log_probs_BWN.flatten(1), _get_beam_size(beams))
    tokens_BW = candidates_BWN.flatten(1).gather(1, indices_BW)
    parents_BW = indices_BW.div(candidates_BWN.shape[2], rounding_mode="trunc")
    return cumulative_log_probs_BW, tokens_BW, parents_BW


def _append_tokens(beams: BeamState, tokens_BW: Tensor, parents_BW: Tensor) -> Tensor:
    """Return the parents' token ids, with `tokens_BW` written at the current position."""
    is_current_T = torch.arange(beams.ids_BWT.shape[2], device=tokens_BW.device) == beams.position_1
    parent_ids_BWT = _gather_hypotheses(beams.ids_BWT, parents_BW)
    return torch.where(is_current_T, tokens_BW[..., None], parent_ids_BWT)


def _apply_length_penalty(cumulative_log_probs_BW: Tensor, constraints: SearchConstraints, length_1: Tensor) -> Tensor:
    # The penalty never decreases with length, so its value at the length limit is its cap.
    penalties_B1 = constraints.max_penalties_B1.minimum(length_1.double() ** constraints.length_penalty_1)
    return cumulative_log_probs_BW / penalties_B1


def _merge_finished(
    beams: BeamState, has_ended_BW: Tensor, scores_BW: Tensor, ids_BWT: Tensor
) -> tuple[Tensor, Tensor]:
    """Add the hypotheses that ended in this step to the finished list, and return its best scores and token ids."""
    ended_scores_BW = torch.where(has_ended_BW, scores_BW, -math.inf)
    merged_scores_BN = torch.cat([beams.finished_scores_BW, ended_scores_BW], dim=1)
    merged_ids_BNT = torch.cat([beams.finished_ids_BWT, ids_BWT], dim=1)
    finished_scores_BW, indices_BW = _stable_topk(merged_scores_BN, _get_beam_size(beams))
    return finished_scores_BW, _gather_hypotheses(merged_ids_BNT, indices_BW)


def _can_improve(live_log_probs_BW: Tensor, finished_scores_BW: Tensor, constraints: SearchConstraints) -> Tensor:
    """Return whether any live hypothesis of each sentence could still outscore its `n_best`-th finished one."""
    # A cumulative log-probability never increases, so dividing it by the maximum penalty bounds the final score.
    upper_bounds_BW = live_log_probs_BW / constraints.max_penalties_B1
    threshold_B1 = finished_scores_BW.index_select(1, constraints.n_best_index_1)
    return (upper_bounds_BW > threshold_B1).any(dim=1)


def _stable_topk(values_BN: Tensor, count: int) -> tuple[Tensor, Tensor]:
    indices_BW = values_BN.argsort(dim=1, descending=True, stable=True).narrow(1, 0, count)
    return values_BN.gather(1, indices_BW), indices_BW


def _gather_hypotheses(values_BNT: Tensor, indices_BW: Tensor) -> Tensor:
    return values_BNT.gather(1, indices_BW[..., None].expand(-1, -1, values_BNT.shape[2]))


def masked_topk(values_BWV: Tensor, ban_bias_RC: Tensor, banned_rows_N: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Compute `(values_BWV + ban_bias_RC.flatten()).topk(count)` in one pass over `values_BWV`.

    With the vocabulary reshaped to a table, the top `count` tokens are in the `count` rows with the largest maxima or
    in `banned_rows_N`, whose maxima may be banned tokens. Only those rows are searched.
    """
    batch_size, hypothesis_count, _ = values_BWV.shape
    row_count, column_count = ban_bias_RC.shape

    maxima_BWR = values_BWV.unflatten(2, (row_count, column_count)).amax(dim=3)
    priorities_BWR = maxima_BWR.scatter(2, banned_rows_N.expand(batch_size, hypothesis_count, -1), math.inf)
    searched_row_count = torch.sym_min(count + banned_rows_N.shape[0], row_count)
    rows_BWN = priorities_BWR.topk(searched_row_count, sorted=False).indices

    table_indices = torch.arange(batch_size * hypothesis_count, device=values_BWV.device)
    row_offsets_BW1 = table_indices.view(batch_size, hypothesis_count, 1) * row_count
    row_values_BWNC = F.embedding(row_offsets_BW1 + rows_BWN, values_BWV.view(-1, column_count))
    masked_BWNC = row_values_BWNC + F.embedding(rows_BWN, ban_bias_RC)
    top_values_BWN, indices_BWN = masked_BWNC.flatten(2).topk(torch.sym_min(count, rows_BWN.shape[2] * column_count))

    # Convert the indices within the searched rows to token ids.
    local_rows_BWN = indices_BWN.div(column_count, rounding_mode="trunc")
    tokens_BWN = indices_BWN + (rows_BWN.gather(2, local_rows_BWN) - local_rows_BWN) * column_count
    return top_values_BWN, tokens_BWN
