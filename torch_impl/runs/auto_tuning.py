"""Auto-tuning a preset for the corpus size, the run length and the device. The user's overrides always take precedence.

Presets with `batch_pairs` reproduce a tutorial's recipe, and are not tuned.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from reference.config import ModelConfig
from reference.recipe import Recipe
from reference.weights import get_weight_shapes
from torch_impl.corpus.tokens import TokenPairs
from torch_impl.training.packing import compute_default_shape, round_up
from torch_impl.training.presets import MIN_PAIRS_FOR_SMALL, Preset, apply_overrides

MIN_BATCH_TOKENS = 512
MIN_TOTAL_STEPS = 3000
MIN_STEPS_PER_EPOCH = 16
MIN_EPOCHS_FOR_DROPOUT = 6
MIN_EPOCHS_FOR_REGULARIZATION = 20

# A corpus of this many pairs does better with a smaller vocabulary and more epochs.
SMALL_CORPUS_SIZES = range(MIN_PAIRS_FOR_SMALL, 30_000)
SMALL_CORPUS_MAX_VOCAB_SIZE = 4000
SMALL_CORPUS_MIN_EPOCHS = 48


class Workload(NamedTuple):
    """The inputs of auto-tuning, other than the settings."""

    data: TokenPairs
    clean_pair_count: int  # before the dev set is held out and before augmentation
    device: torch.device
    process_count: int
    tokens_per_minute: float  # over all processes; 0 if `estimate_throughput` did not need to measure it
    is_fine_tuning: bool


def auto_tune(settings: Preset, overrides: Mapping[str, Any], workload: Workload) -> Preset:
    """Return `settings` with the epochs, batch size, regularization, warmup and evaluations tuned for `workload`."""
    if settings.recipe.batch_pairs:
        return settings
    # Each rule sees the results of the rules before it.
    for tune in (_tune_epochs, _tune_batch_size, _tune_regularization, _tune_schedule):
        settings = apply_defaults(settings, tune(settings, workload), overrides)
    return settings


def auto_tune_vocab_size(settings: Preset, overrides: Mapping[str, Any], clean_pair_count: int) -> int:
    """Return the maximum size of a new tokenizer. It must be known before `auto_tune`, which needs token ids."""
    if settings.recipe.batch_pairs or "vocab_size" in overrides or clean_pair_count not in SMALL_CORPUS_SIZES:
        return settings.model.vocab_size
    return min(settings.model.vocab_size, SMALL_CORPUS_MAX_VOCAB_SIZE)


def apply_defaults(settings: Preset, defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> Preset:
    """Return `settings` with those of `defaults` that the user's `overrides` do not replace."""
    merged = apply_overrides(defaults, overrides)
    return settings.with_overrides({name: value for name, value in merged.items() if name not in overrides})


def count_parameters(config: ModelConfig) -> int:
    return sum(math.prod(shape) for shape in get_weight_shapes(config).values())


def estimate_training_tokens(recipe: Recipe, data: TokenPairs, tokens_per_minute: float) -> float:
    """Return the approximate number of target tokens in the whole run."""
    if recipe.steps:
        return recipe.steps * recipe.batch_tokens
    if recipe.epochs:
        return recipe.epochs * data.target_token_count
    return recipe.minutes * tokens_per_minute


def get_max_batch_tokens(data: TokenPairs, device: torch.device) -> int:
    """Return the largest `batch_tokens` for one process: about 4,096 on a CPU, and about 16,384 on a GPU."""
    shape = compute_default_shape(data.lengths_N2, batch_tokens=4096)
    if device.type == "cpu":  # matmuls are 10% slower if the token count has no small factors
        return round_up(shape.rows, 8) * shape.target_length
    # Every streaming multiprocessor (SM) gets the same number of 128-token tiles.
    sm_count = torch.cuda.get_device_properties(device).multi_processor_count
    tiles_per_sm = max(1, round(128 / sm_count))
    row_count = 128 * sm_count * tiles_per_sm // max(shape.source_length, shape.target_length)
    return max(1, row_count) * shape.target_length


def _tune_epochs(settings: Preset, workload: Workload) -> dict[str, Any]:
    if workload.is_fine_tuning or workload.clean_pair_count not in SMALL_CORPUS_SIZES:
        return {}
    return {"epochs": max(settings.recipe.epochs, SMALL_CORPUS_MIN_EPOCHS)}


def _tune_batch_size(settings: Preset, workload: Workload) -> dict[str, Any]:
    """Choose the largest power of two that gives enough steps, or the device's maximum if that is close."""
    token_limit = workload.data.target_token_count / MIN_STEPS_PER_EPOCH
    if not settings.recipe.steps:
        training_tokens = estimate_training_tokens(settings.recipe, workload.data, workload.tokens_per_minute)
        token_limit = min(token_limit, training_tokens / MIN_TOTAL_STEPS)
    batch_tokens = 2 ** int(math.log2(max(MIN_BATCH_TOKENS, token_limit)))
    max_batch_tokens = get_max_batch_tokens(workload.data, workload.device) * workload.process_count
    return {"batch_tokens": max_batch_tokens if 1.5 * batch_tokens > max_batch_tokens else batch_tokens}


def _tune_regularization(settings: Preset, workload: Workload) -> dict[str, Any]:
    """Disable dropout in a run too short to overfit. Raise dropout and weight decay in a long run of a new model."""
    config, recipe = settings
    corpus_tokens = workload.data.target_token_count
    training_tokens = estimate_training_tokens(recipe, workload.data, workload.tokens_per_minute)
    if training_tokens < MIN_EPOCHS_FOR_DROPOUT * corpus_tokens:
        return {"dropout": 0.0}
    is_long_run = training_tokens >= MIN_EPOCHS_FOR_REGULARIZATION * corpus_tokens
    if not is_long_run or workload.is_fine_tuning or len(workload.data) < MIN_PAIRS_FOR_SMALL:
        return {}

    parameters_per_token = count_parameters(config) / corpus_tokens
    if parameters_per_token < 3:
        dropout_rate = 0.1
    elif parameters_per_token < 10:
        dropout_rate = 0.2
    else:
        dropout_rate = 0.3
    # At the default learning rate, this makes the weight decay's time constant about six epochs at any batch size.
    weight_decay = max(recipe.weight_decay, 32 * recipe.batch_tokens / corpus_tokens)
    return {"dropout": dropout_rate, "weight_decay": round(min(0.3, weight_decay), 2)}


def _tune_schedule(settings: Preset, workload: Workload) -> dict[str, Any]:
    """Limit warmup to a tenth of the run. On a GPU, limit the evaluations, which take about a second each."""
    recipe = settings.recipe
    training_tokens = estimate_training_tokens(recipe, workload.data, workload.tokens_per_minute)
    total_steps = training_tokens / recipe.batch_tokens
    tuned_settings = {"warmup_steps": min(recipe.warmup_steps, int(total_steps / 10))}
    if workload.device.type == "cuda":
        max_evaluations = 3 + int(3 * training_tokens / workload.tokens_per_minute)  # 3, plus 3 per minute
        tuned_settings["evaluations"] = min(recipe.evaluations, max_evaluations)
    return tuned_settings
