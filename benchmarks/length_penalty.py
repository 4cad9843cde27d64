"""The `python -m benchmarks.length_penalty` command, for tuning `SearchConfig.length_penalty` on dev sets."""

import time

import click
from sacrebleu.metrics import CHRF

from reference.config import SearchConfig
from reference.runtime.console import run_cli
from torch_impl.corpus.options import ReadOptions
from torch_impl.corpus.read import read_pairs
from torch_impl.decoding.translator import Translator


@click.command()
@click.argument("corpora", nargs=-1, required=True)
@click.option("--model", "model_directory", help="Default: the bundled model.")
@click.option("--exponent", "exponents", multiple=True, default=[1.0, 1.5, 2.0], help="A length_penalty to try.")
@click.option("--ratio", "penalty_ratio", default=SearchConfig.penalty_ratio, help="The penalty_ratio to use.")
def sweep_length_penalty(
    corpora: tuple[str, ...], model_directory: str | None, exponents: tuple[float, ...], penalty_ratio: float
) -> None:
    """Print chrF and the length ratio to the references, for each corpus and exponent."""
    translator = Translator.load(model_directory)
    for corpus in corpora:
        sources, references = zip(*read_pairs([corpus], ReadOptions(translator.langs)), strict=True)
        for exponent in exponents:
            search = SearchConfig(length_penalty=exponent, penalty_ratio=penalty_ratio)
            start_time = time.perf_counter()
            outputs = [n_best[0].text for n_best in translator.search(sources, search)]
            seconds = time.perf_counter() - start_time
            length_ratio = sum(map(len, outputs)) / sum(map(len, references))
            chrf = CHRF().corpus_score(outputs, [references]).score
            print(f"{corpus}, exponent {exponent}: chrF {chrf:.2f}, length {length_ratio:.2f}, {seconds:.1f} s")


if __name__ == "__main__":
    run_cli(sweep_length_penalty, "python -m benchmarks.length_penalty")
