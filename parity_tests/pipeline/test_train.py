"""`train`, from a corpus file to a run directory, and its input errors."""

import itertools
import json
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import reference
from parity_tests.pipeline.command_line import assert_input_error, run_twinformer
from parity_tests.pipeline.quick_run import (
    SAMPLE,
    build_train_arguments,
    read_metrics,
    read_run_record,
    snapshot_directory,
)
from reference.runtime.model_folder import load_model
from reference.runtime.paths import get_data_path
from torch_impl import Translator, train
from torch_impl.devices.selection import select_device, select_precision
from torch_impl.model import attention
from torch_impl.runs import callback
from torch_impl.runs.run_directory import RunDirectory
from torch_impl.training import loop, progress_logger
from torch_impl.training.step import TrainStep

TOY_CORPUS = get_data_path("toy.tsv")


def test_run_directory_contains_the_best_model_and_its_records(small_run):
    model_files = {"config.json", "model.safetensors", "tokenizer.model"}
    record_files = {"run.json", "parity.json", "metrics.jsonl", "dev.json", "report.html"}
    assert {path.name for path in small_run.iterdir()} == model_files | record_files
    assert json.loads((small_run / "parity.json").read_bytes())["passed"]
    expected_data = {"pairs": 380, "dev_pairs": 20, "dropped": {"held out as the dev set": 20}}
    assert read_run_record(small_run)["data"] == expected_data

    first_metrics, last_metrics = read_metrics(small_run)
    assert last_metrics["dev_loss"] < first_metrics["dev_loss"]
    sources, targets = zip(*json.loads((small_run / "dev.json").read_bytes()), strict=True)
    translator = Translator.load(small_run, precision=select_precision("auto", select_device()))
    log_probs, _, lengths = zip(*translator.compute_log_probs(sources, targets), strict=True)
    best_metrics = max(first_metrics, last_metrics, key=lambda metrics: (metrics["dev_chrf"], -metrics["dev_loss"]))
    assert -sum(log_probs) / sum(lengths) == pytest.approx(best_metrics["dev_loss"])


def test_model_selection_prefers_chrf_to_loss(tmp_path, monkeypatch):
    chrf_and_loss = iter([(10.0, 3.0), (30.0, 2.0), (20.0, 1.0)])
    evaluated_weights = []

    def fake_evaluate(translator, dev_pairs, **search_options):
        evaluated_weights.append(translator.params["output"]["weight"].cpu().numpy().copy())
        chrf, loss = next(chrf_and_loss)
        return {"chrf": chrf, "loss": loss, "bleu": 0.0}, []

    monkeypatch.setattr(callback, "evaluate_translator", fake_evaluate)
    result = run_twinformer(*build_train_arguments(tmp_path, "--set=evaluations=3", "--set=precision=float32"))
    assert f"it has the weights of step {read_metrics(tmp_path)[1]['step']}, because no later" in result.err
    saved_weight = Translator.load(tmp_path, "cpu", "float32").params["output"]["weight"].numpy()
    assert [np.array_equal(saved_weight, weight) for weight in evaluated_weights] == [False, True, False]


@pytest.mark.slow
def test_toy_preset_memorizes_its_four_pairs_in_fifty_steps(tmp_path):
    options = ["--preset", "toy", "--langs", "zh", "en", "--set=evaluations=1"]  # each evaluation writes 700 MB
    assert run_twinformer("train", TOY_CORPUS, *options, "--out", tmp_path).status == 0
    pairs = [line.split("\t") for line in TOY_CORPUS.read_text("utf-8").splitlines()]
    sources, targets = zip(*pairs, strict=True)
    assert Translator.load(tmp_path).translate(sources) == list(targets)
    assert reference.load(tmp_path).translate(sources[1], beam=1) == targets[1]
    assert read_metrics(tmp_path)[-1]["step"] == 50
    assert read_run_record(tmp_path)["data"]["dev_pairs"] == 0


def test_classic_preset_trains_on_eight_pairs_per_step(tmp_path):
    arguments = build_train_arguments(tmp_path, "--preset=classic", "--limit=80", "--epochs=1", steps=None)
    assert run_twinformer(*arguments).status == 0
    assert read_metrics(tmp_path)[-1]["step"] == 10
    model_settings = read_run_record(tmp_path)["model"]
    assert model_settings["dropout"] == model_settings["inner_dropout"] == 0.1


