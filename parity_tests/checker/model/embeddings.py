"""Finds the first activations: token embedding lookups, and sources of float features."""

from typing import NamedTuple

import numpy as np

from parity_tests.checker.inputs import Batch
from parity_tests.checker.model.labels import build_tokens
from parity_tests.checker.model.steps import Defect, Kind
from parity_tests.checker.model.subgraphs import get_view_chain, is_contraction
from parity_tests.checker.recorder import Node
from reference.primitives import Bools, Ints

TRUNCATION_BUG = "a model that silently truncates a long input"


class Origin(NamedTuple):
    """A node with no activation among its inputs. `tokens` and `features` broadcast to its shape."""

    kind: Kind
    side: str
    tokens: Ints
    features: Ints
    defect: Defect | None = None


def is_lookup(node: Node) -> bool:
    """Return whether `node` selects rows of a constant matrix by indices that depend on one input."""
    if node.op not in ("embedding", "index", "index_select") or len(node.inputs) != 2:
        return False
    table, indices = node.inputs
    is_table = table.tensor.ndim == 2 and table.tensor.is_floating_point() and not table.input_names
    return is_table and len(indices.input_names) == 1 and node.tensor.shape[-1] == table.tensor.shape[1]


def find_origins(
    nodes: list[Node], batch: Batch, non_padding_masks: dict[str, Bools], is_channels_first: bool
) -> dict[Node, Origin]:
    """Return the origins among `nodes`. `is_channels_first` is the layout of a source of float features."""
    origins = {}
    for node in nodes:
        if node.op == "input" and node.tensor.is_floating_point():
            origins[node] = _build_feature_origin(node, "source", is_channels_first=is_channels_first)
        elif is_lookup(node) and (side := min(node.input_names)) in non_padding_masks:
            origin = _match_token_lookup(node, side, batch[side], non_padding_masks[side])
            if origin:
                origins[node] = origin
    for side in batch.keys() - {origin.side for origin in origins.values()}:
        origins |= _find_computed_features(nodes, side, batch[side].shape)
    return origins


def _match_token_lookup(node: Node, side: str, ids_BT: Ints, non_padding_BT: Bools) -> Origin | None:
    """Return an origin if the indices of the lookup `node` are `ids_BT`. Otherwise they are positions or segments."""
    indices = node.inputs[1].value
    features = np.arange(node.tensor.shape[-1])
    tokens_BT = build_tokens(side, *ids_BT.shape)
    if indices.size == ids_BT.size:
        # A model may replace the first token, or shift the ids right to insert one.
        is_compared_BT = non_padding_BT & np.roll(non_padding_BT, 1, axis=1)
        is_compared_BT[:, 0] = False
        for expected_BT in (ids_BT, np.roll(ids_BT, 1, axis=1)):
            for axes in ((0, 1), (1, 0)):
                is_equal = indices.ravel() == expected_BT.transpose(axes).ravel()
                if is_equal[is_compared_BT.transpose(axes).ravel()].all():
                    tokens = tokens_BT.transpose(axes).reshape(*indices.shape, 1)
                    return Origin(Kind.EMBEDDING, side, tokens, features)
    elif indices.ndim == 2 and 2 < indices.shape[1] < ids_BT.shape[1]:
        length = indices.shape[1]
        if np.array_equal(indices, ids_BT[:, :length]) or np.array_equal(indices, ids_BT[:, -length:]):
            defect = Defect(TRUNCATION_BUG, node, "rows")
            return Origin(Kind.EMBEDDING, side, tokens_BT[:, :length, None], features, defect)
    return None


def _find_computed_features(nodes: list[Node], side: str, shape: tuple[int, ...]) -> dict[Node, Origin]:
    """Return the input of the first projection of `side`, for a `call` that computes float features from the ids."""
    for node in nodes:
        if not is_contraction(node) or node.input_names != {side}:
            continue
        operand = next(input_node for input_node in node.inputs if input_node.input_names)
        for view in get_view_chain(operand):
            if view.tensor.is_floating_point() and view.tensor.shape[:-1] == shape:
                return {view: _build_feature_origin(view, side, is_channels_first=False)}
        break
    return {}


def _build_feature_origin(node: Node, side: str, is_channels_first: bool) -> Origin:
    if is_channels_first:
        row_count, width, length = node.tensor.shape
        return Origin(Kind.FEATURES, side, build_tokens(side, row_count, length)[:, None], np.arange(width)[:, None])
    row_count, length, width = node.tensor.shape
    return Origin(Kind.FEATURES, side, build_tokens(side, row_count, length)[..., None], np.arange(width))
