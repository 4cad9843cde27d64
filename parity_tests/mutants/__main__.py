"""Mutation testing of both twins' model, loss and search code: `python -m parity_tests.mutants [MODULE...]`.

Prints the mutants that no test kills. The exit status is 1 unless they are exactly those listed in equivalent.txt.
"""

import inspect
import multiprocessing
import os
import signal
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from tqdm import tqdm

import parity_tests.conftest  # noqa: F401  (loads the Hypothesis profile)
from parity_tests.mutants.generation import Mutant, generate_mutants
from parity_tests.mutants.injection import find_first_failure, inject_source

_MODEL_MODULES = ["primitives", "embedding", "attention", "layers", "model", "loss"]
_DECODING_MODULES = ["step", "beams", "state", "search"]
DEFAULT_MODULES = [
    *(f"reference.{name}" for name in _MODEL_MODULES),
    *(f"torch_impl.model.{name}" for name in _MODEL_MODULES),
    "reference.search",
    *(f"torch_impl.decoding.{name}" for name in _DECODING_MODULES),
]
TEST_PATHS = [
    "components/test_worked_examples.py",
    "components/test_twin_components.py",
    "decoding/test_search.py",
    "model",
    "cards/test_graphs.py",
]
PYTEST_ARGUMENTS = [
    "--exitfirst",
    "--timeout=0",  # pytest-timeout would cancel the SIGALRM timer
    "-k",
    "not (replay_command or resumed or bundled or slow or cuda)",
    *(str(Path(__file__).parents[1] / path) for path in TEST_PATHS),
]
TIMEOUT_SECONDS = 60  # for the parity checks, and for each test. A mutant that exceeds it counts as killed


class TimeoutPlugin:
    """Restarts the SIGALRM timer for each test, so that a surviving mutant on a busy machine does not time out."""

    def pytest_runtest_logstart(self) -> None:
        signal.alarm(TIMEOUT_SECONDS)


def is_survivor(mutant: Mutant, cache_root: str) -> bool:
    """Return whether `mutant` passes the parity checks and the tests, which run in a forked child process."""
    # Each worker has a pytest cache, so that `--failed-first` starts with the test that killed its previous mutant.
    cache_directory = Path(cache_root, str(os.getpid()))
    child_pid = os.fork()
    if child_pid != 0:
        _, wait_status = os.waitpid(child_pid, 0)
        return wait_status == 0
    exit_status = 1
    try:
        signal.alarm(TIMEOUT_SECONDS)
        devnull = os.open(os.devnull, os.O_WRONLY)
        os.dup2(devnull, sys.stdout.fileno())
        os.dup2(devnull, sys.stderr.fileno())
        with inject_source(import_module(mutant.module_name), mutant.source):
            if find_first_failure() is None:
                arguments = [*PYTEST_ARGUMENTS, "--failed-first", "--tb=no", "-o", f"cache_dir={cache_directory}"]
                exit_status = pytest.main(arguments, plugins=[TimeoutPlugin()])
    finally:
        os._exit(exit_status)


def warm_up_tests() -> None:
    """Disable shrinking, and import the test modules and lazy dependencies once, instead of in every child process."""
    settings.register_profile("no_shrinking", settings(), phases=[Phase.explicit, Phase.generate])
    settings.load_profile("no_shrinking")
    find_first_failure()
    pytest.main([*PYTEST_ARGUMENTS, "--collect-only", "-qq", "--disable-warnings"])


def read_equivalent_labels(module_names: list[str]) -> set[str]:
    lines = Path(__file__).with_name("equivalent.txt").read_text(encoding="utf-8").splitlines()
    prefixes = tuple(f"{name}." for name in module_names)
    return {line for line in lines if line.startswith(prefixes)}


def find_survivors(mutants: list[Mutant], equivalent_labels: set[str], cache_root: str) -> list[str]:
    """Test `mutants` with one worker process per CPU, and print and return the labels of those that survive."""
    survivors = []
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as executor:
        results = executor.map(partial(is_survivor, cache_root=cache_root), mutants)
        for mutant, has_survived in zip(tqdm(mutants, disable=None), results, strict=True):
            if has_survived:
                survivors.append(mutant.label)
                status = "equivalent" if mutant.label in equivalent_labels else "SURVIVED"
                tqdm.write(f"{status:10} {mutant.label}")
    return survivors


def main() -> None:
    module_names = sys.argv[1:] or DEFAULT_MODULES
    modules = [import_module(name) for name in module_names]
    equivalent_labels = read_equivalent_labels(module_names)
    mutants = [mutant for module in modules for mutant in generate_mutants(module)]
    warm_up_tests()
    with tempfile.TemporaryDirectory() as cache_root:
        unmutated = Mutant(module_names[0], inspect.getsource(modules[0]), label="unmutated")
        if not is_survivor(unmutated, cache_root):
            sys.exit("the tests fail on the unmutated code: run `make test` and fix the failures first")
        survivors = find_survivors(mutants, equivalent_labels, cache_root)
    for label in sorted(equivalent_labels - set(survivors)):
        print(f"NOT A SURVIVOR {label}")
    print(f"{len(mutants)} mutants, {len(mutants) - len(survivors)} killed, {len(survivors)} survived")
    if set(survivors) != equivalent_labels:
        sys.exit(1)


if __name__ == "__main__":
    main()
