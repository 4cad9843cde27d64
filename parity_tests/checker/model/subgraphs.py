"""Classification of recorded operators, and the single-input subgraphs that may be one step."""

from typing import NamedTuple

import numpy as np
import torch

from parity_tests.checker.model.steps import StepGraph
from parity_tests.checker.recorder import MATMUL_OPS, Node
from parity_tests.checker.replay import replay_node
from reference.primitives import Ints

_MOVEMENT_OPS = {
    *("cat", "stack", "repeat", "repeat_interleave", "flip", "roll", "constant_pad_nd", "copy", "unsafe_split"),
    *("index", "index_select", "gather", "index_copy", "index_put", "slice_scatter", "select_scatter"),
}
_MAX_SUBGRAPH_SIZE = 48


class Subgraph(NamedTuple):
    """The activations, in order, that are computed from `source` alone. The last has as many elements as `source`."""

    source: Node
    nodes: list[Node]

    @property
    def output(self) -> Node:
        return self.nodes[-1]

    def has_op(self, ops: set[str]) -> bool:
        return any(node.op in ops for node in self.nodes)

    def get_first_computed_node(self) -> Node:
        return next((node for node in self.nodes if not is_data_movement_op(node)), self.output)

    def get_last_computed_node(self) -> Node:
        return next((node for node in reversed(self.nodes) if not is_data_movement_op(node)), self.output)

    def get_values(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the input and output values, both in the shape of the input."""
        inputs = self.source.value
        outputs = self.output.value.reshape(inputs.shape)
        return inputs, outputs


def is_data_movement_op(node: Node) -> bool:
    """Return whether `node` only rearranges, copies or casts the elements of its inputs."""
    if node.op in ("view_as_real", "view_as_complex") or (node.op == "index_put" and node.args[3:] == (True,)):
        return False
    return node.is_view or node.op in _MOVEMENT_OPS


def is_contraction(node: Node) -> bool:
    return node.op in (*MATMUL_OPS, "convolution") or "grouped_mm" in node.op


def move_labels(node: Node, input_labels: dict[Node, Ints]) -> Ints:
    """Apply the movement operator of `node` to `input_labels`. Elements of other float inputs get the label 0."""
    if node.op in ("to_copy", "clone", "detach"):
        return input_labels[node.inputs[0]]
    values = {}
    for input_node in node.inputs:
        if input_node in input_labels:
            values[input_node] = torch.as_tensor(input_labels[input_node], device=input_node.tensor.device)
        elif input_node.tensor.is_floating_point():
            values[input_node] = torch.zeros_like(input_node.tensor, dtype=torch.int64)
    return replay_node(node, values, upcast=False).numpy(force=True)


def find_subgraphs(graph: StepGraph, output: Node) -> list[Subgraph]:
    """Return the subgraphs that end at `output`, largest first. None contains a matmul or a node that is traced."""
    subgraphs: list[Subgraph] = []
    nodes: list[Node] = []
    frontier = {output}
    while frontier and len(nodes) < _MAX_SUBGRAPH_SIZE:
        node = max(frontier, key=lambda node: node.index)
        if nodes and len(frontier) == 1 and not node.tensor.is_complex():
            is_only_a_view = bool(subgraphs) and all(added.is_view for added in nodes[len(subgraphs[-1].nodes) :])
            if node.tensor.numel() == output.tensor.numel() and not is_only_a_view:
                subgraphs.append(Subgraph(node, nodes[::-1]))
            if any(user in graph.activations and user not in nodes for user in node.users):
                break  # it is also read elsewhere, so it has to be a step's output
        inputs = graph.get_activation_inputs(node)
        if node in graph.labels or is_contraction(node) or not inputs:
            break
        nodes.append(node)
        frontier = (frontier - {node}) | set(inputs)
    return subgraphs[::-1]


def get_view_chain(node: Node) -> list[Node]:
    """Return the consecutive views that end at `node`, in order, preceded by the node that they are views of."""
    chain = [node]
    while chain[-1].is_view and chain[-1].inputs:
        chain.append(chain[-1].inputs[0])
    return chain[::-1]


def find_reshape(nodes: list[Node], default: Node) -> Node:
    """Return the first of `nodes` that changes the size of the last axis by a reshape, or `default`."""
    for node in nodes:
        if node.op in ("view", "unsafe_view") and node.tensor.shape[-1:] != node.inputs[0].tensor.shape[-1:]:
            return node
    return default


def is_trainable(node: Node) -> bool:
    return any(tensor.requires_grad for tensor in node.get_stored_tensors())


def get_storage_epsilon(constants: list[Node]) -> float:
    """Return the machine epsilon of a 16-bit type in which one of `constants` was stored or computed, or else 0."""
    rounding = 0.0
    for node in {ancestor for constant in constants for ancestor in constant.get_ancestors()}:
        if not node.tensor.is_floating_point() or node.tensor.numel() <= 16:
            continue
        sample = node.tensor.detach().flatten()[:4096]
        if node.op != "stored" and torch.finfo(sample.dtype).bits > 16:
            continue
        for dtype in (torch.bfloat16, torch.float16):  # the copy of a table has been upcast, so test its values
            if (sample != sample.round()).any() and (sample == sample.to(dtype)).all():
                rounding = max(rounding, torch.finfo(dtype).eps)
    return rounding
