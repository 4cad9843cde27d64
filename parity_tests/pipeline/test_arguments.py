"""Argument handling that all commands share: help, usage errors, and wildcard expansion on Windows."""

import os
from types import SimpleNamespace

import pytest

from parity_tests.pipeline.command_line import assert_input_error, run_twinformer
from torch_impl.cli.app import app


@pytest.mark.parametrize("name", app.commands)
def test_help_shows_the_untruncated_command_summary(name):
    for arguments in (["--help"], [name, "--help"], [name, "-h"]):
        result = run_twinformer(*arguments)
        assert result.status == 0
        assert app.commands[name].help in " ".join(result.out.split())


@pytest.mark.parametrize(
    ("arguments", "expected_name"),
    [(["trian"], "trian"), (["train"], "CORPUS"), (["translate", "--beam", "x"], "--beam")],
)
def test_usage_error_names_the_invalid_argument(arguments, expected_name):
    assert_input_error(run_twinformer(*arguments), expected_name)


def test_windows_expands_wildcards_in_corpus_paths_but_not_in_sentences(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cats.tsv").write_text("猫が好きです。\t我喜欢猫。\n", encoding="utf-8")
    unexpanded_result = run_twinformer("translate", "*.tsv")
    assert unexpanded_result != run_twinformer("translate", "cats.tsv")

    monkeypatch.setattr("click.core.os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    assert run_twinformer("corpus", "*.tsv").out == "猫が好きです。\t我喜欢猫。\n"
    assert run_twinformer("translate", "*.tsv") == unexpanded_result
