"""The `corpus` command."""

import sys
from collections import Counter
from contextlib import nullcontext
from itertools import batched
from pathlib import Path

import click

from reference.runtime.paths import expand_user_path
from torch_impl.cli import options
from torch_impl.corpus.options import ReadOptions

WRITE_BATCH_SIZE = 500  # Pairs per write to stdout.


@click.command(epilog=options.CORPUS_HELP)
@options.corpora
@options.langs(default=ReadOptions.langs, help="Codes of the source and target languages.")
@options.columns
@options.encoding
@options.trust_corpus
@click.option(
    "--rejected", type=Path, metavar="FILE", help="Write the dropped rows and their reasons to this new file."
)
def corpus(
    corpora: tuple[str, ...],
    langs: tuple[str, str],
    columns: tuple[str, str] | None,
    encoding: str,
    trust_corpus: bool,
    rejected: Path | None,
) -> None:
    """Print clean pairs as source<TAB>target, and count the dropped rows by reason."""
    from torch_impl.corpus.clean import clean_entries, format_cleaning_summary
    from torch_impl.corpus.read import read_entries
    from torch_impl.corpus.rejected import open_rejected_file

    entries = read_entries(corpora, ReadOptions(langs, columns, encoding, trust_corpus=trust_corpus))
    drop_counts: Counter[str] = Counter()
    kept_count = 0
    with open_rejected_file(expand_user_path(rejected)) if rejected else nullcontext() as write_rejected_row:
        pairs = clean_entries(entries, langs, drop_counts, on_drop=write_rejected_row)
        for batch in batched(pairs, WRITE_BATCH_SIZE):
            sys.stdout.write("\n".join(map("\t".join, batch)) + "\n")
            kept_count += len(batch)
    print(format_cleaning_summary(kept_count, drop_counts), file=sys.stderr)
