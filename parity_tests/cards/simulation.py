"""`simulate_gpu`, which patches torch so that the current process appears to have a GPU."""

from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import patch

import torch

from parity_tests.cards.launches import patch_triton_launches
from parity_tests.cards.runtime import FakeCudaGraph, FakeCudaRuntime, FakeEvent, FakeStream
from parity_tests.cards.tensors import CudaDispatchMode, CudaFunctionMode
from parity_tests.cards.windows import simulate_windows_file_locking
from torch_impl import kernels
from torch_impl.devices import compiler

CUDA_13_ARCH_LIST = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


class CpuGenerator(torch.Generator):
    """A `torch.Generator` that ignores `device` and is always on the CPU."""

    def __new__(cls, device=None):
        return super().__new__(cls)

    def __init__(self, device=None):
        pass


def build_device_properties(gpu):
    major, minor = gpu.capability
    properties = SimpleNamespace(
        major=major, minor=minor, multi_processor_count=gpu.sm_count, total_memory=gpu.memory_gib * 2**30
    )
    if gpu.gfx_name:
        properties.gcnArchName = gpu.gfx_name
    else:
        properties.shared_memory_per_block_optin = gpu.shared_memory_bytes
    return properties


def patch_torch_cuda(gpu, runtime, arch_list):
    """Return a patcher that replaces the functions and classes of `torch.cuda` with fakes."""
    return patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        _exchange_device=lambda index: 0,  # this and the next implement `with torch.cuda.device(index)`
        _maybe_exchange_device=lambda index: 0,
        get_arch_list=lambda: arch_list,
        get_device_name=lambda device=None: f"simulated {gpu.name}",
        get_device_capability=lambda device=None: gpu.capability,
        get_device_properties=lambda device=None: build_device_properties(gpu),
        synchronize=lambda device=None: runtime.synchronize("`synchronize`"),
        empty_cache=lambda: runtime.assert_not_capturing("`empty_cache`"),
        graph_pool_handle=object,
        CUDAGraph=partial(FakeCudaGraph, runtime),
        Event=partial(FakeEvent, runtime),
        Stream=FakeStream,
        current_stream=FakeStream,
        stream=runtime.use_stream,
        _lazy_init=lambda: None,
    )


@contextmanager
def simulate_gpu(gpu, arch_list=None):
    """Simulate the `GpuSpec` `gpu`, and yield its `FakeCudaRuntime`.

    `arch_list` is the result of `torch.cuda.get_arch_list()`. It defaults to that of a CUDA 13 build or, for an AMD
    GPU, to the GPU's architecture. `torch.compile` is a no-op here: compiled code is tested separately.
    """
    if arch_list is None:
        arch_list = [gpu.gfx_name] if gpu.gfx_name else CUDA_13_ARCH_LIST
    runtime = FakeCudaRuntime()
    contexts = [
        patch_torch_cuda(gpu, runtime, arch_list),
        patch.object(torch._C, "_cuda_clearCublasWorkspaces", runtime.free_workspaces, create=True),
        patch.object(torch.version, "hip", "7.0" if gpu.gfx_name else None),
        patch.object(torch.version, "cuda", None if gpu.gfx_name else "13.0"),
        patch.object(torch, "Generator", CpuGenerator),
        patch.object(compiler, "_compile", lambda function: function),
    ]
    if gpu.is_windows:
        contexts.append(patch.object(kernels, "sys", SimpleNamespace(platform="win32")))
        contexts.append(simulate_windows_file_locking())
        contexts.append(patch.object(compiler, "find_spec", lambda name: None))
    elif find_spec("triton"):
        contexts.append(patch_triton_launches(runtime))
    contexts += [CudaFunctionMode(runtime), CudaDispatchMode(runtime)]
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield runtime
