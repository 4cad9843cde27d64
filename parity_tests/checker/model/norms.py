"""Traces LayerNorm and RMSNorm, at any position, and their known bugs."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from parity_tests.checker.known_bugs import NormVariant, iterate_norm_variants
from parity_tests.checker.model import labels as label_fields
from parity_tests.checker.model.labels import is_constant_along, is_per_feature
from parity_tests.checker.model.steps import Defect, Kind, StepGraph, find_node
from parity_tests.checker.model.subgraphs import Subgraph
from parity_tests.checker.recorder import Node
from parity_tests.checker.tolerance import MIN_STEP_TOLERANCE
from reference.primitives import Floats, Ints
from torch_impl.parity.compare import FLOAT64_TOLERANCE

_FUSED_OPS = {"native_layer_norm", "fused_rms_norm"}
_VARIANCE_OPS = {"var", "std", "var_mean", "std_mean"}
_REDUCTION_OPS = {"mean", "sum", "linalg_vector_norm", *_VARIANCE_OPS, *_FUSED_OPS}
_ARITHMETIC_OPS = {"add", "sub", "mul", "div", "pow", "sqrt", "rsqrt", "reciprocal", "clamp", "clamp_min"}


class NormDetails(NamedTuple):
    epsilon: str
    has_bias: bool


class _Affine(NamedTuple):
    """The gain and the bias, which broadcast to the norm's input. `weight` is the node of the gain."""

    gain: Floats
    bias: Floats
    weight: Node | None


def trace_norm(graph: StepGraph, subgraph: Subgraph) -> Ints | None:
    """Return the labels of the output of `subgraph` if it is a norm, and otherwise None."""
    if not _may_be_norm(subgraph):
        return None
    # Float64 gives ten digits, which are enough to measure an ε of 1e-12.
    tolerance = FLOAT64_TOLERANCE if graph.tolerance <= MIN_STEP_TOLERANCE else graph.tolerance
    inputs, outputs = subgraph.get_values()
    shape = (-1, *inputs.shape[-2:])
    mask_BT = np.isfinite(inputs).all(axis=-1).reshape(shape[:2])  # some models leave NaN at padding
    affines = list(_iterate_affine_parameters(graph, subgraph))
    for candidate in iterate_norm_variants():
        for affine in affines:
            variant = candidate.fit_epsilon(
                inputs.reshape(shape),
                outputs.reshape(shape),
                gain=np.broadcast_to(affine.gain, inputs.shape).reshape(shape),
                bias=np.broadcast_to(affine.bias, inputs.shape).reshape(shape),
                mask_BT=mask_BT,
                tolerance=tolerance,
            )
            if variant:
                return _add_norm_step(graph, subgraph, variant, affine)
    return None


def _may_be_norm(subgraph: Subgraph) -> bool:
    """Return whether `subgraph` starts with a reduction of its input, and has only operators that norms use."""
    computed_nodes = [node for node in subgraph.nodes if not node.is_view]
    if not all(node.op in _REDUCTION_OPS | _ARITHMETIC_OPS or node.is_opaque for node in computed_nodes):
        return False
    if not any(node.op in _REDUCTION_OPS or node.is_opaque for node in computed_nodes):
        return False
    first_node = computed_nodes[0]
    is_square = first_node.op == "pow" or (
        first_node.op == "mul" and len(set(first_node.inputs)) < len(first_node.args)
    )
    return first_node.op in _REDUCTION_OPS or first_node.is_opaque or (is_square and first_node.scalars in ([], [2]))


