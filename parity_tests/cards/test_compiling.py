"""Cross-compilation of the Triton kernels for each supported GPU architecture."""

import json
import os
import subprocess
import sys

import pytest

from parity_tests.cards.gpu_specs import GPU_SPECS

pytest.importorskip("triton")

GPU_NAMES = ["a100", "4090", "h100", "b200", "5090"]
AMPERE_KERNELS = {"_attention_kernel", "_add_norm_forward_kernel", "_add_norm_backward_kernel", "_cross_entropy_kernel"}
HOPPER_KERNELS = AMPERE_KERNELS | {"_gated_matmul_kernel"}


@pytest.mark.slow
@pytest.mark.hypothesis  # selects this test for `make thorough`, which compiles every launch
def test_kernels_compile_for_all_architectures_within_the_shared_memory_limit(cache):
    command = [sys.executable, "-m", "parity_tests.cards.compile_kernels", *GPU_NAMES]
    # Triton's cache key includes the source and the target, so an edited kernel is recompiled.
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache.mkdir("triton"))}
    results = json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)
    for gpu_name in GPU_NAMES:
        gpu = GPU_SPECS[gpu_name]
        bytes_by_kernel = results[gpu_name]
        expected_kernels = HOPPER_KERNELS if gpu.capability >= (9, 0) else AMPERE_KERNELS
        assert bytes_by_kernel.keys() == expected_kernels
        assert 0 < max(bytes_by_kernel.values()) <= gpu.shared_memory_bytes, (gpu_name, bytes_by_kernel)
