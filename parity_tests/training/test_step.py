"""`TrainStep` on every available device. On CUDA, the compared results come from a graph replay."""

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from parity_tests.strategies import cases, cases_for_gradients, configs, large_cases, recipes
from reference.batch import BatchShape
from reference.config import ModelConfig
from reference.recipe import Recipe
from torch_impl.corpus.tokens import TokenPairs
from torch_impl.devices.compiler import can_compile
from torch_impl.parity.cases import Case
from torch_impl.parity.compare import assert_within_tolerance, compare_arrays
from torch_impl.parity.optimizer import compare_optimizer
from torch_impl.parity.training import compare_step
from torch_impl.training.distributed import ProcessGroup
from torch_impl.training.dropout import DropoutMasks
from torch_impl.training.loop import train_step
from torch_impl.training.packing import BatchPlan, BatchSampler
from torch_impl.training.step import TrainStep

LOW_PRECISIONS = ["float32", "bfloat16", "float16"]
POST_NORM_OVERRIDES = {
    "norm": "layer",
    "norm_placement": "post",
    "positions": "sinusoidal",
    "biases": True,
    "inner_dropout": 0.1,
}


def compute_shape(case, row_count):
    """Return a shape whose rows are long enough to hold all the pairs of `case`."""
    source_length, target_length = (np.sum(case.lengths, axis=0) + case.extra_padding).tolist()
    return BatchShape(row_count, source_length, target_length)


@given(case=cases_for_gradients(), recipe=recipes("float64"), row_count=st.integers(1, 3))
def test_packed_losses_and_gradients_match_the_oracle(case, recipe, row_count, device):
    assert_within_tolerance(compare_step(case, recipe, device, compute_shape(case, row_count)))


@pytest.mark.parametrize("precision", LOW_PRECISIONS)
@given(case=large_cases(), data=st.data())
def test_low_precision_step_is_within_tolerance(precision, case, data, device):
    recipe = data.draw(recipes(precision))
    assert_within_tolerance(compare_step(case, recipe, device, compute_shape(case, row_count=2)))


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "overrides"), [("bfloat16", {}), ("float32", POST_NORM_OVERRIDES)])
def test_compiled_step_is_within_tolerance(precision, overrides, device):
    if not can_compile(device):
        pytest.skip("no compiler")
    config = ModelConfig(vocab_size=128, width=64, heads=2, ffn_width=128, encoder_layers=2, **overrides)
    recipe = Recipe(precision=precision, compile="always")
    initial_graph_count = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for seed in range(3):
        case = Case(config, ((20, 14), (1, 17), (15, 1), (16, 20)), seed)
        assert_within_tolerance(compare_step(case, recipe, device, BatchShape(2, 32, 32)))
    # The encoder layer, the decoder layer and the loss each compile once, for any number of layers and steps.
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] - initial_graph_count == 3


@given(case=cases(pairs=(0, 0), weight_scale=(1.0,)), recipe=recipes("float64"))
def test_optimizer_updates_match_the_oracle(case, recipe, device):
    assert_within_tolerance(compare_optimizer(case, recipe, device))


@pytest.mark.parametrize("precision", LOW_PRECISIONS)
@given(config=configs(head_widths=(16, 16), ffn_widths=(24, 56), encoder_layers=1, decoder_layers=1), data=st.data())
def test_low_precision_optimizer_updates_are_within_tolerance(precision, config, data, device):
    assert_within_tolerance(compare_optimizer(Case(config, ()), data.draw(recipes(precision)), device))


@example(case=Case(ModelConfig(vocab_size=9, width=8, dropout=0.0), ((2, 3), (4, 1), (1, 5))), micro_batch_count=3)
@given(
    case=cases(configs(dropout=0.0, inner_dropout=0.0), pairs=(2, 5), weight_scale=(1.0,)),
    micro_batch_count=st.integers(2, 4),
)
def test_accumulation_equals_one_batch(case, micro_batch_count, device):
    shape = compute_shape(case, row_count=len(case.lengths))
    sampler = BatchSampler(TokenPairs.from_sequences(case.sequences), shape)
    plan = BatchPlan(shape, pairs_N=np.arange(shape.rows), rows_N=np.arange(shape.rows))

    def compute_update(accumulation):
        # With a large epsilon, Adam's update is nearly proportional to the gradient, so a wrong scale is detected.
        recipe = Recipe(
            optimizer="adamw",
            precision="float64",
            accumulation=accumulation,
            epsilon=1.0,
            learning_rate=1.0,
            warmup_steps=0,
            clip_norm=0,
        )
        step = TrainStep(case.config, recipe, case.weights, device, shape)
        initial_weights = step.parameters.master.clone()
        train_step(step, sampler, plan, step_number=1, fraction_done=0.0, process_group=ProcessGroup())
        return step.parameters.master - initial_weights

    comparison = compare_arrays("the accumulated update", compute_update(micro_batch_count), compute_update(1))
    assert_within_tolerance([comparison])


def test_dropout_masks_have_the_configured_rates_and_depend_on_the_seed(device):
    config = ModelConfig(dropout=0.1, inner_dropout=0.3, encoder_layers=1, decoder_layers=1)
    dropout_masks = DropoutMasks(config, BatchShape(8, 64, 64), device)

    def sample_masks(seed):
        dropout_masks.sample(seed)
        return {name: mask.clone() for name, mask in dropout_masks.by_name.items()}

    masks = sample_masks([0, 1])
    other_seed_masks = sample_masks([0, 2])
    same_seed_masks = sample_masks([0, 1])
    assert len(masks) == 12
    for name, mask in masks.items():
        expected_rate = 0.3 if "inner" in name else 0.1
        assert 1 - mask.float().mean().item() == pytest.approx(expected_rate, abs=0.006)
        assert mask.equal(same_seed_masks[name])
        assert not mask.equal(other_seed_masks[name])
    assert not masks["encoder.embedding.keep"].equal(masks["decoder.embedding.keep"])


def test_dropout_masks_of_a_row_are_uncorrelated_between_sites(device):
    masks = DropoutMasks(ModelConfig(dropout=0.5), BatchShape(3, 64, 64), device)
    masks.sample([0])
    for row in range(3):
        row_masks = torch.stack([mask[row].flatten().float() for mask in masks.by_name.values()])
        assert row_masks.corrcoef().triu(1).abs().max() < 0.05
