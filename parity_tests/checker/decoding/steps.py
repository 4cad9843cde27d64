"""Splits a recording of cached decoding into its steps, each of which starts with a lookup of the new tokens."""

from typing import NamedTuple

from torch import Tensor

from parity_tests.checker.dataflow import get_view_source, is_lookup
from parity_tests.checker.recorder import Node


class DecodingStep(NamedTuple):
    lookup: Node
    nodes: list[Node]  # from `lookup` up to the next step's
    end: int  # the number of target tokens that have been fed after this step

    def is_fed_from(self, target_BT: Tensor) -> bool:
        """Return whether the step's tokens are those of `target_BT` just before `end`."""
        start = self.end - self.lookup.inputs[1].tensor.numel() // len(target_BT)
        return _has_tokens(self.lookup, target_BT[:, start : self.end])


def find_token_table(full_nodes: list[Node], target_BT: Tensor) -> Tensor | None:
    """Return the table in which the full pass looks up `target_BT`, or None if it embeds the ids in another way."""
    for lookup in filter(is_lookup, full_nodes):
        if _has_tokens(lookup, target_BT):
            return get_view_source(lookup.inputs[0]).tensor
    return None


def _has_tokens(lookup: Node, ids: Tensor) -> bool:
    """Return whether the indices of `lookup` are `ids`, in any order."""
    return sorted(lookup.inputs[1].tensor.flatten().tolist()) == sorted(ids.flatten().tolist())


def is_target_lookup(node: Node, table: Tensor | None) -> bool:
    if not is_lookup(node) or node.inputs[1].input_names == {"source"}:
        return False
    return get_view_source(node.inputs[0]).tensor is table


def split_into_steps(nodes: list[Node], table: Tensor | None, target_BT: Tensor) -> list[DecodingStep]:
    lookups = [node for node in nodes if is_target_lookup(node, table)]
    batch_size, length = target_BT.shape
    token_counts = [lookup.inputs[1].tensor.numel() // batch_size for lookup in lookups]
    is_prefix_fed_again = sum(token_counts) > length
    steps = []
    for index, lookup in enumerate(lookups):
        next_index = lookups[index + 1].index if index + 1 < len(lookups) else len(nodes)
        end = token_counts[index] if is_prefix_fed_again else sum(token_counts[: index + 1])
        steps.append(DecodingStep(lookup, nodes[lookup.index : next_index], end))
    return steps
