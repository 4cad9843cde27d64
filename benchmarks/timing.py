"""Measure the throughput of several systems in interleaved rounds."""

import platform
import statistics
import sys
import time
from collections.abc import Callable, Mapping

import torch

TIMED_ROUNDS = 3
TWINFORMER = "twinformer"  # the name of the system under test; every other name is a baseline

Workload = Callable[[], float]  # runs one round, and returns the number of tokens or lines that it processed


def measure_throughputs(workloads: Mapping[str, Workload], device: torch.device) -> dict[str, float]:
    """Return each workload's median units per second, after one warm-up round.

    The workloads alternate within each round, so that a change in the machine's load affects all of them.
    """
    samples: dict[str, list[float]] = {name: [] for name in workloads}
    for _ in range(1 + TIMED_ROUNDS):
        for name, run_workload in workloads.items():
            start_time = time.perf_counter()
            unit_count = run_workload()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            throughput = unit_count / (time.perf_counter() - start_time)
            samples[name].append(throughput)
            print(f"{name}: {throughput:,.1f} per second", file=sys.stderr)
    return {name: statistics.median(values[1:]) for name, values in samples.items()}


def compare_with_fastest_baseline(throughputs: dict[str, float], unit: str, device: torch.device) -> dict[str, object]:
    """Return twinformer's throughput, its ratio to the fastest baseline, and the slower baselines' throughputs."""
    baselines = {name: throughput for name, throughput in throughputs.items() if name != TWINFORMER}
    baseline_name = max(baselines, key=baselines.__getitem__)
    baseline_throughput = baselines.pop(baseline_name)
    return {
        "hardware": _describe_hardware(device),
        "unit": unit,
        "ours": throughputs[TWINFORMER],
        "baseline": baseline_throughput,
        "baseline_is": baseline_name,
        "ratio": throughputs[TWINFORMER] / baseline_throughput,
        **baselines,
    }


def _describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
