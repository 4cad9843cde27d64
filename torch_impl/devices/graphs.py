"""CUDA graph capture, which lets a training or decoding step run as a single launch."""

import functools
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch

_CAPTURE_LOCK = threading.Lock()


class CudaGraphPool:
    """Captures CUDA graphs that share one memory pool.

    A captured function must update preallocated tensors in place: no tensor that it allocates may outlive the call.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = _get_capture_stream(torch.cuda.current_device() if device.index is None else device.index)
        self.needs_warm_up = True
        self._pool = torch.cuda.graph_pool_handle()
        self._latest_graph: torch.cuda.CUDAGraph | None = None  # keeps the pool alive: it is freed with its last graph

    def warm_up(self, function: Callable[[], object]) -> None:
        """Run `function` eagerly, because compilation, autotuning and lazy loading cannot occur during capture."""
        with self._use_capture_stream():
            function()
        self.needs_warm_up = False

    def capture(self, function: Callable[[], object]) -> Callable[[], None]:
        """Capture the kernel launches of `function` without executing them, and return a function that replays them."""
        graph = torch.cuda.CUDAGraph()
        with self._use_capture_stream(), ExitStack() as cleanup:
            if gc.isenabled():  # garbage-collecting an older graph or kernel would invalidate the capture
                gc.disable()
                cleanup.callback(gc.enable)
            # Destroying a graph frees its stream's cuBLAS workspace, which older graphs may still use. Clearing the
            # workspace cache before the capture makes this graph allocate a workspace from its memory pool. Clearing it
            # afterwards prevents later graphs from reusing or freeing that workspace.
            torch._C._cuda_clearCublasWorkspaces()
            cleanup.callback(torch._C._cuda_clearCublasWorkspaces)
            # In inference mode, the RNG state would be created as an inference tensor, which training cannot update.
            with torch.inference_mode(False):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                function()
            finally:
                graph.capture_end()
            self._latest_graph = graph
        return graph.replay

    @contextmanager
    def _use_capture_stream(self) -> Iterator[None]:
        with _CAPTURE_LOCK:
            self._stream.wait_stream(torch.cuda.current_stream(self.device))
            with torch.cuda.stream(self._stream):
                yield
            torch.cuda.current_stream(self.device).wait_stream(self._stream)


def create_graph_pool(device: torch.device) -> CudaGraphPool | None:
    return CudaGraphPool(device) if device.type == "cuda" else None


@functools.cache
def _get_capture_stream(device_index: int) -> torch.cuda.Stream:
    """Return the GPU's single capture stream. Each extra stream would allocate a cuBLAS workspace and cached memory."""
    return torch.cuda.Stream(device_index)
