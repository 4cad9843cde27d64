"""Traces activation functions, and a softmax outside attention."""

from collections.abc import Callable

import numpy as np
import torch

from parity_tests.checker.model.labels import get_tokens, is_constant_along
from parity_tests.checker.model.steps import Kind, StepGraph
from parity_tests.checker.model.subgraphs import Subgraph
from parity_tests.checker.recorder import Node
from parity_tests.checker.tolerance import is_close
from reference import layers
from reference.primitives import Floats, Ints, softmax

_ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "ReLU": lambda values: np.maximum(values, 0),
    "GELU": lambda values: values * torch.special.ndtr(torch.tensor(values)).numpy(),
    "GELU (tanh form)": layers.gelu,
    "GELU (sigmoid form)": lambda values: layers.silu(1.702 * values) / 1.702,
    "SiLU": layers.silu,
    "squared ReLU": lambda values: np.maximum(values, 0) ** 2,
    "ELU": lambda values: np.where(values > 0, values, np.expm1(values)),
    "Mish": lambda values: values * np.tanh(np.logaddexp(values, 0)),
    "tanh": np.tanh,
    "sigmoid": lambda values: (1 + np.tanh(values / 2)) / 2,
}
_SAMPLE_SIZE = 512  # the values that are compared before all of them are
_SOFTMAX_OPS = {"softmax", "safe_softmax", "log_softmax", "logsumexp", "exp"}


def trace_activation(graph: StepGraph, subgraph: Subgraph) -> Ints | None:
    """Return the labels of the output of `subgraph` if it is a known activation function, and otherwise None."""
    name = _identify_activation(*subgraph.get_values(), graph.tolerance)
    if name is None:
        return None
    labels = graph.get_labels(subgraph.source)
    labels = graph.add_elementwise_step(Kind.ACTIVATION, subgraph.get_first_computed_node(), labels, name=name)
    return labels.reshape(subgraph.output.tensor.shape)


def identify_fused_gate(graph: StepGraph, node: Node) -> tuple[str, Node, Node] | None:
    """Return the activation, the gates and the values, if the opaque `node` computes activation(gates) · values."""
    inputs = graph.get_activation_inputs(node)
    if len(inputs) != 2 or any(input_node.tensor.shape != node.tensor.shape for input_node in inputs):
        return None
    for gates, values in (inputs, inputs[::-1]):
        if name := _identify_activation(gates.value, node.value / values.value, graph.tolerance):
            return name, gates, values
    return None


def _identify_activation(inputs: Floats, outputs: Floats, tolerance: float) -> str | None:
    """Return the name of the function f for which `outputs` is a positive multiple of f(`inputs`)."""
    is_compared = np.isfinite(inputs) & (inputs != 0)
    inputs = inputs[is_compared]
    outputs = outputs[is_compared]
    if not ((inputs < 0).any() and (inputs > 0).any()):
        return None
    functions = dict(_ACTIVATIONS)
    negative_slope = outputs[inputs.argmin()] / inputs.min() / (outputs[inputs.argmax()] / inputs.max())
    if 0 < negative_slope < 0.9:
        functions["leaky ReLU"] = lambda values: np.maximum(values, negative_slope * values)
    for name, function in functions.items():
        expected_sample = function(inputs[:_SAMPLE_SIZE])
        factor = outputs[:_SAMPLE_SIZE] @ expected_sample / (expected_sample @ expected_sample)
        is_sample_close = factor > 0 and is_close(outputs[:_SAMPLE_SIZE], factor * expected_sample, tolerance)
        if is_sample_close and is_close(outputs, factor * function(inputs), tolerance):
            return name
    return None


def trace_softmax(graph: StepGraph, subgraph: Subgraph) -> Ints | None:
    """Return the labels of the output of `subgraph` if it is a softmax or a log-softmax, and otherwise None."""
    if not subgraph.has_op(_SOFTMAX_OPS):
        return None
    inputs, outputs = subgraph.get_values()
    is_logarithmic = bool(np.nanmin(outputs) < 0)
    probabilities = np.nan_to_num(np.exp(outputs) if is_logarithmic else outputs)
    for axis in reversed(range(inputs.ndim)):
        expected = softmax(inputs.swapaxes(axis, -1)).swapaxes(axis, -1)
        if is_close(probabilities, np.nan_to_num(expected), graph.tolerance):
            labels = graph.get_labels(subgraph.source)
            labels = graph.add_elementwise_step(
                Kind.SOFTMAX,
                subgraph.get_first_computed_node(),
                labels,
                name="log-softmax" if is_logarithmic else "softmax",
                details="features" if is_constant_along(get_tokens(labels), axis) else "tokens",
            )
            return labels.reshape(subgraph.output.tensor.shape)
    return None
