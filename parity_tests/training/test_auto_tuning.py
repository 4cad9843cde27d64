"""The default preset, auto-tuning, and the memory estimate."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from torch_impl.corpus.tokens import TokenPairs
from torch_impl.runs.auto_tuning import Workload, auto_tune, auto_tune_vocab_size
from torch_impl.runs.hardware import estimate_accumulation
from torch_impl.training.presets import get_preset, select_preset

TOKENS_PER_MINUTE = {"cpu": 3.4e5, "cuda": 2.3e8}


def test_default_preset_depends_on_the_corpus_size_and_is_never_base():
    assert [select_preset(pair_count) for pair_count in (3999, 4000, 10**7)] == ["tiny", "small", "small"]


@pytest.mark.parametrize(
    ("preset_name", "pair_count", "device_type", "overrides", "expected"),
    [
        ("small", 250_000, "cuda", {}, {"batch_tokens": 16_896, "dropout": 0.1, "weight_decay": 0.1, "evaluations": 4}),
        ("small", 250_000, "cuda", {"steps": 3000}, {"batch_tokens": 16_896, "dropout": 0.1, "weight_decay": 0.05}),
        ("small", 250_000, "cpu", {"minutes": 30}, {"batch_tokens": 2048, "dropout": 0.0, "evaluations": 10}),
        ("small", 80_000, "cuda", {}, {"batch_tokens": 8192, "dropout": 0.2, "both_ways": 0.0, "vocab_size": 8000}),
        ("base", 250_000, "cuda", {}, {"dropout": 0.2, "weight_decay": 0.15}),
        ("small", 5000, "cpu", {}, {"vocab_size": 4000, "epochs": 48, "dropout": 0.3, "both_ways": 0.0}),
        ("small", 5000, "cpu", {"steps": 9, "dropout": 0.4, "batch_tokens": 100, "vocab_size": 9000}, {"epochs": 0}),
        ("classic", 5000, "cpu", {}, {"vocab_size": 16_000, "epochs": 16, "dropout": 0.1, "weight_decay": 0.0}),
    ],
)
def test_auto_tuning_adapts_the_preset_and_keeps_overrides(
    preset_name, pair_count, device_type, overrides, expected, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=132))
    lengths_N2 = np.full((pair_count, 2), 22)
    workload = Workload(
        data=TokenPairs(np.zeros(lengths_N2.sum(), np.int32), lengths_N2),
        clean_pair_count=pair_count,
        device=torch.device(device_type),
        process_count=1,
        tokens_per_minute=TOKENS_PER_MINUTE[device_type],
        is_fine_tuning=False,
    )
    settings = get_preset(preset_name).with_overrides(overrides)
    settings = settings.with_overrides({"vocab_size": auto_tune_vocab_size(settings, overrides, pair_count)})
    config, recipe = auto_tune(settings, overrides, workload)
    actual = dataclasses.asdict(config) | dataclasses.asdict(recipe)
    assert actual.items() >= (overrides | expected).items()


def test_accumulation_increases_when_gpu_memory_is_small():
    settings = get_preset("base").with_overrides({"batch_tokens": 16_384})
    accumulations = [estimate_accumulation(settings, gigabytes * 1e9, process_count=1) for gigabytes in (8, 24, 80)]
    assert accumulations == [2, 1, 1]
