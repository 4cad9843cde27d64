"""Parse `--set KEY=VALUE` options."""

import tomllib
from collections.abc import Sequence
from typing import Any

from reference.errors import require


def parse_overrides(assignments: Sequence[str] | None) -> dict[str, Any]:
    """Convert `KEY=VALUE` strings to a dictionary. If a key is repeated, its last value is used."""
    overrides = {}
    for assignment in assignments or []:
        key, separator, value = assignment.partition("=")
        require(bool(separator), f"--set takes KEY=VALUE, not {assignment!r}")
        overrides[key.strip()] = _parse_value(value.strip())
    return overrides


def _parse_value(text: str) -> Any:
    """Parse `text` as a case-insensitive TOML value. Return it unchanged if it is not one, as with `relu`."""
    literal = text.lower()
    if literal.startswith("."):
        literal = "0" + literal  # TOML rejects .5
    try:
        return tomllib.loads(f"value = {literal}")["value"]
    except tomllib.TOMLDecodeError:
        return text
