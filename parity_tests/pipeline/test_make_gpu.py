"""`make gpu`, as a dry run on the CPU. These tests need the checkout, because `benchmarks` is not installed."""

import io
import re
import runpy
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from unittest.mock import Mock, patch

import pytest

from parity_tests.pipeline.quick_run import FAKE_PARITY_RESULT
from reference.runtime.paths import get_data_path
from torch_impl.runs import optimizations

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(not (ROOT / "benchmarks").is_dir(), reason="needs a checkout")


def run_in_process(command, run_subprocess=subprocess.run, **options):
    """Replace `subprocess.run` for the project's commands, which would otherwise each spend seconds importing torch."""
    if command[:3] not in ([sys.executable, "-m", "torch_impl"], [sys.executable, "-m", "benchmarks"]):
        return run_subprocess(command, **options)
    stdout = io.TextIOWrapper(io.BytesIO(), write_through=True)
    with patch("sys.argv", command[2:]), redirect_stdout(stdout):
        try:
            runpy.run_module(command[2], run_name="__main__")
        except SystemExit as system_exit:
            assert not system_exit.code, command
    return subprocess.CompletedProcess(command, 0, stdout.buffer.getvalue().decode())


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return import_module("benchmarks.gpu")


@pytest.fixture
def page(tmp_path):
    return Path(shutil.copy(ROOT / "docs/performance.md", tmp_path))


def run_dry(gpu, page, *part_names):
    test_corpus = page.with_name("test.tsv")
    test_corpus.write_bytes(b"".join(get_data_path("sample-test.tsv").read_bytes().splitlines(keepends=True)[:3]))
    gpu.verify_gpu.main([*part_names, "--dry-run", f"--page={page}", f"--test={test_corpus}"], standalone_mode=False)


def read_dry_run_results(page):
    """Return the result column of the rows that the dry run wrote, by title."""
    rows = [line.split(" | ") for line in page.read_text(encoding="utf-8").splitlines() if "CPU (dry run)" in line]
    return {cells[0].removeprefix("| "): cells[1] for cells in rows}


@pytest.mark.slow
def test_every_part_runs_and_writes_its_row(gpu, page, monkeypatch):
    train = import_module("benchmarks.train")
    small_settings = train.SMALL_SETTINGS.with_overrides({"width": 16, "ffn_width": 16, "vocab_size": 600})
    monkeypatch.setattr(train, "SMALL_SETTINGS", small_settings)
    monkeypatch.setattr(optimizations, "check_parity", lambda *_, **__: FAKE_PARITY_RESULT)
    monkeypatch.setattr(subprocess, "run", run_in_process)
    monkeypatch.setattr(gpu, "ThreadPoolExecutor", lambda _: ThreadPoolExecutor(1))  # `sys.argv` is process-wide

    run_dry(gpu, page, *gpu.PARTS)

    results = read_dry_run_results(page)
    assert list(results) == [part.title for part in gpu.PARTS.values()]
    resumed_loss, uninterrupted_loss = re.findall(r"\d\.\d{4}", results[gpu.PARTS["resume"].title])
    assert resumed_loss == uninterrupted_loss


def test_default_parts_run_timed_first_then_concurrently_within_nine_minutes(gpu, page, monkeypatch):
    timed_names = ["train", "translate", "quality"]
    concurrent_names = {"tests", "resume", "float16", "toy"}
    barrier = threading.Barrier(len(concurrent_names), timeout=60)
    remaining_seconds = {}

    def run_fake_part(name, context):
        remaining_seconds[name] = context.remaining_seconds
        if name in concurrent_names:
            barrier.wait()
        return gpu.PartResult(name, "done")

    monkeypatch.setattr(gpu, "run_part", run_fake_part)
    run_dry(gpu, page)

    assert list(remaining_seconds)[:3] == timed_names
    assert set(list(remaining_seconds)[3:]) == concurrent_names
    assert max(remaining_seconds.values()) < 9 * 60


def test_a_failure_or_timeout_is_recorded_and_later_parts_still_run(gpu, page, monkeypatch):
    errors = [subprocess.TimeoutExpired("base", 1), subprocess.CalledProcessError(1, "toy")]
    monkeypatch.setattr(subprocess, "run", Mock(side_effect=errors))

    with pytest.raises(SystemExit, match="failed: base, toy"):
        run_dry(gpu, page, "toy", "base")

    results = read_dry_run_results(page)
    assert results[gpu.PARTS["base"].title].startswith("**timed out**")
    assert results[gpu.PARTS["toy"].title] == "**failed** with exit status 1"
