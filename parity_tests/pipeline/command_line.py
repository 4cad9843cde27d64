"""Helpers that run the `twinformer` command, in the test process or in a subprocess."""

import io
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

from torch_impl.cli.app import main


class CommandResult(NamedTuple):
    status: int  # the exit status
    out: str  # standard output and standard error, named as in pytest's `capsys`
    err: str


def run_twinformer(*arguments):
    """Run the command in this process, and return its exit status and captured output."""
    stdout = _create_capture_stream()
    stderr = _create_capture_stream()
    status = 0
    with patch("sys.argv", ["twinformer", *map(str, arguments)]), redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            main()
        except SystemExit as system_exit:
            status = system_exit.code or 0
    return CommandResult(status, stdout.buffer.getvalue().decode(), stderr.buffer.getvalue().decode())


def start_twinformer(*arguments, **popen_options):
    return subprocess.Popen([sys.executable, "-m", "torch_impl", *map(str, arguments)], **popen_options)


def assert_input_error(result, *expected_substrings):
    """Assert exit status 2, an empty standard output, and `expected_substrings` in the last line of standard error."""
    assert result.status == 2, result
    assert result.out == ""
    for substring in expected_substrings:
        assert str(substring) in result.err.splitlines()[-1]


def _create_capture_stream():
    return io.TextIOWrapper(io.BytesIO(), newline="\n", write_through=True)
