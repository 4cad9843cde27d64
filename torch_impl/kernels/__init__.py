"""Triton kernels for training on a GPU. Each replaces fields of `Operations` if its requirements are met."""

import sys
from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reference.config import ModelConfig
from reference.weights import Sublayer, get_sublayer_weight_specs
from torch_impl.devices.compiler import can_compile
from torch_impl.model.layers import DEFAULT_OPS, Operations

KERNEL_NAMES = ("residual", "attention", "feed_forward", "loss")


class KernelContext(NamedTuple):
    """The model, row length and GPU that a kernel must support. The defaults describe a GPU that runs every kernel."""

    config: ModelConfig
    row_length: int  # the token positions in a packed row, on its longer side
    capability: tuple[int, int] = (9, 0)  # the CUDA compute capability
    shared_memory: int = 2**17  # bytes per block

    @classmethod
    def from_device(cls, device: torch.device, config: ModelConfig, row_length: int) -> "KernelContext":
        if device.type == "cpu":  # Triton's interpreter has no hardware limits
            return cls(config, row_length)
        properties: Any = torch.cuda.get_device_properties(device)
        return cls(
            config,
            row_length,
            capability=(properties.major, properties.minor),
            shared_memory=properties.shared_memory_per_block_optin,
        )

    def has_only_matrices(self, kind: Any, **matrix_shapes: tuple[int, int]) -> bool:
        """Return whether a `kind` sublayer has exactly these weights. A kernel would silently ignore any others."""
        specs = get_sublayer_weight_specs(self.config, Sublayer(path="", kind=kind, token_axis="T"))
        actual_shapes = {name: spec.shape for name, spec in specs.items()}
        expected_shapes = {f".{name}.weight": shape for name, shape in matrix_shapes.items()}
        return actual_shapes == expected_shapes


class Kernel(NamedTuple):
    replaces: dict[str, Callable[..., Any]]  # the replacement for each field of `Operations`, by field name
    get_requirements: Callable[[KernelContext], dict[str, bool]]  # maps each requirement's text to whether it is met
    # Takes the config, the weights and the token count of one side. Returns views of weights to add to `params`.
    get_weight_views: Callable[[ModelConfig, Mapping[str, Tensor], int], dict[str, Tensor]] = lambda *_: {}


def load_kernel(name: str) -> Kernel:
    """Import and return the kernel `name`, one of `KERNEL_NAMES`. This imports Triton."""
    return import_module(f"{__name__}.{name}").KERNEL


def get_common_requirements(device: torch.device, precision: str) -> dict[str, bool]:
    """Return the requirements that all kernels share, each with whether it is met."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return {
        "an NVIDIA GPU": is_nvidia,
        "an Ampere GPU or later": is_nvidia and torch.cuda.get_device_capability(device) >= (8, 0),
        "Linux": sys.platform == "linux",
        "bfloat16": precision == "bfloat16",
        "Triton and a C compiler": can_compile(device),
    }


def find_unmet_requirement(requirements: Mapping[str, bool]) -> str | None:
    """Return the text of the first of `requirements` that is not met, or None if all are."""
    return next((requirement for requirement, is_met in requirements.items() if not is_met), None)


def select_supported_kernels(
    names: Iterable[str], device: torch.device, config: ModelConfig, row_length: int
) -> list[Kernel]:
    """Load the kernels in `names`, and return those that support `config` and `row_length` on `device`."""
    supported = []
    for name in names:
        kernel = load_kernel(name)
        requirements = kernel.get_requirements(KernelContext.from_device(device, config, row_length))
        if not find_unmet_requirement(requirements):
            supported.append(kernel)
    return supported


def build_operations(kernels: Iterable[Kernel]) -> Operations:
    """Return `DEFAULT_OPS` with the replacements of `kernels` applied."""
    replacements: dict[str, Any] = {}
    for kernel in kernels:
        replacements |= kernel.replaces
    return DEFAULT_OPS._replace(**replacements)
