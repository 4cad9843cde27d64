"""The `train` command."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from reference.runtime.overrides import parse_overrides
from torch_impl.cli import options
from torch_impl.cli.options import option, path_option
from torch_impl.cli.torchrun import TorchrunCommand, join_and_report_errors_once
from torch_impl.devices.host import TRAINING_HEAP_BYTES, configure_allocator


def _reject_repeated_tokenizer(context: click.Context, _: click.Parameter, paths: tuple[Path, ...]) -> Path | None:
    """Return the only value of a tokenizer option. By default, click would ignore every value except the last."""
    if len(paths) > 1:
        raise click.BadParameter(
            f"it takes one file, not {len(paths)}. For a model per language, pass --source-tokenizer FILE "
            "--target-tokenizer FILE",
            context,
        )
    return paths[0] if paths else None


tokenizer_option = partial(path_option, metavar="FILE.model", multiple=True, callback=_reject_repeated_tokenizer)


@click.command(cls=TorchrunCommand, epilog=options.CORPUS_HELP)
@options.corpora
@path_option("--out", required=True, metavar="DIR", help="The run directory. Repeat the command to resume.")
@option("--dev", metavar="CORPUS", help="The dev set. Default: held out from the corpus.")
@options.preset
@options.config
@options.overrides
@option("--epochs", type=int, metavar="N", help="Train for this many epochs.")
@option("--steps", type=int, metavar="N", help="Train for this many steps.")
@option("--minutes", type=float, metavar="N", help="Train for this many minutes.")
@option("--limit", type=int, metavar="PAIRS", help="Read only this many pairs of the corpus.")
@option("--seed", type=int, metavar="N", help="Seed for initialization, data order and dropout.")
@options.device
@path_option("--init-from", metavar="DIR", help="Fine-tune this model.")
@tokenizer_option("--tokenizer", help="A SentencePiece model for both languages.")
@tokenizer_option("--source-tokenizer", help="A SentencePiece model for the source language.")
@tokenizer_option("--target-tokenizer", help="A SentencePiece model for the target language.")
@options.langs(help="Default: ja zh, or the --init-from model's.")
@options.columns
@options.encoding
@options.trust_corpus
def train(corpora: tuple[str, ...], out: Path, overrides: tuple[str, ...], **arguments: Any) -> None:
    """Clean a corpus, check parity, and train a translator."""
    from torch_impl.runs.request import Request
    from torch_impl.runs.train import run_training

    configure_allocator(TRAINING_HEAP_BYTES)  # it cannot be undone, so `torch_impl.train` does not call it
    with join_and_report_errors_once() as process_group:
        settings = parse_overrides(overrides)
        for name in ("epochs", "steps", "minutes", "seed"):
            value = arguments.pop(name)
            if value is not None:
                settings[name] = value
        request = Request(corpora, out, settings=settings, **arguments)
        run_training(request, process_group)
