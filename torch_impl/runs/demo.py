"""The demo: train the `tiny` preset on the sample corpus, then translate its test set."""

import tempfile
from pathlib import Path
from typing import Any

from reference.config import SearchConfig
from reference.runtime.paths import get_data_path
from torch_impl.corpus.options import ReadOptions
from torch_impl.corpus.read import read_pairs
from torch_impl.decoding.metrics import evaluate_translator
from torch_impl.decoding.translator import Translator
from torch_impl.runs.train import train


def run_demo(output_directory: Path | None) -> tuple[dict[str, Any], list[tuple[str, str, str]]]:
    """Return the test scores and a (source, translation, reference) row for each test pair.

    If `output_directory` is None, the run is written to a temporary directory and deleted.
    """
    test_pairs = list(read_pairs([get_data_path("sample-test.tsv")], ReadOptions()))
    with tempfile.TemporaryDirectory() as temporary_directory:
        model_directory = train(
            get_data_path("sample-train.tsv"),
            output_directory or temporary_directory,
            dev=get_data_path("sample-dev.tsv"),
            preset="tiny",
            settings={"epochs": 3, "evaluations": 6},
        )
        scores, translations = evaluate_translator(Translator.load(model_directory), test_pairs, SearchConfig.beam)
    rows = []
    for (source, reference), translation in zip(test_pairs, translations, strict=True):
        rows.append((source, translation, reference))
    return scores, rows
