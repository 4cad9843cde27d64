"""Resolve user-supplied paths and the paths of package data."""

import os
from importlib.resources import files
from pathlib import Path


def expand_user_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` with a leading ~ expanded. `Path.expanduser` would raise for a file name such as ~draft.tsv."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def get_data_path(name: str) -> Path:
    """Return the path of the file or directory `name` in the installed `twinformer_data` package."""
    return Path(str(files("twinformer_data") / name))
