"""Selecting a run's optimizations: the Triton kernels and `torch.compile`, if they build and pass the parity check."""

from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

import torch

from reference.batch import BatchShape
from reference.config import ModelConfig
from reference.recipe import Recipe
from torch_impl.kernels import KERNEL_NAMES, KernelContext, find_unmet_requirement, get_common_requirements, load_kernel
from torch_impl.parity.check import check_parity
from torch_impl.training.distributed import ProcessGroup
from torch_impl.training.presets import Preset

TORCH_COMPILE = "torch.compile"  # every other optimization is named after its kernel
MessageLogger = Callable[[str], None]


class VerifiedOptimizations(NamedTuple):
    recipe: Recipe
    kernels: list[str]
    parity_result: dict[str, Any]  # of exactly this recipe and these kernels


def select_kernels(
    config: ModelConfig, recipe: Recipe, device: torch.device, shape: BatchShape, log_message: MessageLogger
) -> list[str]:
    """Return the names of the kernels whose requirements are met, and log the unmet requirement of each other one."""
    if device.type == "cpu" or not recipe.kernels:
        return []
    if requirement := find_unmet_requirement(get_common_requirements(device, recipe.precision)):
        log_message(f"Triton kernels disabled: they require {requirement}. Using PyTorch operators.")
        return []
    context = KernelContext.from_device(device, config, max(shape.source_length, shape.target_length))
    supported_names = []
    for name in KERNEL_NAMES:
        try:
            requirement = find_unmet_requirement(load_kernel(name).get_requirements(context))
        except ImportError as error:
            requirement = f"a different Triton version ({error})"
        if requirement:
            log_message(f"Triton kernel {name} disabled: it requires {requirement}. Using PyTorch operators.")
        else:
            supported_names.append(name)
    return supported_names


def select_verified_optimizations(
    settings: Preset,
    device: torch.device,
    shape: BatchShape,
    *,
    process_group: ProcessGroup,
    log_message: MessageLogger,
) -> VerifiedOptimizations:
    """Check parity with all supported optimizations. If that fails, start with none and add each one that passes.

    An optimization is used only if it passes on every rank. If the check also fails with no optimization, this rank's
    failed `parity_result` is returned.
    """

    def try_on_all_ranks(names: list[str]) -> VerifiedOptimizations | str:
        outcome = _try_optimizations(settings, device, shape, names)
        failure_reasons = process_group.all_gather(outcome if isinstance(outcome, str) else None)
        return next((reason for reason in failure_reasons if reason), outcome)

    candidates = _select_common_kernels(settings, device, shape, process_group=process_group, log_message=log_message)
    if settings.recipe.compile == "always":
        candidates.append(TORCH_COMPILE)

    outcome_with_all = try_on_all_ranks(candidates) if candidates else None
    if isinstance(outcome_with_all, VerifiedOptimizations):
        return outcome_with_all

    accepted: list[str] = []
    verified = _check_optimizations(settings, device, shape, accepted)
    if not verified.parity_result["passed"]:
        return verified
    for name in candidates:
        names = [*accepted, name]
        outcome = outcome_with_all if names == candidates else try_on_all_ranks(names)
        if isinstance(outcome, VerifiedOptimizations):
            accepted = names
            verified = outcome
        else:
            label = name if name == TORCH_COMPILE else f"Triton kernel {name}"
            log_message(f"{label} disabled: it {outcome}")
    return verified


def _select_common_kernels(
    settings: Preset,
    device: torch.device,
    shape: BatchShape,
    *,
    process_group: ProcessGroup,
    log_message: MessageLogger,
) -> list[str]:
    """Return the kernels that every rank supports, and log each distinct unmet requirement once."""
    messages: list[str] = []
    kernels = select_kernels(settings.model, settings.recipe, device, shape, log_message=messages.append)
    for message in dict.fromkeys(chain.from_iterable(process_group.all_gather(messages))):
        log_message(message)
    for rank_kernels in process_group.all_gather(kernels):
        kernels = [name for name in kernels if name in rank_kernels]
    return kernels


def _check_optimizations(
    settings: Preset, device: torch.device, shape: BatchShape, names: list[str]
) -> VerifiedOptimizations:
    """Run the parity check with exactly the optimizations in `names`."""
    recipe = settings.recipe.with_overrides({"compile": "always" if TORCH_COMPILE in names else "never"})
    kernels = [name for name in names if name != TORCH_COMPILE]
    return VerifiedOptimizations(recipe, kernels, check_parity(settings.model, recipe, device, shape, kernels))


def _try_optimizations(
    settings: Preset, device: torch.device, shape: BatchShape, names: list[str]
) -> VerifiedOptimizations | str:
    """Return the optimizations in `names` if they build and pass the parity check, or else the reason for failure."""
    try:
        verified = _check_optimizations(settings, device, shape, names)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # compilers and their subprocesses raise many exception types
        first_line = str(error).strip().partition("\n")[0]
        return f"failed to build ({type(error).__name__}: {first_line[:200]})"
    if verified.parity_result["passed"]:
        return verified
    mismatch = verified.parity_result["checks"][-1]["message"].partition(":")[0]
    return f"failed the parity check ({mismatch})"
