"""The parts of `make gpu`. Each runs whole commands in subprocesses, and returns a one-line summary."""

import json
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.quality import TWINFORMER_COMMAND, RunScore, read_final_metrics, train_and_score
from reference.runtime.paths import get_data_path

TEST_DIRECTORY = Path(__file__).parents[1] / "parity_tests"
DRY_RUN_OPTIONS = [
    "--limit=60",
    "--steps=2",
    "--set=width=16",
    "--set=heads=2",
    "--set=ffn_width=16",
    "--set=encoder_layers=1",
    "--set=decoder_layers=1",
    "--set=evaluations=1",
]


@dataclass(frozen=True)
class PartContext:
    corpus: str
    test_corpus: str
    device: str
    is_dry_run: bool
    deadline: float = math.inf  # in the units of `time.monotonic`

    @property
    def remaining_seconds(self) -> float:
        return self.deadline - time.monotonic()

    def run_module(self, module: str, *arguments: str) -> str:
        """Run `python -m MODULE ARGUMENTS`, copy its output to stderr, and return the last line."""
        command = [sys.executable, "-m", module, *arguments]
        process = subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8", timeout=self.remaining_seconds)
        print(process.stdout, file=sys.stderr)
        process.check_returncode()
        return process.stdout.splitlines()[-1]

    def run_benchmark(self, *arguments: str) -> dict[str, Any]:
        return json.loads(self.run_module("benchmarks", *arguments, f"--device={self.device}", "--json"))

    def train_and_score(self, options: list[str], duration: str, corpus: str | None = None) -> RunScore:
        """`duration` is an option such as `--epochs=4`. A given `corpus` is both the training set and the test set."""
        size_options = DRY_RUN_OPTIONS if self.is_dry_run else [duration]
        return train_and_score(
            corpus or self.corpus,
            corpus or self.test_corpus,
            [*options, *size_options],
            device=self.device,
            timeout=self.remaining_seconds,
        )


def measure_training_speed(context: PartContext) -> str:
    options = ["--steps=1", "--no-compile"] if context.is_dry_run else []
    results = context.run_benchmark("train", context.corpus, *options)
    summary = _format_speed(results)
    if "our_peak_gigabytes" in results:
        summary += f"; peak memory {results['our_peak_gigabytes']:.1f} GB"
    return summary


def measure_translation_speed(context: PartContext) -> str:
    return _format_speed(context.run_benchmark("translate", context.test_corpus, "--warm"))


def measure_time_to_score(context: PartContext) -> str:
    return _format_score(context.train_and_score(["--preset=small"], "--epochs=6"))


def run_cuda_tests(context: PartContext) -> str:
    if context.is_dry_run:
        return context.run_module("pytest", "-q", str(TEST_DIRECTORY / "test_seeding.py"))
    return context.run_module("pytest", "-q", "-n", "auto", str(TEST_DIRECTORY), "-k", "cuda or kernels")


def compare_resumed_run(context: PartContext) -> str:
    """Kill a run after its first checkpoint, resume it, and compare its dev loss with an uninterrupted run's.

    GPU reductions are not deterministic, so the two losses are close rather than equal.
    """
    size_options = ["--steps=1500"]
    if context.is_dry_run:
        size_options = [*DRY_RUN_OPTIONS, "--steps=300", "--limit=300", "--set=vocab_size=500"]
    command = [*TWINFORMER_COMMAND, "train", str(get_data_path("sample-train.tsv")), f"--device={context.device}"]
    command += ["--preset=tiny", *size_options, "--set=evaluations=5", "--set=patience=0"]

    def train_to_completion(run_directory: Path) -> float:
        # `train` rejects a finished run, so this fails if the kill came too late.
        subprocess.run([*command, f"--out={run_directory}"], check=True, timeout=context.remaining_seconds)
        return read_final_metrics(run_directory)["dev_loss"]

    with tempfile.TemporaryDirectory() as temporary_directory:
        resumed_directory = Path(temporary_directory, "resumed")
        report_path = resumed_directory / "report.html"  # written just after each checkpoint
        with subprocess.Popen([*command, f"--out={resumed_directory}"]) as process:
            while process.poll() is None and context.remaining_seconds > 0 and not report_path.exists():
                time.sleep(0.01)
            process.kill()
        resumed_loss = train_to_completion(resumed_directory)
        uninterrupted_loss = train_to_completion(Path(temporary_directory, "uninterrupted"))
    return f"dev loss {resumed_loss:.4f} when resumed, {uninterrupted_loss:.4f} when uninterrupted"


def compare_float16_training(context: PartContext) -> str:
    options = ["--preset=tiny", "--limit=50000", "--set=evaluations=1"]
    float16_score = context.train_and_score([*options, "--set=precision=float16"], "--epochs=4")
    float32_score = context.train_and_score([*options, "--set=precision=float32"], "--epochs=4")
    return f"chrF {float16_score.chrf:.1f} in float16, {float32_score.chrf:.1f} in float32"


def train_toy_preset(context: PartContext) -> str:
    options = ["--preset=toy", "--langs", "zh", "en"]
    score = context.train_and_score(options, "--steps=50", corpus=str(get_data_path("toy.tsv")))
    return f"chrF {score.chrf:.1f}; training loss {score.final_metrics['loss']:.3f}"


def train_base_preset(context: PartContext) -> str:
    return _format_score(context.train_and_score(["--preset=base"], "--minutes=4"))


def train_classic_preset(context: PartContext) -> str:
    options = ["--preset=classic", "--limit=83892", "--set=evaluations=2"]  # the size of its tutorial's corpus
    return _format_score(context.train_and_score(options, "--minutes=4"))


def _format_speed(results: dict[str, Any]) -> str:
    baseline = f"{results['baseline']:,.0f} ({results['baseline_is']})"
    return f"{results['ours']:,.0f} {results['unit']}, {results['ratio']:.2f}× the baseline's {baseline}"


def _format_score(score: RunScore) -> str:
    metrics = score.final_metrics
    final_loss = f"training loss {metrics['loss']:.3f} at epoch {metrics['epoch']:.1f}"
    return f"chrF {score.chrf:.1f} in {score.seconds:.0f} s; {final_loss}"


class GpuPart(NamedTuple):
    title: str
    run: Callable[[PartContext], str]
    is_timed: bool = False  # a timed part has the GPU to itself
    is_default: bool = True


PARTS = {
    "train": GpuPart("Training throughput", measure_training_speed, is_timed=True),
    "translate": GpuPart("Translation throughput", measure_translation_speed, is_timed=True),
    "quality": GpuPart("From a raw corpus to a score", measure_time_to_score, is_timed=True),
    "tests": GpuPart("CUDA and kernel tests", run_cuda_tests),
    "resume": GpuPart("Resuming a killed run", compare_resumed_run),
    "float16": GpuPart("Training in float16", compare_float16_training),
    "toy": GpuPart("`toy`", train_toy_preset),
    "base": GpuPart("`base`, for four minutes", train_base_preset, is_timed=True, is_default=False),
    "classic": GpuPart("`classic`, for four minutes", train_classic_preset, is_timed=True, is_default=False),
}