def _iterate_affine_parameters(graph: StepGraph, subgraph: Subgraph) -> Iterator[_Affine]:
    """Yield the gains and biases that the constants in `subgraph` may represent."""
    shape = tuple(subgraph.source.tensor.shape)
    gain: Floats = np.ones(1)
    bias: Floats = np.zeros(1)
    weight = None
    for node in subgraph.nodes:
        if node.is_view or node.tensor.numel() != math.prod(shape):
            continue
        constants = [constant for constant in graph.get_constant_inputs([node]) if constant.tensor.is_floating_point()]
        values = [value for constant in constants if (value := _broadcast_constant(constant, node, shape)) is not None]
        if node.op in _FUSED_OPS or node.is_opaque:
            gain = values[0] if values else gain
            bias = values[1] if len(values) > 1 else bias
            weight = constants[0] if constants else None
            continue
        operands = [*values, *map(np.atleast_1d, node.scalars)]
        if operands and node.op in ("mul", "div"):
            factor = operands[0] if node.op == "mul" else 1 / operands[0]
            gain = gain * factor
            bias = bias * factor
            weight = constants[0] if constants and constants[0].tensor.numel() > 1 else weight
        elif operands and node.op == "add":
            bias = bias + operands[0]
    yield _Affine(gain, bias, weight)
    if subgraph.has_op({"linalg_vector_norm", "sum"}):  # division by the L2 norm, not by the root mean square
        yield _Affine(gain / math.sqrt(shape[-1]), bias, weight)
    if any(node.is_opaque for node in subgraph.nodes):  # a kernel may store its gain as an offset from 1
        yield _Affine(gain + 1, bias, weight)


def _broadcast_constant(constant: Node, user: Node, shape: tuple[int, ...]) -> Floats | None:
    """Return the value of `constant`, an operand of `user`, in a form that broadcasts to `shape`, or None."""
    try:
        broadcast_value = np.broadcast_to(constant.value, tuple(user.tensor.shape))
    except ValueError:
        return None
    return constant.value if broadcast_value.shape == shape else broadcast_value.reshape(shape)


def _add_norm_step(graph: StepGraph, subgraph: Subgraph, variant: NormVariant, affine: _Affine) -> Ints | None:
    labels = graph.get_labels(subgraph.source)
    if not (is_per_feature(labels, affine.gain) and is_per_feature(labels, affine.bias)):
        return None
    axes = _get_normalized_axes(labels.reshape(-1, *labels.shape[-2:]), variant.axes)
    if axes is None:
        return None
    variant = variant._replace(axes=axes)
    epsilons = [scalar for node in subgraph.nodes for scalar in node.scalars if 0 < scalar < 0.02]
    if graph.tolerance > MIN_STEP_TOLERANCE and epsilons:  # rounding errors are too large to measure ε
        variant = variant._replace(epsilon=min(epsilons))
    epsilon = f"ε = {variant.format_epsilon()}" if variant.epsilon else "ε < 1e-14"
    has_epsilon = bool(variant.epsilon or epsilons) or any(node.is_opaque for node in subgraph.nodes)
    labels = graph.add_elementwise_step(
        Kind.NORM,
        next((node for node in subgraph.nodes if affine.weight in node.inputs), subgraph.output),
        labels,
        key=(variant, affine.gain.tobytes(), affine.bias.tobytes()),
        name="LayerNorm" if variant.is_centered else "RMSNorm",
        weight=affine.weight,
        details=NormDetails(epsilon, has_bias=bool(affine.bias.any())),
        defects=_list_defects(subgraph, variant, has_epsilon=has_epsilon),
    )
    return labels.reshape(subgraph.output.tensor.shape)


def _get_normalized_axes(labels: Ints, tensor_axes: tuple[int, ...]) -> tuple[int, ...] | None:
    """Convert `tensor_axes` from the model's own layout to axes of (batch, length, width)."""
    if is_constant_along(label_fields.get_tokens(labels), tensor_axes):
        return (2,)
    fields = [label_fields.get_rows(labels), label_fields.get_positions(labels), label_fields.get_features(labels)]
    axes = tuple(axis for axis, values in enumerate(fields) if not is_constant_along(values, tensor_axes))
    return axes if any(variant.axes == axes for variant in iterate_norm_variants()) else None


def _list_defects(subgraph: Subgraph, variant: NormVariant, has_epsilon: bool) -> list[Defect]:
    if has_epsilon and not variant.describe_bug():
        return []
    description = f"{'layer_norm' if variant.is_centered else 'rms_norm'} {variant.describe_bug() or 'without ε'}"
    choice = ""
    if variant.axes == (2,) and math.prod(variant.exponents) == 0.5:
        description += " (slight: the model will still train)"
        choice = "std" if variant.describe_bug() else "no_epsilon"
    ops = _VARIANCE_OPS if variant.ddof or variant.axes != (2,) else {"sqrt", "rsqrt", "div"}
    return [Defect(description, find_node(subgraph.nodes, ops, subgraph.output), "normed", choice=choice)]
