"""Host queries and allocator settings that avoid importing torch, which takes longer than translating a sentence."""

import ctypes
import mmap
import os
import platform
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

TRAINING_HEAP_BYTES = 3 * 2**29  # an upper bound on the memory of one CPU training step with the `small` preset

# Parameters of glibc's `mallopt`, from malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


def may_have_gpu() -> bool:
    """Return False only if torch cannot detect a GPU: it is a CPU build, or a CUDA build with no NVIDIA driver."""
    spec = None if "torch" in sys.modules else find_spec("torch")
    if spec is None or spec.origin is None:
        return True
    build_info = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    if not build_info["cuda"]:
        return bool(build_info["hip"])
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def count_cores() -> int:
    """Return the thread count to use: torch's if torch is imported, else OMP_NUM_THREADS, else the number of CPUs."""
    if "torch" in sys.modules:
        import torch

        return torch.get_num_threads()
    requested_threads = os.environ.get("OMP_NUM_THREADS", "")
    if requested_threads.isdecimal() and int(requested_threads):
        return int(requested_threads)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def configure_allocator(huge_page_bytes: int = 0) -> None:
    """Make glibc keep freed memory, instead of returning it to the kernel and page-faulting again at the next step.

    The next `huge_page_bytes` of the heap use transparent huge pages, which cause far fewer page faults. They consume
    no memory until they are accessed.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.valloc.restype = ctypes.c_void_p
    size = ctypes.c_size_t(huge_page_bytes)
    block = ctypes.c_void_p(libc.valloc(size))
    libc.madvise(block, size, mmap.MADV_HUGEPAGE)
    libc.free(block)
