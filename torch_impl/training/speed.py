"""Measuring training throughput with a few timed steps."""

import time
from collections.abc import Sequence

import torch

from torch_impl.training.distributed import ProcessGroup
from torch_impl.training.initialization import initialize_weights
from torch_impl.training.loop import train_step
from torch_impl.training.packing import BatchSampler, get_micro_batch_shape
from torch_impl.training.presets import Preset
from torch_impl.training.step import TrainStep

# The measurement ends at whichever limit it reaches first.
MAX_TIMED_SECONDS = 0.5
MAX_TIMED_STEPS = 20
MAX_CANDIDATE_BATCHES = 50


def measure_tokens_per_minute(
    settings: Preset, sampler: BatchSampler, device: torch.device, kernels: Sequence[str] = ()
) -> float:
    """Return the non-padding target tokens per minute of one process, repeating one batch with the shortest rows."""
    config, recipe = settings
    shape = get_micro_batch_shape(sampler.shape, recipe.accumulation)
    step = TrainStep(config, recipe, initialize_weights(config, recipe), device, default_shape=shape, kernels=kernels)
    candidate_plans = sampler.plan_epoch(0)[:MAX_CANDIDATE_BATCHES]
    plan = min(candidate_plans, key=lambda plan: plan.shape.target_length)

    def run_step() -> float:
        """Run one step and return its token count. `item()` waits for the device."""
        step.loss_and_tokens.zero_()
        train_step(step, sampler, plan, step_number=1, fraction_done=0.0, process_group=ProcessGroup())
        return step.loss_and_tokens[1].item()

    run_step()  # warm-up
    if device.type == "cuda":
        run_step()  # CUDA graph capture
    start_time = time.monotonic()
    token_counts = [run_step()]
    while time.monotonic() - start_time < MAX_TIMED_SECONDS and len(token_counts) < MAX_TIMED_STEPS:
        token_counts.append(run_step())
    return 60 * sum(token_counts) / (time.monotonic() - start_time)
