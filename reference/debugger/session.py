"""The state that `python -m reference` inspects: a model, a batch and a training recipe."""

from typing import NamedTuple

import numpy as np

from reference.backward.complex_step import compute_directional_derivative
from reference.backward.loss import mean_loss_backward
from reference.backward.tape import Arrays
from reference.backward.training import loss_and_gradients, train
from reference.batch import Batch
from reference.config import ModelConfig
from reference.debugger.gradients import trace_gradients
from reference.debugger.labels import Vocabulary
from reference.errors import require
from reference.loss import mean_loss
from reference.model import forward
from reference.primitives import Floats
from reference.recipe import Recipe
from reference.trace import TracedTensor, trace
from reference.weights import nest

GRADIENT_CHECK_RTOL = 1e-8
GRADIENT_CHECK_ATOL = 1e-12


class GradientCheck(NamedTuple):
    """The directional derivative of the loss along one random direction, computed in two independent ways."""

    analytic: float
    complex_step: float


class DebugSession(NamedTuple):
    weights: Arrays
    config: ModelConfig
    recipe: Recipe
    batch: Batch
    tokenizer: Vocabulary

    def compute_logits(self, weights: Arrays) -> Floats:
        return forward(nest(weights), self.config, self.batch.source_BS, self.batch.target_BT)

    def compute_loss(self, weights: Arrays) -> np.float64:
        return mean_loss(self.compute_logits(weights), self.batch.labels_BT, self.recipe.smoothing)

    def compute_gradients(self) -> Arrays:
        """Return the gradient of every weight, without dropout."""
        _, gradients = loss_and_gradients(self.weights, {}, self.config, self.batch, smoothing=self.recipe.smoothing)
        return gradients

    def run_training(self) -> Arrays:
        """Train on `batch` for `recipe.steps` steps, and return the final weights. The session is not modified."""
        final_weights = self.weights
        for _, updated_weights in train(self.weights, self.config, self.recipe, self.batch):
            final_weights = updated_weights
        return final_weights

    def trace_forward(self) -> dict[str, TracedTensor]:
        return trace(forward, nest(self.weights), self.config, self.batch.source_BS, self.batch.target_BT)

    def trace_backward(self) -> dict[str, TracedTensor]:
        logits_BTV = self.compute_logits(self.weights)
        return trace_gradients(
            self.weights,
            masks={},
            config=self.config,
            source_BS=self.batch.source_BS,
            target_BT=self.batch.target_BT,
            d_logits_BTV=mean_loss_backward(logits_BTV, self.batch.labels_BT, self.recipe.smoothing),
        )

    def check_gradients(self, gradients: Arrays) -> GradientCheck:
        """Compare `gradients` with the complex step along a random direction. Raise `InputError` if they differ."""
        rng = np.random.default_rng(0)
        directions = {name: rng.random(weight.shape) - 0.5 for name, weight in self.weights.items()}
        terms = [np.vdot(gradients[name], direction) for name, direction in directions.items()]
        analytic = float(sum(terms))
        complex_step = float(compute_directional_derivative(self.compute_loss, self.weights, directions))
        require(
            abs(analytic - complex_step) <= GRADIENT_CHECK_RTOL * np.abs(terms).sum() + GRADIENT_CHECK_ATOL,
            f"gradient check failed: the directional derivative is {analytic:.9g} by the backward pass, and "
            f"{complex_step:.9g} by the complex step. "
            "If you have changed the forward pass, change its derivative in reference/backward/ too",
        )
        return GradientCheck(analytic, complex_step)
