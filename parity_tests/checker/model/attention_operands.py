"""Extracts an attention's queries, keys, values and output from the recording, in the oracle's (B, H, T, K) layout."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from parity_tests.checker.known_bugs import SPLIT_BY_RESHAPE
from parity_tests.checker.model import labels as label_fields
from parity_tests.checker.model.labels import get_channels, get_positions, get_rows, get_tokens, is_constant_along
from parity_tests.checker.model.steps import Defect, StepGraph
from parity_tests.checker.model.subgraphs import find_reshape, is_contraction, is_data_movement_op, move_labels
from parity_tests.checker.recorder import MATMUL_OPS, Node
from parity_tests.checker.replay import replay_node, replay_nodes
from reference.primitives import Floats, Ints


class LayoutError(Exception):
    """The operands are not one vector for each row, head and position."""

    def __init__(self, defect: Defect) -> None:
        self.defect = defect


class Heads(NamedTuple):
    """Queries, keys or values. NaN, which some models leave at padding, is replaced by 0."""

    labels_BHTK: Ints
    values_BHTK: Floats


class AttentionOperands(NamedTuple):
    """`output_indices_BHTK` holds the flat index of each element in the output node.

    `compute_weights(factor)` replays the model's attention with its queries multiplied by `factor`, and returns the
    attention weights as (B, H, T, S). It raises if an operator cannot be replayed.
    """

    queries: Heads
    keys: Heads
    values: Heads
    output_indices_BHTK: Ints
    compute_weights: Callable[[float], Floats]
    nodes: list[Node]  # from the product of the queries and keys to the output


class _Vectors(NamedTuple):
    """The labels and values of an operand, with one vector of a head's width on the last axis."""

    labels: Ints
    values: Floats


class _Matrices(NamedTuple):
    """A tensor of a batched matmul. `orient` gives an array of its shape as (matrix, vector, element)."""

    node: Node
    is_transposed: bool = False

    def orient(self, array: np.ndarray) -> np.ndarray:
        matrices = array.reshape(-1, *array.shape[-2:])
        return matrices.mT if self.is_transposed else matrices

    def get_vectors(self, graph: StepGraph) -> _Vectors:
        return _Vectors(self.orient(graph.get_labels(self.node)), self.orient(np.nan_to_num(self.node.value)))


class _UnfusedLayout(NamedTuple):
    """The roles of the tensors in two matmuls. Query vector i has the weights in vector `weight_rows_Q[i]`."""

    queries: _Matrices
    keys: _Matrices
    weights: _Matrices
    values: _Matrices
    weight_rows_Q: Ints


def is_activation_matmul(graph: StepGraph, node: Node) -> bool:
    return node.op in MATMUL_OPS and all(operand in graph.activations for operand in node.inputs[-2:])


def find_score_matmul(graph: StepGraph, node: Node) -> tuple[Node, Node] | None:
    """If `node` multiplies attention weights by values, return the weights and the product of queries and keys."""
    for operand in node.inputs[-2:]:
        ancestors = operand.get_ancestors(stop=lambda ancestor: is_contraction(ancestor) or ancestor in graph.labels)
        products = [ancestor for ancestor in ancestors if is_activation_matmul(graph, ancestor)]
        if len(products) == 1 and products[0] not in graph.labels:
            return operand, products[0]
    return None


