"""`python -m torch_impl.parity`: replay the test case of a parity failure under pdb."""

import bdb
import builtins
import contextlib
from functools import partial
from typing import Any

import click
import torch

from reference.backward.model import backward
from reference.backward.tape import get_gradient_name, record_tape
from reference.debugger.show import show
from reference.debugger.stops import Breakpoint, run_to_breakpoint
from reference.errors import InputError, validate_choices
from reference.runtime.console import run_cli
from reference.trace import trace
from torch_impl.parity.cases import Case
from torch_impl.parity.forward import build_oracle_call, build_twin_call
from torch_impl.parity.gradients import build_backward_arguments


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("case_json", metavar="CASE")
@click.argument("trace_name")
@click.option("--smoothing", default=0.0, help="Label smoothing of the loss. Used only if TRACE_NAME is a gradient.")
def replay(case_json: str, trace_name: str, smoothing: float) -> None:
    """Replay CASE, the JSON test case that a parity failure prints.

    Stops in pdb before the tensor TRACE_NAME is computed, first in the oracle and then in the PyTorch twin.
    """
    case = parse_case(case_json)
    builtins.show = show  # type: ignore[attr-defined]
    masks = case.sample_masks(all_sites=True)
    oracle_call = build_oracle_call(case, masks)
    twin_call = build_twin_call(case, masks, torch.device("cpu"))
    forward_names = {get_gradient_name(name): name for name in trace(*oracle_call)}
    with contextlib.suppress(bdb.BdbQuit):
        if trace_name in forward_names:
            forward_name = forward_names[trace_name]
            tape = record_tape(case.weights, masks, case.config, case.batch.source_BS, case.batch.target_BT)
            backward_call = (backward, tape, *build_backward_arguments(case, smoothing))
            break_before_tensor(trace_name, "oracle", backward_call)
            print(f"Autograd has no source lines to stop at. The error is in how the twin uses {forward_name}.")
            break_before_tensor(forward_name, "twin", twin_call)
        else:
            break_before_tensor(trace_name, "oracle", oracle_call)
            break_before_tensor(trace_name, "twin", twin_call)


def parse_case(case_json: str) -> Case:
    try:
        return Case.from_json(case_json)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"CASE is invalid ({error!r}): copy the whole command from the parity failure") from error


def break_before_tensor(trace_name: str, implementation: str, call: tuple[Any, ...]) -> None:
    """Run `call`, a function followed by its arguments, and enter pdb at the line that computes `trace_name`."""
    function, *arguments = call
    recorded = trace(function, *arguments)
    validate_choices([trace_name], recorded, "trace name")
    print(f"The {implementation} is about to compute {trace_name}. Type `continue` to resume.")
    run_to_breakpoint(Breakpoint.from_trace(trace_name, recorded[trace_name]), partial(function, *arguments))


if __name__ == "__main__":
    run_cli(replay, "python -m torch_impl.parity", windows_expand_args=False)
