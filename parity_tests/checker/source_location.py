"""Attribution of an operation or an exception to a line of the user's code and to a module."""

import traceback
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import NamedTuple

# Frames in these packages are never reported: the user's line that called them is.
_LIBRARY_PREFIXES = ("torch.", "einops.", "opt_einsum.", "triton.", "parity_tests.checker.")


class SourceLocation(NamedTuple):
    """A line of the user's code. `module` is the innermost `nn.Module` that was running, as "path (Class)"."""

    module: str = ""
    file: str = ""
    line: int = 0
    caller: "SourceLocation | None" = None

    def get_call_stack(self) -> list[tuple[str, int]]:
        """Return the file and line of this location and of all its callers, innermost first."""
        outer_lines = self.caller.get_call_stack() if self.caller else []
        return [(self.file, self.line), *outer_lines]


def locate_frames(frames: Iterable[tuple[FrameType, int]], module_names: Mapping[int, str]) -> SourceLocation:
    """Return the innermost user line in `frames`, which are (frame, line number) pairs ordered innermost first.

    `module_names` maps `id(module)` to its display name.
    """
    user_lines = []
    module = ""
    for frame, line in frames:
        if not module and frame.f_code.co_varnames[:1] == ("self",):
            module = module_names.get(id(frame.f_locals.get("self")), "")
        if not frame.f_globals.get("__name__", "").startswith(_LIBRARY_PREFIXES):
            user_lines.append((module, frame.f_code.co_filename, line))
            module = ""
    location = None
    for line_module, file, line in reversed(user_lines):
        module = line_module or module  # a plain function belongs to the module that called it
        location = SourceLocation(module, file, line, caller=location)
    return location or SourceLocation(module)


def locate_exception(error: BaseException, module_names: Mapping[int, str]) -> SourceLocation:
    """Return the innermost user line in the traceback of `error`."""
    frames = list(traceback.walk_tb(error.__traceback__))
    return locate_frames(reversed(frames), module_names)
