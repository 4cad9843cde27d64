"""The `export` command."""

import sys
from pathlib import Path

import click

from reference.runtime.paths import expand_user_path
from torch_impl.cli import options
from torch_impl.cli.options import path_option


@click.command()
@path_option("--out", required=True, metavar="DIR", help="The output directory, which must be new or empty.")
@options.model
def export(out: Path, model: Path | None) -> None:
    """Export a model to CTranslate2, and verify its log-probabilities against the oracle."""
    from reference.runtime.model_folder import load_model
    from torch_impl.parity.ctranslate import export_ctranslate2

    error_ratio = export_ctranslate2(load_model(model), expand_user_path(out)).error_ratio
    print(
        f"wrote {out}: its log-probabilities match the oracle's, at {error_ratio:.0%} of the float32 tolerance",
        file=sys.stderr,
    )
