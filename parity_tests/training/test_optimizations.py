"""A kernel or compilation that fails is disabled with a one-line message, and the other optimizations stay enabled."""

import json

import pytest
import torch

from parity_tests.pipeline.command_line import assert_input_error, run_twinformer
from parity_tests.pipeline.quick_run import build_train_arguments
from reference.batch import BatchShape
from reference.config import ModelConfig
from reference.recipe import Recipe
from torch_impl.devices import compiler
from torch_impl.model import attention
from torch_impl.runs import optimizations
from torch_impl.training.distributed import ProcessGroup
from torch_impl.training.presets import Preset

CONFIG = ModelConfig(vocab_size=40, width=32, heads=1, ffn_width=32, encoder_layers=1, decoder_layers=1)
SHAPE = BatchShape(2, 16, 16)


def raise_build_error(*_, **__):
    raise RuntimeError("ptxas fatal\nfollowed by a long log")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
def test_failing_kernels_are_disabled_and_the_others_are_verified_without_them(monkeypatch):
    pytest.importorskip("triton")
    from torch_impl.kernels import loss, residual

    monkeypatch.setattr(optimizations, "select_kernels", lambda *_, **__: ["residual", "attention", "loss"])
    monkeypatch.setattr(residual, "NORM_EPSILON", 0.1)
    monkeypatch.setitem(loss.KERNEL.replaces, "linear_cross_entropy", raise_build_error)
    messages = []
    settings = Preset(CONFIG, Recipe(precision="float32", compile="never"))
    verified = optimizations.select_verified_optimizations(
        settings, torch.device("cpu"), SHAPE, process_group=ProcessGroup(), log_message=messages.append
    )
    assert verified.kernels == verified.parity_result["kernels"] == ["attention"]
    assert verified.parity_result["passed"]
    parity_message, build_message = messages
    assert parity_message.startswith("Triton kernel residual disabled: it failed the parity check (the step's loss")
    assert build_message == "Triton kernel loss disabled: it failed to build (RuntimeError: ptxas fatal)"


def test_training_continues_eagerly_after_a_compilation_error(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "_compile", lambda function: raise_build_error)
    result = run_twinformer(*build_train_arguments(tmp_path, "--set=compile=always", "--device=cpu"))
    assert result.status == 0
    assert "\ntorch.compile disabled: it failed to build (RuntimeError: ptxas fatal)\n" in result.err
    assert "compiled" not in (tmp_path / "parity.json").read_text()


def test_model_bug_is_not_attributed_to_an_optimization(tmp_path, monkeypatch):
    monkeypatch.setattr(attention, "softmax", lambda scores: scores.softmax(-1) * 1.001)
    result = run_twinformer(*build_train_arguments(tmp_path / "out", "--set=compile=always"))
    assert result.status == 1
    assert "nothing was trained" in result.err
    assert "disabled: it failed" not in result.err


def test_kernels_false_selects_no_kernels():
    recipe = Recipe(precision="bfloat16", kernels=False)
    assert optimizations.select_kernels(CONFIG, recipe, torch.device("cuda"), SHAPE, log_message=pytest.fail) == []


def test_check_command_applies_config_file_and_overrides(tmp_path):
    config_path = tmp_path / "config.toml"
    config_path.write_text("[model]\nwidth = 24\nheads = 5\nffn_width = 16\nvocab_size = 50\n")
    arguments = ["check", "--config", config_path, "--json", "--set=activation=swiglu", "--set=optimizer=adamw"]
    assert_input_error(run_twinformer(*arguments), "multiple of heads (5)")
    result = json.loads(run_twinformer(*arguments, "--set=heads=3", "--set=precision=float16").out)
    assert result["passed"]
    assert any(check["name"].endswith("(adamw, float16)") for check in result["checks"])
    assert_input_error(run_twinformer("check", "--model=bundled", "--set=width=8"), "--model fixes the model's width")
