"""Detecting a GPU that the installed torch build cannot use, and the command that installs a suitable build."""

import os
import re
import shutil
import subprocess
import sys
from typing import NamedTuple

import torch

MIN_CUDA_13_CAPABILITY = (7, 5)  # CUDA 13 dropped the architectures before Turing


class DetectedGpu(NamedTuple):
    name: str
    capability: tuple[int, int] | None  # None for an AMD GPU


def is_cuda_usable(device_index: int | None = None) -> bool:
    """Return whether the torch build has code for GPU `device_index`, which defaults to the current device.

    `torch.cuda.is_available()` is also true for a GPU that is too old or too new, on which the first operation fails.
    """
    if not torch.cuda.is_available():
        return False
    build_architectures = torch.cuda.get_arch_list()
    if not build_architectures:  # the build does not record them
        return True
    if torch.version.hip:
        gfx_name = torch.cuda.get_device_properties(device_index).gcnArchName
        return any(_is_rocm_compatible(architecture, gfx_name) for architecture in build_architectures)
    capability = torch.cuda.get_device_capability(device_index)
    return any(_is_cuda_compatible(architecture, capability) for architecture in build_architectures)


def _is_cuda_compatible(architecture: str, capability: tuple[int, int]) -> bool:
    """Return whether code built for `architecture`, such as sm_86 or compute_90, runs on a GPU of `capability`."""
    match = re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", architecture)
    if not match:
        return False
    code_type, major, minor, suffix = match.groups()
    build_capability = (int(major), int(minor))
    if suffix == "a":  # architecture-specific code, such as sm_90a
        return capability == build_capability
    if code_type == "compute" and not suffix:  # PTX, which the driver JIT-compiles for any later GPU
        return capability >= build_capability
    # A cubin, or family-specific PTX such as compute_100f, needs the same major version and an equal or later minor.
    return capability[0] == build_capability[0] and capability >= build_capability


def _is_rocm_compatible(architecture: str, gfx_name: str) -> bool:
    """Return whether code built for `architecture` runs on the AMD GPU `gfx_name`, such as gfx90a:sramecc+."""
    build_target = architecture.partition(":")[0]
    gpu_target = gfx_name.partition(":")[0]
    if build_target == "amdgcnspirv":  # SPIR-V, which the runtime JIT-compiles for any GPU
        return True
    if build_target.endswith("-generic"):  # a family: gfx10-3-generic runs on gfx103x
        return gpu_target.startswith(build_target.removesuffix("-generic").replace("-", ""))
    return gpu_target == build_target


def get_installation_advice(device_index: int | None = None) -> str | None:
    """Return a message with the command that reinstalls torch, or None unless there is a GPU that torch cannot use."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or is_cuda_usable(device_index):
        return None
    gpu = _detect_gpu(device_index)
    if gpu is None:
        return None
    # uv's `auto` considers only the driver's version, so it can select a build that has dropped an old GPU.
    needs_cuda_12 = gpu.capability is not None and gpu.capability < MIN_CUDA_13_CAPABILITY
    backend = "cu126" if needs_cuda_12 else "auto"
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    return (
        f"torch {torch.__version__} cannot use this machine's {gpu.name}. To install a build that can, run "
        f"`{python} -m pip install uv` and then "
        f"`{python} -m uv pip install --reinstall-package torch --torch-backend={backend} torch`"
    )


def _detect_gpu(device_index: int | None) -> DetectedGpu | None:
    """Identify the GPU through torch or, if torch detects none (as in a CPU build), through nvidia-smi."""
    if torch.cuda.is_available():
        capability = None if torch.version.hip else torch.cuda.get_device_capability(device_index)
        return DetectedGpu(torch.cuda.get_device_name(device_index), capability)
    if not shutil.which("nvidia-smi"):
        return None
    command = ["nvidia-smi", "--query-gpu=name,compute_cap", "--format=csv,noheader"]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    match = re.match(r"(.+), (\d+)\.(\d+)", output)
    if not match:
        return None
    name, major, minor = match.groups()
    return DetectedGpu(name, (int(major), int(minor)))