def test_dev_pairs_are_excluded_from_training(tmp_path):
    (tmp_path / "dev.tsv").write_bytes(b"".join(SAMPLE.read_bytes().splitlines(keepends=True)[:7]))
    run_twinformer(*build_train_arguments(tmp_path / "out", "--dev", tmp_path / "dev.tsv"))
    assert read_run_record(tmp_path / "out")["data"] == {"pairs": 293, "dev_pairs": 7, "dropped": {"in the dev set": 7}}


def test_options_override_the_config_file(tmp_path):
    config_path = tmp_path / "config.toml"
    config_path.write_text("epochs = 9\nseed = 1\r\n[model]\nbiases = true\nwidth = 64", encoding="utf-8-sig")
    options = ["--config", config_path, "--set", "norm = layer", "--set", "final_norm=False"]
    run_twinformer(*build_train_arguments(tmp_path / "out", *options))
    record = read_run_record(tmp_path / "out")
    expected = {"epochs": 0, "steps": 6, "seed": 1, "biases": True, "width": 16, "norm": "layer", "final_norm": False}
    assert expected.items() <= (record["model"] | record["recipe"]).items()


def test_tilde_paths_numpy_scalars_and_short_decimals_are_accepted(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.toml").write_text("width = 8")
    (tmp_path / "toy.tsv").write_bytes(TOY_CORPUS.read_bytes())
    with torch.no_grad():
        train("~/toy.tsv", "~/a", config="~/a.toml", langs=("zh", "en"), steps=np.int64(1), dropout=np.float32(0.5))
    assert read_run_record(tmp_path / "a")["model"]["dropout"] == 0.5
    assert read_metrics(tmp_path / "a")[-1]["step"] == 1
    run_twinformer(*build_train_arguments("~/b", "--set", "dropout=.2"))
    assert read_run_record(tmp_path / "b")["model"]["dropout"] == 0.2


def test_langs_must_have_two_codes(tmp_path):
    with pytest.raises(ValueError, match="two language codes"):
        train(SAMPLE, tmp_path, langs="zh")


def test_minutes_option_limits_the_training_time(tmp_path, monkeypatch):
    train_step_spy = Mock(wraps=loop.train_step)
    monkeypatch.setattr(loop, "train_step", train_step_spy)
    ticks = itertools.count()  # keeps the fake clock strictly increasing
    clock = SimpleNamespace(monotonic=lambda: 10.0 * train_step_spy.call_count + 1e-6 * next(ticks))
    monkeypatch.setattr(loop, "time", clock)
    monkeypatch.setattr(progress_logger, "time", clock)
    run_twinformer(*build_train_arguments(tmp_path, "--minutes=1", steps=None))
    assert read_run_record(tmp_path)["state"] == "finished"
    assert read_metrics(tmp_path)[-1]["step"] == 6


def test_dev_row_over_the_token_limit_is_rejected(tmp_path):
    dev_path = tmp_path / "long.tsv"
    dev_path.write_text(f"猫です。\t猫。\n猫です{'饕' * 3000}\t猫。\n", encoding="utf-8")
    assert_input_error(run_twinformer(*build_train_arguments(tmp_path / "out", "--dev", dev_path)), "long.tsv", "limit")


def test_corpus_with_one_distinct_source_is_rejected(tmp_path):
    corpus_path = tmp_path / "same.tsv"
    corpus_path.write_text("".join(f"猫です。\t猫{index}。\n" for index in range(250)), encoding="utf-8")
    assert_input_error(run_twinformer("train", corpus_path, "--out", tmp_path / "out", "--columns", 1, 2), "sources")


def test_training_stops_early_when_dev_scores_do_not_improve(tmp_path):
    options = ["--set=learning_rate=1e-30", "--set=patience=2", "--set=evaluations=6"]
    run_twinformer(*build_train_arguments(tmp_path, *options))
    assert [metrics["step"] for metrics in read_metrics(tmp_path)] == [1, 2, 3]


def test_early_stopping_ignores_evaluations_during_bidirectional_training(tmp_path):
    options = ["--set=learning_rate=1e-30", "--set=patience=1", "--set=evaluations=6", "--set=both_ways=0.5"]
    run_twinformer(*build_train_arguments(tmp_path, *options))
    assert ["both_ways" in metrics for metrics in read_metrics(tmp_path)] == [True, True, True, False, False]


def test_vocab_size_is_reduced_to_the_tokenizer_size(tmp_path):
    model = load_model(train(TOY_CORPUS, tmp_path, langs=("zh", "en"), steps=1, width=8, vocab_size=5000))
    assert model.config.vocab_size == len(model.tokenizer) < 5000


def test_tokenizer_option_replaces_tokenizer_training(small_run, tmp_path):
    run_twinformer(*build_train_arguments(tmp_path, "--tokenizer", small_run / "tokenizer.model"))
    assert load_model(tmp_path).tokenizer.proto == load_model(small_run).tokenizer.proto


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--set", "widht=3"], "did you mean width"),
        (["--set", "heads=5"], "multiple of heads"),
        (["--set", "dropout=1"], "below 1"),
        (["--set", "learning_rate=nan"], "learning_rate"),
        (["--set", "width=1.5"], "non-negative integer"),
        (["--set", "width=1000000"], "parameters"),
        (["--set", "vocab_size=100"], "at least 300"),
        (["--set", "norm"], "KEY=VALUE"),
        (["--epochs", 2], "exactly one of"),
        (["--limit", 0], "--limit"),
        (["--preset", "huge"], "choose from tiny"),
        (["--device", "cuda:99"], "not available"),
        (["--config", SAMPLE], "not valid TOML"),
        (["--config", "missing.toml"], "missing.toml"),
        (["--tokenizer", SAMPLE], "not a SentencePiece model"),
        (["--dev", "missing.tsv"], "missing.tsv"),
    ],
)
def test_invalid_option_is_rejected_and_creates_no_files(tmp_path, options, expected_message):
    assert_input_error(run_twinformer(*build_train_arguments(tmp_path / "out", *options)), expected_message)
    assert not list(tmp_path.iterdir())


