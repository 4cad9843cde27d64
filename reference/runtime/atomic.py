"""Atomic file writes."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` when the block succeeds.

    If the process is killed or the disk is full, `path` keeps its previous content.
    """
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)


def write_json(path: Path, value: object) -> None:
    write_bytes(path, json.dumps(value, indent=2).encode() + b"\n")
