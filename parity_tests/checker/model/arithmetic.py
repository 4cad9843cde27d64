"""Traces single arithmetic operators: scales, constant offsets, clamps, sums and products."""

import numpy as np
import torch

from parity_tests.checker.model import labels as label_fields
from parity_tests.checker.model.activations import identify_fused_gate
from parity_tests.checker.model.labels import UNKNOWN_TOKEN, get_features, get_tokens, is_per_feature, pack_labels
from parity_tests.checker.model.projections import TRANSPOSE_BUG
from parity_tests.checker.model.steps import Defect, Kind, Step, StepGraph
from parity_tests.checker.model.subgraphs import find_reshape, get_view_chain
from parity_tests.checker.recorder import Node
from parity_tests.checker.replay import replay_node
from reference.primitives import Floats, Ints


def _split_operands(graph: StepGraph, node: Node) -> tuple[Node, Node | None, Floats] | None:
    """For an operator on an activation and a constant, return the activation, and the constant's node and value."""
    activations = graph.get_activation_inputs(node)
    constants = graph.get_constant_inputs([node])
    if (
        len(activations) != 1
        or activations[0].tensor.numel() != node.tensor.numel()
        or node.kwargs.get("alpha", 1) != 1
    ):
        return None
    if node.op in ("div", "sub") and node.args[0] is not activations[0]:
        return None
    if constants:
        return activations[0], constants[0], np.atleast_1d(constants[0].value).astype(np.float64)
    return (activations[0], None, np.array(node.scalars[:1], dtype=np.float64)) if node.scalars else None


def trace_scale(graph: StepGraph, node: Node, scalar_only: bool = False) -> Ints | None:
    """Return the labels of `node` if it multiplies by a nonzero scalar or, without `scalar_only`, a vector."""
    operands = _split_operands(graph, node) if node.op in ("mul", "div") and not node.kwargs else None
    if operands is None:
        return None
    inputs, constant, factors = operands
    if (scalar_only and factors.size > 1) or not factors.all() or np.iscomplexobj(inputs.value):
        return None
    labels = graph.get_labels(inputs).reshape(node.tensor.shape)
    if not is_per_feature(labels, factors):
        return None
    factor = 1.0
    if factors.size == 1:
        factor = factors.item() if node.op == "mul" else 1 / factors.item()
    key = (node.op, factors.tobytes())
    return graph.add_elementwise_step(Kind.SCALE, node, labels, key=key, factor=factor, weight=constant)


def trace_padding_fill(graph: StepGraph, node: Node) -> Ints | None:
    """Return the labels of its input if `node` changes only padding, as a multiplication by a padding mask does."""
    activations = graph.get_activation_inputs(node)
    if node.op not in ("mul", "masked_fill", "where", "nan_to_num") or len(activations) != 1:
        return None
    if activations[0].tensor.shape != node.tensor.shape:
        return None
    is_changed = node.value != activations[0].value
    if is_changed.mean() > 0.45:  # more than the padding, so avoid tracing the inside of an activation function
        return None
    labels = graph.get_labels(activations[0])
    return None if graph.is_non_padding(labels)[is_changed].any() else labels


def trace_offset(graph: StepGraph, node: Node) -> Ints | None:
    """Return the labels of `node` if it adds a constant. A projection's bias is part of that projection."""
    operands = _split_operands(graph, node) if node.op == "add" else None
    if operands is None:
        return None
    inputs, constant, offsets = operands
    labels = graph.get_labels(inputs).reshape(node.tensor.shape)
    is_after_projection = all(step.kind is Kind.PROJECTION for step in graph.get_steps(labels))
    if not offsets.any() or (is_after_projection and is_per_feature(labels, offsets)):
        return labels
    if not label_fields.has_known_tokens(labels):
        return None
    offsets_BTD = label_fields.scatter_by_label(labels, np.broadcast_to(offsets, labels.shape))
    return graph.add_elementwise_step(Kind.OFFSET, node, labels, weight=constant, details=offsets_BTD)


def trace_clamp(graph: StepGraph, node: Node) -> Ints | None:
    """Return the labels of `node` if it clips values to constant bounds, with 0 strictly between them."""
    if node.op not in ("clamp", "clamp_min", "clamp_max") or len(node.inputs) != 1:
        return None
    (inputs,) = node.inputs
    signs = torch.tensor([-1.0, 1.0], device=inputs.tensor.device)
    if not torch.equal(replay_node(node, {inputs: signs}).sign(), signs.double()):
        return None
    return graph.add_elementwise_step(Kind.CLAMP, node, graph.get_labels(inputs))


