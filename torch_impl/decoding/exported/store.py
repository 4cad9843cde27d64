"""Storage for exported graphs: the package ships those of the presets, and the user's cache holds the others."""

import dataclasses
import hashlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from reference.config import ModelConfig
from reference.runtime.atomic import atomic_write
from torch_impl.decoding.exported.cache_key import PACKAGE_DIRECTORY, get_export_file_name

SHIPPED_DIRECTORY = Path(__file__).with_name("shipped")


class ExportedGraphs(NamedTuple):
    """Serialized ONNX models, without their weights."""

    encode_source: bytes
    decode_step: bytes
    int8_matmul: bytes  # a single MatMulInteger node, which tests whether the processor's int8 matmul saturates


class ExportError(Exception):
    """The exported decoder is unavailable, so the PyTorch decoder must be used."""


def has_onnx_runtime() -> bool:
    """Return whether ONNX Runtime can be imported. It has no build for some Python versions and platforms."""
    try:
        import onnxruntime  # noqa: F401
    except ImportError:
        return False
    return True


def load_export(config: ModelConfig) -> ExportedGraphs:
    """Return the graphs for the architecture of `config`, exporting them if necessary, or raise `ExportError`."""
    if not has_onnx_runtime():
        raise ExportError("ONNX Runtime is not installed")
    return find_export(config) or _create_export(config)


def find_export(config: ModelConfig) -> ExportedGraphs | None:
    """Return the shipped or cached graphs for the architecture of `config`, or None if there are none."""
    file_name = get_export_file_name(config)
    return read_export(SHIPPED_DIRECTORY / file_name) or read_export(_get_export_cache_directory() / file_name)


def write_export(graphs: ExportedGraphs, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file, ZipFile(file, "w") as archive:
        for name, model in graphs._asdict().items():
            archive.writestr(ZipInfo(f"{name}.onnx"), model, ZIP_DEFLATED)
        archive.comment = _compute_checksum(graphs)


def read_export(path: Path) -> ExportedGraphs | None:
    """Return the graphs in the archive at `path`, or None if it is missing or corrupted."""
    try:
        with ZipFile(path) as archive:
            graphs = ExportedGraphs(*(archive.read(f"{name}.onnx") for name in ExportedGraphs._fields))
    except Exception:  # a corrupted header can raise NotImplementedError, RuntimeError, EOFError and other types
        return None
    return graphs if archive.comment == _compute_checksum(graphs) else None


def _compute_checksum(graphs: ExportedGraphs) -> bytes:
    """Hash the verified `graphs`. Unlike the archive's CRCs, this also detects a graph that was edited and rezipped."""
    return b" ".join(hashlib.sha256(model).hexdigest().encode() for model in graphs)


def _create_export(config: ModelConfig) -> ExportedGraphs:
    """Export `config`, and try to cache the graphs. They are returned even if the cache is read-only."""
    print("exporting the CPU decoder for this model architecture; the result will be cached", file=sys.stderr)
    file_name = get_export_file_name(config)
    with tempfile.TemporaryDirectory() as temporary_directory:
        graphs = _run_exporter(config, Path(temporary_directory, file_name))
    try:
        write_export(graphs, _get_export_cache_directory() / file_name)
    except OSError as error:
        print(f"cannot cache the export ({error}): set TWINFORMER_CACHE to a writable directory", file=sys.stderr)
    return graphs


def _run_exporter(config: ModelConfig, path: Path) -> ExportedGraphs:
    """Export `config` to `path` in a subprocess, because torch's exporter is not thread-safe and prints warnings."""
    config_json = json.dumps(dataclasses.asdict(config))
    process = subprocess.run(
        [sys.executable, "-m", "torch_impl.parity.exporting", config_json, str(path)],
        cwd=PACKAGE_DIRECTORY.parent,  # so that the subprocess imports this copy of the package
        input="",
        capture_output=True,
        text=True,
        errors="replace",
    )
    if graphs := read_export(path):
        return graphs
    last_line = process.stderr.strip().rpartition("\n")[2]
    cause = last_line or f"exit status {process.returncode}"
    raise ExportError(f"the decoder could not be exported ({cause})")


def _get_export_cache_directory() -> Path:
    # Imported here, so that loading a shipped export does not import platformdirs.
    from reference.runtime.cache_directory import get_cache_directory

    return get_cache_directory() / "exported"
