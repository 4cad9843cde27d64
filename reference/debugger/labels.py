"""Convert token ids to printable labels."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Protocol

from reference.runtime.console import escape_unprintable
from reference.runtime.tokenizer import SPACE_MARK

_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
_BYTE_INDEX_MARKS = "①②③④"


class Vocabulary(Protocol):
    def piece(self, token_id: int, /) -> str: ...


def format_tokens(tokenizer: Vocabulary, ids: Iterable[int]) -> list[str]:
    """Return one label per token of `ids`. The three UTF-8 byte tokens of 猫 become 猫①, 猫② and 猫③."""
    labels: list[str] = []
    for is_byte_group, tokens in groupby(map(tokenizer.piece, ids), key=_is_byte_token):
        if is_byte_group:
            labels += _format_bytes(bytes(int(token[1:-1], 16) for token in tokens))
        else:
            labels += tokens
    return [escape_unprintable(label).replace(SPACE_MARK, "␣").replace(" ", "␣") for label in labels]


def format_token(tokenizer: Vocabulary, token_id: int) -> str:
    return format_tokens(tokenizer, [token_id])[0]


def _is_byte_token(token: str) -> bool:
    return _BYTE_TOKEN.fullmatch(token) is not None


def _format_bytes(data: bytes) -> Iterator[str]:
    """Yield one label per byte of `data`. A control byte or an invalid UTF-8 byte is shown in hexadecimal."""
    for character in data.decode(errors="surrogateescape"):
        encoded = character.encode(errors="surrogateescape")
        if len(encoded) > 1:
            for mark in _BYTE_INDEX_MARKS[: len(encoded)]:
                yield character + mark
        elif character.isprintable():
            yield character
        else:
            yield f"<0x{encoded[0]:02X}>"
