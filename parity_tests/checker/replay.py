"""Runs recorded operations again with other values, so that a part of the model can be probed in isolation."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from parity_tests.checker.recorder import (
    MemoryLayout,
    Node,
    flatten_arguments,
    get_mutated_arguments,
    map_arguments,
    upcast_value,
)


def replay_nodes(nodes: Iterable[Node], overrides: Mapping[Node, Tensor], upcast: bool = True) -> dict[Node, Tensor]:
    """Recompute those of `nodes` that depend on `overrides`, in order, and return all the new values."""
    values = dict(overrides)
    for node in nodes:
        if node not in values and any(input_node in values for input_node in node.inputs):
            values[node] = replay_node(node, values, upcast=upcast)
    return values


@torch.no_grad()
def replay_node(node: Node, values: Mapping[Node, Tensor], upcast: bool = True) -> Tensor:
    """Recompute `node`. An input that is missing from `values` has its recorded value. No argument is modified.

    With `upcast`, the operator runs in float64. An "external" node cannot be replayed, and raises NotImplementedError.
    """
    written_nodes = get_mutated_arguments(node.operator, node.args, node.kwargs)

    def resolve_argument(argument: Any) -> Any:
        value = argument
        if isinstance(argument, Node):
            value = values.get(argument, argument.tensor)
            if argument in written_nodes:
                value = value.clone()
        return upcast_value(value) if upcast else value

    if node.op == "alias":
        return _replay_alias(node, [resolve_argument(input_node) for input_node in node.inputs])
    if node.operator is None:
        raise NotImplementedError(f"a node with op={node.op!r} cannot be replayed")
    args, kwargs = map_arguments(resolve_argument, (node.args, node.kwargs))
    if node.op in ("view", "unsafe_view") and not isinstance(args[1], torch.dtype):
        return args[0].reshape(args[1])  # the new value may have other strides than the recorded one
    result = node.operator(*args, **kwargs)
    outputs = get_mutated_arguments(node.operator, args, kwargs) or flatten_arguments(result)
    return [output for output in outputs if isinstance(output, Tensor)][node.output_index]


def _replay_alias(node: Node, input_values: list[Tensor]) -> Tensor:
    """Write `input_values` into an empty storage, in order, and read `node` from it."""
    layouts = [input_node.memory_layout for input_node in node.inputs]
    storage_size = max(_get_storage_size(layout) for layout in [*layouts, node.memory_layout])
    storage = input_values[-1].new_zeros(storage_size)
    indices = torch.arange(storage_size, device=storage.device)
    for layout, value in zip(layouts, input_values, strict=True):
        storage[indices.as_strided(*layout)] = value.to(storage.dtype)
    return storage.as_strided(*node.memory_layout)


def _get_storage_size(layout: MemoryLayout) -> int:
    extents = [max(size - 1, 0) * stride for size, stride in zip(layout.shape, layout.strides, strict=True)]
    return layout.offset + sum(extents) + 1
