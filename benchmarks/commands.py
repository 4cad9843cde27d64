"""The latency of whole commands, in seconds. The ratio compares `twinformer --help` with `import torch`."""

import statistics
import subprocess
import sys
import tempfile
import time
import timeit

from reference.runtime.paths import get_data_path
from torch_impl import Translator

SENTENCE = "駅まで歩いて10分かかります。"
REPETITIONS = 3
WARM_CALLS = 10


def benchmark_commands(corpus: str, test_corpus: str, device: str | None) -> dict[str, object]:
    device_options = [f"--device={device}"] if device else []
    sample_train = str(get_data_path("sample-train.tsv"))
    sample_test = str(get_data_path("sample-test.tsv"))
    one_step_options = ["--steps=1", f"--dev={get_data_path('sample-dev.tsv')}", *device_options]

    help_seconds = _time_twinformer("--help")
    import_seconds = _time_python("-c", "import torch")
    return {
        "unit": "seconds",
        "ours": help_seconds,
        "baseline": import_seconds,
        "ratio": import_seconds / help_seconds,
        "reference": _time_python("-m", "reference"),
        "corpus": _time_twinformer("corpus", corpus),
        "translate": _time_twinformer("translate", SENTENCE, *device_options),
        "warm_sentence_ms": 1000 * _time_warm_call(device),
        "evaluate_sample": _time_twinformer("evaluate", sample_test, *device_options),
        "evaluate": _time_twinformer("evaluate", test_corpus, *device_options),
        "check": _time_twinformer("check", *device_options),
        "train_one_step_sample": _time_twinformer("train", sample_train, *one_step_options, needs_output=True),
        "train_one_step": _time_twinformer("train", corpus, *one_step_options, needs_output=True),
    }


def _time_warm_call(device: str | None) -> float:
    """Return the median seconds that a loaded `Translator` takes for `SENTENCE`."""
    translator = Translator.load(device=device)
    durations = timeit.repeat(lambda: translator.translate(SENTENCE), number=WARM_CALLS)
    return statistics.median(durations) / WARM_CALLS


def _time_twinformer(*arguments: str, needs_output: bool = False) -> float:
    return _time_python("-m", "torch_impl", *arguments, needs_output=needs_output)


def _time_python(*arguments: str, needs_output: bool = False) -> float:
    """Return the median seconds of `python ARGUMENTS`. With `needs_output`, each repetition gets an empty `--out`."""
    durations = []
    for _ in range(REPETITIONS):
        with tempfile.TemporaryDirectory() as output_directory:
            command = [sys.executable, *arguments]
            if needs_output:
                command.append(f"--out={output_directory}")
            start_time = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True)
            durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)
