"""The oracle on examples that are small enough to have a closed-form result."""

from math import cos, e, log, sin, sqrt

import numpy as np
import pytest
import torch

from reference import attention, embedding, layers, loss, optimizer, primitives
from reference.config import BEGIN, END, PAD, ModelConfig, SearchConfig
from torch_impl.model import loss as twin_loss
from torch_impl.parity.rounding import BFloat16, Float16


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-13, atol=1e-15)


def test_softmax_handles_large_and_masked_scores():
    scores = np.array([[0, log(3)], [1000, 1000], [-np.inf, 5], [-np.inf, -np.inf]])
    assert_close(primitives.softmax(scores), [[0.25, 0.75], [0.5, 0.5], [0, 1], [0, 0]])


def test_attention_is_a_weighted_average_of_the_unmasked_values():
    query = np.array([[[[0.8, 0.2, 0]]]])
    keys = np.eye(3)[None, None]
    values = np.array([[[[1.0], [0], [-1]]]])
    exp_score_0 = e ** (0.8 / sqrt(3))
    exp_score_1 = e ** (0.2 / sqrt(3))
    unmasked_output = attention.attention(query, keys, values, np.ones((1, 1, 3), bool))
    masked_output = attention.attention(query, keys, values, np.array([[[False, True, True]]]))
    assert_close(unmasked_output, (exp_score_0 - 1) / (exp_score_0 + exp_score_1 + 1))
    assert_close(masked_output, -1 / (exp_score_1 + 1))


def test_masks_exclude_future_positions_and_padding():
    assert attention.causal_mask(3).astype(int).tolist() == [[1, 0, 0], [1, 1, 0], [1, 1, 1]]
    assert attention.padding_mask(np.array([[7, END, PAD]])).tolist() == [[[True, True, False]]]


def test_split_heads_gives_each_head_consecutive_features():
    states = np.arange(8.0).reshape(1, 2, 4)
    assert attention.split_heads(states, 2).tolist() == [[[[0, 1], [4, 5]], [[2, 3], [6, 7]]]]


def test_sinusoids_interleave_sines_and_cosines():
    assert_close(embedding.sinusoids(3, 4)[[0, 2]], [[0, 1, 0, 1], [sin(2), cos(2), sin(0.02), cos(0.02)]])


def test_rope_rotates_feature_pairs_by_their_position_angles():
    heads = np.array([[[[1.0, 0, 0, 2]] * 2]])
    assert_close(embedding.rotate(heads)[0, 0], [[1, 0, 0, 2], [cos(1), -2 * sin(0.01), sin(1), 2 * cos(0.01)]])


def test_rope_base_sets_the_frequency_of_each_feature_pair():
    heads = np.array([[[[0.0, 1, 0, 0]] * 2]])
    assert_close(embedding.rotate(heads, base=4.0)[0, 0, 1], [0, cos(0.5), 0, sin(0.5)])


def test_embed_scales_the_row_and_adds_the_positional_encoding():
    config = ModelConfig(width=4, heads=1, positions="sinusoidal")
    table = np.arange(20.0).reshape(5, 4)
    assert_close(embedding.embed({"table": table}, config, np.array([[BEGIN]])), [[[16, 19, 20, 23]]])


def test_layer_norm_and_rms_norm_match_their_formulas():
    params = {"gain": np.array([1.0, 2]), "bias": np.array([10.0, 20])}
    states = np.array([[[1.0, 7]]])
    assert_close(layers.layer_norm(params, states), [[[10 - 3 / sqrt(9.00001), 20 + 6 / sqrt(9.00001)]]])
    assert_close(layers.rms_norm(params, states), [[[1 / sqrt(25.00001), 14 / sqrt(25.00001)]]])


def test_feed_forward_applies_relu_between_two_linear_layers():
    params = {"expand": {"weight": np.array([[2.0], [-1]]), "bias": 1.0}, "contract": {"weight": np.array([[3.0, 5]])}}
    assert_close(layers.feed_forward(params, ModelConfig(), np.array([[[4.0], [-4]]])), [[[27], [25]]])


