"""The `python -m benchmarks` command. Each benchmark is imported only when it runs, because it imports torch."""

import json
from collections.abc import Mapping
from typing import Any

import click

from reference.config import SearchConfig
from reference.runtime.console import run_cli
from reference.runtime.paths import get_data_path

POSITIVE_INTEGER = click.IntRange(min=1)
SAMPLE_TRAIN = str(get_data_path("sample-train.tsv"))
SAMPLE_TEST = str(get_data_path("sample-test.tsv"))

device_option = click.option("--device", help="cpu, cuda or cuda:N. Default: CUDA if it is available.")
json_option = click.option("--json", "as_json", is_flag=True, help="Also print the results as JSON, on the last line.")
test_option = click.option("--test", "test_corpus", default=SAMPLE_TEST, help="The test set. Default: the sample's.")


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
def cli() -> None:
    """Time twinformer and a baseline in one run. A ratio above 1 means that twinformer is faster.

    CORPUS defaults to the sample corpus.
    """


@cli.command()
@click.argument("corpus", default=SAMPLE_TRAIN)
@click.option("--shape", type=click.Choice(["benchmark", "small"]), help="Default: benchmark on a GPU, else small.")
@click.option("--steps", "step_count", type=POSITIVE_INTEGER, help="Timed steps in each round.")
@click.option("--no-compile", is_flag=True, help="Compile neither twinformer nor the baseline.")
@device_option
@json_option
def train(as_json: bool, **options: Any) -> None:
    """Training throughput, against tuned stock PyTorch."""
    from benchmarks.train import benchmark_training

    print_results(benchmark_training(**options), as_json=as_json)


@cli.command()
@click.argument("corpus", default=SAMPLE_TEST)
@click.option("--model", "model_directory", help="Default: the bundled model.")
@click.option("--beam", type=POSITIVE_INTEGER, default=SearchConfig.beam, show_default=True)
@click.option("--warm", is_flag=True, help="Time calls to a loaded model, as on a GPU, instead of whole commands.")
@click.option("--baseline", type=click.Choice(["ctranslate2", "marian"]), help="Default: marian on a GPU.")
@click.option("--keep-literals", is_flag=True, help="With --warm, include verification and fallbacks.")
@click.option("--one-by-one", type=POSITIVE_INTEGER, metavar="N", help="Time N warm calls of one sentence each.")
@device_option
@json_option
def translate(as_json: bool, **options: Any) -> None:
    """Translation throughput, against CTranslate2 or Marian."""
    from benchmarks.translate import TranslationOptions, benchmark_translation

    print_results(benchmark_translation(TranslationOptions(**options)), as_json=as_json)


@cli.command()
@click.argument("corpus", default=SAMPLE_TRAIN)
@click.option("--dev", "dev_corpus", help="The dev set. Default: held out from CORPUS.")
@test_option
@click.option("--limit", type=POSITIVE_INTEGER, metavar="PAIRS", help="Read only the first rows of CORPUS.")
@click.option("--ours", "twinformer_options", default="", metavar="'OPTIONS'", help="More options for `train`.")
@click.option("--baseline", "baseline_options", default="", metavar="'OPTIONS'", help="The same, for the baseline.")
@device_option
@json_option
def quality(as_json: bool, **options: Any) -> None:
    """Time from a raw corpus to a test score, against the `classic` preset."""
    from benchmarks.quality import benchmark_time_to_score

    print_results(benchmark_time_to_score(**options), as_json=as_json)


@cli.command()
@click.argument("corpus", default=SAMPLE_TRAIN)
@test_option
@device_option
@json_option
def commands(as_json: bool, **options: Any) -> None:
    """Latency of whole commands, against importing torch."""
    from benchmarks.commands import benchmark_commands

    print_results(benchmark_commands(**options), as_json=as_json)


def print_results(results: Mapping[str, object], *, as_json: bool) -> None:
    for name, value in results.items():
        text = f"{value:,.2f}" if isinstance(value, float) else value
        print(f"{name:24} {text}")
    if as_json:
        print(json.dumps(results))


if __name__ == "__main__":
    run_cli(cli, "python -m benchmarks")
