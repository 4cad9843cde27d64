"""The file of dropped rows that `twinformer corpus --rejected` writes."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from reference.errors import InputError
from reference.runtime.console import escape_unprintable
from torch_impl.corpus.entry import Entry

_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]+")


@contextmanager
def open_rejected_file(path: Path) -> Iterator[Callable[[Entry, str], None]]:
    """Create `path`, and yield a function that appends an entry and its drop reason as one TSV row.

    An existing file is never overwritten. After an error, the file is kept if it has rows, which help to diagnose the
    error, and is otherwise deleted, so that the command can be repeated.
    """
    try:
        file = path.open("x", encoding="utf-8", newline="\n")
    except FileExistsError:
        raise InputError(f"--rejected {path} already exists. Pass a new file name, or delete that file") from None
    except OSError as error:
        raise InputError(f"cannot create --rejected {path}: {error.strerror}. Pass another path") from None

    def write_row(entry: Entry, reason: str) -> None:
        cells = [f"{entry.location} {entry.number}", reason, entry.source, entry.target]
        file.write("\t".join(map(_escape_control_characters, cells)) + "\n")

    try:
        with file:
            yield write_row
    except BaseException:
        if path.stat().st_size == 0:
            path.unlink()
        raise


def _escape_control_characters(text: str) -> str:
    return _CONTROL_CHARACTERS.sub(lambda match: escape_unprintable(match[0]), text)
