"""Groups the operators of a recording into verified steps.

Each node is traced backwards from its value: the rules below are tried in turn, and the first that reproduces the
value from the model's own inputs adds a step. If none does, the step is unknown, and tracing continues after it.
"""

import numpy as np
import torch

from parity_tests.checker.model import arithmetic
from parity_tests.checker.model import labels as label_fields
from parity_tests.checker.model.activations import trace_activation, trace_softmax
from parity_tests.checker.model.attention import trace_attention
from parity_tests.checker.model.attention_operands import is_activation_matmul
from parity_tests.checker.model.embeddings import find_origins
from parity_tests.checker.model.experts import trace_mixture
from parity_tests.checker.model.norms import trace_norm
from parity_tests.checker.model.projections import trace_projection
from parity_tests.checker.model.rotation import trace_rotation
from parity_tests.checker.model.steps import Defect, Kind, StepGraph
from parity_tests.checker.model.subgraphs import (
    Subgraph,
    find_subgraphs,
    is_contraction,
    is_data_movement_op,
    move_labels,
)
from parity_tests.checker.model.under_test import Recording
from parity_tests.checker.recorder import Node
from parity_tests.checker.tolerance import get_step_tolerance
from reference.primitives import Ints


def trace_recording(recording: Recording, is_causal: bool) -> StepGraph | None:
    """Return the steps that lead to the output of `recording`, or None if it depends on no embedding."""
    nodes = recording.output.get_ancestors()
    origins = find_origins(nodes, recording.batch, recording.non_padding_masks, recording.is_channels_first)
    activations = set(origins)
    for node in nodes:
        is_float = node.tensor.is_floating_point() or node.tensor.is_complex()
        if is_float and not activations.isdisjoint(node.inputs):
            activations.add(node)
    if recording.output not in activations:
        return None
    tolerance = get_step_tolerance(recording.get_precision())
    graph = StepGraph(activations, recording.non_padding_masks, _trace_node, tolerance=tolerance, is_causal=is_causal)
    for node, origin in origins.items():
        step = graph.add_step(origin.kind, node, [], name=origin.side)
        step.weight = node.inputs[0] if origin.kind is Kind.EMBEDDING else None
        step.defects = [origin.defect] if origin.defect else []
        graph.labels[node] = label_fields.pack_labels(step.index, origin.tokens, origin.features)
    for node in nodes:  # in order, which keeps the recursion shallow
        if node in activations and is_contraction(node) and not is_activation_matmul(graph, node):
            graph.get_labels(node)
    graph.get_labels(recording.output)
    return graph


def _trace_node(graph: StepGraph, node: Node) -> Ints:
    if not node.tensor.numel():  # an expert that received no tokens
        return np.zeros(tuple(node.tensor.shape), dtype=np.int64)
    inputs = graph.get_activation_inputs(node)
    if is_data_movement_op(node) and len(inputs) == 1:
        return _trace_movement(graph, node)
    for trace_operator in (trace_projection, trace_attention, trace_mixture, arithmetic.trace_padding_fill):
        if (labels := trace_operator(graph, node)) is not None:
            return labels
    if (labels := arithmetic.trace_scale(graph, node, scalar_only=True)) is not None:
        return labels
    subgraphs = find_subgraphs(graph, node)
    if node.is_opaque and len(inputs) > 1:  # a kernel with several outputs, such as one that rotates queries and keys
        subgraphs = [Subgraph(source, [node]) for source in inputs if source.tensor.shape == node.tensor.shape]
    for subgraph in subgraphs:
        for trace_subgraph in (trace_norm, trace_softmax, trace_rotation, trace_activation):
            if (labels := trace_subgraph(graph, subgraph)) is not None:
                return labels
    if is_data_movement_op(node):
        return _trace_movement(graph, node)
    operator_rules = [arithmetic.trace_scale, arithmetic.trace_offset, arithmetic.trace_clamp]
    if not subgraphs or node.op == "add" or node.is_opaque:  # a product of f(x) and g(x) is an unknown activation
        operator_rules.append(arithmetic.trace_sum_or_product)
    for trace_operator in operator_rules:
        if (labels := trace_operator(graph, node)) is not None:
            return labels
    return _trace_unknown(graph, node, subgraphs[-1] if subgraphs and not node.is_opaque else None)


def _trace_movement(graph: StepGraph, node: Node) -> Ints:
    return move_labels(node, {operand: graph.get_labels(operand) for operand in graph.get_activation_inputs(node)})


def _trace_unknown(graph: StepGraph, node: Node, subgraph: Subgraph | None) -> Ints:
    """Add an unknown step for `subgraph`, or else for `node` alone. It is assumed to leave the tokens in place."""
    inputs = [subgraph.source] if subgraph else graph.get_activation_inputs(node)
    all_labels = [graph.get_labels(operand) for operand in inputs]
    input_steps = [step for labels in all_labels for step in graph.get_steps(labels)]
    cited_node = subgraph.get_first_computed_node() if subgraph else node
    defect = Defect("a step that it knows, such as a norm or an activation function", cited_node, is_unexplained=True)
    same_shape_labels = [labels for labels in all_labels if labels.shape == node.tensor.shape and labels.all()]
    if same_shape_labels and not is_contraction(node):
        labels = same_shape_labels[0]
        step = graph.add_step(Kind.UNKNOWN, cited_node, input_steps, defects=[defect])
        return label_fields.pack_labels(step.index, label_fields.get_tokens(labels), label_fields.get_features(labels))
    return graph.add_unknown_step(node, input_steps, defect, _guess_tokens(graph, node))


def _guess_tokens(graph: StepGraph, node: Node) -> Ints | None:
    """Return the tokens of `node` if its shape is (batch, length, width)."""
    side = "target" if "target" in node.input_names else "source"
    mask_BT = graph.non_padding_masks.get(side)
    if mask_BT is None or node.tensor.shape[:-1] != torch.Size(mask_BT.shape):
        return None
    return label_fields.build_tokens(side, *mask_BT.shape)[..., None]
