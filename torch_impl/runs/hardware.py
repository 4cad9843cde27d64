"""The hardware-dependent choices: precision, gradient accumulation and compilation, and the throughput estimate."""

import math
from contextlib import suppress

import torch

from reference.recipe import Recipe
from torch_impl.corpus.tokens import TokenPairs
from torch_impl.devices.compiler import can_compile
from torch_impl.devices.selection import select_precision
from torch_impl.runs.auto_tuning import count_parameters, estimate_training_tokens, get_max_batch_tokens
from torch_impl.runs.optimizations import select_kernels
from torch_impl.training.packing import build_batch_sampler, get_micro_batch_shape
from torch_impl.training.presets import Preset
from torch_impl.training.speed import measure_tokens_per_minute

# Compilation takes up to a minute. On a CPU its cost scales with the training speed, so it breaks even at a fixed
# amount of work, in parameters × tokens. That also makes the choice, and therefore the weights, reproducible.
MIN_CPU_WORK_TO_COMPILE = 1e13
MIN_GPU_MINUTES_TO_COMPILE = 5.0
# A device that selects one of these precisions also supports those before it.
PRECISIONS_BY_SUPPORT = ("float64", "float32", "float16", "bfloat16")


def adapt_to_device(
    settings: Preset, device: torch.device, *, process_count: int = 1, is_long_run: bool = False
) -> Recipe:
    """Return the recipe with no "auto" in `precision` or `compile`, and with enough `accumulation` to fit in memory."""
    recipe = settings.recipe
    should_compile = recipe.compile == "always" or (recipe.compile == "auto" and is_long_run and can_compile(device))
    memory_bytes = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else math.inf
    return recipe.with_overrides(
        {
            "precision": select_precision(recipe.precision, device),
            "compile": "always" if should_compile else "never",
            "accumulation": max(recipe.accumulation, estimate_accumulation(settings, memory_bytes, process_count)),
        }
    )


def select_common_recipe(recipes: list[Recipe]) -> Recipe:
    """Return a recipe that every rank supports, from the `recipes` that `adapt_to_device` returned on each.

    Ranks with different precisions would add loss-scaled gradients to unscaled ones, and ranks with different
    `accumulation` would split a batch differently.
    """
    return recipes[0].with_overrides(
        {
            "precision": min((recipe.precision for recipe in recipes), key=PRECISIONS_BY_SUPPORT.index),
            "accumulation": max(recipe.accumulation for recipe in recipes),
            "compile": "always" if all(recipe.compile == "always" for recipe in recipes) else "never",
            "kernels": all(recipe.kernels for recipe in recipes),
        }
    )


def estimate_accumulation(settings: Preset, memory_bytes: float, process_count: int) -> int:
    """Return the number of micro-batches with which a step fits in `memory_bytes`, by a conservative estimate."""
    config, recipe = settings
    if recipe.batch_pairs:
        return 1
    layer_count = config.encoder_layers + 1.5 * config.decoder_layers
    bytes_per_token = layer_count * (40 * config.width + 6 * config.ffn_width) + 16 * config.vocab_size
    activation_bytes = bytes_per_token * recipe.batch_tokens / process_count
    parameter_bytes = 24 * count_parameters(config)  # weights, gradients and optimizer state
    available_bytes = max(0.8 * memory_bytes - parameter_bytes, 0.1 * memory_bytes)
    return max(1, math.ceil(activation_bytes / available_bytes))


def is_worth_compiling(settings: Preset, data: TokenPairs, device: torch.device, tokens_per_minute: float) -> bool:
    """Return whether the run is long enough for `torch.compile` to save more time than it takes."""
    config, recipe = settings
    if recipe.batch_pairs:  # unpacked batches vary in shape
        return False
    training_tokens = estimate_training_tokens(recipe, data, tokens_per_minute)
    if device.type == "cpu":
        return training_tokens * count_parameters(config) >= MIN_CPU_WORK_TO_COMPILE
    return training_tokens >= MIN_GPU_MINUTES_TO_COMPILE * tokens_per_minute


def estimate_throughput(settings: Preset, data: TokenPairs, device: torch.device, process_count: int) -> float:
    """Return the uncompiled target tokens per minute over all processes, or 0 if no setting depends on it."""
    config, recipe = settings
    if recipe.batch_pairs or (device.type == "cpu" and not recipe.minutes):
        return 0.0
    max_batch_tokens = min(get_max_batch_tokens(data, device), data.target_token_count)
    batch_tokens = max(1, min(recipe.batch_tokens // process_count, max_batch_tokens))
    recipe = adapt_to_device(settings.with_overrides({"batch_tokens": batch_tokens, "compile": "never"}), device)
    sampler = build_batch_sampler(recipe, data)
    shape = get_micro_batch_shape(sampler.shape, recipe.accumulation)
    if kernels := select_kernels(config, recipe, device, shape, log_message=lambda message: None):
        with suppress(Exception):  # if a kernel fails, the parity check reports the same failure later
            return process_count * measure_tokens_per_minute(Preset(config, recipe), sampler, device, kernels)
    return process_count * measure_tokens_per_minute(Preset(config, recipe), sampler, device)
