"""Comparisons of the twin's batched, KV-cached decoding with the oracle's uncached decoding."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np
import torch

from reference import search as oracle
from reference.batch import Batch, make_batch
from reference.config import END, PAD, SearchConfig
from reference.errors import ParityError
from reference.loss import log_softmax
from reference.model import forward
from reference.weights import nest
from torch_impl.decoding import search as twin
from torch_impl.decoding.eager import build_eager_decoder
from torch_impl.decoding.exported.store import ExportedGraphs, load_export
from torch_impl.decoding.interface import Decoder
from torch_impl.decoding.state import SearchState
from torch_impl.devices.int8 import quantize_weights
from torch_impl.devices.selection import to_params
from torch_impl.parity.cases import Case
from torch_impl.parity.compare import Comparison, compare_arrays, compare_low_precision, to_array
from torch_impl.parity.rounding import downcast_arrays, quantize_arrays

BANNED_FRACTION = 0.2


def compare_cache(
    case: Case, device: torch.device, precision: str, beam: int = 4, decoder: Decoder | None = None
) -> Iterator[Comparison]:
    """Compare the `beam` largest log-probabilities at each step of forced decoding of the case's targets.

    `decoder` defaults to the eager PyTorch decoder with the case's weights, on `device` and in `precision`.
    """
    if decoder is None:
        decoder = build_eager_decoder(to_params(case.config, case.weights, device, precision), case.config)
    is_end_V = np.arange(case.config.vocab_size) == END
    non_padding_BT = case.batch.labels_BT != PAD

    def compute_oracle_top_k(precision: str) -> np.ndarray:
        log_probs_BTV = _compute_oracle_log_probs(case, case.batch, precision)
        descending_BTV = -np.sort(-log_probs_BTV[:, :, ~is_end_V])
        return descending_BTV[:, :, :beam][non_padding_BT]

    actual_BTW = _force_decode(decoder, case, banned_V=is_end_V, beam=beam)
    yield compare_low_precision(
        "the cached decoder's output",
        actual_BTW[non_padding_BT],
        expected=compute_oracle_top_k("float64"),
        baseline=compute_oracle_top_k(precision),
        precision=precision,
    )


def _force_decode(decoder: Decoder, case: Case, banned_V: np.ndarray, beam: int) -> np.ndarray:
    """Feed the case's targets to the search step, and return its `beam` largest log-probabilities at each position."""
    target_BT = case.batch.target_BT
    search = SearchConfig(beam=beam, limit_extra=target_BT.shape[1] + 1)
    step_log_probs = []
    with decoder.mode():
        state = SearchState(decoder, case.sources, banned_V, search)
        for tokens_B in target_BT.T:
            # Leave one live hypothesis, with a cumulative log-probability of 0, so that the new beam is its top-k.
            state.beams.tokens_BW[:] = decoder.to_device(tokens_B[:, None])
            state.beams.cumulative_log_probs_BW[:, :-1] = -math.inf
            state.beams.cumulative_log_probs_BW[:, -1] = 0.0
            state.decode_step()
            step_log_probs.append(decoder.to_host(state.beams.cumulative_log_probs_BW).copy())
    return np.stack(step_log_probs, axis=1)


def compare_search(case: Case, search: SearchConfig, device: torch.device) -> Iterator[Comparison]:
    """Compare beam search in float64: both twins must return the same hypotheses, in the same order, and scores."""
    banned_V = sample_banned_tokens(case)
    decoder = build_eager_decoder(to_params(case.config, case.weights, device, "float64"), case.config)
    results = twin.beam_search(decoder, case.sources, banned_V, search)
    for source, actual in zip(case.sources, results, strict=True):
        expected = oracle.beam_search(nest(case.weights), case.config, source, banned_V, search)
        actual_ids = [hypothesis.ids for hypothesis in actual]
        expected_ids = [hypothesis.ids for hypothesis in expected]
        if actual_ids != expected_ids:
            raise ParityError(f"search differs: for source {source}, got {actual_ids}, expected {expected_ids}")
        actual_scores = [hypothesis.score for hypothesis in actual]
        expected_scores = [hypothesis.score for hypothesis in expected]
        yield compare_arrays("the search's scores", actual_scores, expected_scores)


def compare_exported(case: Case, export: ExportedGraphs | None = None) -> Iterator[Comparison]:
    """Compare the int8 ONNX decoder's steps and hypothesis scores, with a beam size of 4.

    `export` defaults to the graphs that translation would use, which are exported now if they do not exist.
    """
    export = export or load_export(case.config)
    from torch_impl.decoding.exported.sessions import build_onnx_decoder  # ONNX Runtime is an optional dependency

    decoder = build_onnx_decoder(export, quantize_weights(case.config, case.weights))
    yield from compare_cache(case, torch.device("cpu"), "int8", decoder=decoder)
    # The error ratio divides one RMS error by another, so it has low variance only over many hypotheses.
    source_lengths = [1, 2, 3, 4, 5, 6] * 2
    large_case = dataclasses.replace(case, lengths=tuple((length, 1) for length in source_lengths))
    search = SearchConfig(n_best=4, limit_ratio=0.5, limit_extra=4)
    yield compare_hypothesis_scores(large_case, search, decoder, "int8")


def compare_hypothesis_scores(case: Case, search: SearchConfig, decoder: Decoder, precision: str) -> Comparison:
    """Compare the scores of the hypotheses that `decoder` returns with the oracle's scores for the same token ids.

    The ids are not compared, because in low precision a rounding error can reorder two nearly equal candidates.
    """
    banned_V = sample_banned_tokens(case)
    results = twin.beam_search(decoder, case.sources, banned_V, search)
    sources, targets, scores, penalties_B = [], [], [], []
    for source, hypotheses in zip(case.sources, results, strict=True):
        for score, ids in hypotheses:
            if banned_V[ids].any() or len(ids) > search.get_length_limit(len(source)):
                raise ParityError(f"search violates a token ban or the length limit: for source {source}, got {ids}")
            sources.append(source)
            targets.append(ids)
            scores.append(score)
            penalties_B.append(search.penalty(len(ids), len(source)))
    batch = make_batch(sources, targets)

    def compute_oracle_scores(precision: str) -> np.ndarray:
        log_probs_BTV = _compute_oracle_log_probs(case, batch, precision)
        label_log_probs_BT = np.take_along_axis(log_probs_BTV, batch.labels_BT[..., None], axis=2)[..., 0]
        return label_log_probs_BT.sum(axis=1, where=batch.labels_BT != PAD) / penalties_B

    return compare_low_precision(
        "the search's scores",
        scores,
        expected=compute_oracle_scores("float64"),
        baseline=compute_oracle_scores(precision),
        precision=precision,
    )


def sample_banned_tokens(case: Case) -> np.ndarray:
    """Return a mask that bans a random `BANNED_FRACTION` of the vocabulary, and every special token except END."""
    rng = np.random.default_rng([case.seed, 6])
    banned_V = rng.random(case.config.vocab_size) < BANNED_FRACTION
    banned_V[:END] = True
    banned_V[END] = False
    return banned_V


def _compute_oracle_log_probs(case: Case, batch: Batch, precision: str) -> np.ndarray:
    """Run the oracle on `batch` with the case's weights, emulating `precision`, and return float64 values."""
    if precision == "int8":
        weights = quantize_arrays(case.weights, case.config)
    else:
        weights = downcast_arrays(case.weights, precision)
    logits_BTV = forward(nest(weights), case.config, batch.source_BS, batch.target_BT)
    return to_array(log_softmax(logits_BTV))
