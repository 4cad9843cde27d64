"""Traces the weighted sum at the end of a mixture of experts, by its inputs and outputs."""

from collections.abc import Iterator

import numpy as np

from parity_tests.checker.model import labels as label_fields
from parity_tests.checker.model.labels import get_features, get_tokens
from parity_tests.checker.model.steps import Defect, Kind, Step, StepGraph
from parity_tests.checker.model.subgraphs import is_contraction
from parity_tests.checker.recorder import Node
from parity_tests.checker.tolerance import is_close
from reference.primitives import Floats, Ints, softmax

_SELECTION_OPS = ("topk", "sort", "max", "argmax")
_ACCUMULATION_OPS = ("add", "sum", "bmm", "index_add", "index_put", "scatter_add")


def trace_mixture(graph: StepGraph, node: Node) -> Ints | None:
    """Return the labels of `node` if it is, for each token, the router's weighted sum of its top-k experts."""
    operands = _find_operands(graph, node) if node.op in _ACCUMULATION_OPS else None
    if operands is None:
        return None
    router, experts = operands
    router_labels = graph.get_labels(router)
    if not label_fields.has_known_tokens(router_labels):
        return None
    # The router and the output are assumed to list the tokens in the same order. The comparison below verifies it.
    router_logits_NE = router.value.reshape(-1, router.tensor.shape[-1])
    tokens_N = get_tokens(router_labels).reshape(router_logits_NE.shape)[:, 0]
    width = _get_width(graph, experts[0])
    if node.tensor.numel() != len(tokens_N) * width:
        return None
    expert_outputs_NXD = _gather_expert_outputs(graph, experts, tokens_N)
    is_compared_N = graph.is_non_padding(router_labels).reshape(router_logits_NE.shape)[:, 0]
    expert_outputs_NXD = expert_outputs_NXD[is_compared_N]
    actual_ND = node.value.reshape(-1, width)[is_compared_N]
    weights_NX = (actual_ND[:, None] @ np.linalg.pinv(expert_outputs_NXD))[:, 0]
    if not is_close(actual_ND, (weights_NX[:, None] @ expert_outputs_NXD)[:, 0], graph.tolerance):
        return None
    input_steps = [step for operand in (router, *experts) for step in graph.get_steps(graph.get_labels(operand))]
    step = graph.add_step(Kind.MIXTURE, node, input_steps)
    _verify_routing(step, router_logits_NE[is_compared_N], weights_NX, 10 * graph.tolerance)
    return label_fields.pack_labels(step.index, tokens_N[:, None], np.arange(width)).reshape(node.tensor.shape)


def _find_operands(graph: StepGraph, node: Node) -> tuple[Node, list[Node]] | None:
    """Return the router's logits and the experts' outputs, if `node` is computed from those projections alone."""

    def is_leaf(ancestor: Node) -> bool:
        return (
            ancestor in graph.labels or not ancestor.input_names or (is_contraction(ancestor) and ancestor is not node)
        )

    ancestors = node.get_ancestors(stop=is_leaf)
    selection = next((ancestor for ancestor in ancestors if ancestor.op in _SELECTION_OPS), None)
    if selection is None:
        return None
    leaves = [ancestor for ancestor in ancestors if ancestor in graph.activations and is_leaf(ancestor)]
    routers = [leaf for leaf in leaves if leaf in selection.get_ancestors(stop=is_leaf)]
    experts = [leaf for leaf in leaves if leaf not in routers and leaf.tensor.numel()]
    if len(routers) != 1 or not experts:
        return None
    if any(leaf not in graph.labels for leaf in [*routers, *experts]):
        return None
    steps = [step for leaf in leaves if leaf in graph.labels for step in graph.get_steps(graph.labels[leaf])]
    if not all(step.kind is Kind.PROJECTION for step in steps):
        return None
    if len({_get_width(graph, expert) for expert in experts}) != 1:
        return None
    # A shared expert is added without a routing weight: it is traced as a separate feed-forward network.
    if node.op == "add" and not all(selection in operand.get_ancestors(stop=is_leaf) for operand in node.inputs):
        return None
    return routers[0], [_skip_bias(graph, expert, ancestors) for expert in experts]


def _get_width(graph: StepGraph, projection: Node) -> int:
    return graph.get_steps(graph.labels[projection])[0].details.output_width


def _skip_bias(graph: StepGraph, projection: Node, ancestors: list[Node]) -> Node:
    """Return the node among `ancestors` that adds a bias to `projection`, or else `projection`."""
    for user in projection.users:
        if user in ancestors and user.op == "add" and len(graph.get_activation_inputs(user)) == 1:
            graph.labels[user] = graph.labels[projection]
            return user
    return projection


def _gather_expert_outputs(graph: StepGraph, experts: list[Node], tokens_N: Ints) -> Floats:
    """Return each expert's output for each of `tokens_N`, or zeros where the expert was not run on that token."""
    token_indices = np.zeros(label_fields.UNKNOWN_TOKEN + 1, dtype=np.int64)
    token_indices[tokens_N] = np.arange(len(tokens_N))
    outputs = []
    for expert in experts:
        values_MD = expert.value.reshape(-1, _get_width(graph, expert))
        labels_M = graph.get_labels(expert).reshape(values_MD.shape)[:, 0]
        for first_feature in np.unique(get_features(labels_M)):  # a grouped matmul runs several experts
            is_selected_M = get_features(labels_M) == first_feature
            outputs_ND = np.zeros((len(tokens_N), values_MD.shape[1]))
            outputs_ND[token_indices[get_tokens(labels_M[is_selected_M])]] = values_MD[is_selected_M]
            outputs.append(outputs_ND)
    return np.stack(outputs, axis=1)


def _verify_routing(step: Step, logits_NE: Floats, actual_NX: Floats, tolerance: float) -> None:
    """Name `step`, or add a defect, by whether the mixing weights `actual_NX` are a known function of the logits."""
    is_used_NX = np.abs(actual_NX) > min(tolerance, 1e-3) * np.abs(actual_NX).max()
    top_k = int(is_used_NX.sum(axis=1).max())
    for name, expected_NE in _iterate_routings(logits_NE, top_k):
        expected_NE = expected_NE * actual_NX.sum() / expected_NE.sum()  # any constant scale
        errors_XE = np.abs(actual_NX[:, :, None] - expected_NE[:, None, :]).max(axis=0)
        is_matched_XE = errors_XE <= tolerance * expected_NE.max()
        if is_matched_XE.any(axis=0)[expected_NE.any(axis=0)].all() and is_matched_XE.any(axis=1).all():
            step.name = f"a mixture of {logits_NE.shape[1]} experts (top-{top_k}, {name})"
            return
    expected = "each token's experts to be the router's top k, weighted by a softmax or a sigmoid of its logits"
    step.defects.append(Defect(expected, step.node, "update", is_unexplained=True))


def _iterate_routings(logits_NE: Floats, top_k: int) -> Iterator[tuple[str, Floats]]:
    thresholds_N1 = np.sort(logits_NE, axis=1)[:, -min(top_k, logits_NE.shape[1]), None]
    for name, scores_NE in (("softmax", softmax(logits_NE)), ("sigmoid", 1 / (1 + np.exp(-logits_NE)))):
        weights_NE = np.where(logits_NE >= thresholds_N1, scores_NE, 0.0)
        yield name, weights_NE
        yield f"renormalized {name}", weights_NE / weights_NE.sum(axis=1, keepdims=True)
