"""Saving, loading and validating a model directory."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import reference
from parity_tests.pipeline.command_line import assert_input_error, run_twinformer
from reference.config import ModelConfig, declare_option
from reference.runtime.model_folder import load_model, save_model
from reference.runtime.paths import get_data_path

FORMAT_1_DIRECTORY = Path(__file__).with_name("format_1")


def edit_config(mutate):
    """Return a function that applies `mutate` to the config.json of a model directory."""

    def corrupt(directory):
        config = json.loads((directory / "config.json").read_bytes())
        mutate(config)
        (directory / "config.json").write_text(json.dumps(config))

    return corrupt


def truncate_file(name):
    """Return a function that removes the last 100 bytes of the file `name` in a model directory."""

    def corrupt(directory):
        path = directory / name
        path.write_bytes(path.read_bytes()[:-100])

    return corrupt


def replace_tokenizer(directory):
    shutil.copy(get_data_path("model/tokenizer.model"), directory)


def fill_weights_with_nan(directory):
    model = load_model(directory)
    weights = {name: weight * np.nan for name, weight in model.weights.items()}
    save_model(dataclasses.replace(model, weights=weights), directory)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (shutil.rmtree, "is not a directory"),
        (lambda directory: (directory / "model.safetensors").unlink(), "has no model.safetensors"),
        (truncate_file("model.safetensors"), "model.safetensors is truncated"),
        (truncate_file("tokenizer.model"), "tokenizer.model is not"),
        (truncate_file("config.json"), "config.json"),
        (replace_tokenizer, "tokenizer.model is not the tokenizer"),
        (lambda directory: (directory / "config.json").write_text("[]"), "config.json"),
        (edit_config(lambda config: config.update(format=2)), "format 2"),
        (edit_config(lambda config: config["model"].pop("heads")), "no entry 'heads'"),
        (edit_config(lambda config: config["model"].update(ffn_width=8)), "does not match config.json"),
        (edit_config(lambda config: config["model"].update(encoder_layers=10**9)), "encoder_layers"),
        (edit_config(lambda config: config.update(written=config["written"][:-2])), "`written` is not"),
        (edit_config(lambda config: config.update(written="0" + config["written"][1:])), "`written` is not"),
        (fill_weights_with_nan, "not finite"),
    ],
)
def test_corrupt_model_directory_is_rejected_with_the_cause(small_run, tmp_path, corrupt, message):
    directory = Path(shutil.copytree(small_run, tmp_path / "model"))
    corrupt(directory)
    assert_input_error(run_twinformer("translate", "猫", "--model", directory), message)


def test_column_major_weights_round_trip(small_run, tmp_path):
    model = load_model(small_run)
    weights = {name: np.asfortranarray(weight) for name, weight in model.weights.items()}
    save_model(dataclasses.replace(model, weights=weights), tmp_path)
    np.testing.assert_equal(load_model(tmp_path).weights, model.weights)


def test_option_missing_from_stored_config_gets_its_legacy_value():
    @dataclasses.dataclass(frozen=True)
    class ExtendedConfig(ModelConfig):
        qk_norm: bool = declare_option(True, legacy_value=False)

    stored = json.loads((FORMAT_1_DIRECTORY / "config.json").read_bytes())["model"]
    assert "activation" not in stored
    config = ExtendedConfig.from_stored(stored)
    assert ExtendedConfig().qk_norm is True
    assert config.qk_norm is False
    assert config.activation == "relu"


def test_format_1_directory_loads():
    """The fixture directory is never regenerated: every release must be able to load and resume it."""
    assert reference.load(FORMAT_1_DIRECTORY).translate("我爱你") == "i love you"
