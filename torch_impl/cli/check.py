"""The `check` command."""

import json
import sys
from pathlib import Path

import click

from reference.runtime.overrides import parse_overrides
from torch_impl.cli import options


@click.command()
@options.model
@options.preset
@options.config
@options.overrides
@options.device
@options.as_json
def check(
    model: Path | None,
    preset: str | None,
    config: Path | None,
    overrides: tuple[str, ...],
    device: str | None,
    as_json: bool,
) -> None:
    """Compare the PyTorch twin with the NumPy oracle. Exits with status 1 if they differ."""
    from torch_impl.parity.check import format_summary
    from torch_impl.runs.check import check_settings
    from torch_impl.runs.request import merge_overrides

    settings = merge_overrides(config, parse_overrides(overrides))
    result = check_settings(model, preset, settings, device)
    print(json.dumps(result) if as_json else format_summary(result))
    sys.exit(0 if result["passed"] else 1)
