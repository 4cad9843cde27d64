"""The oracle against PyTorch's built-in Transformer layers, optimizers and loss, which neither twin uses."""

from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from parity_tests.strategies import cases, configs, rates, seeds
from reference import loss, optimizer
from reference.config import PAD, ModelConfig
from reference.trace import trace
from torch_impl.parity.compare import assert_within_tolerance, compare_arrays
from torch_impl.parity.forward import build_oracle_call

TORCH_ATTENTION_NAMES = {"self_attention": "self_attn", "cross_attention": "multihead_attn"}
# The options that PyTorch's layers implement. Every other option keeps its legacy value, which disables it.
TORCH_LAYER_OPTIONS = ModelConfig.get_legacy_values() | {"activation": st.sampled_from(["relu", "gelu"])}


def build_state_dict(case, prefix):
    """Rename the weights of the layer at `prefix`, such as "encoder.0.", to the keys of PyTorch's layers."""
    weights = {}
    for name, array in case.weights.items():
        if name.startswith(prefix):
            weights[name.removeprefix(prefix)] = torch.tensor(array)
    attention_names = [name for name in TORCH_ATTENTION_NAMES if f"{name}.norm.gain" in weights]
    norm_keys = {"weight": "gain"}
    if case.config.biases:
        norm_keys["bias"] = "bias"
    state_dict = {}
    for key, norm_key in norm_keys.items():
        for number, name in enumerate([*attention_names, "feed_forward"], start=1):
            state_dict[f"norm{number}.{key}"] = weights[f"{name}.norm.{norm_key}"]
        for name in attention_names:
            projections = [weights[f"{name}.{projection}.{key}"] for projection in ("query", "key", "value")]
            state_dict[f"{TORCH_ATTENTION_NAMES[name]}.in_proj_{key}"] = torch.cat(projections)
            state_dict[f"{TORCH_ATTENTION_NAMES[name]}.out_proj.{key}"] = weights[f"{name}.output.{key}"]
        state_dict[f"linear1.{key}"] = weights[f"feed_forward.expand.{key}"]
        state_dict[f"linear2.{key}"] = weights[f"feed_forward.contract.{key}"]
    return state_dict


def build_torch_layer(layer_class, case, prefix):
    config = case.config
    layer = layer_class(
        d_model=config.width,
        nhead=config.heads,
        dim_feedforward=config.ffn_width,
        dropout=0.0,
        activation=F.relu if config.activation == "relu" else nn.GELU("tanh"),
        batch_first=True,
        norm_first=config.norm_placement == "pre",
        bias=config.biases,
        dtype=torch.float64,
    )
    layer.load_state_dict(build_state_dict(case, prefix))
    return layer


@given(cases(configs(norm="layer", positions="sinusoidal", final_norm=False, **TORCH_LAYER_OPTIONS)))
def test_the_stacks_match_torchs_transformer_layers(case):
    traced = trace(*build_oracle_call(case, {}))
    # In PyTorch's layers, True means "may not attend".
    source_is_padding = torch.tensor(case.batch.source_BS == PAD)
    target_is_padding = torch.tensor(case.batch.target_BT == PAD)
    target_length = case.batch.shape.target_length
    is_future = torch.ones(target_length, target_length, dtype=torch.bool).triu(1)

    memory = torch.tensor(traced["encoder.embedded"].value)
    for index in range(case.config.encoder_layers):
        layer = build_torch_layer(nn.TransformerEncoderLayer, case, f"encoder.{index}.")
        memory = layer(memory, src_key_padding_mask=source_is_padding)
    assert_within_tolerance([compare_arrays("memory", memory, traced["memory"].value)])

    states = torch.tensor(traced["decoder.embedded"].value)
    for index in range(case.config.decoder_layers):
        layer = build_torch_layer(nn.TransformerDecoderLayer, case, f"decoder.{index}.")
        states = layer(
            states,
            memory,
            tgt_mask=is_future,
            tgt_key_padding_mask=target_is_padding,
            memory_key_padding_mask=source_is_padding,
        )
    assert_within_tolerance([compare_arrays("states", states, traced["states"].value)])


@given(cases(), rates)
def test_the_loss_matches_torchs_cross_entropy(case, smoothing):
    forward, *arguments = build_oracle_call(case, {})
    logits = forward(*arguments)
    labels = case.batch.labels_BT
    actual = F.cross_entropy(torch.tensor(logits).mT, torch.tensor(labels), ignore_index=PAD, label_smoothing=smoothing)
    assert_within_tolerance([compare_arrays("loss", actual, loss.mean_loss(logits, labels, smoothing))])


@given(seeds, rates)
def test_adamw_matches_torchs(seed, weight_decay):
    weight, *gradients = np.random.default_rng(seed).standard_normal((5, 3, 4))
    parameter = torch.tensor(weight)
    torch_optimizer = torch.optim.AdamW([parameter], lr=0.1, betas=(0.8, 0.9), eps=1e-3, weight_decay=weight_decay)
    for step, gradient in enumerate(gradients, start=1):
        previous_weight = parameter.numpy().copy()
        parameter.grad = torch.tensor(gradient)
        torch_optimizer.step()
        direction = optimizer.adam_direction(gradients[:step], beta1=0.8, beta2=0.9, epsilon=1e-3)
        expected = optimizer.weight_update(previous_weight, direction, learning_rate=0.1, weight_decay=weight_decay)
        assert_within_tolerance([compare_arrays("update", parameter.numpy() - previous_weight, expected)])


@given(seeds, rates, st.sampled_from([(6, 10), (10, 6)]))
def test_muon_matches_torchs(seed, weight_decay, shape):
    """PyTorch runs the Newton–Schulz iteration in bfloat16, so this test patches bfloat16 to float64."""
    weight, *unit_gradients = np.random.default_rng(seed).standard_normal((5, *shape))
    # The implementations guard against division by a zero norm differently. Large gradients make that negligible.
    gradients = [1e8 * gradient for gradient in unit_gradients]
    parameter = torch.tensor(weight)
    torch_optimizer = torch.optim.Muon(
        [parameter], lr=0.1, weight_decay=weight_decay, momentum=0.9, eps=1e-30, adjust_lr_fn="match_rms_adamw"
    )
    for step, gradient in enumerate(gradients, start=1):
        previous_weight = parameter.numpy().copy()
        parameter.grad = torch.tensor(gradient)
        with (
            patch.object(torch, "bfloat16", torch.float64),
            patch.object(torch.Tensor, "bfloat16", torch.Tensor.double),
        ):
            torch_optimizer.step()
        direction = optimizer.muon_direction(gradients[:step], momentum=0.9)
        expected = optimizer.weight_update(previous_weight, direction, learning_rate=0.1, weight_decay=weight_decay)
        assert_within_tolerance([compare_arrays("update", parameter.numpy() - previous_weight, expected)])
