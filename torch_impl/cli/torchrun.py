"""Error reporting under torchrun: rank 0 prints the message, and every rank exits with the same status."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from reference.errors import InputError, ParityError
from reference.runtime.console import EXIT_INPUT_ERROR, EXIT_PARITY_ERROR

if TYPE_CHECKING:
    from torch_impl.training.distributed import ProcessGroup


class TorchrunCommand(click.Command):
    """A command that also reports click's usage errors once, instead of once per rank."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            if "WORLD_SIZE" not in os.environ:
                raise
            with join_and_report_errors_once():
                raise InputError(error.format_message()) from error


@contextmanager
def join_and_report_errors_once() -> Iterator["ProcessGroup"]:
    """Join the process group. If any rank fails in the block, raise its error on rank 0, and exit on the others."""
    from torch_impl.training.distributed import SHARED_ERRORS, join_process_group

    with join_process_group() as process_group:
        try:
            with process_group.share_errors():
                yield process_group
        except SHARED_ERRORS as error:
            if process_group.size > 1:
                # When one rank exits, torchrun sends SIGTERM to the others, possibly before rank 0 has printed.
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                process_group.barrier()
            if process_group.rank == 0:
                raise
            sys.exit(EXIT_PARITY_ERROR if isinstance(error, ParityError) else EXIT_INPUT_ERROR)
