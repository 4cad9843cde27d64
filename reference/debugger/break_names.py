"""Resolve the NAME of `--break` or `--show` to a breakpoint or a tensor."""

import difflib
import inspect
from collections.abc import Collection
from importlib import import_module

from reference.backward.options import find_unsupported_options, require_derivative
from reference.debugger.gradients import is_gradient_name
from reference.debugger.session import DebugSession
from reference.debugger.stops import Breakpoint
from reference.errors import InputError
from reference.search import beam_search, greedy_search
from reference.trace import TracedTensor

_MODEL_MODULES = ["primitives", "embedding", "attention", "layers", "model", "loss"]
MATH_MODULES = [f"reference.{name}" for name in [*_MODEL_MODULES, "search", "optimizer"]]
MATH_MODULES += [f"reference.backward.{name}" for name in [*_MODEL_MODULES, "training"]]
MAX_SUGGESTIONS = 3


def find_tensor(session: DebugSession, name: str, other_names: Collection[str] = ()) -> TracedTensor:
    """Return the tensor with the trace name `name`. The backward pass runs only if the forward pass lacks it.

    For an unknown `name`, raise `InputError` with suggestions from the trace names and `other_names`.
    """
    tensors = session.trace_forward()
    if name not in tensors and not find_unsupported_options(session.config):
        tensors |= session.trace_backward()
    if is_gradient_name(name):
        require_derivative(session.config)
    if name in tensors:
        return tensors[name]

    suggestions = [trace_name for trace_name in tensors if trace_name.endswith(f".{name}")][-MAX_SUGGESTIONS:]
    if not suggestions:
        suggestions = difflib.get_close_matches(name, [*other_names, *tensors], n=MAX_SUGGESTIONS, cutoff=0.7)
    hint = f"did you mean {', '.join(suggestions)}? " if suggestions else ""
    raise InputError(f"unknown name {name!r}: {hint}--all lists the trace names, and --help the other kinds of name")


def find_breakpoint(session: DebugSession, name: str, beam: int) -> Breakpoint:
    """Return the breakpoint for `name`: a stage ("loss", "search"), a function in `MATH_MODULES` or a trace name."""
    breakpoints = _collect_function_breakpoints()  # this includes the stages "backward" and "update"
    breakpoints["loss"] = breakpoints["token_losses"]
    if beam == 1:
        breakpoints["search"] = Breakpoint(greedy_search.__code__, "token")
    else:
        breakpoints["search"] = Breakpoint(beam_search.__code__, "top_candidates")
    if name in breakpoints:
        return breakpoints[name]
    return Breakpoint.from_trace(name, find_tensor(session, name, other_names=breakpoints))


def _collect_function_breakpoints() -> dict[str, Breakpoint]:
    """Return a breakpoint at the first line of every function that `MATH_MODULES` define, by function name."""
    breakpoints = {}
    for module_name in MATH_MODULES:
        for _, function in inspect.getmembers(import_module(module_name), inspect.isfunction):
            if function.__module__ == module_name:
                breakpoints[function.__name__] = Breakpoint(function.__code__)
    return breakpoints
