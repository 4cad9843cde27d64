"""The time from a raw corpus to a test score: `train` and `evaluate` as whole commands, with empty compiler caches."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

TWINFORMER_COMMAND = [sys.executable, "-m", "torch_impl"]


class RunScore(NamedTuple):
    seconds: float  # of `train` and `evaluate` together
    chrf: float  # on the test set
    final_metrics: dict[str, Any]  # the last record of metrics.jsonl


def benchmark_time_to_score(
    corpus: str,
    test_corpus: str,
    *,
    dev_corpus: str | None,
    limit: int | None,
    device: str | None,
    twinformer_options: str,
    baseline_options: str,
) -> dict[str, object]:
    shared_options = []
    if dev_corpus:
        shared_options.append(f"--dev={dev_corpus}")
    if limit:
        shared_options.append(f"--limit={limit}")

    score = train_and_score(corpus, test_corpus, [*shared_options, *shlex.split(twinformer_options)], device=device)
    print(f"twinformer: chrF {score.chrf:.2f} in {score.seconds:.1f} s", file=sys.stderr)
    classic_options = [*shared_options, "--preset=classic", *shlex.split(baseline_options)]
    baseline_score = train_and_score(corpus, test_corpus, classic_options, device=device)
    return {
        "unit": "seconds",
        "ours": score.seconds,
        "baseline": baseline_score.seconds,
        "ratio": baseline_score.seconds / score.seconds,
        "our_chrf": score.chrf,
        "baseline_chrf": baseline_score.chrf,
    }


def train_and_score(
    corpus: str, test_corpus: str, train_options: list[str], *, device: str | None, timeout: float | None = None
) -> RunScore:
    """Train on `corpus` and evaluate on `test_corpus`. `timeout`, in seconds, covers both commands."""
    device_options = [f"--device={device}"] if device else []
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_directory = Path(temporary_directory, "run")
        environment = os.environ | {
            "TORCHINDUCTOR_CACHE_DIR": f"{temporary_directory}/inductor",
            "TRITON_CACHE_DIR": f"{temporary_directory}/triton",
        }
        start_time = time.perf_counter()
        command = [*TWINFORMER_COMMAND, "train", corpus, f"--out={run_directory}", *device_options, *train_options]
        subprocess.run(command, env=environment, check=True, timeout=timeout)

        if timeout is not None:
            timeout -= time.perf_counter() - start_time
        command = [*TWINFORMER_COMMAND, "evaluate", test_corpus, f"--model={run_directory}", "--json", *device_options]
        process = subprocess.run(command, env=environment, check=True, timeout=timeout, stdout=subprocess.PIPE)
        seconds = time.perf_counter() - start_time
        return RunScore(seconds, json.loads(process.stdout)["chrf"], read_final_metrics(run_directory))


def read_final_metrics(run_directory: Path) -> dict[str, Any]:
    return json.loads((run_directory / "metrics.jsonl").read_bytes().splitlines()[-1])
