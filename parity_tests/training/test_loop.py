"""A whole run, compared with a reference loop that follows docs/training.md and uses the oracle's optimizer."""

import dataclasses
import itertools
import math
import queue
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from parity_tests.pipeline.quick_run import FAKE_PARITY_RESULT, SAMPLE, read_metrics
from reference import optimizer as oracle
from reference.backward.training import update
from reference.batch import BatchShape
from reference.config import PAD, ModelConfig
from reference.recipe import Recipe
from reference.runtime.model_folder import load_model
from reference.weights import nest
from torch_impl import train
from torch_impl.corpus.tokens import TokenPairs
from torch_impl.model.model import compute_token_losses
from torch_impl.parity.cases import Case
from torch_impl.parity.compare import assert_within_tolerance, compare_arrays
from torch_impl.runs import optimizations
from torch_impl.training import loop, progress_logger
from torch_impl.training.checkpoint import Progress
from torch_impl.training.distributed import ProcessGroup
from torch_impl.training.dropout import DropoutMasks
from torch_impl.training.initialization import initialize_weights
from torch_impl.training.packing import BatchSampler, compute_default_shape
from torch_impl.training.step import TrainStep

CPU = torch.device("cpu")
PAIR_COUNT = 40
SECONDS_PER_STEP = 10.0  # on the fake clock
MODEL_SETTINGS = {"vocab_size": 400, "width": 8, "heads": 2, "ffn_width": 8, "encoder_layers": 1, "decoder_layers": 1}
MODEL_SETTINGS |= {"dropout": 0.2, "inner_dropout": 0.1}
BASE_RECIPE = Recipe(precision="float64", seed=7, warmup_steps=4, batch_tokens=256, evaluations=3, epsilon=1e-6)
RECIPES = {
    "packed": dataclasses.replace(BASE_RECIPE, epochs=5, both_ways=0.4, accumulation=2, clip_norm=0.5),
    "unpacked": dataclasses.replace(BASE_RECIPE, epochs=0, steps=22, batch_pairs=12, optimizer="adamw", smoothing=0.0),
    "timed": dataclasses.replace(BASE_RECIPE, epochs=0, minutes=2.5, decay_fraction=0.4),
}


def compute_loss_and_gradients(weights, config, batch, *, dropout_seed, smoothing):
    """Return the summed loss and its gradients from the eager PyTorch model, whose parity other tests check."""
    leaves = {name: torch.tensor(weight, requires_grad=True) for name, weight in weights.items()}
    masks = DropoutMasks(config, batch.shape, CPU)
    masks.sample(dropout_seed)
    loss = compute_token_losses(nest(leaves | masks.by_name), config, *map(torch.tensor, batch), smoothing).sum()
    loss.backward()
    return loss.item(), {name: leaf.grad.numpy() for name, leaf in leaves.items()}


def build_sampler(recipe, data, *, is_bidirectional):
    if recipe.batch_pairs:
        shape = BatchShape(recipe.batch_pairs, 32, 32)
    else:
        shape = compute_default_shape(data.lengths_N2, recipe.batch_tokens)
    return BatchSampler(data, shape, recipe.seed, is_packed=not recipe.batch_pairs, is_bidirectional=is_bidirectional)


def run_reference_loop(config, recipe, data):
    """Return the final weights, and an array of each step's summed loss and token count."""
    forward_sampler = build_sampler(recipe, data, is_bidirectional=False)
    bidirectional_sampler = build_sampler(recipe, data, is_bidirectional=True)
    if recipe.minutes:
        step_count = round(60 * recipe.minutes / SECONDS_PER_STEP)
    else:
        step_count = recipe.steps or recipe.epochs * len(forward_sampler.plan_epoch(0))

    weights = {name: weight.astype(np.float64) for name, weight in initialize_weights(config, recipe).items()}
    gradient_history = []
    step_totals = []
    for step_number in range(1, step_count + 1):
        fraction_done = (step_number - 1) / step_count
        sampler = bidirectional_sampler if fraction_done < recipe.both_ways else forward_sampler
        all_plans = itertools.chain.from_iterable(map(sampler.plan_epoch, itertools.count()))
        plan = next(itertools.islice(all_plans, step_number - 1, None))

        loss_sum = token_count = 0
        gradient_sums = dict.fromkeys(weights, 0.0)
        for index, batch in enumerate(sampler.collate(plan, recipe.accumulation)):
            loss, gradients = compute_loss_and_gradients(
                weights, config, batch, dropout_seed=[recipe.seed, step_number, index], smoothing=recipe.smoothing
            )
            loss_sum += loss
            token_count += np.count_nonzero(batch.labels_BT != PAD)
            gradient_sums = {name: gradient_sums[name] + gradients[name] for name in weights}
        step_totals.append((loss_sum, token_count))

        mean_gradients = {name: gradient / token_count for name, gradient in gradient_sums.items()}
        gradient_history.append(oracle.clip(mean_gradients, recipe.clip_norm))
        weights = update(weights, gradient_history, config, recipe, progress=fraction_done)
    return weights, np.array(step_totals)


