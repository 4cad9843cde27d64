"""Locates the first operation of the actual model that diverges from the expected model, and names the likely cause."""

import itertools

import numpy as np

from parity_tests.checker import known_bugs
from parity_tests.checker.comparison.baseline import Baseline, to_unmasked_array
from parity_tests.checker.comparison.divergence import find_unmatched_nodes
from parity_tests.checker.comparison.matching import ActivationMatcher
from parity_tests.checker.comparison.recording import Recording
from parity_tests.checker.comparison.weights import WeightIndex, iterate_weights
from parity_tests.checker.dataflow import SOFTMAX_OPS, get_view_source, get_weight_operand, is_mask, is_parameter
from parity_tests.checker.findings import Finding
from parity_tests.checker.recorder import MATMUL_OPS, Node

_MAX_LISTED_WEIGHTS = 5
_MAX_ROPE_OPERATIONS = 6  # from the first operation of a rotation to a multiplication by its table


class Divergence:
    """The first unmatched operation of each model, on the paths to `expected_output` and `actual_output`."""

    def __init__(
        self, expected: Recording, actual: Recording, baseline: Baseline, *, expected_output: Node, actual_output: Node
    ) -> None:
        self.expected = expected
        self.actual = actual
        self.matcher = ActivationMatcher(baseline, actual.activations)
        self.weight_index = WeightIndex(expected, baseline.dtype)
        self.expected_output = expected_output
        self.actual_output = actual_output
        self.unmatched_nodes = find_unmatched_nodes(
            self.actual_output, actual.activations, lambda node: bool(self.matcher.find_expected(node))
        )
        self.actual_node = self._select_first_node()
        self.expected_node = find_unmatched_nodes(
            self.expected_output, expected.activations, lambda node: bool(self.matcher.find_actual(node))
        )[0]

    def build_findings(self) -> list[Finding]:
        """Return a finding for the first operation that diverges, and one that lists any other wrong weights."""
        cause = (
            self._describe_weight(self.actual_node)
            or self._describe_non_finite_values()
            or self._describe_scale()
            or self._describe_swapped_inputs()
            or self._describe_constant_operand()
            or self._describe_operator()
        )
        message = f"The first operation of actual that diverges is `{self.actual_node.op}`. {cause}"
        findings = [Finding(message, self.actual_node.location, related_location=self.expected_node.location)]
        if other_differences := [text for text in self._list_weight_differences() if text != cause]:
            lines = ["Other weights that differ:", *other_differences[:_MAX_LISTED_WEIGHTS]]
            if len(other_differences) > _MAX_LISTED_WEIGHTS:
                lines.append(f"There are {len(other_differences) - _MAX_LISTED_WEIGHTS} more.")
            findings.append(Finding("\n    ".join(lines)))
        return findings

    def _select_first_node(self) -> Node:
        """Return the first unmatched node or, if that may be correct, a nearby node whose weight is certainly wrong."""
        first_node = self.unmatched_nodes[0]
        # A gain that is still 1, or a bias that is still 0, gives a result that matches an earlier expected tensor.
        candidates = [get_view_source(node) for node in first_node.inputs if node in self.actual.activations]
        candidates = [node for node in candidates if self._has_constant_weight(node)]
        if known_bugs.ROPE_PERMUTATION_HINT in self._describe_weight(first_node):
            candidates.extend(itertools.takewhile(lambda node: not self._is_attention(node), self.unmatched_nodes))
        for node in candidates:
            description = self._describe_weight(node)
            if description and known_bugs.ROPE_PERMUTATION_HINT not in description:
                return node
        return first_node

    def _has_constant_weight(self, node: Node) -> bool:
        return any(weight.values.min() == weight.values.max() for weight in iterate_weights(node, self.actual))

    def _is_attention(self, node: Node) -> bool:
        return node.op in MATMUL_OPS and not get_weight_operand(node, self.actual.activations)

    def _is_same_operator(self) -> bool:
        ops = {self.actual_node.op, self.expected_node.op}
        return len(ops) == 1 or ops <= set(SOFTMAX_OPS)

    def _list_weight_differences(self) -> list[str]:
        """Describe the wrong matrices of the unmatched nodes. Permuted rows are left out: a port may need them."""
        descriptions = []
        for node in self.unmatched_nodes:
            for weight in iterate_weights(node, self.actual):
                if weight.values.ndim == 2:
                    descriptions.append(self.weight_index.describe_difference(weight))
        return [text for text in dict.fromkeys(descriptions) if text and known_bugs.ROPE_PERMUTATION_HINT not in text]

    def _describe_weight(self, node: Node) -> str:
        descriptions = map(self.weight_index.describe_difference, iterate_weights(node, self.actual))
        return next(filter(None, descriptions), "")

    def _describe_non_finite_values(self) -> str:
        if not np.isfinite(to_unmasked_array(self.actual_node.tensor)).all():
            return f"Its result, in {self.actual_node.tensor.dtype}, contains NaN or infinity."
        return ""

    def _describe_scale(self) -> str:
        match = self.matcher.match(self.expected_output, self.actual_output)
        if match and match.factor != 1:
            return f"The result is {match.factor:.3g} times the expected one: a constant scale differs."
        if match:
            return "The result has the expected values, but its axes are in another order."
        if self.actual_node.op in MATMUL_OPS or not self._is_same_operator():
            return ""
        for expected_input, actual_input in zip(self.expected_node.inputs, self.actual_node.inputs, strict=False):
            if expected_input in self.expected.activations and actual_input in self.actual.activations:
                match = self.matcher.match(expected_input, actual_input)
                if match and match.factor != 1:
                    scale = "the attention scale" if self.actual_node.op in SOFTMAX_OPS else "a constant scale"
                    return f"Its input is {match.factor:.3g} times the expected one: {scale} differs."
        return ""

    def _describe_swapped_inputs(self) -> str:
        """Detect the same operation on another projection's output, as when the gate and up weights are exchanged."""
        if not self._is_same_operator() or not self.actual_node.inputs:
            return ""
        for expected_input, actual_input in zip(self.expected_node.inputs, self.actual_node.inputs, strict=False):
            match = self.matcher.find_expected(actual_input) if actual_input in self.actual.activations else None
            if not match or self.matcher.match(expected_input, actual_input):
                continue
            projections = [get_view_source(match.expected), get_view_source(expected_input)]
            weights = [next(iterate_weights(node, self.expected), None) for node in projections]
            if weights[0] and weights[1] and weights[0].values.ndim == 2 and weights[0].name != weights[1].name:
                return known_bugs.SWAPPED_WEIGHTS.format(actual=weights[0].name, expected=weights[1].name)
        return ""

    def _describe_constant_operand(self) -> str:
        if get_weight_operand(self.actual_node, self.actual.activations):
            return known_bugs.WRONG_PROJECTION_INPUT
        if any(is_mask(operand) for operand in self.actual_node.inputs if operand not in self.actual.activations):
            return "The attention mask, or a bias that is added with it, differs."
        for node in self.unmatched_nodes[:_MAX_ROPE_OPERATIONS]:
            if node.op in MATMUL_OPS:
                break
            tables = [operand for operand in node.inputs if self._is_position_table(operand)]
            if tables and node.op in ("mul", "addcmul"):
                return known_bugs.WRONG_ROPE
            if tables and node is self.actual_node:
                return "The positional encoding differs."
        return ""

    def _is_position_table(self, node: Node) -> bool:
        if node in self.actual.activations:
            return False
        for ancestor in node.get_ancestors():
            is_buffer = ancestor.op == "stored" and not is_parameter(ancestor) and ancestor.tensor.ndim >= 2
            if ancestor.op in ("sin", "cos", "polar") or (is_buffer and not is_mask(ancestor)):
                return True
        return False

    def _describe_operator(self) -> str:
        actual_call = _format_call(self.actual_node)
        expected_call = _format_call(self.expected_node)
        if actual_call == expected_call:
            return "Expected runs the same operator, so look at which tensors it gets, and how they are reshaped."
        return f"It computes {actual_call}, where expected computes {expected_call}."


def _format_call(node: Node) -> str:
    """Return the operator with its float and string arguments, such as a norm's ε or GELU's approximation."""
    arguments = [repr(value) for value in node.args if isinstance(value, float | str)]
    arguments.extend(f"{name}={value!r}" for name, value in node.kwargs.items() if isinstance(value, float | str))
    return f"{node.op}({', '.join(arguments)})"
