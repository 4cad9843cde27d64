"""Dynamic loss scaling. test_step.py checks the numerical tolerances of float16 with those of the other precisions."""

import numpy as np
import pytest

from parity_tests.pipeline.quick_run import SAMPLE, read_metrics
from reference.batch import BatchShape
from reference.config import ModelConfig
from reference.recipe import Recipe
from reference.runtime.paths import get_data_path
from torch_impl import Translator, train
from torch_impl.corpus.tokens import TokenPairs
from torch_impl.parity.cases import Case
from torch_impl.training import loss_scale
from torch_impl.training.checkpoint import Progress, load_checkpoint, save_checkpoint
from torch_impl.training.distributed import ProcessGroup
from torch_impl.training.loop import train_step
from torch_impl.training.packing import BatchSampler
from torch_impl.training.step import TrainStep

CASE = Case(ModelConfig(vocab_size=40, width=8, ffn_width=8, encoder_layers=1), ((5, 4), (3, 6)))
SHAPE = BatchShape(2, 8, 8)


def build_step(device, precision="float16"):
    return TrainStep(CASE.config, Recipe(precision=precision, warmup_steps=0), CASE.weights, device, SHAPE)


def copy_state(step):
    """Return the optimizer state and the master weights as NumPy arrays."""
    tensors = step.optimizer.state | {"weights": step.parameters.master}
    return {name: tensor.cpu().numpy().copy() for name, tensor in tensors.items()}


def run_steps(step, step_count=1):
    """Train on the same batch `step_count` times, and return a copy of the resulting state."""
    sampler = BatchSampler(TokenPairs.from_sequences(CASE.sequences), SHAPE)
    for _ in range(step_count):
        train_step(step, sampler, sampler.get_plan(0), step_number=1, fraction_done=0.0, process_group=ProcessGroup())
    return copy_state(step)


def test_overflow_changes_only_the_loss_scale(device):
    step = build_step(device)
    for preceding_step_count in (0, 2):  # on a GPU, the second overflow occurs in a graph replay
        state_before = run_steps(step, preceding_step_count)
        step.optimizer.loss_scale.scale.fill_(2.0**30)
        np.testing.assert_equal(run_steps(step), state_before | {"loss_scale": 2.0**29, "good_steps": 0})
        step.optimizer.loss_scale.scale.fill_(16.0)
    state_after = run_steps(step)
    assert state_after["step"] == 3
    assert np.isfinite(state_after["weights"]).all()
    assert not np.array_equal(state_after["weights"], state_before["weights"])


def test_loss_scale_doubles_after_the_growth_interval(device, monkeypatch):
    monkeypatch.setattr(loss_scale, "GROWTH_INTERVAL", 2)
    step = build_step(device)
    assert [run_steps(step)["loss_scale"] for _ in range(5)] == [16, 32, 32, 64, 64]


def test_checkpoint_restores_the_loss_scale_and_loads_in_another_precision(device, tmp_path):
    step = build_step(device)
    step.optimizer.loss_scale.scale.fill_(4.0)
    saved_state = run_steps(step, 3)
    save_checkpoint(tmp_path / "float16", step, Progress())
    resumed_step = build_step(device)
    load_checkpoint(tmp_path / "float16", resumed_step)
    np.testing.assert_equal(copy_state(resumed_step), saved_state)

    float32_step = build_step(device, "float32")
    load_checkpoint(tmp_path / "float16", float32_step)
    save_checkpoint(tmp_path / "float32", float32_step, Progress())
    float16_step = build_step(device)
    load_checkpoint(tmp_path / "float32", float16_step)
    np.testing.assert_equal(copy_state(float16_step), saved_state | {"loss_scale": 16.0, "good_steps": 0})


def test_bundled_model_translates_in_float16(device):
    """Its residual stream reaches the hundreds, so the squares in RMSNorm would overflow float16."""
    assert Translator.load(device=str(device), precision="float16").translate("猫が好きです。") == "我喜欢猫。"


@pytest.mark.slow
def test_float16_training_converges_on_the_sample_corpus(device, tmp_path):
    settings = {"width": 32, "heads": 2, "ffn_width": 64, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 1000}
    settings |= {"precision": "float16", "steps": 300, "batch_tokens": 256, "learning_rate": 0.02, "evaluations": 1}
    train(SAMPLE, tmp_path, dev=get_data_path("sample-dev.tsv"), device=str(device), settings=settings)
    assert read_metrics(tmp_path)[-1]["dev_chrf"] > 50
