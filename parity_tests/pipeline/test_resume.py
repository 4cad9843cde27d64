"""A run resumes after a signal, a crash or a full disk, and ends with the weights of an uninterrupted run."""

import errno
import itertools
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import reference
from parity_tests.pipeline.command_line import assert_input_error, run_twinformer
from parity_tests.pipeline.quick_run import (
    FAKE_PARITY_RESULT,
    build_train_arguments,
    read_metrics,
    read_run_record,
    snapshot_directory,
)
from reference.runtime.model_folder import load_model
from reference.runtime.paths import get_data_path
from torch_impl.runs import optimizations, preparation
from torch_impl.training import loop

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and signals")


def build_arguments(output_directory, *options, steps=24):
    return build_train_arguments(output_directory, "--device=cpu", "--set=patience=0", *options, steps=steps)


def read_result(directory):
    """Return the parts of a run directory that must be identical with and without an interruption."""
    return {
        "weights": (directory / "model.safetensors").read_bytes(),
        "dev_losses": [(metrics["step"], metrics.get("dev_loss")) for metrics in read_metrics(directory)],
        "state": read_run_record(directory)["state"],
    }


@pytest.fixture(scope="module")
def uninterrupted_result(tmp_path_factory):
    directory = tmp_path_factory.mktemp("uninterrupted")
    run_twinformer(*build_arguments(directory))
    return read_result(directory)


@pytest.fixture
def set_step_hook(monkeypatch):
    """Return a function that makes the loop call `hook(step)` just before the step `hook_step_number`."""
    original_train_step = loop.train_step

    def set_hook(hook_step_number, hook):
        def train_step(step, sampler, plan, step_number, **keywords):
            if step_number == hook_step_number:
                hook(step)
            original_train_step(step, sampler, plan, step_number, **keywords)

        monkeypatch.setattr(loop, "train_step", train_step)

    return set_hook


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_saves_a_checkpoint_and_the_resumed_run_is_bit_identical(
    tmp_path, uninterrupted_result, set_step_hook, monkeypatch, signal_number
):
    set_step_hook(8, lambda _: signal.raise_signal(signal_number))
    result = run_twinformer(*build_arguments(tmp_path))
    assert result.status == 130
    assert "repeat the command" in result.err

    snapshot = snapshot_directory(tmp_path)
    assert_input_error(run_twinformer(*build_arguments(tmp_path, "--seed=1")), "differs in: seed")
    assert_input_error(run_twinformer(*build_arguments(tmp_path, "--limit=299")), "differs in: corpus")
    assert_input_error(run_twinformer(*build_arguments(tmp_path, steps=25)), "differs in: steps", "--init-from")
    assert snapshot_directory(tmp_path) == snapshot

    monkeypatch.delattr(preparation, "prepare_corpus")  # resuming must reuse the stored token ids
    assert "resuming after step 8" in run_twinformer(*build_arguments(tmp_path)).err
    assert read_result(tmp_path) == uninterrupted_result


def test_run_resumes_with_a_different_accumulation(tmp_path, set_step_hook):
    set_step_hook(8, lambda _: signal.raise_signal(signal.SIGINT))
    run_twinformer(*build_arguments(tmp_path))
    accumulations = []
    set_step_hook(9, lambda step: accumulations.append(step.recipe.accumulation))
    assert run_twinformer(*build_arguments(tmp_path, "--set=accumulation=2")).status == 0
    assert accumulations == [2]


