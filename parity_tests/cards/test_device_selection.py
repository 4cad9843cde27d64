"""Device selection, precision selection and installation advice on simulated GPUs."""

import subprocess
from types import SimpleNamespace

import pytest
import torch

from parity_tests.cards.gpu_specs import GPU_SPECS
from parity_tests.cards.simulation import CUDA_13_ARCH_LIST, simulate_gpu
from parity_tests.pipeline.command_line import assert_input_error, run_twinformer
from reference.errors import InputError
from torch_impl.devices import installation
from torch_impl.devices.selection import select_device, select_precision

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the simulator requires a machine without a GPU")

CUDA_12_6_ARCH_LIST = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]
GTX_1080 = GPU_SPECS["t4"]._replace(name="GTX 1080", capability=(6, 1))


@pytest.fixture(autouse=True)
def unset_visible_devices(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("capability", "gfx_name", "expected"),
    [
        ((6, 1), None, "float32"),
        ((7, 0), None, "float16"),
        ((8, 0), None, "bfloat16"),
        ((10, 3), "gfx1030", "float16"),
        ((9, 0), "gfx90a:sramecc+", "bfloat16"),
        ((9, 0), "gfx906", "float16"),
    ],
)
def test_auto_precision_is_the_fastest_native_type(capability, gfx_name, expected):
    with simulate_gpu(GPU_SPECS["t4"]._replace(capability=capability, gfx_name=gfx_name)):
        assert select_precision("auto", torch.device("cuda")) == expected


@pytest.mark.parametrize(
    ("capability", "arch_list", "expected"),
    [
        ((6, 1), CUDA_13_ARCH_LIST, "cpu"),
        ((6, 1), CUDA_12_6_ARCH_LIST, "cuda"),
        ((12, 0), CUDA_12_6_ARCH_LIST, "cpu"),
        ((12, 0), CUDA_13_ARCH_LIST, "cuda"),
        ((8, 9), ["sm_86"], "cuda"),
        ((8, 0), ["sm_75", "sm_86"], "cpu"),
        ((9, 0), ["sm_80", "sm_100"], "cpu"),
        ((12, 0), ["sm_90", "compute_90"], "cuda"),
        ((8, 9), ["compute_90"], "cpu"),
        ((9, 0), ["sm_90a"], "cuda"),
        ((10, 3), ["sm_100a"], "cpu"),
        ((12, 0), ["compute_90a"], "cpu"),
        ((10, 3), ["sm_100f"], "cuda"),
        ((12, 0), ["compute_100f"], "cpu"),
        ((8, 0), [], "cuda"),
    ],
)
def test_nvidia_gpu_is_the_default_only_with_a_compatible_cubin_or_ptx(capability, arch_list, expected):
    with simulate_gpu(GPU_SPECS["t4"]._replace(capability=capability), arch_list):
        assert select_device().type == expected
        assert (installation.get_installation_advice() is None) == (expected == "cuda")


@pytest.mark.parametrize(
    ("gfx_name", "arch_list", "expected"),
    [
        ("gfx90a:sramecc+:xnack-", ["gfx90a", "gfx1100"], "cuda"),
        ("gfx1201", ["gfx90a", "gfx1100"], "cpu"),
        ("gfx1031", ["gfx10-3-generic"], "cuda"),
        ("gfx1010", ["gfx10-3-generic"], "cpu"),
        ("gfx1201", ["amdgcnspirv"], "cuda"),
    ],
)
def test_amd_gpu_is_the_default_only_with_a_compatible_gfx_target(gfx_name, arch_list, expected):
    with simulate_gpu(GPU_SPECS["rocm"]._replace(gfx_name=gfx_name), arch_list):
        assert select_device().type == expected


def test_device_index_out_of_range_is_rejected_with_the_device_count():
    with simulate_gpu(GPU_SPECS["t4"]), pytest.raises(InputError, match="'cuda:1' is not available.* detects 1 CUDA"):
        select_device("cuda:1")


def assert_train_prints_advice(output_directory, *, gpu_name, backend):
    """Assert that `train` prints the advice before it reads the corpus, and that `--device=cuda` fails with it."""
    arguments = ["train", "missing.tsv", "--out", output_directory]
    advice, error_message = run_twinformer(*arguments).err.splitlines()
    assert gpu_name in advice
    assert f"--torch-backend={backend} torch" in advice
    assert "missing.tsv" in error_message
    assert_input_error(run_twinformer(*arguments, "--device=cuda"), f"--torch-backend={backend}")


@pytest.mark.parametrize(
    ("gpu", "arch_list", "backend"),
    [
        pytest.param(GTX_1080, CUDA_13_ARCH_LIST, "cu126", id="too old"),
        pytest.param(GPU_SPECS["5090"], CUDA_12_6_ARCH_LIST, "auto", id="too new"),
        pytest.param(GPU_SPECS["rocm"], ["gfx90a"], "auto", id="other gfx target"),
    ],
)
def test_train_prints_installation_advice_for_an_incompatible_gpu(gpu, arch_list, backend, tmp_path):
    with simulate_gpu(gpu, arch_list):
        assert_train_prints_advice(tmp_path / "run", gpu_name=gpu.name, backend=backend)


@pytest.mark.parametrize(
    ("gpu_name", "capability", "backend"), [("GeForce RTX 4060", "8.9", "auto"), ("GeForce GTX 1080", "6.1", "cu126")]
)
def test_train_prints_installation_advice_if_only_nvidia_smi_detects_the_gpu(
    gpu_name, capability, backend, tmp_path, monkeypatch
):
    nvidia_smi_result = SimpleNamespace(stdout=f"{gpu_name}, {capability}\n")
    monkeypatch.setattr(installation.shutil, "which", lambda name: name)
    monkeypatch.setattr(subprocess, "run", lambda *args, **kwargs: nvidia_smi_result)
    assert_train_prints_advice(tmp_path / "run", gpu_name=gpu_name, backend=backend)
