"""The parity check: one seeded case of every comparison, for a model configuration, recipe and device."""

import dataclasses
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from reference.batch import BatchShape
from reference.config import ModelConfig, SearchConfig
from reference.errors import ParityError
from reference.recipe import Recipe
from torch_impl.decoding.exported.store import ExportError
from torch_impl.devices.selection import select_decoding_precision
from torch_impl.kernels import select_supported_kernels
from torch_impl.parity.cases import Case
from torch_impl.parity.compare import Comparison, assert_within_tolerance
from torch_impl.parity.decoding import compare_cache, compare_exported, compare_search
from torch_impl.parity.forward import compare_forward
from torch_impl.parity.gradients import compare_gradients
from torch_impl.parity.optimizer import compare_optimizer
from torch_impl.parity.training import compare_step
from torch_impl.training.packing import round_up

SEED = 0
SINGLE_LAYER = {"encoder_layers": 1, "decoder_layers": 1}
SMALL_TILE_MAX_LENGTH = 64  # the attention kernel is compiled with larger tiles for longer rows


def check_parity(
    config: ModelConfig,
    recipe: Recipe,
    device: torch.device,
    shape: BatchShape,
    kernels: Sequence[str] = (),
    model: str | None = None,
) -> dict[str, Any]:
    """Run the checks in order until one fails, and return the result in the format of parity.json.

    `shape` is the batch shape that the training step is compiled for. If `model` is a model directory, its weights
    replace the random ones.
    """
    start_time = time.monotonic()
    results = []
    skipped = []
    if device.type != "cuda":
        skipped.append("CUDA and graph replay: this ran on the CPU")
    checks = _build_checks(config, recipe, device, shape, kernels=kernels, model=model)
    for name, comparisons in checks.items():
        try:
            closest = assert_within_tolerance(comparisons)
        except ExportError as error:  # translation then uses the PyTorch decoder, which has already been checked
            skipped.append(f"{name}: {error}")
            continue
        except ParityError as error:
            results.append({"name": name, "passed": False, "message": str(error)})
            break
        results.append({"name": name, "passed": True, "share_of_budget": closest.error_ratio, "closest": closest.name})
    return {
        "passed": all(result["passed"] for result in results),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "torch": str(torch.__version__),
        "kernels": list(kernels),
        "seconds": time.monotonic() - start_time,
        "checks": results,
        "skipped": skipped,
    }


def _build_checks(
    config: ModelConfig,
    recipe: Recipe,
    device: torch.device,
    shape: BatchShape,
    *,
    kernels: Sequence[str],
    model: str | None,
) -> dict[str, Iterator[Comparison]]:
    """Map each check's name to a lazy iterator of its comparisons. The names are part of the JSON output format."""
    case = Case(config, lengths=((9, 11), (1, 6), (6, 1)), seed=SEED, extra_padding=1, model=model)
    requested_precision = recipe.precision if recipe.precision in ("float64", "float16") else "auto"
    decoding_precision = select_decoding_precision(requested_precision, device)
    search = SearchConfig(beam=3, n_best=2, limit_ratio=0.2, limit_extra=3)
    checks = {
        "forward pass (float64)": compare_forward(case, device),
        "gradients (float64)": compare_gradients(case, recipe.smoothing, device, per_weight=False),
        _format_step_name(recipe, device, kernels): _compare_steps(case, recipe, device, shape, kernels=kernels),
        f"optimiser ({recipe.optimizer}, {recipe.precision})": compare_optimizer(
            _build_optimizer_case(config), recipe, device
        ),
        f"cached decoding ({decoding_precision})": compare_cache(case, device, decoding_precision),
        "beam search (float64)": compare_search(case, search, device),
    }
    if model and device.type == "cpu":  # training never runs the ONNX decoder, so it must not wait for an export
        checks["exported decoding and search (int8)"] = compare_exported(case)
    return checks


def _format_step_name(recipe: Recipe, device: torch.device, kernels: Sequence[str]) -> str:
    features = ["packed", recipe.precision]
    if kernels:
        features.append("kernels")
    if recipe.compile == "always":
        features.append("compiled")
    if device.type == "cuda":
        features.append("replayed")
    return f"training step ({', '.join(features)})"


def _build_optimizer_case(config: ModelConfig) -> Case:
    """Return a case with a small model: the optimizer runs the same code at every size, and the oracle's is slow."""
    width = round_up(32, 2 * config.heads)  # `heads` is unchanged, because other options may depend on it
    small_config = config.with_overrides({"vocab_size": 50, "width": width, "ffn_width": 48} | SINGLE_LAYER)
    return Case(small_config, lengths=(), seed=SEED)


def _compare_steps(
    case: Case, recipe: Recipe, device: torch.device, shape: BatchShape, *, kernels: Sequence[str]
) -> Iterator[Comparison]:
    """Compare the training step at `shape`, and then at each longer row length that runs different code.

    The longer rows use a model with one layer in each stack, which is faster to check.
    """
    yield from compare_step(_fit_lengths_to_shape(case, shape, device), recipe, device, shape, kernels=kernels)

    single_layer_case = Case(case.config.with_overrides(SINGLE_LAYER), lengths=(), seed=SEED)
    attention_kernels = {"attention"}.intersection(kernels)
    long_shape = shape
    for length_factor in (2, 4):
        long_shape = long_shape.with_doubled_length()
        length = max(long_shape.source_length, long_shape.target_length)
        uses_large_tiles = length > SMALL_TILE_MAX_LENGTH and select_supported_kernels(
            attention_kernels, device, case.config, length
        )
        is_compiled_without_kernels = recipe.compile == "always" and not kernels
        if uses_large_tiles or (length_factor == 2 and is_compiled_without_kernels):
            long_case = _fit_lengths_to_shape(single_layer_case, long_shape, device)
            yield from compare_step(long_case, recipe, device, long_shape, kernels=kernels)


def _fit_lengths_to_shape(case: Case, shape: BatchShape, device: torch.device) -> Case:
    """Return `case` with four sentence pairs: two that fill the first row of `shape`, and two for its last row."""
    max_length = 128 if device.type == "cuda" else 48  # on a GPU, a row must fill the kernels' largest tile
    divisor = 2 if shape.rows == 1 else 1  # a single row must hold all four pairs
    source_length = min(shape.source_length // divisor, max_length)
    target_length = min(shape.target_length // divisor, max_length)
    lengths = (
        (source_length // 2, target_length // 4),
        (source_length // 2, target_length - target_length // 4),
        (1, target_length // 2),
        (source_length // 4, 1),
    )
    return dataclasses.replace(case, lengths=lengths)


def format_summary(result: dict[str, Any]) -> str:
    """Format the result of `check_parity`, with one entry for each check that passed, failed or was skipped."""
    lines = []
    for check in result["checks"]:
        if check["passed"]:
            lines.append(f"ok       {check['name']:58} {check['share_of_budget']:7.2%} of its tolerance")
        else:
            lines.append(f"FAILED   {check['name']}\n{check['message']}")
    for reason in result["skipped"]:
        lines.append(f"skipped  {reason}")
    return "\n".join(lines)
