"""Records the operations of a forward pass as a graph: each tensor, its inputs, its module and its source line.

Recording happens at the dispatcher, below `torch.nn` and `einsum`, where every coding style reduces to the same ATen
operators. The graph is functional: an in-place operator adds a node, and earlier nodes keep their earlier values.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from parity_tests.checker.source_location import SourceLocation, locate_frames

MATMUL_OPS = ("mm", "addmm", "bmm", "baddbmm")
_COPY_OPS = ("unsafe_view", "clone", "to_copy")
_FUSED_OP_PREFIXES = ("grouped_mm", "scaled_dot_product", "flash_attention", "efficient_attention")
# Methods that expose a tensor's memory to code that the dispatcher cannot see, such as Triton or NumPy.
_EXPORT_METHODS = (Tensor.data_ptr, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.untyped_storage)
_UPCAST_DTYPES = {
    torch.float32: torch.float64,
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.complex64: torch.complex128,
}


class MemoryLayout(NamedTuple):
    """The arguments of `as_strided` that select a tensor from its storage."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


@dataclass(eq=False, repr=False)
class Node:
    """One tensor, and the operation that computed it.

    `op` is an operator's name without leading or trailing underscores, or one of these:

    - "input": an input of the model
    - "stored": a tensor that existed before the recording, such as a parameter. `location` is its first use
    - "alias": `inputs[0]` after the remaining inputs were written into its storage
    - "external": the result of code that the dispatcher cannot see, such as a Triton kernel
    """

    index: int
    op: str
    tensor: Tensor
    inputs: list["Node"]
    location: SourceLocation
    memory_layout: MemoryLayout
    input_names: frozenset[str] = frozenset()  # the model inputs that it depends on
    operator: Any = None
    args: tuple[Any, ...] = ()  # with a Node for each tensor
    kwargs: dict[str, Any] = field(default_factory=dict)
    output_index: int = 0  # among the operator's output tensors
    is_view: bool = False  # a view, a copy or a cast of its input
    is_random: bool = False
    is_opaque: bool = False  # a fused or custom kernel, of which only the inputs and outputs are visible
    is_overwritten: bool = False  # `tensor` is a copy, made before an in-place operator changed the original
    users: list["Node"] = field(default_factory=list)

    @property
    def value(self) -> np.ndarray:
        """The tensor as an array, in float64 if it is floating-point."""
        return upcast_value(self.tensor.detach().cpu()).numpy(force=True)

    @property
    def scalars(self) -> list[float]:
        """The arguments that are Python numbers."""
        arguments = [*self.args, *self.kwargs.values()]
        return [value for value in arguments if isinstance(value, int | float) and not isinstance(value, bool)]

    def get_ancestors(self, after: int = -1, stop: Callable[["Node"], bool] | None = None) -> list["Node"]:
        """Return this node and its ancestors with an index above `after`, in execution order.

        A node for which `stop` is true is included, but its inputs are not followed.
        """
        visited = set()
        pending = [self]
        while pending:
            node = pending.pop()
            if node.index > after and node not in visited:
                visited.add(node)
                if not (stop and stop(node)):
                    pending.extend(node.inputs)
        return sorted(visited, key=lambda node: node.index)

    def get_stored_tensors(self) -> list[Tensor]:
        """Return the parameters, buffers and other stored tensors that this node depends on."""
        return [node.tensor for node in self.get_ancestors() if node.op == "stored"]


def upcast_value(value: Any) -> Any:
    """Return a floating-point tensor or dtype in double precision, and any other value unchanged."""
    if isinstance(value, Tensor) and value.dtype in _UPCAST_DTYPES:
        return value.to(_UPCAST_DTYPES[value.dtype])
    if isinstance(value, torch.dtype):
        return _UPCAST_DTYPES.get(value, value)
    return value


