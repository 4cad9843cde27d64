"""`compare_models`: runs two implementations with their real weights, and compares their outputs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from parity_tests.checker.calling import ModelError
from parity_tests.checker.comparison.baseline import Baseline, OutputComparison
from parity_tests.checker.comparison.diagnosis import Divergence
from parity_tests.checker.comparison.recording import Recording, record_forward_pass
from parity_tests.checker.comparison.routing import TieBreakingMode, find_top_k_indices
from parity_tests.checker.comparison.scores import find_different_scores
from parity_tests.checker.findings import Unexplained, format_findings
from parity_tests.checker.isolation import isolate_global_state
from parity_tests.checker.recorder import Node
from reference.errors import InputError, ParityError, require

# A larger tolerance would accept almost any bug.
_MAX_RELATIVE_TOLERANCE = 0.25


def compare_models(expected: nn.Module, actual: nn.Module, *inputs: Any, **keyword_inputs: Any) -> str:
    """Raise `ParityError` unless `actual` gives the outputs of `expected` on the inputs. Return a summary if it does.

    Copies of both models run in evaluation mode. The tolerance is twice the error that `expected` makes when every
    operation is rounded to the lower of their precisions. The message names the first operation of `actual` that
    diverges, with its module and source line. Tensors are paired by value, so names and structure may differ.
    """
    __tracebackhide__ = True
    require(bool(inputs or keyword_inputs), "compare_models needs inputs: call compare_models(expected, actual, ids)")
    heading = f"actual ({type(actual).__name__}) differs from expected ({type(expected).__name__})"
    with isolate_global_state():
        expected_recording = _record_expected(expected, inputs, keyword_inputs)
        try:
            actual_recording = record_forward_pass(actual, inputs, keyword_inputs)
            baseline = Baseline(expected_recording.nodes, actual_recording.nodes, _get_length(inputs, keyword_inputs))
            if find_top_k_indices(baseline):
                with TieBreakingMode(baseline):
                    actual_recording = record_forward_pass(actual, inputs, keyword_inputs)
        except ModelError as error:
            raise ParityError(f"{heading}.\n\n{error.to_finding()}") from error.__cause__
        return _compare_outputs(expected_recording, actual_recording, baseline, heading)


def _record_expected(model: nn.Module, inputs: Sequence[Any], keyword_inputs: Mapping[str, Any]) -> Recording:
    try:
        recording = record_forward_pass(model, inputs, keyword_inputs)
    except ModelError as error:
        raise InputError(f"expected cannot run on these inputs:\n{error.to_finding()}") from error.__cause__
    logits = recording.outputs[0].tensor
    require(logits.numel() > 0, f"expected returned an empty tensor of shape {tuple(logits.shape)}")
    return recording


def _get_length(inputs: Sequence[Any], keyword_inputs: Mapping[str, Any]) -> int:
    """Return the largest size of any input's first two axes, which is at least the sequence length."""
    tensors = [value for value in tree_leaves((inputs, keyword_inputs)) if isinstance(value, Tensor)]
    return max((size for tensor in tensors for size in tensor.shape[:2]), default=0)


def _compare_outputs(expected: Recording, actual: Recording, baseline: Baseline, heading: str) -> str:
    __tracebackhide__ = True
    expected_shapes = [tuple(node.tensor.shape) for node in expected.outputs]
    actual_shapes = [tuple(node.tensor.shape) for node in actual.outputs]
    output_count = len(expected_shapes) if expected_shapes == actual_shapes else 1
    results: list[OutputComparison] = []
    for index in range(output_count):
        select = _build_selector(expected_shapes[index], actual_shapes[index], expected.output_mask)
        if select is None:
            shapes = f"its output has the shape {actual_shapes[index]}, not {expected_shapes[index]}"
            raise ParityError(f"{heading}: {shapes}.")
        result = baseline.compare_output(expected.outputs[index], select(actual.outputs[index].tensor), select)
        require(bool(np.isfinite(result.expected).all()), "the output of expected contains NaN or infinity")
        if not result.comparison.passed:
            findings = _diagnose(expected, actual, baseline, (expected.outputs[index], actual.outputs[index]))
            raise ParityError(f"{heading} in {baseline.precision}: {result}.\n\n{findings}")
        results.append(result)
    if torch.finfo(baseline.dtype).bits <= 16 and (scores := find_different_scores(expected, actual, baseline)):
        summary = f"its attention scores differ, though rounding to {baseline.precision} hides that in the output"
        raise ParityError(f"{heading}: {summary}.\n\n{_diagnose(expected, actual, baseline, scores)}")

    if not results[0].expected.any():
        raise Unexplained("The output of both models is 0 everywhere, so it shows nothing. Load trained weights first.")
    if results[0].relative_tolerance > _MAX_RELATIVE_TOLERANCE:
        raise Unexplained(
            f"The models cannot be compared in {baseline.precision}, because rounding alone changes the output of "
            f"expected too much: {results[0]}. Compare them in a higher precision."
        )
    scope = "The outputs agree"
    if expected_shapes[0] != actual_shapes[0]:
        scope = "The outputs at the last position agree"
    elif expected_shapes != actual_shapes:
        scope = "The first outputs agree"
    return f"{scope} in {baseline.precision}: {max(results, key=lambda result: result.comparison.error_ratio)}."


def _diagnose(expected: Recording, actual: Recording, baseline: Baseline, different_nodes: tuple[Node, Node]) -> str:
    """Return the report for `different_nodes`, which are an expected node and the actual node that should equal it."""
    expected_node, actual_node = different_nodes
    divergence = Divergence(expected, actual, baseline, expected_output=expected_node, actual_output=actual_node)
    return format_findings(divergence.build_findings())


def _build_selector(
    expected_shape: tuple[int, ...], actual_shape: tuple[int, ...], mask_BT: Tensor | None
) -> Callable[[Tensor], Tensor] | None:
    """Return a function that selects the comparable elements of either output, or None if the shapes conflict."""
    if expected_shape == actual_shape:
        if mask_BT is not None and mask_BT.shape == expected_shape[:2]:
            return lambda output: output.cpu()[mask_BT]
        return torch.detach
    # At inference, many decoders return the logits of the last position alone.
    if len(expected_shape) == len(actual_shape) == 3 and expected_shape[::2] == actual_shape[::2]:
        return (lambda output: output[:, -1]) if 1 in (expected_shape[1], actual_shape[1]) else None
    return None
