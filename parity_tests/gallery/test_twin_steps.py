"""This project's PyTorch twin passes `check_decoding`, `compare_models` and `check_training`."""

import copy

import pytest
import torch

from parity_tests import check_decoding, check_training, compare_models
from parity_tests.gallery.test_twin import SIZES, TwinModule
from reference.batch import make_batch
from reference.config import BEGIN, END, PAD, ModelConfig
from reference.recipe import Recipe
from reference.weights import nest
from torch_impl.decoding.step import compute_next_logits, encode_source
from torch_impl.model.model import forward
from torch_impl.training.initialization import initialize_weights
from torch_impl.training.step import TrainStep

RECIPE = Recipe(precision="float32", compile="never")


@pytest.fixture(params=["rotary", "sinusoidal"])
def twin(request):
    model = TwinModule(ModelConfig(**SIZES, positions=request.param))
    initial_weights = initialize_weights(model.config, RECIPE)
    for name, parameter in get_weights(model).items():
        parameter.data = torch.tensor(initial_weights[name], dtype=torch.float32)
    return model


def get_weights(model):
    return dict(zip(model.weight_names, model.weights, strict=True))


def start_with_begin(target):
    return target.index_fill(1, torch.tensor([0]), BEGIN)


def call(model, source, target):
    return forward(nest(get_weights(model)), model.config, source, start_with_begin(target))


def decode(model, source, target):
    """Feed `target` through the search's own step, with a beam of 1."""
    params = nest(get_weights(model))
    batch_size, length = target.shape
    memories = encode_source(params, model.config, source)
    caches = [torch.zeros(batch_size, model.config.heads, length, model.config.head_width) for _ in memories]
    logits = []
    for position, tokens in enumerate(start_with_begin(target).split(1, dim=1)):
        next_logits = compute_next_logits(
            params,
            model.config,
            tokens,
            position_1=torch.tensor([position]),
            write_indices_W=torch.tensor([position]),
            is_ancestor_BWS=(torch.arange(length) <= position).expand(batch_size, 1, length),
            source_mask_B1S=(source != PAD)[:, None],
            key_values=[*memories, *caches],
        )
        logits.append(next_logits)
    return torch.cat(logits, dim=1)


def make_step(model):
    """Return the trainer's own step, with the parameters of `model` as views of its flat buffer."""
    weights = {name: parameter.detach().numpy() for name, parameter in get_weights(model).items()}
    default_shape = make_batch([[END]], [[END]]).shape
    train_step = TrainStep(model.config, RECIPE, weights, torch.device("cpu"), default_shape)
    for name, parameter in get_weights(model).items():
        parameter.data = train_step.parameters.leaves[name].data
        train_step.parameters.leaves[name] = parameter
    step_number = 0

    def to_sentences(ids):
        return [[*row[row != PAD].tolist(), END] for row in ids]

    def step(source, target):
        nonlocal step_number
        step_number += 1
        train_step.accumulate(make_batch(to_sentences(source), to_sentences(target)), seed=[step_number])
        train_step.update(step_number, fraction_done=0.0)

    return step


def test_cached_decoding_equals_the_full_forward_pass(twin):
    assert "in float64" in check_decoding(twin, decode, call)


def test_bfloat16_agrees_with_float32(twin):
    source, target = torch.randint(END + 1, SIZES["vocab_size"], (2, 3, 7), generator=torch.Generator().manual_seed(0))
    assert "agree in bfloat16" in compare_models(twin, copy.deepcopy(twin).bfloat16(), source, target)


def test_the_training_step_passes(twin):
    assert "labels is the next token; padding is ignored" in check_training(twin, make_step)
