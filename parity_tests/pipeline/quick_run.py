"""Arguments for a `train` command that takes under a second, and readers for its run directory."""

import json

from reference.runtime.paths import get_data_path

SAMPLE = get_data_path("sample-train.tsv")
SETTINGS = {"width": 16, "heads": 2, "ffn_width": 16, "encoder_layers": 1, "decoder_layers": 1, "dropout": 0.1}
SETTINGS |= {"batch_tokens": 512, "evaluations": 2, "warmup_steps": 2}
# A stub result for tests that do not concern the parity check, which would take most of their time.
FAKE_PARITY_RESULT = {"passed": True, "checks": [], "skipped": [], "device": "cpu", "torch": "", "seconds": 0.0}


def build_train_arguments(output_directory, *options, steps=6):
    """Return the command line. Pass `steps=None` if `options` has --epochs or --minutes."""
    arguments = ["train", SAMPLE, "--out", output_directory, "--limit=300"]
    arguments += [f"--set={name}={value}" for name, value in SETTINGS.items()]
    if steps:
        arguments.append(f"--steps={steps}")
    return [*arguments, *options]


def read_run_record(directory):
    return json.loads((directory / "run.json").read_bytes())


def read_metrics(directory):
    return [json.loads(line) for line in (directory / "metrics.jsonl").read_bytes().splitlines()]


def snapshot_directory(directory):
    """Return the contents of every file under `directory`, by relative path."""
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}
