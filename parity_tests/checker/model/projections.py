"""Traces projections: products of activations with a weight matrix, however they are written."""

from typing import NamedTuple

import numpy as np
from torch import nn

from parity_tests.checker.known_bugs import MERGED_BY_RESHAPE
from parity_tests.checker.model import labels as label_fields
from parity_tests.checker.model.labels import get_channels, get_tokens, is_constant_along, pack_labels
from parity_tests.checker.model.steps import Defect, Kind, StepGraph
from parity_tests.checker.model.subgraphs import find_reshape, get_view_chain
from parity_tests.checker.recorder import MATMUL_OPS, Node
from parity_tests.checker.tolerance import is_close
from reference.primitives import Floats, Ints, linear

TRANSPOSE_BUG = "axes swapped by a view or a reshape, which needs a transpose"


class ProjectionDetails(NamedTuple):
    input_width: int
    output_width: int
    is_shared_by_heads: bool  # one matrix is applied to several slices of each token's features


class _Operands(NamedTuple):
    """`group_ids` indexes the matrices, if different input vectors are multiplied by different matrices."""

    inputs: Node
    weight: Node
    input_axis: int
    output_axis: int
    group_ids: Ints | int = 0


def trace_projection(graph: StepGraph, node: Node) -> Ints | None:
    """Return the labels of `node` if it is a projection, and otherwise None."""
    operands = _match_operands(graph, node)
    if operands is None:
        return None
    input_labels = np.moveaxis(graph.get_labels(operands.inputs), operands.input_axis, -1)
    input_steps = graph.get_steps(input_labels)
    output_width = node.tensor.shape[operands.output_axis]
    step = graph.add_step(Kind.PROJECTION, node, input_steps, weight=operands.weight)
    tokens = get_tokens(input_labels)
    slice_ids = _rank_values(get_channels(input_labels[..., 0]))
    group_ids = np.broadcast_to(operands.group_ids, slice_ids.shape)
    if is_constant_along(tokens, -1) and input_labels.all():
        tokens = tokens[..., 0]
        is_shared_by_heads = slice_ids.any() and not group_ids.any() and len(np.unique(tokens)) < tokens.size
        group_ids = group_ids if group_ids.any() else slice_ids
    else:
        step.defects.append(_diagnose_mixed_tokens(graph, node, operands.inputs, input_labels))
        tokens = np.full(slice_ids.shape, label_fields.UNKNOWN_TOKEN)
        is_shared_by_heads = False
    step.details = ProjectionDetails(input_labels.shape[-1], output_width, bool(is_shared_by_heads))
    if node.op == "convolution" and operands.weight.tensor.shape[2] > 1:
        step.name = "convolution"
        tokens = label_fields.build_tokens("source", len(node.tensor), node.tensor.shape[2])
        group_ids = np.zeros_like(tokens)
    features = group_ids[..., None] * output_width + np.arange(output_width)
    return np.moveaxis(pack_labels(step.index, tokens[..., None], features), -1, operands.output_axis)


def _match_operands(graph: StepGraph, node: Node) -> _Operands | None:
    activations = graph.get_activation_inputs(node)
    if len(activations) != 1 or not node.tensor.numel():
        return None
    inputs = activations[0]
    if node.op in MATMUL_OPS and inputs in node.inputs[-2:]:
        is_left_operand = inputs is node.inputs[-2]
        weight = node.inputs[-1] if is_left_operand else node.inputs[-2]
        axis = -1 if is_left_operand else -2
        if not _is_weight(weight) or (len(node.inputs) == 3 and not _is_bias(node.inputs[0])):
            return None
        group_ids = _rank_values(weight.tensor[:, :1, 0].double().numpy(force=True)) if weight.tensor.ndim == 3 else 0
        return _Operands(inputs, weight, axis, axis, group_ids)
    if node.op == "convolution" and inputs is node.inputs[0] and inputs.tensor.ndim == 3:
        weight = node.inputs[1]
        is_pointwise = weight.tensor.shape[2] == 1 and inputs.tensor.shape[2] == node.tensor.shape[2]
        # Over ids, a wider kernel would need its own causal and padding checks.
        reads_features = node.input_names == {"source"} and "source" not in graph.non_padding_masks
        return _Operands(inputs, weight, 1, 1) if is_pointwise or reads_features else None
    return _match_opaque_operands(graph, node, inputs) if node.is_opaque else None


