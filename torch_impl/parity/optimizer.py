"""Comparisons of the production optimizer with the oracle's.

The updates are compared, not the weights: one step changes a weight so little that an error would be within tolerance.
"""

from collections.abc import Iterator

import numpy as np
import torch

from reference import optimizer as oracle
from reference.backward.training import compute_learning_rate, update
from reference.batch import BatchShape
from reference.config import ModelConfig
from reference.recipe import Recipe
from reference.weights import get_weight_specs
from torch_impl.parity.cases import Case, NamedArrays
from torch_impl.parity.compare import Comparison, compare_arrays, compare_low_precision, to_array
from torch_impl.parity.rounding import BFloat16, downcast_arrays
from torch_impl.training.step import TrainStep

STEP_COUNT = 4  # on a GPU, every step after the first is a graph replay
SMALL_GRADIENT_SCALE = 2**-10
# The weights of a group are compared together, so that each RMS error is estimated from many elements.
_GROUP_BY_ROLE = {"hidden": "the hidden matrices", "table": "the embeddings", "output": "the embeddings"}
_DEFAULT_GROUP = "the vectors"


def compare_optimizer(case: Case, recipe: Recipe, device: torch.device) -> Iterator[Comparison]:
    """Apply `STEP_COUNT` random gradients with both optimizers, and compare the updates after each step."""
    rng = np.random.default_rng([case.seed, 5])
    step = TrainStep(case.config, recipe, case.weights, device, BatchShape(1, 1, 1))
    parameters = step.parameters
    loss_scale = step.optimizer.loss_scale.scale.item() if step.optimizer.loss_scale else 1
    history = []
    for step_number in range(1, STEP_COUNT + 1):
        # Small and large gradients alternate, so that only some of the steps are clipped.
        gradient_scale = np.float32(SMALL_GRADIENT_SCALE if step_number % 2 else 1.0)
        gradients = {name: gradient_scale * _sample_gradient(rng, shape) for name, shape in parameters.shapes.items()}
        history.append({name: to_array(gradient) for name, gradient in gradients.items()})
        _accumulate_gradients(step, gradients, token_count=2**step_number, loss_scale=loss_scale)

        progress = step_number / (STEP_COUNT + 1)
        before = {name: to_array(weight) for name, weight in parameters.to_numpy().items()}
        step.update(step_number, progress)
        yield from _compare_updates(step, case.config, before, history=history, progress=progress)
        yield compare_arrays(
            "the optimizer's working weights", parameters.working, parameters.master.to(parameters.working)
        )


def _sample_gradient(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Sample normal values that bfloat16 and float16 represent exactly, even after `SMALL_GRADIENT_SCALE`."""
    values = rng.standard_normal(shape, np.float32)
    return BFloat16.round_values(np.round(values * 256) / 256)


def _accumulate_gradients(step: TrainStep, gradients: NamedArrays, *, token_count: int, loss_scale: float) -> None:
    """Fill the gradient buffer as a backward pass over `token_count` tokens with the mean `gradients` would."""
    parameters = step.parameters
    for name, gradient_sum in parameters.get_views(parameters.gradient).items():
        gradient_sum += torch.as_tensor(gradients[name] * token_count * loss_scale, device=step.device)
    parameters.loss_and_tokens[1] += token_count


def _compare_updates(
    step: TrainStep, config: ModelConfig, before: NamedArrays, *, history: list[NamedArrays], progress: float
) -> Iterator[Comparison]:
    """Compare the last update, which started from the weights `before`, for each group of weights."""
    recipe = step.recipe
    step_number = len(history)
    learning_rate = compute_learning_rate(recipe, step_number, progress)
    actual = step.parameters.to_numpy()
    expected = _run_oracle_update(before, history, config, recipe, progress=progress, precision="float64")
    baseline = _run_oracle_update(before, history, config, recipe, progress=progress, precision=recipe.precision)

    def flatten_update(after: NamedArrays, names: list[str]) -> np.ndarray:
        return np.concatenate([(to_array(after[name]) - before[name]).ravel() / learning_rate for name in names])

    groups = {name: _GROUP_BY_ROLE.get(spec.role, _DEFAULT_GROUP) for name, spec in get_weight_specs(config).items()}
    for group in sorted(set(groups.values())):
        names = [name for name in before if groups[name] == group]
        yield compare_low_precision(
            f"the optimizer's update {step_number} of {group}",
            flatten_update(actual, names),
            expected=flatten_update(expected, names),
            baseline=flatten_update(baseline, names),
            precision=_get_master_precision(recipe.precision),
        )


def _run_oracle_update(
    weights: NamedArrays,
    history: list[NamedArrays],
    config: ModelConfig,
    recipe: Recipe,
    *,
    progress: float,
    precision: str,
) -> NamedArrays:
    """Return the oracle's weights after the last step of `history`. Only Muon's iteration runs below float32."""
    master_precision = _get_master_precision(precision)
    hidden_names = [name for name, spec in get_weight_specs(config).items() if spec.role == "hidden"]
    clipped_history = []
    for gradients in history:
        clipped = oracle.clip(downcast_arrays(gradients, master_precision), recipe.clip_norm)
        if recipe.optimizer == "muon":
            clipped |= downcast_arrays({name: clipped[name] for name in hidden_names}, precision)
        clipped_history.append(clipped)
    return update(downcast_arrays(weights, master_precision), clipped_history, config, recipe, progress=progress)


def _get_master_precision(precision: str) -> str:
    """Return the precision of the master weights and the optimizer state when training in `precision`."""
    return "float32" if precision in ("bfloat16", "float16") else precision
