"""Reproducibility of the derandomized Hypothesis examples."""

from importlib import import_module

from hypothesis import given, settings

from parity_tests.strategies import seeds


def test_derandomized_examples_do_not_depend_on_imported_modules(tmp_path, monkeypatch):
    @settings(derandomize=True, max_examples=400)
    @given(seed=seeds)
    def collect_examples(examples, seed):
        examples.append(seed)

    examples_before = []
    collect_examples(examples_before)
    (tmp_path / "integer_literals.py").write_text(f"NUMBERS = {list(range(1000, 1500))}", encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    import_module("integer_literals")
    examples_after = []
    collect_examples(examples_after)
    assert examples_before == examples_after