def extract_unfused_operands(graph: StepGraph, output: Node, weights: Node, products: Node) -> AttentionOperands:
    """Return the operands of an attention that is two matmuls, `products` and `output`, with `weights` between them."""
    nodes = weights.get_ancestors(after=products.index - 1)
    layout = _find_unfused_layout(output, products, nodes)
    all_queries = layout.queries.get_vectors(graph)
    all_keys = layout.keys.get_vectors(graph)
    all_values = layout.values.get_vectors(graph)
    key_columns_S = np.flatnonzero(all_keys.labels.any(axis=(0, 2)))  # a static cache has unused columns
    output_indices_NMK = _Matrices(output, layout.weights.is_transposed).orient(_enumerate_elements(output))
    try:
        query_rows_BHT = _sort_vectors(all_queries.labels)
        weight_rows_BHT = layout.weight_rows_Q[query_rows_BHT]
        queries = _select_vectors(all_queries, query_rows_BHT)
        keys = _select_matrices(all_keys, query_rows_BHT // all_queries.labels.shape[1], key_columns_S)
        values = _select_matrices(all_values, weight_rows_BHT // output_indices_NMK.shape[1], key_columns_S)
        _validate_heads(queries, keys, values)
    except ValueError:
        operand_nodes = [layout.queries.node, layout.keys.node, layout.values.node]
        defect = _diagnose_layout(products, operand_nodes, [all_queries.labels, all_keys.labels, all_values.labels])
        raise LayoutError(defect) from None

    def compute_weights(factor: float) -> Floats:
        overrides = {layout.queries.node: layout.queries.node.tensor.double() * factor}
        weights_NMS = layout.weights.orient(replay_nodes(nodes, overrides)[weights].numpy(force=True))
        return _flatten_vectors(weights_NMS)[weight_rows_BHT][..., key_columns_S]

    output_indices_BHTK = _flatten_vectors(output_indices_NMK)[weight_rows_BHT]
    return AttentionOperands(queries, keys, values, output_indices_BHTK, compute_weights, [*nodes, output])


def _find_unfused_layout(output: Node, products: Node, nodes: list[Node]) -> _UnfusedLayout:
    """`nodes` lead from `products` to the weights. The keys are on the axis that `output` contracts."""
    if nodes[-1] is output.inputs[-2]:
        weights = _Matrices(output.inputs[-2])
        values = _Matrices(output.inputs[-1])
    else:
        weights = _Matrices(output.inputs[-1], is_transposed=True)
        values = _Matrices(output.inputs[-2], is_transposed=True)
    weight_indices_QS = _flatten_vectors(weights.orient(_track_elements(products, nodes)))
    left = _Matrices(products.inputs[-2])
    right = _Matrices(products.inputs[-1], is_transposed=True)
    for queries, keys in ((left, right), (right, left)):
        oriented_products = _Matrices(products, is_transposed=queries is right)
        product_indices_QS = _flatten_vectors(oriented_products.orient(_enumerate_elements(products)))
        if product_indices_QS.shape != weight_indices_QS.shape:
            continue
        ranks_Q = np.argsort(np.argsort(product_indices_QS[:, 0]))
        weight_rows_Q = np.argsort(weight_indices_QS[:, 0])[ranks_Q]
        if np.array_equal(weight_indices_QS[weight_rows_Q], product_indices_QS):
            return _UnfusedLayout(queries, keys, weights, values, weight_rows_Q)
    raise _build_weight_count_error(products)


def extract_fused_operands(graph: StepGraph, output: Node) -> AttentionOperands | None:
    """Return the operands of an opaque kernel if its inputs may be queries, keys and values, in that order."""
    nodes = graph.get_activation_inputs(output)
    if len(nodes) != 3 or nodes[0].tensor.shape[:-1] != output.tensor.shape[:-1]:
        return None
    query_node, key_node, value_node = nodes
    try:
        query_rows_BHT = _sort_vectors(graph.get_labels(query_node))
        queries = _select_shared_heads(graph, query_node, query_rows_BHT.shape[1])
        keys = _select_shared_heads(graph, key_node, query_rows_BHT.shape[1])
        values = _select_shared_heads(graph, value_node, query_rows_BHT.shape[1])
        _validate_heads(queries, keys, values)
    except ValueError:
        return None
    value_width = value_node.tensor.shape[-1]
    output_indices_BHTK = _enumerate_elements(output).reshape(-1, value_width)[query_rows_BHT]

    def compute_weights(factor: float) -> Floats:
        """Read the weights from the outputs for one-hot values, `value_width` keys at a time."""
        key_count = keys.labels_BHTK.shape[2]
        positions = get_positions(graph.get_labels(value_node))
        blocks = []
        for start in range(0, key_count, value_width):
            one_hot_values = torch.tensor(positions == start + np.arange(value_width)).to(value_node.tensor)
            overrides = {query_node: query_node.tensor.detach() * factor, value_node: one_hot_values}
            outputs = replay_node(output, overrides, upcast=False)
            outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
            blocks.append(outputs.numpy(force=True).ravel()[output_indices_BHTK])
        return np.concatenate(blocks, axis=-1)[..., :key_count]

    return AttentionOperands(queries, keys, values, output_indices_BHTK, compute_weights, [output])


def _enumerate_elements(node: Node) -> Ints:
    """Return the flat index of each element of `node`."""
    return np.arange(node.tensor.numel()).reshape(tuple(node.tensor.shape))


def _track_elements(products: Node, nodes: list[Node]) -> Ints:
    """Return, for each element of the last of `nodes`, the flat index in `products` that it was computed from."""
    indices = {products: _enumerate_elements(products) + 1}  # 0 marks a constant
    for node in nodes:
        tracked_inputs = {operand: indices[operand] for operand in node.inputs if operand in indices}
        if not tracked_inputs or not node.tensor.is_floating_point():
            continue
        if is_data_movement_op(node):
            indices[node] = move_labels(node, tracked_inputs)
            continue
        for operand, operand_indices in tracked_inputs.items():
            if operand.tensor.shape == node.tensor.shape:
                indices.setdefault(node, operand_indices)
    if nodes[-1] not in indices or nodes[-1].tensor.numel() != products.tensor.numel():
        raise _build_weight_count_error(products)
    return indices[nodes[-1]] - 1


def _sort_vectors(labels: Ints) -> Ints:
    """Return the indices, as (B, H, T), of the non-constant vectors on the last axis of `labels`."""
    first_labels = labels[..., 0].ravel()
    indices = np.flatnonzero(first_labels)
    first_labels = first_labels[indices]
    if not label_fields.has_known_tokens(first_labels):
        raise ValueError("the tokens are unknown")
    indices = indices[np.argsort(get_tokens(first_labels), kind="stable")]
    row_count = get_rows(first_labels).max() + 1
    length = get_positions(first_labels).max() + 1
    return indices.reshape(row_count, length, -1).swapaxes(1, 2)


def _flatten_vectors(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, array.shape[-1])


def _select_vectors(vectors: _Vectors, indices_BHT: Ints) -> Heads:
    return Heads(_flatten_vectors(vectors.labels)[indices_BHT], _flatten_vectors(vectors.values)[indices_BHT])


def _select_shared_heads(graph: StepGraph, node: Node, head_count: int) -> Heads:
    """Return the heads in `node`, each repeated as grouped-query attention does, so that there are `head_count`."""
    vectors = _Matrices(node).get_vectors(graph)
    indices_BGT = _sort_vectors(vectors.labels)
    return _select_vectors(vectors, indices_BGT.repeat(head_count // indices_BGT.shape[1], axis=1))


def _select_matrices(matrices: _Vectors, indices_BHT: Ints, columns_S: Ints) -> Heads:
    if not is_constant_along(indices_BHT, 2):
        raise ValueError("the queries of one head meet different keys or values")
    indices_BH = indices_BHT[..., 0]
    return Heads(matrices.labels[indices_BH][:, :, columns_S], matrices.values[indices_BH][:, :, columns_S])


def _validate_heads(queries: Heads, keys: Heads, values: Heads) -> None:
    """Raise ValueError unless index (b, h, t) holds the token at row b and position t, and head h's own features."""
    for heads in (queries, keys, values):
        labels_BHTK = heads.labels_BHTK
        if not label_fields.has_known_tokens(labels_BHTK) or labels_BHTK.shape[:2] != queries.labels_BHTK.shape[:2]:
            raise ValueError("the tokens are unknown, or the head counts differ")
        row_count, _, length, _ = labels_BHTK.shape
        expected_BT = label_fields.build_tokens(label_fields.get_side(labels_BHTK), row_count, length)
        if (get_tokens(labels_BHTK) != expected_BT[:, None, :, None]).any():
            raise ValueError("the tokens are out of order")
        if not is_constant_along(get_channels(labels_BHTK), (0, 2)):
            raise ValueError("a head's features differ between tokens")


def _diagnose_layout(products: Node, nodes: list[Node], all_labels: list[Ints]) -> Defect:
    """Return the defect of queries, keys and values, each as (matrix, vector, element), that are not split by head."""
    unexplained = Defect("the products of each head's queries and keys", products, "products", is_unexplained=True)
    if not all(map(label_fields.has_known_tokens, all_labels)):
        return unexplained
    query_labels, key_labels, _ = all_labels
    if is_constant_along(get_positions(key_labels), (1, 2)) and not is_constant_along(get_rows(key_labels), 1):
        return Defect("attention across the batch, not the sequence: see batch_first", products, "products")
    has_full_length = all(labels.shape[1] == get_positions(labels).max() + 1 for labels in all_labels)
    if not has_full_length or not is_constant_along(get_tokens(query_labels), 2):
        return unexplained  # attention in blocks, for example
    if not is_constant_along(get_tokens(key_labels), 2):
        return Defect("attention with the keys transposed by a reshape", products, "products")
    for node, labels in zip(nodes, all_labels, strict=True):
        has_query_rows = (get_rows(labels[..., 0]) == get_rows(query_labels[:, :1, 0])).all()
        is_in_order = has_query_rows and (np.diff(get_positions(labels), axis=1) == 1).all()
        if not is_in_order and len(np.unique(labels)) < labels.size:
            description = "grouped-query attention that repeats the keys or the values along the wrong axis"
            return Defect(description, products, "key_heads", products.location.caller)
        if not is_constant_along(get_channels(labels), 1) or not is_constant_along(get_rows(labels), 1):
            reshape = find_reshape(node.get_ancestors(stop=is_contraction), products)
            return Defect(f"attention {SPLIT_BY_RESHAPE}", reshape, "query_heads")
    return unexplained


def _build_weight_count_error(products: Node) -> LayoutError:
    expected = "one attention weight for each product of a query and a key"
    return LayoutError(Defect(expected, products, "weights", is_unexplained=True))
