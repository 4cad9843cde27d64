"""The project's two exception types, and the argument checks that raise `InputError`."""

import difflib
from collections.abc import Collection, Iterable

MAX_LISTED_CHOICES = 40


class InputError(ValueError):
    """An invalid file, option or setting. The message gives the cause and the remedy. Commands exit with status 2."""


class ParityError(AssertionError):
    """An implementation differs from the oracle. Commands exit with status 1."""


def require(condition: bool, message: str) -> None:
    """Raise `InputError(message)` unless `condition` is true."""
    if not condition:
        raise InputError(message)


def validate_choices(names: Iterable[str], choices: Collection[str], kind: str) -> None:
    """Raise `InputError` at the first of `names` that is not in `choices`. `kind` is a noun, such as "preset"."""
    for name in names:
        if name in choices:
            continue
        close_matches = difflib.get_close_matches(str(name), choices, n=5, cutoff=0.7)
        if close_matches:
            raise InputError(f"unknown {kind} {name!r}: did you mean {', '.join(close_matches)}?")
        raise InputError(f"unknown {kind} {name!r}: choose from {', '.join(list(choices)[:MAX_LISTED_CHOICES])}")
