"""Parameters in flat buffers: one kernel casts, clips or all-reduces them all, and their addresses never change."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from reference.config import ModelConfig
from reference.weights import get_weight_specs
from torch_impl.devices.selection import PRECISIONS
from torch_impl.training.packing import round_up

ALIGNMENT = 64  # elements; the fastest GEMM kernels require aligned addresses


def get_aligned_size(shape: tuple[int, ...]) -> int:
    """Return the number of elements that a weight of `shape` occupies in a flat buffer, padding included."""
    return round_up(math.prod(shape), ALIGNMENT)


class FlatParameters:
    """The master weights (float32 or float64), their working copy in the training precision, and their gradient.

    Each buffer holds the vectors, then the vocabulary-sized matrices, then the hidden matrices grouped by shape.
    """

    def __init__(
        self,
        config: ModelConfig,
        weights: Mapping[str, np.ndarray],
        device: torch.device,
        *,
        precision: str,
        accumulates_gradients: bool,
    ) -> None:
        specs = get_weight_specs(config)

        def get_sort_key(name: str) -> tuple[bool, int, tuple[int, ...], str]:
            spec = specs[name]
            return spec.role == "hidden", len(spec.shape), spec.shape, name

        self.shapes = {name: specs[name].shape for name in sorted(specs, key=get_sort_key)}
        self.hidden_names = [name for name in self.shapes if specs[name].role == "hidden"]
        self.offsets: dict[str, int] = {}
        buffer_size = 0
        for name, shape in self.shapes.items():
            self.offsets[name] = buffer_size
            buffer_size += get_aligned_size(shape)

        working_dtype = PRECISIONS[precision]
        self.master = torch.zeros(buffer_size, device=device, dtype=torch.promote_types(working_dtype, torch.float32))
        for name, view in self.get_views(self.master).items():
            view.copy_(torch.as_tensor(weights[name]))
        self.working = self.master.to(working_dtype)

        # A GPU keeps a single micro-batch's gradient in the working dtype. A sum of several needs the master dtype.
        uses_master_dtype = accumulates_gradients or device.type == "cpu"
        self.gradient = torch.zeros_like(self.master if uses_master_dtype else self.working)
        self.loss_and_tokens = self.master.new_zeros(2)  # the summed loss and the target token count of `gradient`
        self.leaves = {name: view.detach().requires_grad_() for name, view in self.get_views(self.working).items()}
        self.leaf_gradients = list(self.get_views(self.gradient).values())

    def get_views(self, flat_buffer: Tensor) -> dict[str, Tensor]:
        """Return each weight's view of `flat_buffer`. Weights beyond the end of a shorter buffer are omitted."""
        views = {}
        for name, shape in self.shapes.items():
            offset = self.offsets[name]
            if offset < len(flat_buffer):
                views[name] = flat_buffer[offset : offset + math.prod(shape)].view(shape)
        return views

    def update_working_copy(self) -> None:
        """Cast the master weights into the working copy."""
        self.working.copy_(self.master)

    def to_numpy(self) -> dict[str, np.ndarray]:
        """Return a copy of the master weights, by name."""
        master_copy = self.master.to("cpu", copy=True)
        return {name: view.numpy() for name, view in self.get_views(master_copy).items()}
