"""A cached `torch.compile`, and a check for the toolchain that it requires."""

import functools
import os
import shutil
import sys
import sysconfig
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import torch


def can_compile(device: torch.device) -> bool:
    """Return whether Inductor can run: it needs Python.h, and a C++ compiler (CPU) or Triton and a C compiler (GPU)."""
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return False
    if device.type == "cuda":
        has_triton = find_spec("triton") is not None and torch.cuda.get_device_capability(device) >= (7, 0)
        return has_triton and shutil.which(os.environ.get("CC", "gcc")) is not None
    default_compiler = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
    return shutil.which(os.environ.get("CXX", default_compiler)) is not None


def compile_function[Function: Callable[..., Any]](function: Function, /) -> Function:
    return cast(Function, _compile(function))


@functools.cache
def _compile(function: Callable[..., object]) -> Callable[..., object]:
    # Each model trained in this process recompiles the same function, and the default `recompile_limit` is only 8.
    config = torch._dynamo.config
    raise_recompile_limit = config.patch(recompile_limit=config.accumulated_recompile_limit)
    return raise_recompile_limit(torch.compile(function, dynamic=False, fullgraph=True))
