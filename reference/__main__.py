"""The `python -m reference` command."""

import bdb
import builtins
import contextlib
from typing import Any

import click

from reference.config import SearchConfig
from reference.debugger.command import DEFAULT_SENTENCE, Options, run_sentence, run_toy_training
from reference.debugger.show import show
from reference.runtime.console import run_cli

HELP = f"""Inspect the NumPy twin as it translates or trains, or stop it in pdb.

TEXT is one sentence. Default: {DEFAULT_SENTENCE}"""
EPILOG = """A NAME is a trace name from --all, such as decoder.1.cross_attention.weights, or that of a gradient, such as
decoder.1.cross_attention.d_weights. --break also takes loss, backward, update, search, or the name of any model
function. At a breakpoint, show(array) prints an array with token labels, and `help show` has examples."""


@click.command(
    help=HELP, epilog=EPILOG, context_settings={"max_content_width": 120, "help_option_names": ["-h", "--help"]}
)
@click.argument("text", required=False)
@click.option("--model", "model_directory", metavar="DIR", help="A model directory. Default: the bundled model.")
@click.option("--target", metavar="TEXT", help="Train on this translation: the loss, the backward pass and one update.")
@click.option("--search", is_flag=True, help="Print each step of beam search.")
@click.option("--beam", type=int, metavar="N", help=f"Beam size; 1 is greedy. Default: {SearchConfig.beam}.")
@click.option("--train", is_flag=True, help="Train a tiny model on four sentence pairs, from random weights.")
@click.option("--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Override a --train or --target setting.")
@click.option("--all", "verbose", is_flag=True, help="List every intermediate tensor, or every pruned candidate.")
@click.option("--show", "show_name", metavar="NAME", help="Print this tensor, with token labels.")
@click.option("--pdb", is_flag=True, help="Stop at the first line of the forward pass.")
@click.option("--break", "break_name", metavar="NAME", help="Stop just before this is computed.")
@click.option("--step", type=int, metavar="N", help="Stop in this step of the search, or of --train.")
def command(**parameters: Any) -> None:
    options = Options(**parameters)
    builtins.show = show  # type: ignore[attr-defined]  # makes it available in any debugger's console
    with contextlib.suppress(bdb.BdbQuit):  # raised by pdb's `quit`
        if options.train:
            run_toy_training(options)
        else:
            run_sentence(options)


def main() -> None:
    run_cli(command, "python -m reference", windows_expand_args=False)  # a sentence may contain * or ?


if __name__ == "__main__":
    main()
