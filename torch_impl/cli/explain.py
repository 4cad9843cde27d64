"""The `explain` command."""

from pathlib import Path

import click

from reference.runtime.console import validate_argument_encoding
from reference.runtime.paths import expand_user_path
from torch_impl.cli import options
from torch_impl.cli.options import path_option


@click.command()
@click.argument("text", metavar="SENTENCE")
@path_option("--out", required=True, metavar="FILE.html", help="The output file, which must not exist.")
@options.model
@options.beam
def explain(text: str, out: Path, model: Path | None, beam: int) -> None:
    """Translate a sentence, and plot its attention weights, position encodings and top tokens."""
    from torch_impl.reports.explain import write_explain_page

    sentence = validate_argument_encoding(text)
    print(write_explain_page(sentence, expand_user_path(out), model, beam))
