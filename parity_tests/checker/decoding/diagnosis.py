"""Locates the first operation of a decoding step that differs from the full pass, and names the likely cause."""

from collections import defaultdict

import numpy as np
from torch import Tensor

from parity_tests.checker import known_bugs
from parity_tests.checker.comparison.baseline import Baseline, to_unmasked_array
from parity_tests.checker.comparison.divergence import find_unmatched_nodes
from parity_tests.checker.dataflow import (
    SOFTMAX_OPS,
    find_float_descendants,
    get_weight_operand,
    is_float,
    is_mask,
    is_parameter,
)
from parity_tests.checker.decoding.steps import DecodingStep, is_target_lookup
from parity_tests.checker.findings import Finding
from parity_tests.checker.recorder import MATMUL_OPS, Node
from parity_tests.checker.source_location import SourceLocation
from torch_impl.parity.compare import rms

_CACHE_WRITE_OPS = ("cat", "copy", "index_put", "index_copy", "scatter", "slice_scatter")
CallSite = tuple[str, str, int, str]  # module, file, line and operator


class StepDivergence:
    """Compares `step`, a part of `decoding_nodes`, with `baseline`: the full pass over the first `step.end` tokens.

    `table` is the target's embedding table.
    """

    def __init__(self, step: DecodingStep, decoding_nodes: list[Node], baseline: Baseline, table: Tensor) -> None:
        self.step = step
        self.baseline = baseline

        def is_token_embedding(node: Node) -> bool:
            return is_target_lookup(node, table) or (node.op in MATMUL_OPS and "source" in node.input_names)

        # Unlike `baseline.activations`, these leave out learned position embeddings.
        self.activations = find_float_descendants(decoding_nodes, is_token_embedding)
        self.full_activations = find_float_descendants(baseline.nodes, is_token_embedding)
        self.full_nodes_by_site: dict[CallSite, list[Node]] = defaultdict(list)
        for node in baseline.nodes:
            if node in self.full_activations:
                self.full_nodes_by_site[_get_call_site(node)].append(node)

    def build_finding(self) -> Finding | None:
        """Return the finding for the first operation that differs, or None if the step's last projection agrees."""
        projections = [node for node in self.step.nodes if get_weight_operand(node, self.activations)]
        if not projections or self._is_matched(projections[-1]):
            return None
        unmatched_nodes = find_unmatched_nodes(projections[-1], self.activations, self._is_matched)
        first_node = unmatched_nodes[0]
        heading = f"The first operation that differs from the full pass is `{first_node.op}`."
        operands = [node for node in first_node.inputs if node not in self.activations and not _is_weight(node)]
        tables = [node for node in operands if is_float(node) and node.tensor.numel() > 1]

        if all(map(is_mask, tables)):
            softmax = self._find_next_softmax(unmatched_nodes)
            if softmax and (cause := self._describe_attended_keys(softmax)):
                location = first_node.location if operands else softmax.location
                return Finding(f"{heading} {cause}", location, related_location=_locate_origin(first_node, operands))
        if tables:
            cause = self._describe_positions(first_node, tables[0])
            return Finding(
                f"{heading} {cause}", first_node.location, related_location=_locate_origin(first_node, tables)
            )
        if first_node.op in _CACHE_WRITE_OPS or first_node.op in MATMUL_OPS:
            heading += f" {known_bugs.WRONG_CACHE_CONTENTS}"
        return Finding(heading, first_node.location)

    def _is_matched(self, node: Node) -> bool:
        """Compare with the full pass's nodes from the same source line or, if there are none, with all its nodes."""
        if node.index <= self.step.lookup.index or not node.tensor.numel():
            return True  # the logits of the earlier steps were right
        values = to_unmasked_array(node.tensor)
        for full_node in self.full_nodes_by_site.get(_get_call_site(node), self.full_activations):
            if full_node.tensor.ndim == node.tensor.ndim and self._is_equal(values, full_node):
                return True
        return False

    def _is_equal(self, values: np.ndarray, full_node: Node) -> bool:
        slices = _align_shapes(values.shape, tuple(full_node.tensor.shape), self.step.end)
        if slices is None:
            return False
        actual = values[slices[0]]
        expected = self.baseline.get_value(full_node)[slices[1]]
        return actual.shape == expected.shape and rms(actual - expected) <= 2 * self.baseline.get_tolerance(full_node)

    def _find_counterpart(self, node: Node) -> Node | None:
        """Return the node of the full pass that the same run of the same source line computed."""
        site = _get_call_site(node)
        step_nodes = [other for other in self.step.nodes if other in self.activations and _get_call_site(other) == site]
        full_nodes = self.full_nodes_by_site.get(site, [])
        offset = len(step_nodes) - step_nodes.index(node)  # from the end, since the encoder may use the same line
        return full_nodes[-offset] if offset <= len(full_nodes) else None

    def _find_next_softmax(self, unmatched_nodes: list[Node]) -> Node | None:
        """Return the softmax of the attention in which `unmatched_nodes` begin, or None if they begin elsewhere."""
        for node in unmatched_nodes:
            if node.op in SOFTMAX_OPS:
                return node
            if get_weight_operand(node, self.activations):
                break
        return None

    def _describe_attended_keys(self, softmax: Node) -> str:
        """Return the bug's description if a query attends to another number of keys than in the full pass, or ""."""
        # The two passes may call attention from different lines, but they have the same number of decoder layers.
        step_softmaxes = [node for node in self.step.nodes if node.op in SOFTMAX_OPS]
        full_softmaxes = [node for node in self.baseline.nodes if node.op in SOFTMAX_OPS]
        offset = len(step_softmaxes) - step_softmaxes.index(softmax)
        if offset > len(full_softmaxes) or softmax.tensor.ndim < 3:
            return ""
        query_count, key_count = softmax.tensor.shape[-2:]
        full_weights = full_softmaxes[-offset].value[..., -query_count:, :]
        actual_counts = np.count_nonzero(softmax.value, axis=-1).ravel()
        expected_counts = np.count_nonzero(full_weights, axis=-1).ravel()
        if actual_counts.shape != expected_counts.shape or (actual_counts == expected_counts).all():
            return ""

        row = int(np.argmax(actual_counts != expected_counts))
        query_index = row % query_count
        actual_count = actual_counts[row]
        position = self.step.end - query_count + query_index
        cause = known_bugs.WRONG_CACHE_MASK
        if self._is_cross_attention(softmax):
            cause = known_bugs.WRONG_SOURCE_MASK
        elif key_count == query_count < self.step.end:
            cause = known_bugs.UNUSED_CACHE
        elif actual_count == query_index + 1 < expected_counts[row]:
            cause = known_bugs.TOP_LEFT_CACHE_MASK
        elif actual_count > self.step.end:
            cause = known_bugs.UNMASKED_CACHE_SLOTS
        elif actual_count > position + 1:
            cause = known_bugs.UNMASKED_PREFILL
        counts = f"{actual_count} of {key_count} keys, but to {expected_counts[row]} in the full pass"
        return f"The token at position {position} attends to {counts}. {cause}"

    def _is_cross_attention(self, softmax: Node) -> bool:
        ancestors = softmax.get_ancestors(stop=lambda node: node.op in MATMUL_OPS)
        products = [node for node in ancestors if node.op in MATMUL_OPS]
        return any(operand.input_names == {"source"} for product in products for operand in product.inputs)

    def _describe_positions(self, node: Node, table: Node) -> str:
        """Describe `table`, an operand of `node` that depends on the position, with the position that it encodes."""
        counterpart = self._find_counterpart(node)
        if counterpart is None or len(counterpart.inputs) != len(node.inputs):
            return known_bugs.WRONG_CACHE_POSITION
        full_table = counterpart.inputs[node.inputs.index(table)].value
        for end in range(1, self.step.end):
            slices = _align_shapes(tuple(table.tensor.shape), full_table.shape, end)
            if slices is None:
                continue
            actual = table.value[slices[0]]
            expected = full_table[slices[1]]
            if actual.shape == expected.shape and np.allclose(actual, expected, atol=1e-5):
                positions = f"The token at position {self.step.end - 1} gets the encoding of position {end - 1}."
                return f"{positions} {known_bugs.WRONG_CACHE_POSITION}"
        return known_bugs.WRONG_CACHE_POSITION


