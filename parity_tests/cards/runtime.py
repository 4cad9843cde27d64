"""Fake CUDA streams, events, graphs and cuBLAS workspaces, modeled in enough detail to detect their misuse."""

import dataclasses
from collections.abc import Callable
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves


@contextmanager
def disable_interception():
    """Run tensor operations without the simulator's function and dispatch modes, and without autograd."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


@dataclasses.dataclass(eq=False)
class CublasWorkspace:
    pool: object  # the graph memory pool that keeps it valid if it was allocated during a capture, otherwise None
    is_freed: bool = False


class RecordedCall(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Any]  # the values returned during the capture, whose tensors each replay overwrites


class FakeCudaRuntime:
    """The state of one simulated GPU.

    As in torch 2.12, each stream has one cuBLAS workspace, which is freed when any graph captured on that stream is
    destroyed.
    """

    def __init__(self):
        self.capturing_graph = None
        self.current_stream = "default"
        self.workspaces = {}
        self.replay_count = 0
        self.synchronized_replay_count = 0  # the replays that the host has waited for
        self.max_queued_replays = 0
        self.captured_launch_count = 0

    def assert_not_capturing(self, operation_name):
        assert self.capturing_graph is None, f"{operation_name} is not permitted during graph capture"

    def synchronize(self, operation_name):
        self.assert_not_capturing(operation_name)
        self.synchronized_replay_count = self.replay_count

    def use_cublas_workspace(self):
        """Allocate the current stream's workspace if it has none, and record that the capturing graph uses it."""
        graph = self.capturing_graph
        pool = graph.pool if graph else None
        workspace = self.workspaces.setdefault(self.current_stream, CublasWorkspace(pool))
        if graph:
            graph.workspaces.add(workspace)

    def free_workspaces(self, *streams):
        """Free the cuBLAS workspaces of `streams`, or of all streams if there are no arguments."""
        for stream in streams or list(self.workspaces):
            if workspace := self.workspaces.pop(stream, None):
                workspace.is_freed = True

    @contextmanager
    def use_stream(self, stream):
        previous_stream = self.current_stream
        self.current_stream = stream
        try:
            yield
        finally:
            self.current_stream = previous_stream


class FakeStream:
    def __init__(self, device=None):
        pass

    def wait_stream(self, stream):
        pass


class FakeEvent:
    def __init__(self, runtime):
        self.runtime = runtime

    def record(self):
        self.replay_count = self.runtime.replay_count

    def synchronize(self):
        self.runtime.assert_not_capturing("`Event.synchronize`")
        self.runtime.synchronized_replay_count = max(self.runtime.synchronized_replay_count, self.replay_count)


class FakeCudaGraph:
    """Replays recorded calls on the same tensors. As on a GPU, Python values and tensor addresses are constants."""

    def __init__(self, runtime):
        self.runtime = runtime
        self.stream = None
        self.calls = []
        self.snapshots = []
        self.workspaces = set()

    def capture_begin(self, pool, capture_error_mode):
        assert self.runtime.current_stream != "default", "the default stream cannot be captured"
        self.pool = pool
        self.stream = self.runtime.current_stream
        self.runtime.capturing_graph = self

    def save_snapshots(self, tensors):
        """Save the values of `tensors`, which an operation is about to mutate, so that `capture_end` restores them."""
        with disable_interception():
            self.snapshots += [(tensor, tensor.detach().clone()) for tensor in tensors]

    def capture_end(self):
        self.runtime.capturing_graph = None
        with disable_interception():  # a real capture executes no kernels, so undo every mutation
            for tensor, snapshot in reversed(self.snapshots):
                tensor.data.copy_(snapshot)
        self.snapshots = []

    def replay(self):
        runtime = self.runtime
        for workspace in self.workspaces:
            is_valid = not workspace.is_freed or workspace.pool is self.pool
            assert is_valid, "graph replay uses a cuBLAS workspace that has been freed"
        runtime.replay_count += 1
        queued_replays = runtime.replay_count - runtime.synchronized_replay_count
        runtime.max_queued_replays = max(runtime.max_queued_replays, queued_replays)
        with disable_interception():
            for call in self.calls:
                _replay_call(call)

    def __del__(self):
        if self.stream:
            self.runtime.free_workspaces(self.stream)


def _replay_call(call):
    """Execute `call` again, and copy its results into the tensors that it returned during the capture."""
    result = call.function(*call.args, **call.kwargs)
    if not call.outputs:
        return
    for output, value in zip(call.outputs, tree_leaves(result), strict=True):
        if torch.is_tensor(output) and output.data_ptr() != value.data_ptr():
            output.data.copy_(value)
