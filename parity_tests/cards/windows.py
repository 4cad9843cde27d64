"""Windows file locking, simulated on Linux: an open or memory-mapped file cannot be deleted or replaced."""

import errno
import os
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch


def list_locked_files():
    """Return the paths of the files that this process has open or memory-mapped, according to /proc."""
    mappings = Path("/proc/self/maps").read_text().splitlines()
    paths = {mapping.split(maxsplit=5)[-1] for mapping in mappings}
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            paths.add(str(descriptor.readlink()))
    return paths


def reject_locked_files(function):
    """Wrap the `os` function `function`, so that it raises `PermissionError` if a path argument is locked."""

    def wrapper(*paths, **kwargs):
        dir_fd = kwargs.get("dir_fd")
        directory = Path.cwd() if dir_fd is None else Path(f"/proc/self/fd/{dir_fd}")
        for path in paths:
            if str((directory / path).resolve()) in list_locked_files():
                raise PermissionError(errno.EACCES, "it is being used by another process", str(path))
        return function(*paths, **kwargs)

    return wrapper


@contextmanager
def simulate_windows_file_locking():
    with ExitStack() as stack:
        for name in ("unlink", "remove", "rename", "replace"):
            stack.enter_context(patch.object(os, name, reject_locked_files(getattr(os, name))))
        yield