def _locate_origin(node: Node, operands: list[Node]) -> SourceLocation | None:
    """Return another line that computes the first of `operands`: the last for a mask, and the first for positions."""
    if not operands:
        return None
    locations = [
        ancestor.location
        for ancestor in operands[0].get_ancestors()
        if ancestor.op not in ("stored", "input") and ancestor.location.line != node.location.line
    ]
    if not locations:
        return None
    return locations[-1] if is_mask(operands[0]) else locations[0]


def _is_weight(node: Node) -> bool:
    """Return whether `node` is a whole parameter, and not a selection of rows such as a position embedding."""
    while node.is_view and node.inputs and node.tensor.numel() >= node.inputs[0].tensor.numel():
        node = node.inputs[0]
    return is_parameter(node)


def _get_call_site(node: Node) -> CallSite:
    return node.location.module, node.location.file, node.location.line, node.op


def _align_shapes(
    step_shape: tuple[int, ...], full_shape: tuple[int, ...], end: int
) -> tuple[tuple[slice, ...], tuple[slice, ...]] | None:
    """Return the slices of a step's tensor and of the full pass's that cover the same positions, up to `end`.

    A shorter axis of the step holds the last positions. A longer one is a preallocated cache, filled from its start.
    """
    if len(step_shape) != len(full_shape):
        return None
    step_slices = []
    full_slices = []
    for step_size, full_size in zip(step_shape, full_shape, strict=True):
        if step_size < full_size and step_size > end:
            return None
        step_slices.append(slice(full_size))
        full_slices.append(slice(end - step_size, end) if step_size < full_size else slice(None))
    return tuple(step_slices), tuple(full_slices)
