"""Print aligned text in a terminal, where a Chinese or Japanese character is two columns wide."""

import shutil
import textwrap
import unicodedata
from collections.abc import Iterable, Sequence

COLUMN_SEPARATOR = "  "
MAX_PARAGRAPH_WIDTH = 100


def get_display_width(text: str) -> int:
    """Return the number of terminal columns that `text` occupies."""
    width = 0
    for character in text:
        if unicodedata.east_asian_width(character) in ("W", "F"):
            width += 2
        elif not unicodedata.combining(character):
            width += 1
    return width


def get_terminal_width() -> int:
    return shutil.get_terminal_size().columns


def get_column_widths(rows: Sequence[Sequence[str]]) -> list[int]:
    return [max(map(get_display_width, column)) for column in zip(*rows, strict=True)]


def get_table_width(rows: Sequence[Sequence[str]]) -> int:
    column_widths = get_column_widths(rows)
    return sum(column_widths) + len(COLUMN_SEPARATOR) * (len(column_widths) - 1)


def pad_cell(text: str, width: int, align: str = "<") -> str:
    """Pad `text` with spaces to `width` terminal columns. `align` is "<" for left or ">" for right."""
    padding = " " * (width - get_display_width(text))
    return text + padding if align == "<" else padding + text


def print_paragraph(text: str) -> None:
    """Print a blank line, and then `text` wrapped to the terminal width."""
    print("\n" + textwrap.fill(text, min(get_terminal_width(), MAX_PARAGRAPH_WIDTH) - 1))


def print_tokens(prefix: str, tokens: Iterable[str]) -> None:
    """Print `prefix` and `tokens`, separated by spaces. Continuation lines are indented by the width of `prefix`."""
    line = prefix
    for token in tokens:
        if get_display_width(f"{line} {token}") >= get_terminal_width():
            print(line)
            line = " " * get_display_width(prefix)
        line += f" {token}"
    print(line)


def print_table(rows: Sequence[Sequence[str]], align: str, header_column_count: int = 1) -> None:
    """Print `rows`. `align` has "<" or ">" for each column, and its last character applies to any further columns.

    Columns beyond the terminal width continue in another block, which repeats the first `header_column_count` columns.
    """
    columns = []
    for index, width in enumerate(get_column_widths(rows)):
        column_align = align[min(index, len(align) - 1)]
        columns.append([pad_cell(row[index], width, column_align) for row in rows])

    blocks = [columns[: header_column_count + 1]]
    for column in columns[header_column_count + 1 :]:
        first_row = [cells[0] for cells in [*blocks[-1], column]]
        if get_table_width([first_row]) >= get_terminal_width():
            blocks.append(columns[:header_column_count])
        blocks[-1].append(column)

    for index, block in enumerate(blocks):
        if index > 0:
            print()
        for row in zip(*block, strict=True):
            print(COLUMN_SEPARATOR.join(row).rstrip())