def map_arguments(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to the leaves of nested tuples, lists and dicts. `tree_map` would double a check's duration."""
    if type(value) in (tuple, list):
        return type(value)([map_arguments(function, item) for item in value])
    if type(value) is dict:
        return {key: map_arguments(function, item) for key, item in value.items()}
    return function(value)


def flatten_arguments(value: Any) -> list[Any]:
    """Return the leaves of nested tuples, lists and dicts."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [leaf for item in value for leaf in flatten_arguments(item)]
    return [value]


def get_mutated_arguments(operator: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
    """Return the arguments that `operator` modifies in place."""
    schema = getattr(operator, "_schema", None)
    if schema is None or not schema.is_mutable:
        return []
    values = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | dict(kwargs)
    names = [argument.name for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write]
    return [value for value in flatten_arguments([values.get(name) for name in names]) if value is not None]


class UpcastMode(TorchDispatchMode):
    """Runs every operator in float64, even where the model asks for less, as `x.float()` does."""

    supports_higher_order_operators = True

    def __init__(self, upcast: bool = True) -> None:
        super().__init__()
        self.upcast = upcast

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first use spends seconds importing the compiler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.upcast and not getattr(func, "is_view", False) and not get_mutated_arguments(func, args, kwargs):
            args, kwargs = map_arguments(upcast_value, (args, kwargs))
        return func(*args, **kwargs)


class StopRecording(BaseException):
    """Ends a forward pass early. It is not an `Exception`, so that the model cannot catch it."""


class Recorder(UpcastMode):
    """A context manager that appends a `Node` to `nodes` for every tensor that is computed inside it.

    `inputs` names the model's input tensors, and `module_names` maps `id(module)` to a display name. With `upcast`,
    every operator runs in float64. `StopRecording` is raised after the first node for which `stop` is true.
    """

    def __init__(
        self,
        inputs: Mapping[str, Tensor],
        module_names: Mapping[int, str],
        upcast: bool = False,
        stop: Callable[[Node], bool] | None = None,
    ) -> None:
        super().__init__(upcast)
        self.module_names = module_names
        self.stop = stop
        self.nodes: list[Node] = []
        self._nodes_by_tensor: dict[int, tuple[Tensor, Node]] = {}  # holds the tensor, so that its id stays unique
        self._nodes_by_storage: dict[int, list[Node]] = {}
        self._writes_by_storage: dict[int, list[Node]] = {}
        self._exports: dict[Node, Tensor] = {}  # each exported node, with a copy of its value at that time
        self._triton_tensors: dict[int, Any] = {}  # the temporaries of Triton's interpreter, by id
        self._export_location = SourceLocation()
        self._outer_frame: FrameType | None = None
        self._export_mode = _ExportMode(self)
        self._is_paused = False
        for name, tensor in inputs.items():
            self._add_node("input", tensor, [], SourceLocation()).input_names = frozenset([name])

    def __enter__(self) -> Self:
        if self._outer_frame is None:
            self._outer_frame = sys._getframe(1)
        self._export_mode.__enter__()
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._export_mode.__exit__(*exception)
        self._record_external_writes()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_paused:
            return func(*args, **kwargs)
        if torch.is_inference_mode_enabled() and (result := self._decompose(func, args, kwargs)) is not NotImplemented:
            return result
        if self._exports and self._is_inside_triton():
            result = func(*args, **kwargs)
            if not get_mutated_arguments(func, args, kwargs):
                self._triton_tensors[id(result)] = result
            return result
        with self.pause():
            self._record_external_writes()
            return self._record_operator(func, args, kwargs)

    def get_node(self, tensor: Tensor, location: SourceLocation | None = None) -> Node:
        """Return the node that holds the current value of `tensor`. A tensor not seen before gets a "stored" node."""
        location = location or SourceLocation()
        _, node = self._nodes_by_tensor.get(id(tensor), (None, None))
        if node and not node.is_overwritten:
            return node
        storage_key = _get_storage_key(tensor)
        writes = self._writes_by_storage.get(storage_key, [])
        if node:
            inputs = [node, *(write for write in writes if write.index > node.index)]
        elif storage_key in self._nodes_by_storage and not isinstance(tensor, nn.Parameter):
            inputs = self._nodes_by_storage[storage_key][:1]  # a view that bypassed the dispatcher, such as `.data`
        else:
            return self._add_node("stored", tensor, [], location)
        alias = self._add_node("alias", tensor, inputs, location)
        alias.is_view = True
        return alias

    def record_export(self, tensor: Tensor) -> None:
        """Record that external code can now read or write the memory of `tensor`."""
        if self._is_paused or id(tensor) in self._triton_tensors:
            return
        with self.pause():
            self._export_location = self._locate_caller()
            node = self.get_node(tensor, self._export_location)
            if node not in self._exports:
                self._exports[node] = tensor.detach().clone()

    def _decompose(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Record the parts of a composite operator, such as `linear`. Outside inference mode, autograd splits it."""
        if not hasattr(operator, "decompose"):
            return NotImplemented
        TorchDispatchMode.__enter__(self)
        try:
            return operator.decompose(*args, **kwargs)
        finally:
            TorchDispatchMode.__exit__(self, None, None, None)

    def _record_operator(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        location = self._locate_caller()
        op = getattr(operator, "overloadpacket", operator).__name__.strip("_")
        if op == "lift_fresh" and self._is_external_result(args[0]):
            self._add_external_node(args[0], list(self._exports))
            self._exports.clear()
        node_args, node_kwargs = map_arguments(
            lambda value: self.get_node(value, location) if isinstance(value, Tensor) else value, (args, kwargs)
        )
        inputs = [value for value in flatten_arguments((node_args, node_kwargs)) if isinstance(value, Node)]
        if op.endswith("_like") or op.startswith("new_"):
            inputs = []  # only the argument's shape is used
        written_tensors = get_mutated_arguments(operator, args, kwargs)
        for tensor in written_tensors:
            self._copy_before_write(tensor)
        result = super().__torch_dispatch__(operator, (), args, kwargs)
        outputs = written_tensors or [value for value in flatten_arguments(result) if isinstance(value, Tensor)]
        for output_index, tensor in enumerate(outputs):
            node = self._add_node(op, tensor, inputs, location)
            node.operator = operator
            node.args = node_args
            node.kwargs = node_kwargs
            node.output_index = output_index
            node.is_view = getattr(operator, "is_view", False) or op in _COPY_OPS
            node.is_random = torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())
            node.is_opaque = operator.namespace not in ("aten", "prims") or op.startswith(_FUSED_OP_PREFIXES)
            if written_tensors:
                self._writes_by_storage.setdefault(_get_storage_key(tensor), []).append(node)
            if self.stop and self.stop(node):
                raise StopRecording
        return result

    def _record_external_writes(self) -> None:
        """Add an "external" node for each exported tensor that has changed, with the unchanged ones as its inputs."""
        outputs = [node for node, snapshot in self._exports.items() if not _is_identical(node.tensor, snapshot)]
        if not outputs:
            return
        inputs = [node for node in self._exports if node not in outputs or node.input_names]
        for output in outputs:
            tensor = output.tensor
            self._copy_before_write(tensor)
            output.tensor = self._exports[output]
            node = self._add_external_node(tensor, inputs)
            self._writes_by_storage.setdefault(_get_storage_key(tensor), []).append(node)
        self._exports.clear()

    def _is_external_result(self, tensor: Tensor) -> bool:
        """Return whether `tensor`, just converted from NumPy, has the size of an exported activation."""
        sizes = [node.tensor.numel() for node in self._exports if node.input_names and node.tensor.is_floating_point()]
        return tensor.is_floating_point() and tensor.numel() in sizes

    def _add_external_node(self, tensor: Tensor, inputs: list[Node]) -> Node:
        node = self._add_node("external", tensor, inputs, self._export_location)
        node.is_opaque = True
        return node

    def _copy_before_write(self, tensor: Tensor) -> None:
        for node in self._nodes_by_storage.pop(_get_storage_key(tensor), []):
            node.tensor = node.tensor.clone()
            node.is_overwritten = True

    def _add_node(self, op: str, tensor: Tensor, inputs: list[Node], location: SourceLocation) -> Node:
        memory_layout = MemoryLayout(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))
        node = Node(len(self.nodes), op, tensor, inputs, location, memory_layout)
        for input_node in inputs:
            node.input_names |= input_node.input_names
            input_node.users.append(node)
        self.nodes.append(node)
        self._nodes_by_tensor[id(tensor)] = tensor, node
        if tensor.numel():
            self._nodes_by_storage.setdefault(_get_storage_key(tensor), []).append(node)
        return node

    def _iterate_frames(self) -> Iterator[tuple[FrameType, int]]:
        frame: FrameType | None = sys._getframe(1)
        while frame and frame is not self._outer_frame:
            yield frame, frame.f_lineno
            frame = frame.f_back

    def _locate_caller(self) -> SourceLocation:
        return locate_frames(self._iterate_frames(), self.module_names)

    def _is_inside_triton(self) -> bool:
        return any(frame.f_globals.get("__name__", "").startswith("triton.") for frame, _ in self._iterate_frames())

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        """Run operators without recording them."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False


class _ExportMode(TorchFunctionMode):
    """Tells `recorder` about each call of one of `_EXPORT_METHODS`."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _EXPORT_METHODS:
            self.recorder.record_export(args[0])
        return func(*args, **(kwargs or {}))


def _get_storage_key(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _is_identical(tensor: Tensor, snapshot: Tensor) -> bool:
    return bool(((tensor == snapshot) | (tensor.isnan() & snapshot.isnan())).all())
