"""The file names of exports, and reading them from the package and the cache."""

import dataclasses
import io
from zipfile import ZipFile

import pytest

import reference.config
from parity_tests.decoding.onnx_support import BUNDLED_CONFIG, CUSTOM_CONFIG
from torch_impl.decoding.exported import cache_key, store
from torch_impl.decoding.exported.cache_key import get_export_file_name
from torch_impl.training.presets import PRESETS

FAKE_GRAPHS = store.ExportedGraphs(b"encoder", b"step", b"matmul")
TRACED_SOURCE = '''"""Module docstring."""
def scale[T](values: T, factor):
    """Function docstring."""
    if factor:  # trailing comment
        values = values * factor
    # comment line
    return values, "# string", f"{{{factor!r:>{3}}}} {"#"} 1"
'''


@pytest.fixture
def hash_source(tmp_path, monkeypatch):
    """A function that returns the export's file name when its argument is the only traced source file."""
    monkeypatch.setattr(cache_key, "PACKAGE_DIRECTORY", tmp_path)
    (tmp_path / "model").mkdir()

    def get_file_name(source):
        (tmp_path / "model/layers.py").write_bytes(source.encode())
        return get_export_file_name(BUNDLED_CONFIG)

    return get_file_name


def test_package_ships_current_exports_of_exactly_the_presets_and_the_bundled_model():
    shipped_names = {path.name for path in store.SHIPPED_DIRECTORY.iterdir()}
    configs = [BUNDLED_CONFIG, *(preset.model for preset in PRESETS.values())]
    expected_names = {get_export_file_name(config) for config in configs}
    assert shipped_names == expected_names, "the traced code has changed: run python -m torch_impl.parity.exporting"


def test_file_name_depends_on_the_architecture_and_constants_but_not_on_vocab_size_or_dropout(monkeypatch):
    file_name = get_export_file_name(BUNDLED_CONFIG)
    assert get_export_file_name(dataclasses.replace(BUNDLED_CONFIG, vocab_size=99, dropout=0.3)) == file_name
    assert get_export_file_name(dataclasses.replace(BUNDLED_CONFIG, heads=2)) != file_name
    monkeypatch.setattr(reference.config, "NORM_EPSILON", 1e-6)
    assert get_export_file_name(BUNDLED_CONFIG) != file_name


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("trailing comment", "edited"),
        ("    # comment line\n", "\n\n"),
        ("Module docstring.", "Two\n\nlines."),
        ('    """Function docstring."""\n', ""),
        ("T, factor", "T,\n    factor"),
        ("\n", "\r\n"),
    ],
)
def test_editing_comments_docstrings_or_whitespace_keeps_the_file_name(old, new, hash_source):
    assert old in TRACED_SOURCE
    assert hash_source(TRACED_SOURCE.replace(old, new)) == hash_source(TRACED_SOURCE)


@pytest.mark.parametrize(
    ("old", "new"),
    [("* factor", "/ factor"), ("    return", "        return"), ("# string", "# edited"), ("} 1", "} 2")],
)
def test_editing_code_changes_the_file_name(old, new, hash_source):
    assert hash_source(TRACED_SOURCE.replace(old, new)) != hash_source(TRACED_SOURCE)


@pytest.fixture
def cached_path(tmp_path, monkeypatch):
    """The path of an export of `CUSTOM_CONFIG` in a new cache, which contains `FAKE_GRAPHS`."""
    monkeypatch.setenv("TWINFORMER_CACHE", str(tmp_path))
    path = tmp_path / "exported" / get_export_file_name(CUSTOM_CONFIG)
    store.write_export(FAKE_GRAPHS, path)
    assert store.find_export(CUSTOM_CONFIG) == FAKE_GRAPHS
    return path


def test_no_truncation_or_corrupted_byte_raises_or_changes_the_graphs(cached_path):
    content = cached_path.read_bytes()
    for index in range(len(content)):
        assert store.read_export(io.BytesIO(content[:index])) is None
        for bit_mask in (0x01, 0xFF):
            corrupted = bytearray(content)
            corrupted[index] ^= bit_mask
            assert store.read_export(io.BytesIO(corrupted)) in (None, FAKE_GRAPHS)  # some header fields are unused


def test_valid_archive_with_a_corrupted_graph_is_treated_as_missing(cached_path):
    with ZipFile(cached_path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
        comment = archive.comment
    members["decode_step.onnx"] = b"corrupted"
    with ZipFile(cached_path, "w") as archive:
        archive.comment = comment
        for name, content in members.items():
            archive.writestr(name, content)
    assert store.find_export(CUSTOM_CONFIG) is None
