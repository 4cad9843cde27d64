"""Finds the operation at which a recorded forward pass stops agreeing with another."""

from collections.abc import Callable, Collection

from parity_tests.checker.recorder import Node


def find_unmatched_nodes(output: Node, activations: Collection[Node], is_matched: Callable[[Node], bool]) -> list[Node]:
    """Return the operations, in execution order, on the paths of unmatched `activations` that end at `output`.

    The search runs backward and stops at each matched tensor. So an intermediate that only one implementation has, such
    as a fused projection, is not returned if the results that are computed from it agree again.
    """
    unmatched_nodes = [output]
    visited = {output}
    pending = list(output.inputs)
    while pending:
        node = pending.pop()
        if node in visited or node.op == "input":
            continue
        visited.add(node)
        if node not in activations:
            pending.extend(node.inputs)  # indices, such as a router's, can be computed from activations
        elif not is_matched(node):
            unmatched_nodes.append(node)
            pending.extend(node.inputs)
    unmatched_nodes.sort(key=lambda node: node.index)
    return [node for node in unmatched_nodes if not node.is_view] or unmatched_nodes
