"""The `translate` command."""

import json
import os
import re
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from reference.config import SearchConfig
from reference.errors import require
from reference.runtime.console import escape_unprintable, validate_argument_encoding
from torch_impl.cli import options
from torch_impl.cli.options import option
from torch_impl.corpus.options import ReadOptions

if TYPE_CHECKING:
    from reference.text.translation import Translation

STARTUP_HEAP_BYTES = 128 * 2**20  # loading the bundled model page-faults on about this much memory
_PATH_SYNTAX = re.compile(r"[/\\]|\.[A-Za-z0-9]+$")  # a directory separator or a file extension


@click.command(epilog="Without TEXT, it translates each line of standard input: twinformer translate < FILE")
@click.argument("text", nargs=-1)
@options.model
@options.beam
@option(
    "--n-best", type=int, metavar="N", help="Print the N best translations of each line, as line<TAB>score<TAB>text."
)
@option("--glossary", metavar="CORPUS", help="Source terms and their required translations.")
@options.as_json
@options.device
@options.precision
@options.encoding
@options.trust_corpus
def translate(
    text: tuple[str, ...],
    model: Path | None,
    beam: int,
    n_best: int | None,
    glossary: str | None,
    as_json: bool,
    device: str | None,
    precision: str,
    encoding: str,
    trust_corpus: bool,
) -> None:
    """Translate text, with one output line for each input line."""
    from torch_impl.corpus.stream import read_stdin_batches
    from torch_impl.decoding.translator import Translator
    from torch_impl.devices.host import configure_allocator

    search = SearchConfig(beam=beam) if n_best is None else SearchConfig(beam=max(beam, n_best), n_best=n_best)
    read_options = ReadOptions(encoding=encoding)
    sentences = [_validate_text_argument(argument) for argument in text]
    configure_allocator(huge_page_bytes=STARTUP_HEAP_BYTES)
    translator = Translator.load(model, device, precision)
    terms = translator.glossary(glossary, read_options.encoding, trust_corpus=trust_corpus)
    batches: Iterable[list[str]] = [sentences] if sentences else read_stdin_batches(read_options.encoding)
    if not sentences:
        # A translation ends with the CR of its input line, so Windows must not add another.
        sys.stdout.reconfigure(newline="\n")  # type: ignore[union-attr]
    line_number = 0
    for lines in batches:
        if as_json:
            lines = [line.rstrip("\r") for line in lines]
        for translations in translator.search(lines, search, terms):
            line_number += 1
            for warning in translations[0].warnings:
                print(f"line {line_number}: {escape_unprintable(warning)}", file=sys.stderr)
            if as_json:
                print(_format_json(line_number, translations))
            elif n_best:
                print(_format_n_best(line_number, translations))
            else:
                print(translations[0].text)
        sys.stdout.flush()


def _validate_text_argument(argument: str) -> str:
    """Return `argument`, or raise `InputError` if it is undecodable or is clearly the path of an existing file.

    A plain word may be the name of a file by coincidence, so it is translated, with a warning.
    """
    validate_argument_encoding(argument)
    if os.path.isfile(argument):  # noqa: PTH113  (before Python 3.14, Path.is_file raises for a long sentence)
        message = f"{argument} is a file: to translate its lines, run twinformer translate < {shlex.quote(argument)}"
        require(not _PATH_SYNTAX.search(argument), message)
        print(f"warning: {escape_unprintable(message)}", file=sys.stderr)
    return argument


def _format_json(line_number: int, translations: list["Translation"]) -> str:
    hypotheses = [translation._asdict() for translation in translations]
    return json.dumps({"line": line_number, **hypotheses[0], "n_best": hypotheses}, ensure_ascii=False)


def _format_n_best(line_number: int, translations: list["Translation"]) -> str:
    return "\n".join(f"{line_number}\t{translation.score:.4f}\t{translation.text}" for translation in translations)