def test_gelu_silu_and_swiglu_match_their_formulas():
    """Φ(1) is 0.8413, or 0.8412 in the tanh approximation, and σ(1) is e / (1 + e)."""
    values = np.array([-1000.0, 0.0, 1.0, 1000.0])
    assert layers.gelu(values) == pytest.approx([0, 0, 0.841192, 1000], abs=1e-6)
    assert_close(layers.silu(values), [0, 0, np.e / (1 + np.e), 1000])
    weights = {"gate": 1.0, "expand": -2.0, "contract": 3.0}
    params = {name: {"weight": np.array([[weight]])} for name, weight in weights.items()}
    update = layers.feed_forward(params, ModelConfig(activation="swiglu"), np.ones((1, 1, 1)))
    assert_close(update, [[[np.e / (1 + np.e) * -2 * 3]]])


def test_dropout_rescales_the_kept_values():
    assert_close(primitives.dropout(np.array([3.0, 6]), np.array([False, True]), 0.25), [0, 8])


def test_mean_loss_applies_label_smoothing_and_ignores_padding():
    logits = np.log([[[1.0, 2, 1], [5, 5, 5], [1, 9, 3]]])
    labels = np.array([[1, 2, PAD]])
    first_token_loss = 0.7 * log(2) + 0.3 * (log(4) + log(2) + log(4)) / 3
    assert_close(loss.mean_loss(logits, labels, 0.3), (first_token_loss + log(3)) / 2)
    assert_close(loss.mean_loss(logits[:, 1:], labels[:, 1:], 0.3), log(3))


def test_a_batch_of_only_padding_has_zero_loss():
    logits = np.ones((1, 2, 5))
    labels = np.full((1, 2), PAD)
    assert loss.mean_loss(logits, labels, 0.1) == 0
    assert twin_loss.token_losses(torch.tensor(logits), torch.tensor(labels), 0.1).sum() == 0


def test_length_penalty_and_length_limit_depend_on_the_source_length():
    assert [SearchConfig(length_penalty=0.5).penalty(length, 30) for length in (4, 36, 70)] == [2, 6, 6]
    assert [SearchConfig().get_length_limit(length) for length in (1, 20)] == [12, 50]


@pytest.mark.parametrize(("step", "progress", "factor"), [(1, 0, 0.25), (4, 0.1, 1), (9, 0.5, 1), (99, 0.9, 0.2)])
def test_learning_rate_warms_up_holds_and_decays(step, progress, factor):
    assert_close(optimizer.rate_factor(step, progress, warmup_steps=4, decay_fraction=0.5), factor)


def test_clip_scales_gradients_to_the_maximum_global_norm():
    clipped = optimizer.clip({"a": np.array(3.0), "b": np.array(4.0)}, max_norm=1.0)
    assert_close(list(clipped.values()), [0.6, 0.8])


def test_muon_moves_singular_values_toward_one():
    direction = optimizer.muon_direction([np.diag([9.0, 3, 1, 0.3])], momentum=0.95) / (0.2 * sqrt(4))
    assert np.all(np.abs(np.diag(direction) - 1) < 0.35)


def test_simulated_float16_rounds_like_numpy_without_overflow():
    values = np.float32([1 + 2**-11, 1 + 3 * 2**-11, -0.3, 1234.567])
    assert_close(Float16.round_values(values), values.astype(np.float16))
    assert_close(Float16.round_values(np.float32([2**20])), [2**20])


def test_simulated_bfloat16_rounds_like_torch():
    a, b = torch.randn(2, 1000, generator=torch.Generator().manual_seed(0))
    actual = np.concatenate([BFloat16.from_array(a.numpy()) * b.numpy()]) + 1.0
    assert actual.tolist() == (a.bfloat16() * b.bfloat16() + 1.0).tolist()
