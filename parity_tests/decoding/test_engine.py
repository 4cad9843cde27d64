"""Selecting a decoder, and running it on several threads."""

import dataclasses
import multiprocessing
import os
import subprocess
import sys
import textwrap
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from parity_tests.decoding.onnx_support import CUSTOM_CONFIG, requires_onnx_runtime
from parity_tests.pipeline.command_line import run_twinformer
from reference.config import SearchConfig
from reference.runtime.model_folder import load_model
from reference.runtime.paths import get_data_path
from torch_impl import Translator
from torch_impl.decoding import batching, engine
from torch_impl.decoding import search as twin
from torch_impl.decoding.eager import EagerBackend
from torch_impl.decoding.exported import store
from torch_impl.decoding.state import SearchState
from torch_impl.devices import host
from torch_impl.parity.cases import Case

ROWS = get_data_path("sample-test.tsv").read_text(encoding="utf-8").splitlines()[:4]
LINES = [row.split("\t")[0] for row in ROWS]


def run_python(script, environment=os.environ):
    """Run `script` in a new interpreter, and return the lines of its standard output."""
    command = [sys.executable, "-X", "utf8", "-c", textwrap.dedent(script)]
    return subprocess.check_output(command, env=environment, encoding="utf-8").splitlines()


@requires_onnx_runtime
def test_bundled_model_translates_without_torch_cache_writes_or_telemetry(tmp_path):
    script = """
        import os, sys
        from torch_impl.cli.app import app
        app(["translate", "\\u732b\\u304c\\u597d\\u304d\\u3067\\u3059\\u3002", "--device=cpu"], standalone_mode=False)
        print({"torch", "onnx"} & {*sys.modules}, os.environ["ORT_DISABLE_TELEMETRY"])
    """
    environment = os.environ | {"TWINFORMER_CACHE": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    del environment["ORT_DISABLE_TELEMETRY"]
    assert run_python(script, environment) == ["我喜欢猫。", "set() 1"]
    assert not list(tmp_path.iterdir())


def test_commands_use_the_pytorch_decoder_without_the_onnx_packages():
    script = """
        import sys
        sys.modules.update(dict.fromkeys(["onnx", "onnx_ir", "onnxruntime", "onnxscript"]))
        import torch_impl.runs.check, torch_impl.runs.demo
        from reference.config import ModelConfig
        from torch_impl.cli.app import app
        from torch_impl.decoding.exported.store import ExportError
        from torch_impl.parity.cases import Case
        from torch_impl.parity.decoding import compare_exported
        app(["translate", "\\u732b\\u304c\\u597d\\u304d\\u3067\\u3059\\u3002", "--device=cpu"], standalone_mode=False)
        try:
            next(compare_exported(Case(ModelConfig(), ())))
        except ExportError as error:  # which `check` reports as a skipped comparison
            print(error)
    """
    assert run_python(script) == ["我喜欢猫。", "ONNX Runtime is not installed"]


@pytest.mark.skipif(sys.platform != "linux", reason="the test reads /proc")
def test_translator_does_not_change_the_allocator_of_the_calling_process():
    script = """
        import mmap, pathlib
        from torch_impl import Translator

        def get_resident_bytes():
            return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

        Translator.load(device="cpu").translate("\\u732b")
        buffer = b"x" * 100_000_000
        resident_bytes = get_resident_bytes()
        del buffer
        print(resident_bytes - get_resident_bytes())
    """
    [released_bytes] = run_python(script)
    assert int(released_bytes) > 90_000_000


@pytest.mark.parametrize("arguments", [("translate", "猫"), ("evaluate", "pair.tsv")])
def test_commands_configure_the_allocator(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pair.tsv").write_text(ROWS[0], encoding="utf-8")
    monkeypatch.setattr(host, "configure_allocator", Mock())
    assert run_twinformer(*arguments).status == 0
    host.configure_allocator.assert_called_once()


@pytest.mark.parametrize(
    ("cuda", "hip", "has_driver", "expected"),
    [(None, None, True, False), ("13.0", None, False, False), ("13.0", None, True, True), (None, "7.0", False, True)],
)
def test_may_have_gpu_depends_on_the_torch_build_and_the_driver(cuda, hip, has_driver, expected, tmp_path, monkeypatch):
    assert host.may_have_gpu()  # always True once torch has been imported
    (tmp_path / "version.py").write_text(f"cuda, hip = {cuda!r}, {hip!r}")
    monkeypatch.setattr(host, "sys", SimpleNamespace(modules={}, platform="linux"))
    monkeypatch.setattr(host, "find_spec", lambda name: SimpleNamespace(origin=str(tmp_path / "__init__.py")))
    monkeypatch.setattr(host, "ctypes", SimpleNamespace(CDLL=Mock(side_effect=None if has_driver else OSError)))
    assert host.may_have_gpu() == expected


@requires_onnx_runtime
@pytest.mark.slow
def test_custom_architecture_gives_the_same_results_with_an_empty_full_or_unwritable_cache(
    small_run, tmp_path, monkeypatch, capsys
):
    trained_model = load_model(small_run)
    config = CUSTOM_CONFIG.with_overrides({"vocab_size": trained_model.config.vocab_size, "activation": "swiglu"})
    model = dataclasses.replace(trained_model, config=config, weights=Case(config, ()).weights, shortlist_mask_V=None)
    monkeypatch.setattr(engine.Engine, "eager_backend", None)  # any use of the PyTorch decoder now fails

    def search_with_cache(cache_directory):
        monkeypatch.setenv("TWINFORMER_CACHE", str(cache_directory))
        search = SearchConfig(limit_ratio=0, limit_extra=4)
        return engine.Engine(model, "cpu", "auto").search(model.tokenizer.encode(LINES), search)

    expected = search_with_cache(tmp_path / "cache")
    run_exporter = Mock(return_value=store.find_export(config))
    monkeypatch.setattr(store, "_run_exporter", run_exporter)
    assert search_with_cache(tmp_path / "cache") == expected
    run_exporter.assert_not_called()

    (tmp_path / "file").touch()  # not even root can create a directory inside a file
    assert search_with_cache(tmp_path / "file/cache") == expected
    assert "set TWINFORMER_CACHE to a writable directory" in capsys.readouterr().err


@requires_onnx_runtime
def test_failed_export_falls_back_to_pytorch_and_is_reported_once(small_run, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TWINFORMER_CACHE", str(tmp_path))
    failed_process = SimpleNamespace(stderr="...\nunsupported operator\n")
    monkeypatch.setattr(store, "subprocess", SimpleNamespace(run=Mock(return_value=failed_process)))
    translator = Translator.load(small_run, "cpu")
    results = [translator.search(LINES[0]), translator.search(LINES[0])]
    assert capsys.readouterr().err.count("could not be exported (unsupported operator)") == 1

    check_result = run_twinformer("check", "--model", small_run, "--device=cpu")
    assert check_result.status == 0
    assert "skipped  exported decoding and search (int8): the decoder could not be exported" in check_result.out

    monkeypatch.setattr(engine, "has_onnx_runtime", lambda: False)
    assert results == [Translator.load(small_run, "cpu").search(LINES[0])] * 2


@requires_onnx_runtime
def test_small_job_is_split_between_the_cores(monkeypatch):
    translator = Translator.load(device="cpu")
    barrier = threading.Barrier(2, timeout=60)

    def create_state_after_barrier(*arguments):
        barrier.wait()
        return SearchState(*arguments)

    monkeypatch.setattr(batching, "count_cores", lambda: 2)
    monkeypatch.setattr(twin, "SearchState", create_state_after_barrier)
    results = translator._engine.search(translator.tokenizer.encode(["猫が好きです。"] * 20), SearchConfig())
    assert [translator.tokenizer.decode(best.ids) for [best] in results] == ["我喜欢猫。"] * 20


def test_eager_workers_preserve_batch_order_and_restore_the_thread_count(monkeypatch):
    last_batch_done = threading.Event()
    thread_counts = []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(torch, "set_num_threads", thread_counts.append)

    def finish_first_batch_last(batch):
        if batch == [0]:
            assert last_batch_done.wait(60)
        if batch == [2]:
            last_batch_done.set()
        return batch

    batches = [[0], [1], [2]]
    with EagerBackend.allocate_workers(len(batches)) as workers:
        assert batching.map_batches(finish_first_batch_last, batches, workers) == batches
    assert thread_counts == [1, 1, 2]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="os.fork is not available")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("precision", ["int8", "float32"])
def test_process_forked_during_a_search_can_translate(precision, monkeypatch):
    translator = Translator.load(device="cpu", precision=precision)
    monkeypatch.setattr(batching, "MAX_CPU_BATCH_TOKENS", 100)
    expected = translator.search(LINES)
    parent_id = os.getpid()
    search_started = threading.Event()
    child_finished = threading.Event()

    def create_state_blocking_in_parent(*arguments):
        if os.getpid() == parent_id:
            search_started.set()
            child_finished.wait(120)
        return SearchState(*arguments)

    def translate_in_child():
        sys.exit(0 if translator.search(LINES) == expected else 1)

    monkeypatch.setattr(twin, "SearchState", create_state_blocking_in_parent)
    thread = threading.Thread(target=translator.search, args=[LINES])
    thread.start()
    assert search_started.wait(60)
    child = multiprocessing.get_context("fork").Process(target=translate_in_child)
    child.start()
    child.join(60)
    child.kill()
    child_finished.set()
    thread.join()
    assert child.exitcode == 0
