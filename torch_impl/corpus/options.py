"""The options that control how corpus files are read."""

import codecs
import re
from dataclasses import dataclass

from reference.errors import InputError

_LANGUAGE_CODE = re.compile("[A-Za-z]+([-_][A-Za-z0-9]+)*")


def _is_pair(values: tuple[str, str]) -> bool:
    return len(values) == 2 and not isinstance(values, str)


@dataclass(frozen=True)
class ReadOptions:
    """The validated values of --langs, --columns, --encoding and --trust-corpus."""

    langs: tuple[str, str] = ("ja", "zh")
    columns: tuple[str, str] | None = None  # Header names, or numbers counted from 1. None detects the columns.
    encoding: str = "utf-8"  # A byte-order mark overrides it.
    trust_corpus: bool = False  # True skips the checks for swapped, garbled and misaligned files.
    # True reads as the first release did: without statuses, and without the placeholders and segments of TMX and XLIFF.
    # It reproduces the corpus fingerprint of a run that was started then, so that the run can resume.
    legacy_text: bool = False

    def __post_init__(self) -> None:
        if not _is_pair(self.langs) or not all(map(_LANGUAGE_CODE.fullmatch, self.langs)):
            raise InputError(f"--langs takes two language codes, such as ja zh, not {self.langs!r}")
        if self.langs[0].lower() == self.langs[1].lower():
            raise InputError(
                f"--langs takes two different codes, not {self.langs!r}. "
                "For a monolingual task, add subtags, such as ja-plain ja-polite"
            )
        if self.columns is not None and (not _is_pair(self.columns) or {"", "0"} & set(self.columns)):
            raise InputError(f"--columns takes two header names, or two numbers counted from 1, not {self.columns!r}")
        try:
            "".encode(codecs.lookup(self.encoding).name)  # Unlike lookup, encode rejects codecs such as rot13 and zip.
        except (LookupError, ValueError):
            raise InputError(f"unknown --encoding {self.encoding!r}. Common values are gbk, cp932 and big5") from None
