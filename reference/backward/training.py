"""The training loop: the forward pass, the loss, the backward pass and the optimizer's update."""

import math
from collections.abc import Iterator

import numpy as np

from reference.backward.loss import mean_loss_backward
from reference.backward.model import backward
from reference.backward.tape import Arrays, get_gradients, record_tape
from reference.batch import Batch
from reference.config import ModelConfig
from reference.loss import mean_loss
from reference.optimizer import adam_direction, clip, muon_direction, rate_factor, weight_update
from reference.primitives import Ints
from reference.recipe import Recipe
from reference.weights import get_dropout_sites, get_weight_specs


def sample_weights(config: ModelConfig, rng: np.random.Generator) -> Arrays:
    """Sample matrices with std 1/√fan_in, which preserves a vector's scale. Gains start at 1, and biases at 0."""
    weights = {}
    for name, spec in get_weight_specs(config).items():
        if len(spec.shape) == 2:
            fan_in = spec.shape[1]
            weights[name] = rng.standard_normal(spec.shape) / math.sqrt(fan_in)
        else:
            weights[name] = np.full(spec.shape, 1.0 if spec.role == "gain" else 0.0)
    return weights


def sample_dropout_masks(config: ModelConfig, batch: Batch, rng: np.random.Generator) -> Arrays:
    """Sample a mask for every dropout site whose rate is not zero. True means "keep"."""
    masks = {}
    for name, site in get_dropout_sites(config).items():
        if site.rate:
            shape = site.get_mask_shape(config, *batch.shape)
            masks[name] = rng.random(shape) >= site.rate
    return masks


def loss_and_gradients(
    weights: Arrays, masks: Arrays, config: ModelConfig, batch: tuple[Ints, Ints, Ints], smoothing: float
) -> tuple[float, Arrays]:
    """Return the mean loss and every weight's gradient. `batch` is a `Batch`, or a tuple of its three fields."""
    source_BS, target_BT, labels_BT = batch
    tape = record_tape(weights, masks, config, source_BS, target_BT)  # the forward pass
    logits_BTV = tape["output"]["logits_BTV"]
    loss = mean_loss(logits_BTV, labels_BT, smoothing)
    d_logits_BTV = mean_loss_backward(logits_BTV, labels_BT, smoothing)
    backward(tape, config, source_BS, target_BT, d_logits_BTV)
    return float(loss), get_gradients(tape, weights)


def compute_learning_rate(recipe: Recipe, step: int, progress: float) -> float:
    """Return the learning rate at `step`, counted from 1, when the fraction `progress` of the run is complete."""
    return recipe.learning_rate * rate_factor(step, progress, recipe.warmup_steps, recipe.decay_fraction)


def update(weights: Arrays, history: list[Arrays], config: ModelConfig, recipe: Recipe, *, progress: float) -> Arrays:
    """Return the weights after one optimizer step. The PyTorch optimizer is checked against this function.

    `history` holds the clipped gradients of every step so far, oldest first. `progress` is the fraction of the run
    that was complete before this step.
    """
    step = len(history)
    learning_rate = compute_learning_rate(recipe, step, progress)
    updated_weights = {}
    for name, spec in get_weight_specs(config).items():
        gradients = [step_gradients[name] for step_gradients in history]
        if recipe.optimizer == "muon" and spec.role == "hidden":
            direction = muon_direction(gradients, recipe.momentum)
        else:
            direction = adam_direction(gradients, recipe.beta1, recipe.beta2, recipe.epsilon)
        direction = np.asarray(direction)  # parity checks run Muon on a 16-bit array subclass, whose rounding ends here
        delta = weight_update(weights[name], direction, learning_rate, recipe.weight_decay)
        updated_weights[name] = weights[name] + delta
    return updated_weights


def train(weights: Arrays, config: ModelConfig, recipe: Recipe, batch: Batch) -> Iterator[tuple[float, Arrays]]:
    """Train on `batch` for `recipe.steps` steps. Yield every step's loss, and the weights after its update."""
    rng = np.random.default_rng([recipe.seed, 1])
    history = []
    for completed_steps in range(recipe.steps):
        masks = sample_dropout_masks(config, batch, rng)
        loss, gradients = loss_and_gradients(weights, masks, config, batch, recipe.smoothing)
        history.append(clip(gradients, recipe.clip_norm))
        weights = update(weights, history, config, recipe, progress=completed_steps / recipe.steps)
        yield loss, weights
