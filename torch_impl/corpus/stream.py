"""Incremental reading of standard input."""

import codecs
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from torch_impl.corpus.files import CorpusFile

_MAX_READ_BYTES = 1 << 20


class _StandardInput(CorpusFile):
    def read_byte_chunks(self) -> Iterator[bytes]:
        chunk = os.read(sys.stdin.fileno(), _MAX_READ_BYTES)
        # The decoder buffers three bytes to detect a byte-order mark. Prepend one so that a shorter line cannot block.
        if len(chunk) < 3 and chunk.endswith(b"\n") and self.encoding == "utf-8":
            chunk = codecs.BOM_UTF8 + chunk
        while chunk:
            yield chunk
            chunk = os.read(sys.stdin.fileno(), _MAX_READ_BYTES)


def read_stdin_batches(encoding: str) -> Iterator[list[str]]:
    """Yield the complete lines that are available: one at a time from a terminal, 1 MiB at a time from a file.

    A line keeps the CR of a CRLF line ending.
    """
    stdin = _StandardInput(Path("standard input"), encoding)
    return stdin.split_lines(stdin.read_text_chunks(), terminator="\n")
