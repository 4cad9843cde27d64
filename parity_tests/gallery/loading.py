"""Loads a gallery file, optionally with a change to its source, as if it were the user's model.py."""

import linecache
from pathlib import Path
from types import SimpleNamespace

from parity_tests import check_model

GALLERY_DIRECTORY = Path(__file__).parent


def read_model_source(name):
    return (GALLERY_DIRECTORY / f"{name}.py").read_text(encoding="utf-8")


def load_model_file(name, old="", new=""):
    """Return the globals of the gallery file `name`, with its one occurrence of `old` replaced by `new`."""
    source = read_model_source(name)
    assert not old or source.count(old) == 1, f"{name}.py contains {old!r} {source.count(old)} times"
    source = source.replace(old, new)
    linecache.cache["model.py"] = (len(source), None, source.splitlines(keepends=True), "model.py")
    namespace = {"__name__": "model", "call": None, "PAD": 0, "CHECK_OPTIONS": {}}
    exec(compile(source, "model.py", "exec"), namespace)
    return SimpleNamespace(**namespace)


def check_model_file(name, old="", new="", **options):
    """Run `check_model` on the model that `load_model_file` returns."""
    module = load_model_file(name, old, new)
    return check_model(module.Model(), module.call, module.PAD, **module.CHECK_OPTIONS | options)
