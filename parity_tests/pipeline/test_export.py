"""The `export` command, which writes a CTranslate2 model."""

import dataclasses

import pytest
import torch
from hypothesis import example, given, settings

from parity_tests.pipeline.command_line import assert_input_error, run_twinformer
from parity_tests.strategies import configs
from reference.config import END, ModelConfig
from reference.errors import InputError, ParityError
from reference.runtime.model_folder import load_model
from torch_impl.parity.cases import Case

ctranslate2 = pytest.importorskip("ctranslate2")
from torch_impl.export import ctranslate  # noqa: E402
from torch_impl.parity.ctranslate import export_ctranslate2  # noqa: E402


def test_exported_model_translates_and_is_never_overwritten(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert run_twinformer("export", "--out=~/out").status == 0
    model = load_model()
    [source_ids] = model.tokenizer.encode(["猫が好きです。"])
    translator = ctranslate2.Translator(str(tmp_path / "out"), intra_threads=1)
    [result] = translator.translate_batch([ctranslate.to_token_strings(model, source_ids)])
    assert "".join(result.hypotheses[0]) == "我喜欢猫。"
    assert_input_error(run_twinformer("export", "--out", tmp_path / "out"), "exists")


@settings(max_examples=20)
@example(config=ModelConfig(width=32, ffn_width=48, activation="swiglu", biases=True))
@example(config=ModelConfig(width=32, ffn_width=48, activation="gelu"))
@given(config=configs(head_widths=(16, 32), ffn_widths=(32, 64)))
def test_every_config_is_verified_or_rejected(config, small_run, tmp_path_factory):
    model = load_model(small_run)
    config = config.with_overrides({"vocab_size": model.config.vocab_size})
    model = dataclasses.replace(model, config=config, weights=Case(config, ()).weights)
    output_directory = tmp_path_factory.mktemp("export")
    has_final_post_norm = config.norm_placement == "post" and config.final_norm
    if has_final_post_norm or ctranslate.SUPPORTED_OPTIONS.find_unsupported(config):
        with pytest.raises(InputError, match="final_norm" if has_final_post_norm else "does not support"):
            export_ctranslate2(model, output_directory)
    else:
        assert export_ctranslate2(model, output_directory).error_ratio <= 1


def test_rounding_in_the_softmax_sum_of_a_large_vocabulary_is_within_tolerance(tmp_path):
    model = load_model()
    config = model.config.with_overrides({"width": 32, "heads": 2, "ffn_width": 32, "biases": True})
    weights = Case(config, (), weight_scale=0.01).weights
    weights["output.bias"][:] = 0.0
    weights["output.bias"][END] = 17.0  # every other term of the sum is below half an ulp of this token's
    model = dataclasses.replace(model, config=config, weights=weights)
    assert export_ctranslate2(model, tmp_path / "out").error_ratio <= 1


def test_export_preserves_the_torch_thread_count(small_run, tmp_path):
    assert torch.get_num_threads() == 1
    export_ctranslate2(load_model(small_run), tmp_path / "out")
    assert torch.get_num_threads() == 1


def test_export_that_differs_from_the_oracle_is_deleted(small_run, tmp_path, monkeypatch):
    monkeypatch.setattr(ctranslate, "NORM_EPSILON", 1e-3)
    with pytest.raises(ParityError, match="CTranslate2"):
        export_ctranslate2(load_model(small_run), tmp_path / "out")
    assert not list(tmp_path.iterdir())