def _is_weight(node: Node) -> bool:
    """Return whether `node` comes from a parameter or a stored matrix, unlike a rotation matrix for each position."""
    root = get_view_chain(node)[0]
    if root.op == "stored" and root.tensor.ndim == 2:
        return True
    ancestors = node.get_ancestors(stop=lambda ancestor: not ancestor.tensor.is_floating_point())
    return any(isinstance(ancestor.tensor, nn.Parameter) or ancestor.tensor.requires_grad for ancestor in ancestors)


def _is_bias(node: Node) -> bool:
    """Return whether `node`, which `addmm` adds, is a vector and not a matrix, such as a position table."""
    strides = node.memory_layout.strides[-2:]
    varying_axis_count = sum(
        size > 1 and stride > 0 for size, stride in zip(node.tensor.shape[-2:], strides, strict=True)
    )
    return varying_axis_count <= 1


def _match_opaque_operands(graph: StepGraph, node: Node, inputs: Node) -> _Operands | None:
    """Return the operands if the values of `node` are those of a linear layer, or of a grouped matmul."""
    constants = graph.get_constant_inputs([node])
    weight = next((constant for constant in constants if constant.tensor.ndim in (2, 3)), None)
    if weight is None or inputs.tensor.shape[:-1] != node.tensor.shape[:-1]:
        return None
    inputs_ND = inputs.value.reshape(-1, inputs.tensor.shape[-1])
    actual_NF = node.value.reshape(len(inputs_ND), -1)
    weights_GFD = weight.value.reshape(-1, *weight.tensor.shape[-2:])
    vectors = [constant.value for constant in constants if constant.tensor.ndim == 1]
    biases = [
        np.zeros(1),
        *(vector for vector in vectors if vector.dtype.kind == "f" and len(vector) == actual_NF.shape[1]),
    ]
    group_ids_N = np.zeros(len(inputs_ND), dtype=np.int64)
    for offsets in vectors:  # the end of each group's rows
        if offsets.dtype.kind == "i" and len(offsets) == len(weights_GFD):
            group_ids_N = np.searchsorted(offsets, np.arange(len(inputs_ND)), side="right")
    for candidate_GFD in (weights_GFD, weights_GFD.mT):
        if candidate_GFD.shape[1:] != (actual_NF.shape[1], inputs_ND.shape[1]):
            continue
        expected_NF = _apply_grouped_linear(inputs_ND, candidate_GFD, group_ids_N)
        if any(is_close(actual_NF, expected_NF + bias, graph.tolerance) for bias in biases):
            return _Operands(inputs, weight, -1, -1, group_ids_N.reshape(node.tensor.shape[:-1]))
    return None


def _apply_grouped_linear(inputs_ND: Floats, weights_GFD: Floats, group_ids_N: Ints) -> Floats:
    outputs_NF = np.zeros((len(inputs_ND), weights_GFD.shape[1]))
    for group_id, weight_FD in enumerate(weights_GFD):
        outputs_NF[group_ids_N == group_id] = linear({"weight": weight_FD}, inputs_ND[group_ids_N == group_id])
    return outputs_NF


def _diagnose_mixed_tokens(graph: StepGraph, node: Node, inputs: Node, labels: Ints) -> Defect:
    """Return the defect of a projection whose input vectors, on the last axis of `labels`, span several tokens."""
    views = get_view_chain(inputs)
    reshape = find_reshape(views, node)
    if label_fields.has_known_tokens(labels) and reshape is not node:
        if all(step.kind is Kind.ATTENTION for step in graph.get_steps(labels)):
            return Defect(f"attention {MERGED_BY_RESHAPE}", reshape, "merged")
        return Defect(TRANSPOSE_BUG, reshape, "inputs")
    return Defect("each input vector of a projection to belong to one token", node, "inputs", is_unexplained=True)


def _rank_values(values: np.ndarray) -> Ints:
    return np.unique(values, return_inverse=True)[1].reshape(values.shape)
