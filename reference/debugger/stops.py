"""Enter pdb at a given line of the model code, without modifying that code."""

import dis
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple, Self

from reference.trace import TracedTensor, get_component_path


class Breakpoint(NamedTuple):
    code: CodeType
    local_name: str | None = None  # stop before the line that assigns it; None stops at the function's first line
    path: str | None = None  # stop only in the component with this trace name prefix; None stops in any

    @classmethod
    def from_trace(cls, name: str, tensor: TracedTensor) -> Self:
        """Create a breakpoint on the line that computes `tensor`, whose trace name is `name`."""
        base_name = name.rpartition(".")[2]
        return cls(tensor.code, tensor.local_name, path=name.removesuffix(base_name))

    def find_line_number(self) -> int | None:
        """Return the number of the first line that assigns `local_name`, or None if there is none."""
        for instruction in dis.get_instructions(self.code):
            if instruction.opname.startswith("STORE_FAST") and self.local_name in instruction.argrepr.split(", "):
                return instruction.positions.lineno if instruction.positions else None
        return None


class StepCondition(NamedTuple):
    """Restricts a breakpoint to one iteration of the search loop or the training loop."""

    marker_code: CodeType  # a function that is called once, at the start of every iteration
    step: int  # counted from 1


def run_to_breakpoint(location: Breakpoint, run: Callable[[], object], condition: StepCondition | None = None) -> bool:
    """Call `run`, and enter pdb when it first reaches `location` with `condition` met. Return whether it did."""
    # Imported here because pdb is slow to import, and most commands never stop.
    from reference.debugger.pdb_console import ShowPdb

    line_number = location.find_line_number()
    current_step = 0
    was_hit = False

    def on_call(frame: FrameType, *_: object) -> Any:
        nonlocal current_step
        if condition is not None and frame.f_code is condition.marker_code:
            current_step += 1
        if frame.f_code is location.code and location.path in (None, get_component_path(frame)):
            return on_line
        return None

    def on_line(frame: FrameType, event: str, argument: object) -> Any:
        nonlocal was_hit
        is_target_line = event == "line" and line_number in (None, frame.f_lineno)
        is_target_step = condition is None or current_step == condition.step
        if not (is_target_line and is_target_step):
            return on_line
        was_hit = True
        debugger = ShowPdb(nosigint=True)
        debugger.set_trace(frame)
        return debugger.trace_dispatch(frame, event, argument)

    previous_trace_function = sys.gettrace()
    sys.settrace(on_call)
    try:
        run()
    finally:
        sys.settrace(previous_trace_function)
    return was_hit
