"""The `show` function for debugger consoles. It finds an array's name, axes and tokens on the call stack."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np

from reference.debugger.arrays import AxisLabeler, print_array
from reference.debugger.labels import Vocabulary, format_tokens
from reference.debugger.tables import print_tokens
from reference.trace import SUFFIXED_NAME, get_component_path, iterate_frames

TOKEN_ID_NAME_PREFIXES = ("source", "target", "labels", "ids")
TOKENIZER_OWNER_NAMES = ("session", "model", "self")  # locals that may have a `tokenizer` attribute


class IdVocabulary:
    """Labels each token with its id. It is used when no tokenizer is on the call stack."""

    def piece(self, token_id: int) -> str:
        return f"#{token_id}"


def show(value: Any, axes: str | None = None, **selection: int) -> None:
    """Print an array with named axes, and tokens as row and column labels.

    show(weights_BHTS)            one table per sentence and head
    show(weights_BHTS, B=0, H=1)  only sentence 0, head 1
    show(logits_BTV)              the top tokens at each position
    show(source_BS)               token ids, as tokens
    show(live)                    beam search's hypotheses, with their scores
    show(tape["scores_BHTS"])     a forward value, during the backward pass
    show(a_BTD - b_BTD, "BTD")    an expression, with one letter per axis

    Axes: B batch, S source or key position, T target or query position,
    D model width, H head, K head width, F feed-forward width, V vocabulary.
    """
    frames = list(iterate_frames(sys._getframe(1)))
    tokenizer = _find_tokenizer(frames)
    if isinstance(value, list) and all(isinstance(element, tuple) for element in value):
        for score, ids in value:
            print_tokens(f"{score:8.3f} ", format_tokens(tokenizer, ids))
        return

    array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    name, owner_frame = _find_variable(value, frames)
    may_be_token_ids = isinstance(value, list) or name.startswith(TOKEN_ID_NAME_PREFIXES)
    if array.ndim == 0 or array.size == 0 or array.dtype.kind not in "bif":
        print(value)
    elif may_be_token_ids and array.dtype.kind == "i":
        for ids in array.reshape(-1, array.shape[-1]):
            print_tokens("tokens:", format_tokens(tokenizer, ids))
    else:
        owner_frames = list(iterate_frames(owner_frame))
        labeler = AxisLabeler.from_path(
            get_component_path(owner_frame),
            tokenizer,
            source_BS=_find_token_ids(owner_frames, "source_"),
            target_BT=_find_token_ids(owner_frames, "target_"),
        )
        axes = axes or _infer_axes(name, array, owner_frames)
        print_array(name, array, axes or "?" * array.ndim, labeler, **selection)
        if axes is None:
            print('To label the axes, pass one letter per axis, as in show(…, "TS").')


def _find_variable(value: Any, frames: list[FrameType]) -> tuple[str, FrameType]:
    """Return the variable name of `value`, and the innermost function frame that holds it.

    For an expression, the name is "array", and the frame is one that holds an operand. `frames[0]` is the temporary
    frame in which the console evaluates its input, with the locals of the selected function.
    """
    console_code = frames[0].f_code
    string_constants = [constant for constant in console_code.co_consts if isinstance(constant, str)]  # tape keys
    input_names = {*console_code.co_names, *string_constants}
    aliases = [name for name, array in _iterate_arrays(frames) if array is value]
    if aliases:
        object_ids = {id(value)}
    else:
        object_ids = {id(array) for name, array in _iterate_arrays(frames[:1]) if name in input_names}
    variable_name = max(aliases, key=lambda alias: alias in input_names, default="array")

    for frame in frames:
        is_function = frame.f_code.co_name != "<module>"
        if is_function and any(id(array) in object_ids for _, array in _iterate_arrays([frame])):
            return variable_name, frame
    return variable_name, frames[0]


def _iterate_arrays(frames: list[FrameType]) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of every local and `tape` entry in `frames` that has a shape suffix."""
    for frame in frames:
        variables = list(frame.f_locals.items())
        tape = frame.f_locals.get("tape")
        if isinstance(tape, dict):
            variables += tape.items()
        for name, value in variables:
            if SUFFIXED_NAME.fullmatch(name) and hasattr(value, "shape"):
                yield name, value


def _infer_axes(name: str, array: np.ndarray, frames: list[FrameType]) -> str | None:
    """Return the axes of `array` from the shape suffix of `name`, or None if the suffix does not fit its shape.

    A primitive such as `softmax` writes N for all leading axes. They are taken from an array in `frames` that has the
    same leading shape.
    """
    suffix = name.rpartition("_")[2] if "_" in name else ""
    if suffix.startswith("N"):
        for other_name, other_array in _iterate_arrays(frames):
            other_suffix = other_name.rpartition("_")[2]
            is_explicit = "N" not in other_suffix and len(other_suffix) == array.ndim
            if is_explicit and tuple(other_array.shape[:-1]) == array.shape[:-1]:
                return other_suffix[:-1] + suffix[-1]
    return suffix if len(suffix) == array.ndim else None


def _find_token_ids(frames: list[FrameType], name_prefix: str) -> np.ndarray | None:
    """Return the innermost two-dimensional array in `frames` whose name starts with `name_prefix`."""
    for name, array in _iterate_arrays(frames):
        if name.startswith(name_prefix) and array.ndim == 2:
            return np.array(array.tolist())  # `tolist` also works on a torch tensor
    return None


def _find_tokenizer(frames: list[FrameType]) -> Vocabulary:
    for frame in frames:
        for name in TOKENIZER_OWNER_NAMES:
            tokenizer = getattr(frame.f_locals.get(name), "tokenizer", None)
            if tokenizer is not None:
                return tokenizer
    return IdVocabulary()
