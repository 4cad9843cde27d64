"""`twinformer train` on two CPU ranks that communicate over the loopback interface.

Each rank is a forked process, so that a test can patch one of them to simulate a different machine.
"""

import errno
import multiprocessing
import os
import re
import socket
import subprocess
import sys
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pytest
import torch

from parity_tests.pipeline.command_line import run_twinformer
from parity_tests.pipeline.quick_run import FAKE_PARITY_RESULT, build_train_arguments, read_metrics
from reference.recipe import Recipe
from torch_impl.runs import callback, hardware, optimizations
from torch_impl.runs import train as train_module
from torch_impl.training import loop, optimizer
from torch_impl.training import step as step_module
from torch_impl.training.step import TrainStep

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or torch.cuda.is_available(),
    reason="requires fork, and with CUDA available autograd raises in a forked child",
)
DEADLOCK_TIMEOUT_SECONDS = 120
FAILED_CHECK = {"name": "training step", "passed": False, "message": "the loss differs"}
FAILED_PARITY_RESULT = FAKE_PARITY_RESULT | {"passed": False, "checks": [FAILED_CHECK]}


@pytest.fixture(autouse=True)
def skip_parity_check(monkeypatch):
    monkeypatch.setattr(optimizations, "check_parity", lambda *_, **__: FAKE_PARITY_RESULT)


def build_arguments(output_directory, *options, steps=4):
    return build_train_arguments(output_directory, "--limit=60", "--device=cpu", *options, steps=steps)


def run_on_two_ranks(function):
    """Return the results of `function(rank)` in two processes that have the environment of torchrun's workers."""
    context = multiprocessing.get_context("fork")
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]

    def run_rank(rank, sender):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", GLOO_SOCKET_IFNAME="lo")
        sender.send(function(rank))

    processes = []
    receivers = []
    for rank in range(2):
        receiver, sender = context.Pipe(duplex=False)
        processes.append(context.Process(target=run_rank, args=(rank, sender)))
        processes[rank].start()
        sender.close()
        receivers.append(receiver)
    # Like torchrun, the parent process hosts the rendezvous store.
    store = torch.distributed.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    try:
        assert all(receiver.poll(DEADLOCK_TIMEOUT_SECONDS) for receiver in receivers), "a rank is deadlocked"
        return [receiver.recv() for receiver in receivers]
    finally:
        for process in processes:
            process.kill()
            process.join()
        del store


class RankResult(NamedTuple):
    recipe: Recipe
    kernels: list[str]
    weights: dict[str, np.ndarray]
    stderr: str


def train_and_inspect(arguments):
    """Run the command, and return the final state of this rank's `TrainStep`."""
    with patch.object(train_module, "fit", wraps=train_module.fit) as fit_spy:
        result = run_twinformer(*arguments)
    assert result.status == 0, result.err
    step = fit_spy.call_args.args[0]
    return RankResult(step.recipe, step.kernels, step.parameters.to_numpy(), result.err)


def assert_one_error(results, message_pattern, status=2):
    """Assert that both ranks exited with `status`, and that only rank 0 printed an error."""
    assert [result.status for result in results] == [status, status]
    [error_line] = re.findall(r"^error: .*", results[0].err, re.MULTILINE)
    assert re.match(f"error: {message_pattern}", error_line)
    assert results[1].err == ""


@pytest.mark.parametrize(
    ("selected_precisions", "expected_precision"),
    [(["bfloat16", "float16"], "float16"), (["float32", "float16"], "float32")],
)
def test_ranks_agree_on_precision_accumulation_and_compilation(
    selected_precisions, expected_precision, tmp_path, monkeypatch
):
    def run_rank(rank):
        monkeypatch.setattr(hardware, "select_precision", lambda *_: selected_precisions[rank])
        monkeypatch.setattr(hardware, "estimate_accumulation", lambda *_: [1, 2][rank])
        monkeypatch.setattr(hardware, "MIN_CPU_WORK_TO_COMPILE", 0)
        monkeypatch.setattr(hardware, "can_compile", lambda device: rank == 0)
        return train_and_inspect(build_arguments(tmp_path))

    main_result, other_result = run_on_two_ranks(run_rank)
    assert main_result.recipe == other_result.recipe
    assert main_result.recipe.precision == expected_precision
    assert main_result.recipe.accumulation == 2
    assert main_result.recipe.compile == "never"
    np.testing.assert_equal(main_result.weights, other_result.weights)


