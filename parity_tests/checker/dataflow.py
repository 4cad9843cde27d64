"""Queries on a recorded graph: which nodes are activations, projections, embedding lookups and masks."""

from collections.abc import Callable, Collection, Iterable

import numpy as np
from torch import nn

from parity_tests.checker.recorder import MATMUL_OPS, Node

SOFTMAX_OPS = ("softmax", "safe_softmax")
MAX_MASK_VALUE = -9e3  # additive masks use −∞, the dtype's minimum, −1e9 or −1e4
_LOOKUP_OPS = ("embedding", "index", "index_select")


def is_float(node: Node) -> bool:
    return node.tensor.is_floating_point() or node.tensor.is_complex()


def is_parameter(node: Node) -> bool:
    return node.op == "stored" and (isinstance(node.tensor, nn.Parameter) or node.tensor.requires_grad)


def is_mask(node: Node) -> bool:
    """Return whether `node` is a boolean or an additive mask."""
    values = node.value
    return values.dtype == np.bool_ or bool(values.dtype.kind == "f" and (values <= MAX_MASK_VALUE).any())


def is_lookup(node: Node) -> bool:
    """Return whether `node` selects rows of an embedding table."""
    if node.op not in _LOOKUP_OPS or len(node.inputs) != 2:
        return False
    table = get_view_source(node.inputs[0])
    return table.tensor.ndim == 2 and (node.op == "embedding" or is_parameter(table))


def get_view_source(node: Node) -> Node:
    """Return the node of which `node` is a view, a copy or a cast."""
    while node.is_view and node.inputs:
        node = node.inputs[0]
    return node


def find_float_descendants(nodes: Iterable[Node], is_root: Callable[[Node], bool]) -> set[Node]:
    """Return the floating-point `nodes` for which `is_root` is true, and all that are computed from their values."""
    descendants: set[Node] = set()
    for node in nodes:
        if is_float(node) and (is_root(node) or any(input_node in descendants for input_node in node.inputs)):
            descendants.add(node)
    return descendants


def find_activations(nodes: Iterable[Node]) -> set[Node]:
    """Return the nodes that are computed from an embedding or a float input. Masks and RoPE tables are not."""

    def is_root(node: Node) -> bool:
        is_one_hot_embedding = node.op in MATMUL_OPS and bool(node.input_names) and _reads_parameter(node)
        return node.op == "input" or is_lookup(node) or is_one_hot_embedding

    return find_float_descendants(nodes, is_root)


def get_weight_operand(node: Node, activations: Collection[Node]) -> Node | None:
    """Return the weight matrix if `node` is a projection, the product of an activation and a weight, and else None."""
    if node.op not in MATMUL_OPS or node not in activations:
        return None
    for operand in node.inputs[-2:]:
        if operand not in activations and get_view_source(operand).tensor.ndim >= 2 and _reads_parameter(operand):
            return operand
    return None


def _reads_parameter(node: Node) -> bool:
    """Return whether `node` is a view of a parameter, or is computed directly from one."""
    source = get_view_source(node)
    return is_parameter(source) or any(is_parameter(get_view_source(input_node)) for input_node in source.inputs)
