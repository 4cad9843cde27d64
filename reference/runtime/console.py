"""Console handling for every entry point: UTF-8 output, error messages and exit statuses."""

import copy
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

import click

from reference.errors import InputError, ParityError

EXIT_PARITY_ERROR = 1
EXIT_INPUT_ERROR = 2
EXIT_INTERRUPTED = 130


def escape_unprintable(text: object) -> str:
    """Return `str(text)` with unprintable characters escaped, so that untrusted text cannot control the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in str(text))


def validate_argument_encoding(argument: str) -> str:
    """Return `argument`, or raise `InputError` if it has undecodable bytes, which Python represents as surrogates."""
    if any("\udc80" <= character <= "\udcff" for character in argument):
        raise InputError(f"the text is not valid {sys.getfilesystemencoding()}: check the terminal's encoding")
    return argument


def run_cli(command: click.Command, prog_name: str, *, windows_expand_args: bool = True) -> None:
    """Run `command` on `sys.argv`, and convert each expected exception to a message and an exit status.

    The status is 1 for `ParityError`, 2 for a usage error, `InputError` or `OSError`, 130 for Ctrl-C, and 0 if the
    reader closes the output pipe. With `windows_expand_args`, click expands wildcards and variables on Windows.
    """
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    try:
        try:
            exit_status = _intercept_broken_pipe(command).main(
                prog_name=prog_name, standalone_mode=False, windows_expand_args=windows_expand_args
            )
        finally:
            _flush_stdout()
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(EXIT_INTERRUPTED)
    except ParityError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(EXIT_PARITY_ERROR)
    except (InputError, OSError) as error:
        print(f"error: {escape_unprintable(error)}", file=sys.stderr)
        sys.exit(EXIT_INPUT_ERROR)
    if exit_status:  # from `click.Context.exit`
        sys.exit(exit_status)


def _intercept_broken_pipe(command: click.Command) -> click.Command:
    """Return a copy of `command` that handles `BrokenPipeError` before `click.Command.main` can exit with status 1."""
    wrapped = copy.copy(command)
    wrapped.make_context = _exit_on_broken_pipe()(command.make_context)  # type: ignore[method-assign]  # prints --help
    wrapped.invoke = _exit_on_broken_pipe()(command.invoke)  # type: ignore[method-assign]
    return wrapped


@contextmanager
def _exit_on_broken_pipe() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        _redirect_to_devnull(sys.stdout)
        _redirect_to_devnull(sys.stderr)  # it is the same pipe after `2>&1`
        sys.exit(0)


def _flush_stdout() -> None:
    """Flush `sys.stdout`. A closed pipe is ignored, so that it cannot replace the command's exit status."""
    try:
        sys.stdout.flush()
    except BrokenPipeError:
        _redirect_to_devnull(sys.stdout)


def _redirect_to_devnull(stream: TextIO) -> None:
    """Discard further output to `stream`. Otherwise Python's flush at exit fails too, and sets the status to 120."""
    with open(os.devnull, "wb") as devnull:  # noqa: PTH123
        os.dup2(devnull.fileno(), stream.fileno())
