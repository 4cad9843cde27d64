"""The `twinformer` command."""

import sys

import click

from reference.runtime.console import run_cli
from torch_impl.cli import check, corpus, demo, evaluate, explain, export, train, translate

app = click.Group(
    help="One Transformer, written twice: train, check and run a translator.",
    commands=[
        check.check,
        corpus.corpus,
        demo.demo,
        evaluate.evaluate,
        explain.explain,
        export.export,
        train.train,
        translate.translate,
    ],
    context_settings={"max_content_width": 120, "help_option_names": ["-h", "--help"]},
)
for command in app.commands.values():
    command.short_help = command.help  # click wraps an explicit short_help, but truncates the default one


def main() -> None:
    # On Windows, click expands wildcards and environment variables in arguments, which must not alter a sentence.
    has_text_arguments = sys.argv[1:2] in (["translate"], ["explain"])
    run_cli(app, "twinformer", windows_expand_args=not has_text_arguments)
