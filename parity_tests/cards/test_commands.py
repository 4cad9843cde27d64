"""End-to-end tests of the `twinformer` commands on simulated GPUs."""

import functools
import json
import signal
import sys
from types import SimpleNamespace

import pytest
import torch

from parity_tests.cards.__main__ import simulate
from parity_tests.cards.gpu_specs import GPU_SPECS
from parity_tests.cards.simulation import simulate_gpu
from parity_tests.pipeline.command_line import run_twinformer
from parity_tests.pipeline.quick_run import FAKE_PARITY_RESULT, build_train_arguments, read_metrics, read_run_record
from reference.runtime.console import EXIT_INTERRUPTED
from reference.runtime.paths import get_data_path
from torch_impl.runs import optimizations
from torch_impl.training import loop, speed

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() or sys.platform != "linux", reason="requires a Linux machine without a GPU"
)
pytest.importorskip("triton")

# A head width of 32 is the minimum that the attention kernel supports.
SMALL_MODEL_OPTIONS = ["--set=width=32", "--set=heads=1", "--set=vocab_size=1000", "--set=batch_tokens=64"]


def build_gpu_train_arguments(output_directory, *options):
    """Return the arguments of a four-step `train` command, and write its dev set next to `output_directory`."""
    dev_path = output_directory.parent / "dev.tsv"
    dev_path.write_text("猫です。\t是猫。\n", encoding="utf-8")
    return build_train_arguments(
        output_directory, *SMALL_MODEL_OPTIONS, "--limit=40", "--dev", dev_path, *options, steps=4
    )


def interrupt_at_step_3(monkeypatch):
    train_step = loop.train_step

    def interrupt_and_train(step, sampler, plan, step_number, *args, **kwargs):
        if step_number == 3:
            signal.raise_signal(signal.SIGINT)
        train_step(step, sampler, plan, step_number, *args, **kwargs)

    monkeypatch.setattr(loop, "train_step", interrupt_and_train)


def cache_parity_check(monkeypatch):
    """Memoize `check_parity`, which takes most of a test's time and which a resumed run would repeat."""
    cached_check_parity = functools.cache(optimizations.check_parity)

    def check_parity(config, recipe, device, shape, kernels):
        return cached_check_parity(config, recipe, device, shape, kernels=tuple(kernels))

    monkeypatch.setattr(optimizations, "check_parity", check_parity)


def read_dev_losses(run_directory):
    return [entry["dev_loss"] for entry in read_metrics(run_directory)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu_name", "precision", "kernels", "message"),
    [
        ("t4", "float16", "none", "they require an Ampere GPU or later"),
        ("4090", "bfloat16", "residual, attention, loss", "feed_forward disabled: it requires a Hopper GPU or later"),
        ("h100", "bfloat16", "residual, attention, feed_forward, loss", "kernels, replayed"),
        ("rocm", "bfloat16", "none", "they require an NVIDIA GPU"),
        ("windows", "bfloat16", "none", "they require Linux"),
    ],
)
def test_interrupted_run_resumes_and_translates(gpu_name, precision, kernels, message, tmp_path, monkeypatch):
    gpu = GPU_SPECS[gpu_name]
    run_directory = tmp_path / "run"
    arguments = build_gpu_train_arguments(run_directory, "--device=cuda:0")
    interrupt_at_step_3(monkeypatch)
    cache_parity_check(monkeypatch)
    with simulate_gpu(gpu) as runtime:
        interrupted = run_twinformer(*arguments)
        assert interrupted.status == EXIT_INTERRUPTED, interrupted.err
        resumed = run_twinformer(*arguments)
        assert resumed.status == 0, resumed.err
        training_replay_count = runtime.replay_count
        translated = run_twinformer("translate", "猫", "--model", run_directory, "--beam=2")
    assert f"\nkernels: {kernels}\n" in interrupted.err
    assert message in interrupted.err
    assert f"training step (packed, {precision}," in interrupted.err
    assert "resuming after step 3" in resumed.err
    assert json.loads((run_directory / "parity.json").read_bytes())["device"] == f"simulated {gpu.name}"
    first_loss, last_loss = read_dev_losses(run_directory)
    assert last_loss < first_loss
    assert not (run_directory / "resume").exists()
    assert not (run_directory / ".twinformer.lock").exists()
    assert translated.status == 0
    assert translated.out.count("\n") == 1
    assert runtime.replay_count > training_replay_count


@pytest.mark.slow
@pytest.mark.parametrize("options", [["--set=both_ways=0.5", "--set=accumulation=2"], ["--preset=classic"]])
def test_resumed_gpu_run_matches_an_uninterrupted_cpu_run(options, tmp_path, monkeypatch):
    """Dropout is disabled: a GPU samples its masks differently, and without them it runs SDPA."""
    options = [*options, "--set=dropout=0", "--set=inner_dropout=0", "--set=precision=float64", "--set=epsilon=1e-4"]
    monkeypatch.setattr(optimizations, "check_parity", lambda *args, **kwargs: FAKE_PARITY_RESULT)
    assert run_twinformer(*build_gpu_train_arguments(tmp_path / "cpu", *options)).status == 0
    interrupt_at_step_3(monkeypatch)
    gpu_arguments = build_gpu_train_arguments(tmp_path / "gpu", *options)
    with simulate_gpu(GPU_SPECS["t4"]):
        assert run_twinformer(*gpu_arguments).status == EXIT_INTERRUPTED
        assert run_twinformer(*gpu_arguments).status == 0
    assert read_dev_losses(tmp_path / "gpu") == pytest.approx(read_dev_losses(tmp_path / "cpu"), abs=1e-10)


def test_parity_failure_on_windows_removes_the_run_directory(tmp_path, monkeypatch):
    failed_result = {"passed": False, "checks": [], "skipped": []}
    monkeypatch.setattr(optimizations, "check_parity", lambda *args, **kwargs: failed_result)
    with simulate_gpu(GPU_SPECS["windows"]):
        result = run_twinformer(*build_gpu_train_arguments(tmp_path / "run"))
    assert result.status == 1
    assert "nothing was trained" in result.err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("seconds_per_step", "is_regularized"), [(0.01, True), (300.0, False)])
def test_minutes_selects_regularization_from_measured_speed(seconds_per_step, is_regularized, tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    run_records = []

    def fake_train_step(step, *args, **kwargs):
        clock.now += seconds_per_step
        step.loss_and_tokens[1] = 16_000

    def read_record_and_interrupt(*args, **kwargs):
        run_records.append(read_run_record(tmp_path))
        raise KeyboardInterrupt

    monkeypatch.setattr(speed, "train_step", fake_train_step)
    monkeypatch.setattr(speed, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(optimizations, "check_parity", read_record_and_interrupt)
    with simulate_gpu(GPU_SPECS["t4"]):
        run_twinformer("train", get_data_path("sample-train.tsv"), "--out", tmp_path, "--minutes=10", "--set=width=16")
    [run_record] = run_records
    assert (run_record["model"]["dropout"] > 0) == is_regularized
    assert (run_record["recipe"]["weight_decay"] > 0.05) == is_regularized


def test_simulator_command_forwards_options_to_twinformer(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["cards"])
    with pytest.raises(SystemExit):
        simulate.main(["t4", "check", "--device", "cuda:1"])
    assert "detects 1 CUDA devices" in capsys.readouterr().err