def trace_sum_or_product(graph: StepGraph, node: Node) -> Ints | None:
    """Return the labels of `node` if it adds or multiplies two activations of the same tokens."""
    operands = graph.get_activation_inputs(node)
    if node.is_opaque and (fused_gate := identify_fused_gate(graph, node)):
        name, gates, values = fused_gate
        gate_labels = graph.add_elementwise_step(Kind.ACTIVATION, node, graph.get_labels(gates), name=name)
        return _combine_labels(graph, Kind.PRODUCT, node, gate_labels, graph.get_labels(values))
    if node.op == "glu":
        halves = np.split(graph.get_labels(operands[0]), 2, axis=int(node.scalars[0]) if node.scalars else -1)
        gate_labels = graph.add_elementwise_step(Kind.ACTIVATION, node, halves[1], name="sigmoid")
        return _combine_labels(graph, Kind.PRODUCT, node, gate_labels, halves[0])
    if node.op not in ("add", "mul") or len(operands) != 2 or node.tensor.is_complex():
        return None
    left, right = np.broadcast_arrays(graph.get_labels(operands[0]), graph.get_labels(operands[1]))
    return _combine_labels(graph, Kind.SUM if node.op == "add" else Kind.PRODUCT, node, left, right)


def _combine_labels(graph: StepGraph, kind: Kind, node: Node, left: Ints, right: Ints) -> Ints | None:
    if not (left.all() and right.all()):
        return None
    input_steps = [*graph.get_steps(left), *graph.get_steps(right)]
    left_tokens = get_tokens(left)
    right_tokens = get_tokens(right)
    defects = []
    if ((left_tokens != right_tokens) & (left_tokens != UNKNOWN_TOKEN) & (right_tokens != UNKNOWN_TOKEN)).any():
        defect = _diagnose_token_mismatch(graph, node, left_tokens, right_tokens)
        if defect is None:
            return None
        defects.append(defect)
    labels = min(left, right, key=lambda labels: _rank_layout(graph, labels))
    if kind is Kind.SUM and (base := _find_low_rank_base(input_steps)):
        step = graph.add_step(Kind.PROJECTION, base.node, base.inputs, weight=base.weight, details=base.details)
        step.name = "low-rank adapters"
    else:
        # `inputs` has no duplicates, so record `x + x` separately.
        step = graph.add_step(kind, node, input_steps, name="doubled" if len(set(input_steps)) == 1 else "")
    step.defects = defects
    features = get_features(labels)
    if len(graph.get_steps(labels)) > 1:
        features = np.unique(label_fields.get_channels(labels), return_inverse=True)[1].reshape(labels.shape)
    return pack_labels(step.index, get_tokens(labels), features)


def _rank_layout(graph: StepGraph, labels: Ints) -> tuple[bool, int, int]:
    """Sort key for the operand whose layout the result takes: known tokens, then more features, then the older."""
    feature_count = int(np.ptp(get_features(labels)))
    return not label_fields.has_known_tokens(labels), -feature_count, graph.get_steps(labels)[0].index


def _diagnose_token_mismatch(graph: StepGraph, node: Node, left_tokens: Ints, right_tokens: Ints) -> Defect | None:
    """Return a bug if the operands hold the same tokens in different orders, and only views can have caused that."""
    if not np.array_equal(np.sort(left_tokens, axis=None), np.sort(right_tokens, axis=None)):
        return None
    chains = [get_view_chain(operand) for operand in graph.get_activation_inputs(node)]
    if any(chain[0].op in ("roll", "flip", "cat", "index", "index_select", "gather") for chain in chains):
        return None
    latest_chain = max(chains, key=lambda chain: chain[0].index)
    return Defect(TRANSPOSE_BUG, find_reshape(latest_chain, latest_chain[-1]), "update")


def _find_low_rank_base(terms: list[Step]) -> Step | None:
    """If `terms` are W x and B A x, as in LoRA, return the projection by W."""
    if len(terms) != 2:
        return None
    for base, adapter in (terms, terms[::-1]):
        chain = adapter.get_chain({Kind.SCALE, Kind.PROJECTION})
        projections = [step for step in chain if step.kind is Kind.PROJECTION]
        if base.kind is Kind.PROJECTION and len(projections) >= 2 and projections[1].inputs == base.inputs:
            return base
    return None
