"""Looks for each weight of the actual model among those of the expected model, by its values."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from parity_tests.checker import known_bugs
from parity_tests.checker.comparison.recording import Recording
from parity_tests.checker.dataflow import get_view_source, get_weight_operand, is_float, is_parameter
from parity_tests.checker.recorder import Node

_KEY_LENGTH = 64  # the number of leading elements that identify a row


class WeightUse(NamedTuple):
    """A weight as one operation uses it. A matrix is (outputs, inputs), however it is stored."""

    name: str
    values: Tensor


class WeightIndex:
    """The weights of the recording `expected`. Values are compared exactly, after they are cast to `dtype`."""

    def __init__(self, expected: Recording, dtype: torch.dtype) -> None:
        self.dtype = dtype if dtype != torch.float64 else torch.float32
        self._weights = [weight for node in expected.nodes for weight in iterate_weights(node, expected)]
        self._rows: dict[bytes, tuple[str, int]] = {}  # from a row's key to its weight's name and its index
        self._columns: dict[bytes, tuple[str, int]] = {}
        self._vectors: list[bytes] = []
        for weight in self._weights:
            if weight.values.ndim == 1:
                self._vectors.append(self._to_array(weight.values).tobytes())
                continue
            for table, matrix in [(self._rows, weight.values), (self._columns, weight.values.T)]:
                for index, key in enumerate(self._compute_keys(matrix)):
                    table.setdefault(key, (weight.name, index))

    def describe_difference(self, weight: WeightUse) -> str:
        """Return how `weight` differs from the expected weights, or "" if it equals one, or part of one, or several."""
        if weight.values.ndim == 1:
            return "" if self._contains_vector(weight.values) else self._describe_missing_weight(weight)
        row_keys = self._compute_keys(weight.values)
        if all(key in self._rows for key in row_keys):
            return _describe_row_order(weight.name, [self._rows[key] for key in row_keys])
        column_keys = self._compute_keys(weight.values.T)
        for keys, table in [(row_keys, self._columns), (column_keys, self._rows)]:
            missing_count = sum(key not in self._rows for key in row_keys)
            transposed_names = [table[key][0] for key in keys if key in table]
            if len(transposed_names) >= min(len(keys), missing_count):
                return known_bugs.TRANSPOSED_WEIGHT.format(actual=weight.name, expected=transposed_names[0])
        return self._describe_missing_weight(weight)

    def _describe_missing_weight(self, weight: WeightUse) -> str:
        for expected in self._weights:
            if expected.values.numel() == weight.values.numel() and self._has_same_elements(expected, weight):
                return known_bugs.PERMUTED_WEIGHT.format(actual=weight.name, expected=expected.name)
        return known_bugs.UNLOADED_WEIGHT.format(actual=weight.name)

    def _has_same_elements(self, expected: WeightUse, actual: WeightUse) -> bool:
        expected_values = self._to_array(expected.values)
        actual_values = self._to_array(actual.values)
        if expected_values.max() != actual_values.max():  # this is much faster than sorting
            return False
        return np.array_equal(np.sort(expected_values, axis=None), np.sort(actual_values, axis=None))

    def _contains_vector(self, vector: Tensor) -> bool:
        """Return whether `vector` is a slice of an expected vector, or a concatenation of such slices."""
        remaining = self._to_array(vector).tobytes()
        while not any(remaining in expected for expected in self._vectors):
            prefixes = [expected for expected in self._vectors if remaining.startswith(expected)]
            if not prefixes:
                return False
            remaining = remaining.removeprefix(max(prefixes, key=len))
        return True

    def _compute_keys(self, matrix: Tensor) -> list[bytes]:
        """Return a key for each row that is not constant. A constant row, such as padding's, identifies nothing."""
        return [row.tobytes() for row in self._to_array(matrix[:, :_KEY_LENGTH]) if (row != row[0]).any()] or [b""]

    def _to_array(self, values: Tensor) -> np.ndarray:
        return values.detach().to("cpu", self.dtype).float().numpy()


def iterate_weights(node: Node, recording: Recording) -> Iterator[WeightUse]:
    """Yield the parameters that the activation `node` reads, a projection's matrix first."""
    if node not in recording.activations:
        return
    matrix = get_weight_operand(node, recording.activations)
    if matrix and is_parameter(get_view_source(matrix)):
        values = matrix.tensor.mT if matrix is node.inputs[-1] else matrix.tensor
        if values.ndim == 3 and values.stride(0) == 0:
            values = values[0]  # `matmul` has broadcast it over the batch
        yield WeightUse(_get_weight_name(get_view_source(matrix), recording), values.flatten(end_dim=-2))
    for operand in node.inputs:
        if operand is matrix or operand in recording.activations or not is_float(operand):
            continue
        for parameter in filter(is_parameter, operand.get_ancestors()):
            values = torch.atleast_1d(parameter.tensor.squeeze())
            if values.numel():
                values = values.flatten(end_dim=-2) if values.ndim > 1 else values
                yield WeightUse(_get_weight_name(parameter, recording), values)


def _get_weight_name(node: Node, recording: Recording) -> str:
    return recording.weight_names.get(id(node.tensor), f"a tensor of shape {tuple(node.tensor.shape)}")


def _describe_row_order(name: str, expected_rows: list[tuple[str, int]]) -> str:
    """Return the bug's description if the rows of the weight `name` are out of order, and otherwise ""."""
    indices_by_name = defaultdict(list)
    for expected_name, index in expected_rows:
        indices_by_name[expected_name].append(index)
    for expected_name, indices in indices_by_name.items():
        distinct_indices = list(dict.fromkeys(indices))
        if distinct_indices != sorted(distinct_indices):
            return known_bugs.PERMUTED_ROWS.format(actual=name, expected=expected_name)
    return ""
