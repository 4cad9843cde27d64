"""Records the forward passes of a training step, and the gradient that reaches the logits."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parity_tests.checker.dataflow import find_activations, get_weight_operand, is_parameter
from parity_tests.checker.recorder import Node, Recorder, flatten_arguments, get_mutated_arguments


class OperationKey(NamedTuple):
    """Identifies the same operation in different steps."""

    op: str
    module: str
    call_stack: tuple[tuple[str, int], ...]
    width: int

    @classmethod
    def from_node(cls, node: Node) -> "OperationKey":
        width = node.tensor.shape[-1] if node.tensor.ndim else 1
        return cls(node.op, node.location.module, tuple(node.location.get_call_stack()), width)


class StepRecorder(Recorder):
    """Records forward passes only. `observe_operator(operator, args, kwargs)` is called for every operator.

    The results of the operations in `output_keys` are replaced by small random logits, and their gradients are stored
    in `logit_gradients`. At such logits, the gradient shows the labels however confident the model itself is.
    """

    def __init__(
        self,
        inputs: Mapping[str, Tensor],
        module_names: Mapping[int, str],
        observe_operator: Callable[[Any, Any, Any], None],
        output_keys: frozenset[OperationKey] = frozenset(),
    ) -> None:
        super().__init__(inputs, module_names)
        self.observe_operator = observe_operator
        self.output_keys = output_keys
        self.logit_gradients: dict[Node, Tensor] = {}
        self._unhooked_output: Node | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_paused:
            return func(*args, **kwargs)
        with self.pause():
            self._hook_last_output()
            self.observe_operator(func, args, kwargs)
            if not self._is_forward_operator(func, args, kwargs):
                return func(*args, **kwargs)
        result = super().__torch_dispatch__(func, types, args, kwargs)
        with self.pause():
            last_node = self.nodes[-1]
            if (
                self.output_keys
                and last_node.tensor is result
                and OperationKey.from_node(last_node) in self.output_keys
            ):
                result.uniform_(-1, 1)
                self._unhooked_output = last_node
        return result

    def _is_forward_operator(self, operator: Any, args: Any, kwargs: Any) -> bool:
        """Return False in the backward pass and in an optimizer, whose tensors would multiply the memory needed."""
        if is_in_backward_pass():
            return False
        if torch.is_grad_enabled():
            return not any(map(self._is_parameter_memory, get_mutated_arguments(operator, args, kwargs)))
        for value in flatten_arguments(args):  # gradients are also disabled inside a custom `autograd.Function`
            _, node = self._nodes_by_tensor.get(id(value), (None, None))
            if node and node.op != "stored":
                return True
        return False

    def _is_parameter_memory(self, tensor: Tensor) -> bool:
        """Return True for `parameter.data`, through which a step can update a weight with gradients enabled."""
        return any(map(is_parameter, self._nodes_by_storage.get(tensor.untyped_storage().data_ptr(), [])))

    def _hook_last_output(self) -> None:
        """Register the gradient hook one operator late, because autograd sees a result only after the dispatcher."""
        node = self._unhooked_output
        self._unhooked_output = None
        if node is None or not node.tensor.requires_grad:
            return

        def store_gradient(gradient: Tensor) -> None:
            self.logit_gradients[node] = gradient.detach().clone()

        node.tensor.register_hook(store_gradient)


def is_in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def find_output_projections(nodes: list[Node]) -> list[Node]:
    """Return the widest of the projections whose results reach no other projection: one for each micro-batch."""
    activations = find_activations(nodes)
    projection_ancestors: set[Node] = set()
    last_projections = []
    for node in reversed(nodes):
        is_projection = get_weight_operand(node, activations) is not None
        if is_projection and node not in projection_ancestors:
            last_projections.append(node)
        if is_projection or node in projection_ancestors:
            projection_ancestors.update(node.inputs)
    max_width = max((node.tensor.shape[-1] for node in last_projections), default=0)
    return [node for node in reversed(last_projections) if node.tensor.shape[-1] == max_width]
