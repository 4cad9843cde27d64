"""The exit statuses that `run_cli` gives every entry point."""

import os
import subprocess
import sys

import click
import pytest

from reference.errors import InputError, ParityError
from reference.runtime.console import run_cli
from reference.runtime.paths import get_data_path


def run_with_closed_pipe(*python_arguments, merge_stderr=False):
    """Run Python with buffered output, and with stdout connected to a pipe whose read end is already closed."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "wb") as pipe:
        stderr = pipe if merge_stderr else subprocess.PIPE
        return subprocess.run([sys.executable, *python_arguments], stdout=pipe, stderr=stderr, env=environment)


requires_posix = pytest.mark.skipif(os.name != "posix", reason="Windows reports a closed pipe as EINVAL")


@requires_posix
@pytest.mark.parametrize(
    "arguments",
    [
        # A small output fails in the final flush, and a large one in a write inside the command.
        pytest.param(["reference", "--train", "--show", "output.d_logits"], id="reference, small"),
        pytest.param(["reference", "--train", "--all"], id="reference, large"),
        pytest.param(["reference", "--help"], id="reference, help"),
        pytest.param(["torch_impl", "corpus", get_data_path("toy.tsv"), "--langs", "zh", "en"], id="twinformer, small"),
        pytest.param(["torch_impl", "corpus", get_data_path("sample-train.tsv")], id="twinformer, large"),
        pytest.param(["torch_impl", "--help"], id="twinformer, help"),
    ],
)
def test_closed_pipe_exits_quietly_with_status_0(arguments):
    result = run_with_closed_pipe("-m", *arguments)
    assert result.returncode == 0
    assert b"error" not in result.stderr.lower()


@requires_posix
def test_closed_pipe_shared_with_stderr_exits_with_status_0():
    arguments = ["-m", "torch_impl", "corpus", get_data_path("toy.tsv"), "--langs", "zh", "en"]
    assert run_with_closed_pipe(*arguments, merge_stderr=True).returncode == 0


@requires_posix
def test_closed_pipe_at_the_final_flush_keeps_the_parity_failure_status():
    code = """
import click
from reference.errors import ParityError
from reference.runtime.console import run_cli

@click.command()
def fail():
    print("summary")
    raise ParityError("logits differ")

run_cli(fail, "fail")
"""
    result = run_with_closed_pipe("-c", code)
    assert result.returncode == 1
    assert result.stderr == b"error: logits differ\n"


@pytest.mark.parametrize(
    ("exception", "status", "message"),
    [
        (ParityError("logits differ"), 1, "error: logits differ"),
        (InputError("bad \x1b value"), 2, "error: bad \\x1b value"),
        (OSError("disk full"), 2, "error: disk full"),
        (click.UsageError("bad option"), 2, "Error: bad option"),
        (click.exceptions.Exit(3), 3, ""),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_exception_is_converted_to_exit_status_and_message(exception, status, message, monkeypatch, capsys):
    @click.command()
    def fail():
        raise exception

    monkeypatch.setattr(sys, "argv", ["fail"])
    with pytest.raises(SystemExit) as exit_info:
        run_cli(fail, "fail")
    assert exit_info.value.code == status
    assert capsys.readouterr().err.strip().rpartition("\n")[2] == message
