"""Verifying a CTranslate2 export against the oracle, before it is moved to its output directory."""

import tempfile
from pathlib import Path

import numpy as np
import torch

from reference.config import PAD
from reference.errors import require
from reference.model import forward
from reference.runtime.model_folder import Model
from reference.weights import nest
from torch_impl.export.ctranslate import (
    load_ctranslate2_model,
    save_ctranslate2_model,
    to_token_strings,
    validate_config,
)
from torch_impl.parity.cases import Case, NamedArrays
from torch_impl.parity.compare import Comparison, assert_within_tolerance, compare_low_precision
from torch_impl.parity.gradients import compute_oracle_losses
from torch_impl.parity.rounding import downcast_arrays

SIMD_LANES = 4  # float32 values in a NEON register, the narrowest that CTranslate2 uses


def export_ctranslate2(model: Model, output_directory: Path) -> Comparison:
    """Export `model` to `output_directory`, and return the comparison of its log-probabilities with the oracle's.

    If they are outside the float32 tolerance, this raises `ParityError` and leaves no export.
    """
    is_empty = output_directory.is_dir() and not any(output_directory.iterdir())
    require(is_empty or not output_directory.exists(), f"{output_directory} exists: choose a new --out")
    validate_config(model.config)
    parent_directory = output_directory.absolute().parent
    parent_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent_directory) as temporary_directory:
        staging_directory = Path(temporary_directory, "model")
        save_ctranslate2_model(model, staging_directory)
        comparison = assert_within_tolerance([_compare_log_probs(model, staging_directory)])
        if is_empty:
            output_directory.rmdir()
        staging_directory.rename(output_directory)
    return comparison


def _compare_log_probs(model: Model, directory: Path) -> Comparison:
    """Compare the per-token log-probabilities of the export in `directory` with the oracle's, on random pairs."""
    case = Case(model.config, ((40, 45), (2, 30), (25, 2), (17, 33)))
    sources = [to_token_strings(model, ids) for ids in case.sources]
    targets = [to_token_strings(model, ids) for ids in case.targets]
    # torch shares OpenMP's thread count with CTranslate2, so pass the current value to leave it unchanged.
    translator = load_ctranslate2_model(directory, thread_count=torch.get_num_threads())
    actual = np.concatenate([result.log_probs for result in translator.score_batch(sources, targets)])

    weights = {name: weight.astype(np.float64) for name, weight in model.weights.items()}
    non_padding_BT = case.batch.labels_BT != PAD
    expected = -compute_oracle_losses(case, weights, 0.0)[non_padding_BT]
    baseline = _compute_baseline_log_probs(case, weights)[non_padding_BT]
    return compare_low_precision("CTranslate2's log-probability", actual, expected, baseline, precision="float32")


def _compute_baseline_log_probs(case: Case, weights: NamedArrays) -> np.ndarray:
    """Return the oracle's log-probability of each label in float32, with the softmax summed as CTranslate2 sums it.

    CTranslate2 keeps one running sum per SIMD lane, and NumPy sums pairwise. The error of a running sum grows with its
    length: over 58,000 tokens, it was 7 times the error of the whole float32 forward pass.
    """
    source_BS, target_BT, labels_BT = case.batch
    params = nest(downcast_arrays(weights, "float32"))
    logits_BTV = np.asarray(forward(params, case.config, source_BS, target_BT))
    shifted_BTV = logits_BTV - logits_BTV.max(axis=-1, keepdims=True)
    sum_BT = np.zeros(labels_BT.shape, np.float32)
    for lane in range(SIMD_LANES):
        sum_BT += np.exp(shifted_BTV[:, :, lane::SIMD_LANES]).cumsum(axis=-1)[:, :, -1]
    label_logits_BT1 = np.take_along_axis(shifted_BTV, labels_BT[:, :, None], axis=-1)
    return label_logits_BT1[:, :, 0] - np.log(sum_BT)