def test_optimization_that_fails_on_one_rank_is_disabled_on_both(tmp_path, monkeypatch):
    """Rank 1 does not support `feed_forward` and fails parity with `loss`. Rank 0 cannot compile."""

    def run_rank(rank):
        def select_kernels(*_, log_message):
            if rank == 0:
                return ["residual", "feed_forward", "loss"]
            log_message("feed_forward is unsupported")
            return ["residual", "loss"]

        def check_parity(config, recipe, device, shape, kernels):
            if rank == 0 and recipe.compile == "always":
                raise RuntimeError("no compiler")
            return FAILED_PARITY_RESULT if rank == 1 and "loss" in kernels else FAKE_PARITY_RESULT

        monkeypatch.setattr(optimizations, "select_kernels", select_kernels)
        monkeypatch.setattr(optimizations, "check_parity", check_parity)
        monkeypatch.setattr(step_module, "select_supported_kernels", lambda *_: [])  # no kernel has to run
        return train_and_inspect(build_arguments(tmp_path, "--set=compile=always"))

    main_result, other_result = run_on_two_ranks(run_rank)
    assert main_result.kernels == other_result.kernels == ["residual"]
    assert main_result.recipe.compile == other_result.recipe.compile == "never"
    assert "feed_forward is unsupported" in main_result.stderr
    assert "Triton kernel loss disabled: it failed the parity check" in main_result.stderr
    assert "torch.compile disabled: it failed to build" in main_result.stderr


def test_parity_failure_on_one_rank_prevents_training_on_both(tmp_path, monkeypatch):
    def run_rank(rank):
        if rank == 1:
            monkeypatch.setattr(optimizations, "check_parity", lambda *_, **__: FAILED_PARITY_RESULT)
        return run_twinformer(*build_arguments(tmp_path / "out"))

    assert_one_error(run_on_two_ranks(run_rank), "rank 1: the parity check failed", status=1)
    assert not (tmp_path / "out").exists()


def test_weight_broadcast_removes_rounding_differences_between_ranks(tmp_path, monkeypatch):
    orthogonalize = optimizer.orthogonalize_matrices

    def run_rank(rank):
        monkeypatch.setattr(loop, "WEIGHT_BROADCAST_STEPS", 2)
        monkeypatch.setattr(optimizer, "orthogonalize_matrices", lambda *args: orthogonalize(*args) * (1 + rank / 64))
        return train_and_inspect(build_arguments(tmp_path))

    main_result, other_result = run_on_two_ranks(run_rank)
    np.testing.assert_equal(main_result.weights, other_result.weights)


@pytest.mark.parametrize(
    ("option", "invalid_ranks", "message_pattern"),
    [
        ("--epochs=many", {0, 1}, "Invalid value for '--epochs'"),
        ("--set=widht=3", {0, 1}, "unknown setting 'widht'"),
        ("--dev=missing.tsv", {0, 1}, "[^:]*missing.tsv"),  # only rank 0 reads it
        ("--epochs=many", {1}, "rank 1: Invalid value for '--epochs'"),
        ("--config=missing.toml", {1}, "rank 1: .*missing.toml"),
        ("--out=not-shared", {1}, "rank 1: .*not-shared"),
    ],
)
def test_input_error_is_reported_once(option, invalid_ranks, message_pattern, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_rank(rank):
        options = [option] if rank in invalid_ranks else []
        return run_twinformer(*build_arguments("out", *options))

    assert_one_error(run_on_two_ranks(run_rank), message_pattern)
    assert not list(tmp_path.iterdir())


def test_out_of_memory_on_one_rank_during_a_step_stops_both_and_the_run_resumes(tmp_path, monkeypatch):
    original_accumulate = TrainStep.accumulate

    def fail_at_step_3(step, batch, seed):
        if seed[1:] == [3, 1]:  # micro-batch 1 belongs to rank 1
            raise torch.OutOfMemoryError
        return original_accumulate(step, batch, seed)

    with monkeypatch.context() as patcher:
        patcher.setattr(TrainStep, "accumulate", fail_at_step_3)
        results = run_on_two_ranks(lambda rank: run_twinformer(*build_arguments(tmp_path)))
    assert_one_error(results, "rank 1: cpu ran out of memory")
    assert "resuming after step 2" in run_twinformer(*build_arguments(tmp_path)).err
    assert read_metrics(tmp_path)[-1]["step"] == 4


def test_full_disk_on_rank_0_stops_both_ranks(tmp_path, monkeypatch):
    def fail_to_save(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(callback, "save_checkpoint", fail_to_save)
    assert_one_error(run_on_two_ranks(lambda rank: run_twinformer(*build_arguments(tmp_path))), ".*No space left")


def test_different_device_types_are_rejected(tmp_path, monkeypatch):
    def run_rank(rank):
        monkeypatch.setattr(train_module, "select_device", lambda name: torch.device(["cpu", "meta"][rank]))
        return run_twinformer(*build_arguments(tmp_path))

    assert_one_error(run_on_two_ranks(run_rank), r"the ranks selected different devices \(cpu, meta\)")


@pytest.mark.slow
def test_torchrun_prints_an_input_error_once_and_reports_status_2(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += ["--nproc-per-node=2", "-m", "torch_impl", "train", "missing.tsv", "--out", "out"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, encoding="utf-8", timeout=300)
    assert result.stderr.count("error: missing.tsv") == 1
    assert set(re.findall(r"exitcode +: (-?\d+)", result.stderr)) == {"2"}
    assert "torch_impl/" not in result.stderr  # no traceback from a rank
