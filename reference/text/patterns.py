"""Regular expressions that are compiled on first use.

Compiling all of this package's patterns takes longer than translating a sentence, and one sentence needs few of them.
"""

import re
from typing import Any, cast


class _LazyPattern:
    def __init__(self, pattern: str, flags: int) -> None:
        self.pattern = pattern
        self._flags = flags

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(re.compile(self.pattern, self._flags), name)
        setattr(self, name, attribute)  # later accesses do not call `__getattr__`
        return attribute


def compile_lazily(pattern: str, flags: int = 0) -> re.Pattern[str]:
    """Return an object with the methods of `re.compile(pattern, flags)`, which it calls when one is first used."""
    return cast(re.Pattern[str], _LazyPattern(pattern, flags))
