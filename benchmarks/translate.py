"""Translation throughput in lines per second: whole commands on a CPU, and calls to a loaded model on a GPU."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from sacrebleu.metrics import CHRF

from benchmarks.peers import CTRANSLATE2_SCRIPT, build_ctranslate2_search, build_marian_searches, translate_with_search
from benchmarks.timing import TWINFORMER, compare_with_fastest_baseline, measure_throughputs
from reference.config import SearchConfig
from reference.runtime.model_folder import Model, load_model
from torch_impl.corpus.options import ReadOptions
from torch_impl.corpus.read import read_pairs
from torch_impl.decoding.translator import Translator
from torch_impl.devices.selection import select_device

CTRANSLATE2 = "CTranslate2 int8"

Systems = dict[str, Callable[[list[str]], list[str]]]  # by name, functions from source lines to translations


class TranslationOptions(NamedTuple):
    """The options of `python -m benchmarks translate`."""

    corpus: str
    model_directory: str | None
    device: str | None
    beam: int
    warm: bool
    baseline: str | None
    keep_literals: bool
    one_by_one: int | None


def benchmark_translation(options: TranslationOptions) -> dict[str, object]:
    model = load_model(options.model_directory)
    device = select_device(options.device)
    pairs = list(read_pairs([options.corpus], ReadOptions(model.langs)))[: options.one_by_one]
    lines = [" ".join(source.splitlines()) for source, _ in pairs]
    references = [target for _, target in pairs]
    is_marian = options.baseline == "marian" or (device.type == "cuda" and not options.baseline)
    is_warm = options.warm or bool(options.one_by_one) or is_marian or device.type == "cuda"
    search = SearchConfig(beam=options.beam, keep_literals=options.keep_literals or not is_warm)

    latencies: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        if is_warm:
            translator = Translator(model, options.device)
            systems: Systems = {TWINFORMER: partial(_translate, translator, search)}
            systems |= _build_warm_baselines(model, translator, lines, beam=options.beam, is_marian=is_marian)
        else:
            systems = _build_commands(model, options, Path(temporary_directory))
            latencies = _measure_latencies(systems, lines, device)
        requests = [[line] for line in lines] if options.one_by_one else [lines]
        throughputs, outputs = _time_systems(systems, requests, device)

    def compute_chrf(translations: list[str]) -> float:
        return CHRF().corpus_score(translations, [references]).score

    results = compare_with_fastest_baseline(throughputs, "lines/s", device)
    results["lines"] = len(lines)
    results["timed"] = "warm calls" if is_warm else "whole commands"
    results["our_chrf"] = compute_chrf(outputs[TWINFORMER])
    results["float32_chrf"] = compute_chrf(_translate(Translator(model, options.device, "float32"), search, lines))
    if not is_marian:  # Marian's weights are random, so its score means nothing
        results["baseline_chrf"] = compute_chrf(outputs[CTRANSLATE2])
    return results | latencies


def _time_systems(
    systems: Systems, requests: list[list[str]], device: torch.device
) -> tuple[dict[str, float], dict[str, list[str]]]:
    """Return each system's lines per second and its translations. Each request is translated in one call."""
    outputs: dict[str, list[str]] = {}

    def run_system(name: str) -> float:
        outputs[name] = []
        for lines in requests:
            outputs[name] += systems[name](lines)
        return len(outputs[name])

    throughputs = measure_throughputs({name: partial(run_system, name) for name in systems}, device)
    return throughputs, outputs


def _measure_latencies(systems: Systems, lines: list[str], device: torch.device) -> dict[str, float]:
    """Return the seconds that each command takes for the shortest non-empty line."""
    shortest_line = min(filter(None, lines), key=len)
    throughputs, _ = _time_systems(systems, [[shortest_line]], device)
    return {"our_one_line_s": 1 / throughputs[TWINFORMER], "baseline_one_line_s": 1 / throughputs[CTRANSLATE2]}


def _build_commands(model: Model, options: TranslationOptions, work_directory: Path) -> Systems:
    """Each command starts with an empty cache. The conversion to CTranslate2's format is not timed."""
    from torch_impl.parity.ctranslate import export_ctranslate2

    export_directory = work_directory / "model"
    input_path = work_directory / "input.txt"
    export_ctranslate2(model, export_directory)

    def run_python(arguments: list[str], lines: list[str]) -> list[str]:
        input_path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        environment = os.environ | {"TWINFORMER_CACHE": tempfile.mkdtemp(dir=work_directory), "PYTHONUTF8": "1"}
        with input_path.open() as input_file:
            stdout = subprocess.check_output([sys.executable, *arguments], stdin=input_file, env=environment)
        return stdout.decode().replace("\r\n", "\n").split("\n")[:-1]

    twinformer_arguments = ["-m", "torch_impl", "translate", f"--beam={options.beam}"]
    if options.model_directory:
        twinformer_arguments.append(f"--model={options.model_directory}")
    if options.device:
        twinformer_arguments.append(f"--device={options.device}")
    script_arguments = [
        "-c",
        CTRANSLATE2_SCRIPT,
        str(export_directory),
        str(torch.get_num_threads()),
        str(options.beam),
    ]
    return {TWINFORMER: partial(run_python, twinformer_arguments), CTRANSLATE2: partial(run_python, script_arguments)}


def _build_warm_baselines(
    model: Model, translator: Translator, lines: list[str], *, beam: int, is_marian: bool
) -> Systems:
    if is_marian:
        searches = build_marian_searches(model, translator, lines, beam=beam)
    else:
        searches = {CTRANSLATE2: build_ctranslate2_search(model, beam)}
    return {name: partial(translate_with_search, search, model) for name, search in searches.items()}


def _translate(translator: Translator, search: SearchConfig, lines: list[str]) -> list[str]:
    return [n_best[0].text for n_best in translator.search(lines, search)]
