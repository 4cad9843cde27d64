"""The expected value and the tolerance of every tensor in a forward pass, from two replays of its recording."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from parity_tests.checker.dataflow import MAX_MASK_VALUE, find_activations, is_float, is_parameter
from parity_tests.checker.recorder import Node, upcast_value
from parity_tests.checker.replay import replay_node
from parity_tests.checker.tolerance import compute_rms_tolerance, get_precision_name
from torch_impl.devices.selection import PRECISIONS
from torch_impl.parity.compare import Comparison, compare_arrays, rms

_MAX_MASKED_LOGIT = -1e8


class Baseline:
    """Tolerances for comparing `actual_nodes` with `expected_nodes`, which are recordings over `length` positions.

    The expected graph is replayed in float64, as the oracle, and again with every result rounded to `dtype`, the lowest
    precision of either recording. The difference sets the tolerance, so a bug in the actual model cannot increase it.
    """

    def __init__(self, expected_nodes: Sequence[Node], actual_nodes: Sequence[Node], length: int) -> None:
        self.nodes = expected_nodes
        self.length = length
        self.activations = find_activations(expected_nodes)
        self.dtype = _get_lowest_dtype([*self.activations, *find_activations(actual_nodes)])
        self.precision = get_precision_name(self.dtype)
        buffers = [node for node in actual_nodes if node.op == "stored" and not is_parameter(node)]
        self._buffer_dtype = _get_lowest_dtype(buffers)  # `model.to(dtype)` casts buffers, and autocast does not
        self._tolerances: dict[Node, float] = {}

    def get_value(self, node: Node) -> np.ndarray:
        """Return the float64 value of the expected `node`, with masked elements set to 0."""
        return to_unmasked_array(self._exact_values.get(node, node.tensor))

    def get_tolerance(self, node: Node) -> float:
        """Return the RMS tolerance for a tensor that should equal the expected `node`."""
        if node not in self._tolerances:
            self._tolerances[node] = self._compute_tolerance(node, to_unmasked_array)
        return self._tolerances[node]

    def compare_output(self, node: Node, actual: Tensor, select: Callable[[Tensor], Tensor]) -> "OutputComparison":
        """Compare `actual` with `select(node.tensor)`, where `node` is an output of the expected model."""

        def to_output_array(tensor: Tensor) -> np.ndarray:
            return to_unmasked_array(select(tensor), _MAX_MASKED_LOGIT)

        actual_values = to_unmasked_array(actual, _MAX_MASKED_LOGIT)
        expected = to_output_array(node.tensor)
        min_tolerance = compute_rms_tolerance(expected, expected, self.dtype, self.length)
        result = OutputComparison(actual_values, expected, min_tolerance)
        if result.comparison.passed and torch.finfo(self.dtype).bits >= 32:
            return result  # in float32, the replays seldom increase the tolerance, and they are slow
        expected = to_output_array(self._exact_values.get(node, node.tensor))
        return OutputComparison(actual_values, expected, self._compute_tolerance(node, to_output_array))

    def _compute_tolerance(self, node: Node, to_values: Callable[[Tensor], np.ndarray]) -> float:
        expected = to_values(self._exact_values.get(node, node.tensor))
        # The recorded value is a second baseline, which has the accumulation errors that rounding a result lacks.
        baselines = [to_values(self._rounded_values.get(node, node.tensor)), to_values(node.tensor)]
        return max(compute_rms_tolerance(expected, baseline, self.dtype, self.length) for baseline in baselines)

    @functools.cached_property
    def _exact_values(self) -> dict[Node, Tensor]:
        return self._replay(lambda node, value: value)

    @functools.cached_property
    def _rounded_values(self) -> dict[Node, Tensor]:
        return self._replay(self._round_value)

    def _replay(self, round_value: Callable[[Node, Tensor], Tensor]) -> dict[Node, Tensor]:
        """Recompute the floating-point nodes in float64. Indices, such as a router's, keep their recorded values."""
        values: dict[Node, Tensor] = {}
        if self.dtype == torch.float64:
            return values
        for node in filter(is_float, self.nodes):
            value = node.tensor.detach()
            if node.inputs and not node.is_random:
                with contextlib.suppress(RuntimeError):  # an external or float32-only kernel keeps its recorded value
                    value = replay_node(node, values)
            values[node] = round_value(node, value)
        return values

    def _round_value(self, node: Node, value: Tensor) -> Tensor:
        dtype = torch.float32  # of position angles and masks, even in a 16-bit model
        if node in self.activations or is_parameter(node):
            dtype = self.dtype
        elif node.op == "stored":
            dtype = self._buffer_dtype
        if value.is_complex():
            return value
        rounded_value = value.to(dtype).float()
        return torch.where(rounded_value.isinf(), value.float(), rounded_value)  # overflow must not add tolerance


class OutputComparison:
    """The comparison of two outputs. `relative_error` and `relative_tolerance` are fractions of the expected RMS."""

    def __init__(self, actual: np.ndarray, expected: np.ndarray, tolerance: float) -> None:
        self.actual = actual
        self.expected = expected
        self.tolerance = tolerance
        self.comparison: Comparison = compare_arrays("output", actual, expected, rms_tolerance=tolerance)
        expected_rms = rms(expected) or 1.0
        self.relative_error = rms(actual - expected) / expected_rms
        self.relative_tolerance = tolerance / expected_rms

    def __str__(self) -> str:
        return f"relative RMS error {self.relative_error:.2g}, tolerance {self.relative_tolerance:.2g}"


def to_unmasked_array(tensor: Tensor, max_mask_value: float = MAX_MASK_VALUE) -> np.ndarray:
    """Return `tensor` as a real float64 array, with 0 for masked elements, whose fill value is arbitrary."""
    tensor = upcast_value(tensor.detach().cpu())
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    values = tensor.double().numpy(force=True)
    return np.where(values <= max_mask_value, 0.0, values)


def _get_lowest_dtype(nodes: Iterable[Node]) -> torch.dtype:
    """Return the least precise floating-point dtype of `nodes`. TF32 matmuls count as float16, which has their bits."""
    dtypes = {torch.float64}
    for node in nodes:
        if node.tensor.dtype in PRECISIONS.values():
            dtypes.add(node.tensor.dtype)
        if node.op.endswith("mm") and node.tensor.is_cuda and node.tensor.dtype == torch.float32:
            dtypes.add(torch.float16 if torch.backends.cuda.matmul.fp32_precision == "tf32" else torch.float32)
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