def test_existing_files_are_never_overwritten(small_run, tmp_path):
    for name in ("config.json", "run.json"):
        (tmp_path / name).write_text('{"format": 1}')
    snapshots = [snapshot_directory(small_run), snapshot_directory(tmp_path)]
    assert_input_error(run_twinformer(*build_train_arguments(small_run)), "--init-from")
    assert_input_error(run_twinformer(*build_train_arguments(tmp_path)), "not a run directory")
    assert_input_error(run_twinformer(*build_train_arguments(tmp_path / "run.json")), "is a file")
    assert [snapshot_directory(small_run), snapshot_directory(tmp_path)] == snapshots


def test_locked_run_directory_is_rejected(tmp_path):
    with RunDirectory(tmp_path).open_exclusively():
        snapshot = snapshot_directory(tmp_path)
        assert_input_error(run_twinformer(*build_train_arguments(tmp_path)), "another process")
        assert snapshot_directory(tmp_path) == snapshot


def test_parity_failure_prevents_training(tmp_path, monkeypatch):
    monkeypatch.setattr(attention, "softmax", lambda scores: scores.softmax(-1) * 1.001)
    result = run_twinformer(*build_train_arguments(tmp_path / "out"))
    assert result.status == 1
    assert "nothing was trained" in result.err
    assert "encoder.0.self_attention.weights differs" in result.err
    assert not (tmp_path / "out").exists()


def test_out_of_memory_error_suggests_an_accumulation_that_fits(tmp_path, monkeypatch):
    original_accumulate = TrainStep.accumulate

    def accumulate_with_limited_memory(step, batch, seed):
        if step.recipe.accumulation == 1:
            raise torch.OutOfMemoryError
        return original_accumulate(step, batch, seed)

    monkeypatch.setattr(TrainStep, "accumulate", accumulate_with_limited_memory)
    assert_input_error(run_twinformer(*build_train_arguments(tmp_path)), "--set accumulation=2")
    assert run_twinformer(*build_train_arguments(tmp_path, "--set", "accumulation=2")).status == 0
