"""Triton kernel launches on a simulated GPU. Triton's interpreter executes them, and graph capture records them."""

import dataclasses
from unittest.mock import patch

import torch

from parity_tests.cards.runtime import RecordedCall, disable_interception
from parity_tests.cards.tensors import get_device_label


def patch_triton_launches(runtime):
    """Return a patcher that routes every interpreted kernel launch through `runtime`."""
    from triton.runtime.interpreter import InterpretedFunction

    interpret = InterpretedFunction.run

    def run_in_float32(kernel, *args, **kwargs):
        """Run `kernel` on float32 copies of its bfloat16 storages: the interpreter has no bfloat16 arithmetic."""
        storage_copies = {}
        interpret(kernel, *[_upcast_argument(argument, storage_copies) for argument in args], **kwargs)
        for original, float32_copy in storage_copies.values():
            original.copy_(float32_copy)

    def launch_kernel(kernel, *args, **kwargs):
        device_labels = {get_device_label(argument) for argument in args if torch.is_tensor(argument)}
        assert "cpu" not in device_labels, "a kernel argument is a CPU tensor"
        if runtime.capturing_graph:  # the outputs are not read before the first replay, so the kernel need not run
            runtime.capturing_graph.calls.append(RecordedCall(run_in_float32, (kernel, *args), kwargs, outputs=[]))
            runtime.captured_launch_count += 1
            return
        with disable_interception():
            run_in_float32(kernel, *args, **kwargs)

    return patch.object(InterpretedFunction, "run", launch_kernel)


def _upcast_argument(argument, storage_copies):
    """Replace a bfloat16 tensor with the same view of a float32 copy of its storage, so that aliasing is preserved.

    `storage_copies` caches the pair (original, copy) of flat tensors by the storage's address.
    """
    if dataclasses.is_dataclass(argument):  # a `TensorDescriptor`
        return dataclasses.replace(argument, base=_upcast_argument(argument.base, storage_copies))
    if not torch.is_tensor(argument) or argument.dtype != torch.bfloat16:
        return argument
    storage = argument.untyped_storage()
    if storage.data_ptr() not in storage_copies:
        original = torch.empty(0, dtype=argument.dtype).set_(storage)
        storage_copies[storage.data_ptr()] = (original, original.float())
    _, float32_copy = storage_copies[storage.data_ptr()]
    return float32_copy.as_strided(argument.shape, argument.stride(), argument.storage_offset())
