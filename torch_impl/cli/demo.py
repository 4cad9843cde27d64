"""The `demo` command."""

from pathlib import Path

import click

from torch_impl.cli.evaluate import format_scores
from torch_impl.cli.options import path_option
from torch_impl.devices.host import TRAINING_HEAP_BYTES, configure_allocator

PRINTED_SENTENCE_COUNT = 6


@click.command()
@path_option("--out", metavar="DIR", help="Keep the run in this directory.")
def demo(out: Path | None) -> None:
    """Train a tiny model on the sample corpus, and translate unseen sentences."""
    from torch_impl.runs.demo import run_demo

    configure_allocator(TRAINING_HEAP_BYTES)
    scores, rows = run_demo(out)
    for source, translation, reference in rows[:PRINTED_SENTENCE_COUNT]:
        print(f"source       {source}\ntranslation  {translation}\nreference    {reference}\n")
    print(format_scores(scores))
    print(
        "The sample is synthetic and model-written: these scores show that training works, not how well it translates."
    )
