"""`python -m parity_tests.cards`: run a `twinformer` command on a simulated GPU."""

import os
import sys

import click

from parity_tests.cards.gpu_specs import GPU_SPECS
from parity_tests.cards.simulation import simulate_gpu
from reference.runtime.console import run_cli
from torch_impl.cli.app import main


@click.command(context_settings={"allow_interspersed_args": False, "help_option_names": ["-h", "--help"]})
@click.argument("gpu_name", type=click.Choice(list(GPU_SPECS)))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def simulate(gpu_name: str, arguments: tuple[str, ...]) -> None:
    """Run `twinformer ARGUMENTS` on a simulated GPU.

    \b
    Example:
      python -m parity_tests.cards t4 train corpus.tsv --out run --steps 4
    """
    os.environ["TRITON_INTERPRET"] = "1"
    sys.argv[1:] = arguments
    with simulate_gpu(GPU_SPECS[gpu_name]):
        main()


if __name__ == "__main__":
    run_cli(simulate, "python -m parity_tests.cards", windows_expand_args=False)
