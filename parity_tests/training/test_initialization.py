"""Weight initialization, compared with the initializers of `torch.nn`."""

import numpy as np
import pytest
import torch
from hypothesis import given
from torch import nn

from parity_tests.strategies import configs
from reference.config import ModelConfig
from reference.recipe import Recipe
from reference.weights import get_weight_shapes
from torch_impl.training.initialization import initialize_weights

CONFIG = ModelConfig(
    vocab_size=500,
    width=256,
    ffn_width=1024,
    encoder_layers=1,
    decoder_layers=1,
    norm="layer",
    biases=True,
    tied_embeddings=False,
)


def initialize_with_torch(init):
    """Return some weights of `CONFIG`, initialized by `torch.nn` with the scheme `init`."""
    torch.manual_seed(0)
    embedding = nn.Embedding(500, 256)
    norm = nn.LayerNorm(256)
    linear_layers = {
        "output": nn.Linear(256, 500),
        "encoder.0.feed_forward.contract": nn.Linear(1024, 256),
        "decoder.0.cross_attention.key": nn.Linear(256, 256),
        "encoder.0.feed_forward.expand": nn.Linear(256, 1024),
    }
    if init == "scaled":
        nn.init.normal_(embedding.weight, std=256**-0.5)
        for layer in linear_layers.values():
            nn.init.zeros_(layer.bias)
    elif init == "xavier":
        for layer in [embedding, *linear_layers.values()]:
            nn.init.xavier_uniform_(layer.weight)

    weights = {
        "decoder.embedding.table": embedding.weight,
        "encoder.norm.gain": norm.weight,
        "encoder.norm.bias": norm.bias,
    }
    for path, layer in linear_layers.items():
        weights |= dict(layer.named_parameters(prefix=path))
    return {name: weight.detach().numpy() for name, weight in weights.items()}


def compute_ks_statistic(first_sample, second_sample):
    """Return the two-sample Kolmogorov–Smirnov statistic: the largest difference between the empirical CDFs."""
    points = np.concatenate([first_sample, second_sample], axis=None)
    first_cdf = np.sort(first_sample, axis=None).searchsorted(points, "right") / first_sample.size
    second_cdf = np.sort(second_sample, axis=None).searchsorted(points, "right") / second_sample.size
    return np.abs(first_cdf - second_cdf).max()


@pytest.mark.parametrize("init", ["scaled", "xavier", "torch"])
def test_weight_distributions_match_torch(init):
    actual_weights = initialize_weights(CONFIG, Recipe(init=init))
    with torch.random.fork_rng(devices=[]):
        expected_weights = initialize_with_torch(init)
    for name, expected in expected_weights.items():
        critical_value = 2.5 * (2 / expected.size) ** 0.5  # for a significance level of 1e-5
        assert compute_ks_statistic(actual_weights[name], expected) < critical_value, name


def test_initialization_depends_on_the_seed_and_differs_between_matrices():
    weights = initialize_weights(CONFIG, Recipe(seed=1))
    np.testing.assert_equal(initialize_weights(CONFIG, Recipe(seed=1)), weights)
    other_seed_weights = initialize_weights(CONFIG, Recipe(seed=2))
    all_weights = [*weights.values(), *other_seed_weights.values()]
    first_elements = [weight[0, 0] for weight in all_weights if weight.ndim == 2]
    assert len(set(first_elements)) == len(first_elements)


@given(configs())
def test_every_declared_weight_is_initialized(config):
    shapes = {name: weight.shape for name, weight in initialize_weights(config, Recipe()).items()}
    assert shapes == get_weight_shapes(config)
