"""The Hypothesis profile, process-wide settings and fixtures that all tests share."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from reference.runtime.paths import get_data_path
from torch_impl import train

# PARITY_THOROUGH=1 generates 100 times as many examples, with a new random seed on every run.
IS_THOROUGH = bool(os.environ.get("PARITY_THOROUGH"))
settings.register_profile(
    "parity",
    max_examples=2000 if IS_THOROUGH else 20,
    derandomize=not IS_THOROUGH,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
    report_multiple_bugs=False,
)
settings.load_profile("parity")
# Hypothesis also draws literals from imported modules, which would make the examples depend on the test order.
providers._get_local_constants = lambda: providers._local_constants
torch.set_num_threads(1)  # the tensors are small, and multithreaded OpenMP deadlocks in a forked child
os.environ["OMP_NUM_THREADS"] = "1"  # for subprocesses, and for CTranslate2, which also reads this variable
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

REQUIRES_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=REQUIRES_CUDA)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session", autouse=True)
def temporary_cache_directory(tmp_path_factory):
    """Set TWINFORMER_CACHE to a temporary directory, so that tests neither read nor write the user's cache."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("TWINFORMER_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def reset_thread_count():
    """Reset torch to one thread, because an earlier test or an example in the docs may have changed the count."""
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def small_run(tmp_path_factory):
    """The result of a completed 30-step training run. It is shared, so copy its directory before modifying it."""
    settings = {"width": 32, "ffn_width": 32, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 600}
    corpus_path = get_data_path("sample-train.tsv")
    output_directory = tmp_path_factory.mktemp("run") / "out"
    return train(corpus_path, output_directory, limit=400, steps=30, evaluations=2, settings=settings)


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: compiles code, installs packages or starts several processes")


def pytest_collection_modifyitems(items):
    """Schedule the slow tests first, so that parallel workers finish at about the same time."""
    items.sort(key=lambda item: item.get_closest_marker("slow") is None)
