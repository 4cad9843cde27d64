"""Selection of the device and of the numeric precision."""

import re
from collections.abc import Mapping

import numpy as np
import torch

from reference.config import ModelConfig
from reference.errors import InputError, require, validate_choices
from reference.weights import Params, nest
from torch_impl.devices.installation import get_installation_advice, is_cuda_usable
from torch_impl.devices.int8 import quantize_weights

PRECISIONS = {"float64": torch.float64, "float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
ROCM_BFLOAT16_ARCHITECTURES = re.compile("gfx(90[8a]|9[45]|1[12])")  # the AMD GPUs with bfloat16 matrix units


def select_device(name: str | None = None) -> torch.device:
    """Return the device called `name`. The default is CUDA if torch can use the GPU, and otherwise the CPU."""
    try:
        device = torch.device(name or ("cuda" if is_cuda_usable() else "cpu"))
    except RuntimeError as error:
        raise InputError(f"unknown device {name!r}: choose cpu, cuda or cuda:N") from error
    require(device.type in ("cpu", "cuda"), f"device {name!r} is not supported: choose cpu, cuda or cuda:N")
    if device.type == "cpu":
        return device
    device_count = torch.cuda.device_count()
    is_detected = (device.index or 0) < device_count
    if is_detected and is_cuda_usable(device.index):
        return device
    advice = get_installation_advice(device.index if is_detected else None)
    if advice is None:
        advice = f"torch {torch.__version__} detects {device_count} CUDA devices. Choose another device, such as cpu"
    raise InputError(f"device {name!r} is not available: {advice}")


def select_precision(name: str, device: torch.device) -> str:
    """Return `name`, or for `auto` the 16-bit type that `device` supports natively, or float32 if there is none."""
    if name != "auto":
        return name
    if device.type == "cpu":
        return "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"
    if torch.version.hip:  # ROCm reports gfx numbers as compute capabilities, so NVIDIA's thresholds do not apply
        has_bfloat16 = ROCM_BFLOAT16_ARCHITECTURES.match(torch.cuda.get_device_properties(device).gcnArchName)
        return "bfloat16" if has_bfloat16 else "float16"
    capability = torch.cuda.get_device_capability(device)
    if capability >= (8, 0):
        return "bfloat16"
    # Before Volta, only the P100 (6.0) has fast float16. On the other GPUs it is 64 times slower than float32.
    return "float16" if capability >= (7, 0) or capability == (6, 0) else "float32"


def select_decoding_precision(name: str, device: torch.device) -> str:
    """Like `select_precision`, but a CPU also supports int8. There `auto` is int8 with VNNI, and otherwise float32."""
    validate_choices([name], ["auto", *PRECISIONS, "int8"], "precision")
    if name == "int8" and device.type != "cpu":
        raise InputError(f"precision 'int8' runs only on a CPU, but the device is '{device}': choose precision 'auto'")
    if name == "auto" and device.type == "cpu":
        return "int8" if torch.cpu._is_vnni_supported() else "float32"
    return select_precision(name, device)


def to_params(config: ModelConfig, weights: Mapping[str, np.ndarray], device: torch.device, precision: str) -> Params:
    """Convert flat `weights` to a params tree on `device`. With int8, only the linear layers are quantized."""
    if precision == "int8":
        return nest({name: torch.from_numpy(array) for name, array in quantize_weights(config, weights).items()})
    return nest({name: torch.as_tensor(weight).to(device, PRECISIONS[precision]) for name, weight in weights.items()})
