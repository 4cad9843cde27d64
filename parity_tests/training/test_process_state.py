"""Only the commands make lasting changes to process-wide state. `torch_impl.train` leaves it as it found it."""

import ctypes
import platform
import signal
import threading
from unittest.mock import Mock

import pytest
import torch

from parity_tests.pipeline.command_line import run_twinformer
from parity_tests.pipeline.quick_run import FAKE_PARITY_RESULT, SAMPLE, SETTINGS, build_train_arguments, read_metrics
from torch_impl import train
from torch_impl.runs import demo, optimizations
from torch_impl.training import loop


@pytest.fixture(autouse=True)
def skip_parity_check(monkeypatch):
    monkeypatch.setattr(optimizations, "check_parity", lambda *_, **__: FAKE_PARITY_RESULT)


@pytest.fixture
def mallopt(monkeypatch):
    """A mock of glibc's `mallopt`, which every change to the allocator goes through."""
    if platform.libc_ver()[0] != "glibc":
        pytest.skip("requires glibc")
    load_library = ctypes.CDLL
    libc = Mock(**{"valloc.return_value": 0})
    monkeypatch.setattr(
        ctypes, "CDLL", lambda name, *args, **kwargs: load_library(name, *args, **kwargs) if name else libc
    )
    return libc.mallopt


def get_process_state():
    return {
        "signal_handlers": [signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)],
        "torch_thread_count": torch.get_num_threads(),
        "threads": set(threading.enumerate()),
    }


def test_library_leaves_the_process_state_as_it_found_it(tmp_path, mallopt):
    expected_state = get_process_state()
    train(SAMPLE, tmp_path, limit=300, steps=2, device="cpu", settings=SETTINGS)
    assert get_process_state() == expected_state
    mallopt.assert_not_called()


def test_library_saves_the_current_step_on_sigint_and_restores_the_handlers(tmp_path, monkeypatch, capsys):
    original_train_step = loop.train_step

    def interrupt_step_5(step, sampler, plan, step_number, **kwargs):
        if step_number == 5:
            signal.raise_signal(signal.SIGINT)
        original_train_step(step, sampler, plan, step_number, **kwargs)

    expected_state = get_process_state()
    with monkeypatch.context() as patcher, pytest.raises(KeyboardInterrupt):
        patcher.setattr(loop, "train_step", interrupt_step_5)
        train(SAMPLE, tmp_path, limit=100, steps=6, settings=SETTINGS)
    assert get_process_state() == expected_state
    train(SAMPLE, tmp_path, limit=100, steps=6, settings=SETTINGS)
    assert "resuming after step 5" in capsys.readouterr().err
    assert read_metrics(tmp_path)[-1]["step"] == 6


def test_train_command_configures_the_allocator(tmp_path, mallopt):
    assert run_twinformer(*build_train_arguments(tmp_path, "--limit=100", steps=1)).status == 0
    mallopt.assert_called()


def test_demo_command_configures_the_allocator(mallopt, monkeypatch):
    monkeypatch.setattr(demo, "train", Mock(side_effect=KeyboardInterrupt))
    assert run_twinformer("demo").status == 130
    mallopt.assert_called()
