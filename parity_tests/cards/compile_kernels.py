"""Cross-compile the Triton kernels, which needs no GPU: `python -m parity_tests.cards.compile_kernels GPU_NAME...`.

Prints each kernel's maximum shared memory on each GPU, in bytes, as JSON. `TRITON_INTERPRET` must be unset or 0.
"""

import json
import os
import sys
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from parity_tests.cards.gpu_specs import GPU_SPECS
from reference.batch import Batch, BatchShape
from reference.config import ModelConfig
from reference.recipe import Recipe
from reference.weights import get_weight_shapes
from torch_impl.kernels import KERNEL_NAMES, KernelContext
from torch_impl.training.step import BatchTensors, TrainStep

CONFIG = ModelConfig(encoder_layers=1, decoder_layers=1)
BATCH_SHAPES = [BatchShape(256, 64, 58), BatchShape(128, 128, 116)]
META = torch.device("meta")


class KernelLaunch(NamedTuple):
    kernel: JITFunction
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def record_launches(gpu, shape):
    """Return the kernel launches of one training step on `gpu`, recorded with meta tensors, which have no data."""
    launches = []

    def record_launch(kernel, *args, grid, warmup, **kwargs):
        launches.append(KernelLaunch(kernel, args, kwargs))

    weights = {name: torch.empty(size, device=META) for name, size in get_weight_shapes(CONFIG).items()}
    row_length = max(shape.source_length, shape.target_length)
    context = KernelContext(CONFIG, row_length, gpu.capability, gpu.shared_memory_bytes)
    batch = Batch(
        source_BS=torch.empty(shape.rows, shape.source_length),
        target_BT=torch.empty(shape.rows, shape.target_length),
        labels_BT=torch.empty(shape.rows, shape.target_length),
    )
    with (
        patch.object(JITFunction, "run", record_launch),
        patch.object(KernelContext, "from_device", return_value=context),
    ):
        step = TrainStep(CONFIG, Recipe(precision="bfloat16"), weights, META, shape, kernels=KERNEL_NAMES)
        step._forward_and_backward(BatchTensors(CONFIG, batch, step.parameters.master), shape)
    return launches


def set_triton_target(gpu):
    """Install a fake Triton driver whose current device is `gpu`."""
    major, minor = gpu.capability
    target = GPUTarget("cuda", arch=10 * major + minor, warp_size=32)
    driver = SimpleNamespace(
        get_current_device=lambda: gpu.name,
        get_current_target=lambda: target,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)


def measure_shared_memory(gpu, *, all_launches):
    """Compile the kernels for `gpu`, and return the maximum shared memory of each, in bytes.

    Unless `all_launches` is true, only each kernel's last launch is compiled: the encoder's backward pass at the
    longest row length.
    """
    launches = []
    for shape in BATCH_SHAPES:
        launches += record_launches(gpu, shape)
    if not all_launches:
        last_launches = {launch.kernel: launch for launch in launches}
        launches = list(last_launches.values())
    set_triton_target(gpu)
    max_bytes = {}
    for kernel, args, kwargs in launches:
        compiled = kernel.run(*args, grid=(1,), warmup=True, **kwargs)
        max_bytes[kernel.__name__] = max(compiled.metadata.shared, max_bytes.get(kernel.__name__, 0))
    return max_bytes


if __name__ == "__main__":
    is_thorough = bool(os.environ.get("PARITY_THOROUGH"))
    results = {name: measure_shared_memory(GPU_SPECS[name], all_launches=is_thorough) for name in sys.argv[1:]}
    print(json.dumps(results))
