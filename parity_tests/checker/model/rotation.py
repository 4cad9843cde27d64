"""Traces rotary position embedding: infers which features are paired, and the angle of every pair."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from parity_tests.checker.model import labels as label_fields
from parity_tests.checker.model.steps import Defect, Kind, StepGraph
from parity_tests.checker.model.subgraphs import Subgraph, get_storage_epsilon, is_data_movement_op, is_trainable
from parity_tests.checker.replay import replay_nodes
from parity_tests.checker.tolerance import is_close
from reference.primitives import Floats, Ints

_ROTATION_OPS = {"mul", "add", "sub", "neg", "addcmul", "view_as_real", "view_as_complex"}


class RotationDetails(NamedTuple):
    """The two features of a pair have opposite angles. A feature that is not rotated is its own partner."""

    angles_BTF: Floats
    partners_F: Ints
    tolerance: float  # of the sines and cosines


class _Pairing(NamedTuple):
    """In each run of `width` features, `first[p]` is paired with `second[p]`."""

    width: int
    first: Ints
    second: Ints

    def to_complex(self, values: Floats) -> np.ndarray:
        runs_NW = values.reshape(-1, self.width)
        return runs_NW[:, self.first] + 1j * runs_NW[:, self.second]


def trace_rotation(graph: StepGraph, subgraph: Subgraph) -> Ints | None:
    """Return the labels of the output of `subgraph` if it rotates pairs of features, or has a known bug in doing so."""
    if not _may_be_rotation(graph, subgraph):
        return None
    inputs, outputs = np.nan_to_num(subgraph.get_values())
    tolerance = max(graph.tolerance, 2 * get_storage_epsilon(graph.get_constant_inputs(subgraph.nodes)))
    layouts = list(_iterate_layouts(inputs, outputs))
    for input_pairing, output_pairing in layouts:
        input_norms = np.abs(input_pairing.to_complex(inputs))
        output_norms = np.abs(output_pairing.to_complex(outputs))
        magnitude = output_norms.sum() / input_norms.sum()  # YaRN scales the sines and cosines
        if is_close(output_norms, magnitude * input_norms, tolerance):
            return _add_rotation_step(graph, subgraph, (input_pairing, output_pairing), tolerance)
    for input_pairing, output_pairing in layouts:
        if input_pairing is output_pairing and (bug := _diagnose_pairing(subgraph, input_pairing, tolerance)):
            defect = Defect(f"rotary embedding {bug}", subgraph.get_last_computed_node(), "placed_queries")
            labels = graph.get_labels(subgraph.source)
            labels = graph.add_elementwise_step(Kind.ROTATION, defect.node, labels, defects=[defect])
            return labels.reshape(subgraph.output.tensor.shape)
    return None


def _may_be_rotation(graph: StepGraph, subgraph: Subgraph) -> bool:
    computed_nodes = [node for node in subgraph.nodes if not is_data_movement_op(node)]
    if not computed_nodes or not all(node.op in _ROTATION_OPS or node.is_opaque for node in computed_nodes):
        return False
    if any(node.is_opaque for node in computed_nodes):
        return len(computed_nodes) == 1
    for node in computed_nodes:  # a scale or a bias next to the rotation is a separate step
        constants = graph.get_constant_inputs([node])
        if node.op in ("add", "sub") and len(graph.get_activation_inputs(node)) < 2:
            return False
        if node.op == "mul" and (any(map(is_trainable, constants)) or not (constants or node.scalars == [-1])):
            return False
    return subgraph.has_op({"add", "sub", "addcmul", "view_as_real"}) and subgraph.has_op({"mul", "addcmul"})


def _iterate_layouts(inputs: Floats, outputs: Floats) -> Iterator[tuple[_Pairing, _Pairing]]:
    """Yield the candidate pairings of the input and of the output, which may reorder the features."""
    last_size = inputs.shape[-1]
    divisors = [size for size in range(last_size, 1, -1) if last_size % size == 0]
    for width in dict.fromkeys([last_size, math.prod(inputs.shape[-2:]), *divisors]):
        changed_features = np.flatnonzero((inputs != outputs).reshape(-1, width).any(axis=0))
        spans = [(int(changed_features[0]), int(changed_features[-1]) + 1)] if changed_features.size else []
        for start, stop in dict.fromkeys([*spans, (0, width)]):
            if (stop - start) % 2:
                continue
            features = np.arange(start, stop)
            halves = _Pairing(width, *np.split(features, 2))
            interleaved = _Pairing(width, features[::2], features[1::2])
            yield from [(halves, halves), (interleaved, interleaved), (interleaved, halves), (halves, interleaved)]


def _add_rotation_step(
    graph: StepGraph, subgraph: Subgraph, pairings: tuple[_Pairing, _Pairing], tolerance: float
) -> Ints | None:
    input_pairing, output_pairing = pairings
    input_labels_NW = graph.get_labels(subgraph.source).reshape(-1, input_pairing.width)
    if not label_fields.has_known_tokens(input_labels_NW):
        return None
    channels = np.unique(label_fields.get_channels(input_labels_NW))
    if len(np.unique(label_fields.get_features(channels))) < len(channels):
        return None  # the angles are stored by feature, so the steps in the input must have different features
    first_labels = input_labels_NW[:, input_pairing.first]
    second_labels = input_labels_NW[:, input_pairing.second]
    if (label_fields.get_tokens(first_labels) != label_fields.get_tokens(second_labels)).any():
        return None
    inputs, outputs = subgraph.get_values()
    angles_NP = np.angle(output_pairing.to_complex(outputs) / input_pairing.to_complex(inputs))
    angles_NW = np.zeros(input_labels_NW.shape)
    angles_NW[:, input_pairing.first] = angles_NP
    angles_NW[:, input_pairing.second] = -angles_NP
    angles_BTF = label_fields.scatter_by_label(input_labels_NW, angles_NW)
    partners_F = np.arange(angles_BTF.shape[-1])
    partners_F[label_fields.get_features(first_labels)] = label_fields.get_features(second_labels)
    partners_F[label_fields.get_features(second_labels)] = label_fields.get_features(first_labels)
    labels_NW = input_labels_NW.copy()
    labels_NW[:, output_pairing.first] = first_labels
    labels_NW[:, output_pairing.second] = second_labels
    details = RotationDetails(angles_BTF, partners_F, tolerance)
    labels_NW = graph.add_elementwise_step(Kind.ROTATION, subgraph.get_last_computed_node(), labels_NW, details=details)
    return labels_NW.reshape(subgraph.output.tensor.shape)


def _diagnose_pairing(subgraph: Subgraph, pairing: _Pairing, tolerance: float) -> str | None:
    """If `subgraph` multiplies each pair by a 2×2 matrix that is not a rotation, return the description of that bug."""
    try:
        first_column = _apply_to_unit_vectors(subgraph, pairing, pairing.first)
        second_column = _apply_to_unit_vectors(subgraph, pairing, pairing.second)
    except (NotImplementedError, RuntimeError):  # an opaque kernel that cannot be replayed in float64
        return None
    inputs = pairing.to_complex(np.nan_to_num(subgraph.source.value))
    outputs = pairing.to_complex(np.nan_to_num(subgraph.output.value))
    if not is_close(outputs, first_column * inputs.real + second_column * inputs.imag, tolerance):
        return None
    if is_close(second_column, 1j * first_column, tolerance):  # a rotation whose scale varies, as in xPos
        return None
    if not first_column.imag.any() and any(node.is_opaque for node in subgraph.nodes):  # any elementwise kernel
        return None
    if is_close(second_column, 1j * first_column.conj(), tolerance):
        return "without the minus sign: (x cos + y sin, y cos + x sin) is not a rotation"
    row_norms = np.hypot(first_column.real, second_column.real)
    if is_close(row_norms, np.full_like(row_norms, row_norms.mean()), tolerance):
        return "whose angles and features are in different layouts, one interleaved and the other in halves"
    return "that does not rotate: a pair (x, y) should become (x cos − y sin, x sin + y cos)"


def _apply_to_unit_vectors(subgraph: Subgraph, pairing: _Pairing, features: Ints) -> np.ndarray:
    """Return the output pairs of `subgraph` for an input that is 1 at `features` and 0 elsewhere."""
    source = subgraph.source.tensor
    inputs = torch.zeros(source.shape, dtype=torch.float64, device=source.device)
    inputs.view(-1, pairing.width)[:, features] = 1.0
    outputs = replay_nodes(subgraph.nodes, {subgraph.source: inputs})[subgraph.output]
    return pairing.to_complex(outputs.numpy(force=True))
