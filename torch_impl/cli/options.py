"""Decorators for the click options that several commands share."""

from functools import partial
from pathlib import Path

import click

from reference.config import SearchConfig
from torch_impl.corpus.options import ReadOptions

option = partial(click.option, show_default=True)
path_option = partial(option, type=Path)

model = path_option("--model", metavar="DIR", help="A model or run directory. Default: the bundled model.")
preset = option("--preset", metavar="NAME", help="tiny, small, base, classic or toy.")
config = path_option("--config", metavar="FILE.toml", help="Settings that override the preset.")
overrides = option(
    "--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Override one setting. May be repeated."
)
device = option("--device", metavar="D", help="cpu, cuda or cuda:N. Default: cuda if it is available.")
precision = option(
    "--precision", default="auto", metavar="P", help="auto, int8, bfloat16, float16, float32 or float64."
)
beam = option("--beam", default=SearchConfig.beam, metavar="N", help="The beam size; 1 is greedy search.")
as_json = option("--json", "as_json", is_flag=True, help="Print JSON.")
corpora = click.argument("corpora", nargs=-1, required=True, metavar="CORPUS...")
langs = partial(option, "--langs", nargs=2, metavar="SRC TGT")
columns = option(
    "--columns",
    nargs=2,
    metavar="SRC TGT",
    help="Column names, or indices counted from 1. Default: detected from the file.",
)
encoding = option(
    "--encoding", default=ReadOptions.encoding, metavar="NAME", help="Encoding of files without a byte-order mark."
)
trust_corpus = option(
    "--trust-corpus", is_flag=True, help="Skip the checks for swapped, mis-decoded or misaligned corpora."
)

CORPUS_HELP = "A CORPUS is a file, the prefix of two aligned files, or a name from the catalog."
