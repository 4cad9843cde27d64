"""The command behind `make gpu`: schedule the parts, and write their results into docs/performance.md."""

import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import click
import torch

from benchmarks.gpu_parts import PARTS, PartContext
from reference.errors import require, validate_choices
from reference.runtime.atomic import write_bytes
from reference.runtime.console import run_cli
from reference.runtime.paths import get_data_path
from torch_impl.devices.selection import select_device

TIME_LIMIT_SECONDS = 530
CONCURRENT_RESERVE_SECONDS = 170  # of the time limit, so that slow benchmarks cannot prevent the tests from running
DEFAULT_PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
TABLE_HEADER = "| Part | Result | GPU, torch version and corpus |\n|---|---|---|\n"
TABLE_PATTERN = re.compile(r"(?<=<!-- make gpu -->\n).*?(?=<!-- end -->)", re.DOTALL)


class PartResult(NamedTuple):
    name: str
    summary: str
    has_failed: bool = False


@click.command(epilog=f"The parts are {', '.join(PARTS)}.")
@click.argument("part_names", nargs=-1, metavar="[PART]...")
@click.option("--corpus", default=str(get_data_path("sample-train.tsv")), help="Default: the sample.")
@click.option("--test", "test_corpus", default=str(get_data_path("sample-test.tsv")), help="Default: the sample's.")
@click.option("--page", type=Path, default=DEFAULT_PAGE, help="The Markdown file whose table is updated.")
@click.option("--dry-run", is_flag=True, help="Run on the CPU, at sizes that are too small to measure anything.")
def verify_gpu(part_names: tuple[str, ...], corpus: str, test_corpus: str, page: Path, dry_run: bool) -> None:
    """Benchmark and test this machine's GPU. Without PART, it takes under nine minutes."""
    validate_choices(part_names, PARTS, "part")
    has_table = bool(TABLE_PATTERN.search(page.read_text(encoding="utf-8")))
    require(has_table, f"--page {page} has no table: add the lines <!-- make gpu --> and <!-- end -->")
    require(not dry_run or page != DEFAULT_PAGE, f"--dry-run would overwrite the results in {page}: give --page a copy")
    device = select_device("cpu" if dry_run else "cuda")
    hardware = "CPU (dry run)" if dry_run else torch.cuda.get_device_name(device)
    environment = f"{hardware}, {torch.__version__}, {Path(corpus).name}"
    context = PartContext(corpus, test_corpus, str(device), is_dry_run=dry_run)

    failed_names = []
    for result in run_parts(part_names, context):
        print(f"{result.name}: {result.summary}", flush=True)
        row = [PARTS[result.name].title, result.summary, environment]
        write_bytes(page, replace_table_row(page.read_text(encoding="utf-8"), row).encode())
        if result.has_failed:
            failed_names.append(result.name)
    if failed_names:
        sys.exit(f"failed: {', '.join(failed_names)}")


def run_parts(part_names: Sequence[str], context: PartContext) -> Iterator[PartResult]:
    """Run the timed parts one at a time, then the others concurrently, and yield each result when it is ready.

    If `part_names` is empty, the default parts share `TIME_LIMIT_SECONDS`. A named part has that limit to itself.
    """
    start_time = time.monotonic()

    def run_with_deadline(name: str) -> PartResult:
        if part_names:
            deadline = time.monotonic() + TIME_LIMIT_SECONDS
        elif PARTS[name].is_timed:
            deadline = start_time + TIME_LIMIT_SECONDS - CONCURRENT_RESERVE_SECONDS
        else:
            deadline = start_time + TIME_LIMIT_SECONDS
        return run_part(name, replace(context, deadline=deadline))

    selected_names = part_names or [name for name, part in PARTS.items() if part.is_default]
    for name in selected_names:
        if PARTS[name].is_timed:
            yield run_with_deadline(name)
    with ThreadPoolExecutor(len(PARTS)) as executor:
        futures = [executor.submit(run_with_deadline, name) for name in selected_names if not PARTS[name].is_timed]
        for future in as_completed(futures):
            yield future.result()


def run_part(name: str, context: PartContext) -> PartResult:
    try:
        return PartResult(name, PARTS[name].run(context))
    except subprocess.TimeoutExpired:
        return PartResult(name, f"**timed out**; `make gpu PARTS={name}` allows it longer", has_failed=True)
    except subprocess.CalledProcessError as error:
        return PartResult(name, f"**failed** with exit status {error.returncode}", has_failed=True)


def replace_table_row(page_text: str, cells: list[str]) -> str:
    """Return `page_text` with `cells` as the table row of the part whose title is `cells[0]`."""
    [table] = TABLE_PATTERN.findall(page_text)
    rows_by_title = {row.split(" | ")[0].removeprefix("| "): row for row in table.splitlines()[2:]}
    escaped_cells = [cell.replace("|", r"\|") for cell in cells]
    rows_by_title[cells[0]] = f"| {' | '.join(escaped_cells)} |"
    rows = [rows_by_title[part.title] + "\n" for part in PARTS.values() if part.title in rows_by_title]
    return TABLE_PATTERN.sub(lambda _: TABLE_HEADER + "".join(rows), page_text)


if __name__ == "__main__":
    run_cli(verify_gpu, "python -m benchmarks.gpu")
