"""Tests of the test suite: every bug in bugs.toml is detected, and the error names the component that has it."""

import inspect
import re
import tomllib
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from unittest import SkipTest

import pytest
import torch
from hypothesis import Phase, settings

from parity_tests.decoding import test_search
from parity_tests.model import test_twins_agree
from parity_tests.mutants.injection import find_first_failure, inject_source
from parity_tests.pipeline import test_translate
from parity_tests.training import test_float16, test_initialization, test_loop, test_packing, test_step

# The modules that define the tests named in bugs.toml.
TEST_MODULES = [
    test_search,
    test_twins_agree,
    test_translate,
    test_step,
    test_float16,
    test_initialization,
    test_loop,
    test_packing,
]


def iterate_bugs(table, module_path=()):
    """Yield a pytest parameter (module name, bug) for each bug in the nested TOML `table`."""
    for key, value in table.items():
        if "old" in value:
            yield pytest.param(".".join(module_path), value, id=key)
        else:
            yield from iterate_bugs(value, (*module_path, key))


BUGS = list(iterate_bugs(tomllib.loads(Path(__file__).with_name("bugs.toml").read_text(encoding="utf-8"))))


def assert_test_fails(test_name, tmp_path, monkeypatch):
    [test] = {getattr(module, test_name) for module in TEST_MODULES if hasattr(module, test_name)}
    if hasattr(test, "hypothesis"):  # its explicit examples must detect the bug, since generated ones may change
        monkeypatch.setattr(test, "_hypothesis_internal_use_settings", settings(phases=[Phase.explicit]))
    available_arguments = {
        "device": torch.device("cpu"),
        "tmp_path": tmp_path,
        "positions": "rotary",
        "recipe_name": "packed",
        "is_packed": True,
        "init": "scaled",
    }
    arguments = {name: available_arguments[name] for name in inspect.signature(test).parameters}
    # Hypothesis raises `SkipTest` if there is no explicit example. That must fail this test, not skip it.
    with pytest.raises(AssertionError), suppress(SkipTest):
        test(**arguments)


def test_parity_check_passes_without_an_injected_bug():
    assert find_first_failure() is None


@pytest.mark.parametrize(("module_name", "bug"), BUGS)
def test_injected_bug_is_detected(module_name, bug, tmp_path, monkeypatch):
    module = import_module(module_name)
    source = inspect.getsource(module)
    assert source.count(bug["old"]) == 1, f"{bug['old']!r} must occur exactly once in {module_name}: update bugs.toml"
    with inject_source(module, source.replace(bug["old"], bug["new"])):
        if "error_pattern" in bug:
            message = find_first_failure()
            assert message is not None, "the parity check passed"
            assert re.match(bug["error_pattern"], message)
        else:
            assert_test_fails(bug["test"], tmp_path, monkeypatch)
