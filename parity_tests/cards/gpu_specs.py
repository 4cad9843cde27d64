"""The specifications of common GPUs, as torch reports them."""

from typing import NamedTuple


class GpuSpec(NamedTuple):
    name: str
    capability: tuple[int, int]
    sm_count: int  # streaming multiprocessors
    memory_gib: int
    shared_memory_bytes: int | None  # the opt-in maximum per block, which ROCm does not report
    gfx_name: str | None = None  # the architecture of an AMD GPU
    is_windows: bool = False  # Triton is not available on Windows


GPU_SPECS = {
    "t4": GpuSpec("T4", (7, 5), sm_count=40, memory_gib=15, shared_memory_bytes=65_536),
    "a100": GpuSpec("A100", (8, 0), sm_count=108, memory_gib=40, shared_memory_bytes=166_912),
    "4090": GpuSpec("RTX 4090", (8, 9), sm_count=128, memory_gib=24, shared_memory_bytes=101_376),
    "h100": GpuSpec("H100", (9, 0), sm_count=132, memory_gib=80, shared_memory_bytes=232_448),
    "b200": GpuSpec("B200", (10, 0), sm_count=148, memory_gib=180, shared_memory_bytes=232_448),
    "5090": GpuSpec("RTX 5090", (12, 0), sm_count=170, memory_gib=32, shared_memory_bytes=101_376),
    "rocm": GpuSpec(
        "Radeon RX 7900 XTX", (11, 0), sm_count=48, memory_gib=24, shared_memory_bytes=None, gfx_name="gfx1100"
    ),
    "windows": GpuSpec("RTX 3060", (8, 6), sm_count=28, memory_gib=12, shared_memory_bytes=101_376, is_windows=True),
}
