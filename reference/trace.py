"""Record the intermediate tensors of a forward or backward pass, in either twin.

The model code has no tracing calls. A profile hook reads each function's locals instead, so a traced local must never
be reassigned. A trace name is the path of the function's `params` or `tape` in the tree, followed by the local's name
without its shape suffix: `decoder.1.cross_attention.weights`.
"""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, NamedTuple

from reference.weights import Params

SUFFIXED_NAME = re.compile(r"(\w+)_([A-Z0-9]+)")  # groups: the base name and the shape suffix


class TracedTensor(NamedTuple):
    value: Any
    axes: str  # the shape suffix, such as "BHTS"
    code: CodeType  # the function that computes the tensor
    local_name: str  # the variable that holds it in that function


def trace(function: Callable[..., Any], params: Params, *arguments: Any) -> dict[str, TracedTensor]:
    """Call `function(params, *arguments)`, and return its intermediates by trace name, in order of computation."""
    paths_by_id = _index_paths(params)
    tensors: dict[str, TracedTensor] = {}

    def record_locals(frame: FrameType | None) -> None:
        if frame is None or not _is_traced(frame.f_code):
            return
        code = frame.f_code
        local_values = frame.f_locals
        for index, local_name in enumerate(code.co_varnames):
            # Arguments are skipped, except gradients: a backward function takes the gradient of the forward output.
            if index < code.co_argcount and not local_name.startswith("d_"):
                continue
            if local_name in local_values and (match := SUFFIXED_NAME.fullmatch(local_name)):
                base_name, axes = match.groups()
                tensor = TracedTensor(local_values[local_name], axes, code=code, local_name=local_name)
                tensors.setdefault(_find_frame_path(frame, paths_by_id) + base_name, tensor)

    def on_profile_event(frame: FrameType, event: str, _: object) -> None:
        if event == "call":
            record_locals(frame.f_back)  # the caller's locals were computed before the callee's
        elif event == "return":
            record_locals(frame)

    with install_profile_hook(on_profile_event):
        function(params, *arguments)
    return tensors


@contextmanager
def install_profile_hook(hook: Callable[[FrameType, str, Any], None]) -> Iterator[None]:
    """Call `hook` at every function call and return. Debuggers use `sys.settrace`, so they are not affected."""
    previous_hook = sys.getprofile()
    sys.setprofile(hook)
    try:
        yield
    finally:
        # `sys.setprofile` cannot restore a hook that is written in C, but cProfile's has an `enable` method.
        sys.setprofile(previous_hook if callable(previous_hook) else None)
        if previous_hook and hasattr(previous_hook, "enable"):
            previous_hook.enable()


def iterate_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield `frame` and its callers, innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def get_component_path(frame: FrameType) -> str:
    """Return the trace name prefix of the component that `frame` runs in, such as `decoder.1.cross_attention.`."""
    for caller in iterate_frames(frame):
        tree = _get_tree(caller)
        if tree is not None and "encoder" in tree:  # the root of the tree
            return _find_frame_path(frame, _index_paths(tree))
    return ""


def _is_traced(code: CodeType) -> bool:
    """Return whether `code` is `attention`, or has `params` or `tape` as its first argument.

    A primitive such as `softmax` can run several times in one component, so its locals have no unique trace name.
    """
    return code.co_varnames[:1] in (("params",), ("tape",)) or code.co_name == "attention"


def _get_tree(frame: FrameType) -> Params | None:
    """Return the `params` or `tape` local of `frame`, or None if it has neither."""
    tree = frame.f_locals.get("params", frame.f_locals.get("tape"))
    return tree if isinstance(tree, dict) else None


def _index_paths(params: Params, prefix: str = "") -> dict[int, str]:
    """Map the `id` of `params` and of each subtree to its dotted path."""
    paths_by_id = {id(params): prefix}
    for key, child in params.items():
        if isinstance(child, dict):
            paths_by_id |= _index_paths(child, f"{prefix}{key}.")
    return paths_by_id


def _find_frame_path(frame: FrameType, paths_by_id: dict[int, str]) -> str:
    """Return the path of the subtree in `frame`, or else in its nearest caller that has one."""
    for caller in iterate_frames(frame):
        tree_id = id(_get_tree(caller))
        if tree_id in paths_by_id:
            return paths_by_id[tree_id]
    return ""