@pytest.mark.parametrize("recipe_name", RECIPES)
def test_training_run_matches_the_reference_loop(recipe_name, tmp_path):
    recipe = RECIPES[recipe_name]
    clock = SimpleNamespace(monotonic=lambda: SECONDS_PER_STEP * train_step_spy.call_count)
    with (
        patch.object(loop, "train_step", wraps=loop.train_step) as train_step_spy,
        patch.object(loop, "time", clock),
        patch.object(progress_logger, "time", clock),
        patch.object(optimizations, "check_parity", return_value=FAKE_PARITY_RESULT),
    ):
        train(SAMPLE, tmp_path, limit=PAIR_COUNT, device="cpu", **MODEL_SETTINGS, **dataclasses.asdict(recipe))
    model = load_model(tmp_path)
    pairs = [line.split("\t") for line in SAMPLE.read_text(encoding="utf-8").splitlines()[:PAIR_COUNT]]
    expected_weights, totals_N2 = run_reference_loop(model.config, recipe, TokenPairs.encode(pairs, model.tokenizer))

    assert train_step_spy.call_count == len(totals_N2) >= 15
    assert_within_tolerance(compare_arrays(name, model.weights[name], expected_weights[name]) for name in model.weights)

    history = read_metrics(tmp_path)
    evaluation_steps = [math.ceil(len(totals_N2) * index / 3) for index in (1, 2, 3)]
    assert [metrics["step"] for metrics in history] == evaluation_steps
    expected_losses = []
    for interval_totals in np.split(totals_N2, evaluation_steps[:-1]):
        loss_sum, token_count = interval_totals.sum(axis=0)
        expected_losses.append(loss_sum / token_count)
    actual_losses = [metrics["loss"] for metrics in history]
    assert_within_tolerance([compare_arrays("the reported losses", actual_losses, expected_losses)])


def test_all_ranks_stop_early_at_the_same_step():
    """Two threads simulate the ranks. Only rank 0 has the dev scores, which never improve."""
    queues = [queue.SimpleQueue(), queue.SimpleQueue()]

    class ThreadProcessGroup(ProcessGroup):
        def all_reduce_sum(self, *tensors):
            pass

        def all_reduce_max(self, *values):
            queues[1 - self.rank].put(values)
            peer_values = queues[self.rank].get()
            assert peer_values is not None, "the other rank has exited, so this collective would deadlock"
            return list(map(max, values, peer_values))

    def append_constant_scores(step, progress, metrics):
        progress.history.append(metrics | {"dev_loss": 1.0, "dev_chrf": 1.0})

    def count_steps(rank):
        case = Case(ModelConfig(**MODEL_SETTINGS), ((2, 3), (4, 2)))
        shape = BatchShape(2, 4, 4)
        recipe = Recipe(epochs=0, steps=8, evaluations=8, patience=2, precision="float32")
        step = TrainStep(case.config, recipe, case.weights, CPU, shape)
        sampler = BatchSampler(TokenPairs.from_sequences(case.sequences), shape)
        callback = SimpleNamespace(evaluate=append_constant_scores, save=lambda *_: None)
        progress = Progress()
        try:
            loop.fit(step, sampler, progress, callback=callback, process_group=ThreadProcessGroup(rank, 2))
        finally:
            queues[1 - rank].put(None)
        return progress.step

    with ThreadPoolExecutor(2) as executor:
        assert list(executor.map(count_steps, [0, 1])) == [3, 3]