def test_crash_between_evaluations_resumes_from_the_last_periodic_checkpoint(tmp_path, set_step_hook, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0.0)
    set_step_hook(5, lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_twinformer(*build_arguments(tmp_path))
    monkeypatch.undo()
    assert "resuming after step 4" in run_twinformer(*build_arguments(tmp_path)).err


@pytest.mark.parametrize("successful_write_count", range(8))
def test_full_disk_leaves_a_resumable_run(
    tmp_path, uninterrupted_result, set_step_hook, monkeypatch, successful_write_count
):
    write_indices = itertools.count()

    def fsync_until_disk_is_full(descriptor):
        if next(write_indices) >= successful_write_count:
            os.ftruncate(descriptor, 0)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    set_step_hook(13, lambda _: monkeypatch.setattr(os, "fsync", fsync_until_disk_is_full))
    assert_input_error(run_twinformer(*build_arguments(tmp_path)), "No space left", tmp_path)
    load_model(tmp_path)
    monkeypatch.undo()
    run_twinformer(*build_arguments(tmp_path))
    assert read_result(tmp_path) == uninterrupted_result


@pytest.mark.filterwarnings("ignore:.*flock")
def test_stale_soft_lock_error_names_the_file_to_delete(tmp_path, uninterrupted_result, set_step_hook, monkeypatch):
    def unsupported_flock(descriptor, operation):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr("fcntl.flock", unsupported_flock)  # filelock then falls back to a soft lock
    set_step_hook(8, lambda _: signal.raise_signal(signal.SIGINT))
    assert run_twinformer(*build_arguments(tmp_path)).status == 130
    lock_path = tmp_path / ".twinformer.lock"
    lock_path.write_text("1234\nanother-host\n")  # the process id and host name of a killed process

    assert_input_error(run_twinformer(*build_arguments(tmp_path)), f"delete the stale lock file {lock_path}")
    lock_path.unlink()
    assert "resuming after step 8" in run_twinformer(*build_arguments(tmp_path)).err
    assert read_result(tmp_path) == uninterrupted_result
    assert not lock_path.exists()


def test_non_finite_weights_are_never_saved(tmp_path, set_step_hook):
    set_step_hook(24, lambda step: step.parameters.gradient[:1].fill_(np.nan))
    assert_input_error(run_twinformer(*build_arguments(tmp_path)), "finite", "learning_rate")
    assert [metrics["step"] for metrics in read_metrics(tmp_path)] == [12]
    load_model(tmp_path)  # raises InputError if a weight is not finite


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="with CUDA available, autograd raises in a forked child")
def test_runs_killed_at_fifty_random_times_match_the_uninterrupted_run(tmp_path, uninterrupted_result, monkeypatch):
    def train_and_exit(directory):
        os._exit(run_twinformer(*build_arguments(directory)).status)

    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0.0)  # so that most kills interrupt a write
    monkeypatch.setattr(optimizations, "check_parity", lambda *_, **__: FAKE_PARITY_RESULT)
    start_time = time.monotonic()
    run_twinformer(*build_arguments(tmp_path / "timed"))
    run_seconds = time.monotonic() - start_time

    rng = random.Random(0)
    kill_count = finished_count = 0
    while kill_count < 50:
        directory = tmp_path / str(finished_count)
        child = multiprocessing.get_context("fork").Process(target=train_and_exit, args=(directory,))
        child.start()
        child.join(rng.uniform(0, run_seconds))
        child.kill()
        child.join()
        assert child.exitcode in (0, -signal.SIGKILL)
        if child.exitcode != 0:
            kill_count += 1
        state = read_run_record(directory).get("state") if (directory / "config.json").exists() else None
        if state in ("training", "finished"):
            load_model(directory)
        if state == "finished":
            assert read_result(directory) == uninterrupted_result
            finished_count += 1
    assert finished_count > 0, "no run finished, so the child processes may be deadlocked"

    directory = tmp_path / str(finished_count)
    run_twinformer(*build_arguments(directory))
    assert read_result(directory) == uninterrupted_result


@pytest.mark.slow
def test_resumed_two_process_run_matches_one_process_with_accumulation(tmp_path):
    """Dropout masks depend on the micro-batch index, so the single process also uses two micro-batches."""
    options = [
        "--set=precision=float64",
        "--set=evaluations=20",
        "--limit=150",
    ]  # no dev set: the last weights are kept
    run_twinformer(*build_arguments(tmp_path / "single", *options, "--set=accumulation=2", steps=200))

    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += ["--nproc-per-node=2", "-m", "torch_impl"]
    command += map(str, build_arguments(tmp_path / "distributed", *options, steps=200))
    with subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8") as process:
        assert any("step 10," in line for line in process.stderr)
        process.terminate()
        assert "stopped and saved" in process.communicate(timeout=120)[1]
    resumed = subprocess.run(command, check=True, capture_output=True, encoding="utf-8", timeout=300)
    assert "resuming" in resumed.stderr

    actual_weights = load_model(tmp_path / "distributed").weights
    for name, expected in load_model(tmp_path / "single").weights.items():
        np.testing.assert_allclose(actual_weights[name], expected, rtol=0, atol=1e-10)


def test_run_directory_has_no_model_before_the_first_checkpoint(tmp_path, set_step_hook):
    results = []
    set_step_hook(1, lambda _: results.append(run_twinformer("translate", "猫", "--model", tmp_path)))
    run_twinformer(*build_arguments(tmp_path, steps=2))
    [result] = results
    assert_input_error(result, "not a complete model directory")


def test_format_1_run_resumes(tmp_path):
    directory = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "run")
    record = read_run_record(directory)
    setting_names = record["model"].keys() | record["recipe"].keys()
    options = [f"--set={name}={value}" for name, value in record["request"].items() if name in setting_names]
    result = run_twinformer("train", get_data_path("toy.tsv"), "--langs", "zh", "en", "--out", directory, *options)
    assert result.status == 0
    assert "resuming after step 150" in result.err
    assert read_metrics(directory)[-1]["step"] == 200
    assert reference.load(directory).translate("他喜欢你") == "he like you"


def test_fine_tuning_resumes_after_an_interrupt_before_its_first_evaluation(small_run, tmp_path, set_step_hook):
    arguments = ["train", get_data_path("sample-dev.tsv"), "--out", tmp_path, "--init-from", small_run, "--steps=40"]
    arguments.append("--set=evaluations=10")  # auto-tuning would choose fewer on a GPU
    set_step_hook(1, lambda _: signal.raise_signal(signal.SIGINT))
    assert run_twinformer(*arguments).status == 130
    assert run_twinformer(*arguments).status == 0
    assert [metrics["step"] for metrics in read_metrics(tmp_path)][:2] == [0, 4]
