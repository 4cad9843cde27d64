"""The model options that the backward pass supports, and the recipe settings that the NumPy training loop supports.

A new model option need not be listed here. Parity checks its gradients by the complex step, which needs only the
forward pass. `python -m reference --target` and `--train` need an analytic derivative, and report a missing one.
"""

from collections.abc import Mapping
from typing import Any

from reference.config import ModelConfig, SupportedOptions
from reference.errors import require, validate_choices
from reference.recipe import Recipe

ANY_VALUE = (
    *("vocab_size", "width", "heads", "ffn_width", "encoder_layers", "decoder_layers"),
    *("final_norm", "biases", "tied_embeddings", "scale_embeddings", "dropout", "inner_dropout"),
)
CHOICES = {
    "activation": ["relu", "gelu", "swiglu"],
    "norm": ["rms", "layer"],
    "norm_placement": ["pre", "post"],
    "positions": ["rotary", "sinusoidal"],
}
SUPPORTED_OPTIONS = SupportedOptions(ANY_VALUE, CHOICES)

# The fields of `Recipe` that `training.train` reads. The others configure batching, evaluation and devices.
RECIPE_SETTINGS = (
    *("steps", "optimizer", "learning_rate", "beta1", "beta2", "epsilon", "momentum", "weight_decay"),
    *("warmup_steps", "decay_fraction", "clip_norm", "smoothing", "seed"),
)
DEFAULT_RECIPE = Recipe(
    epochs=0,
    steps=60,
    optimizer="adamw",
    learning_rate=0.03,
    weight_decay=0.0,
    warmup_steps=0,
    decay_fraction=0.0,
    smoothing=0.0,
)
MAX_STEPS = 300  # the optimizers are formulas over the whole gradient history, so the total time is quadratic in steps


def get_supported_values() -> dict[str, list[Any]]:
    """Return the values that have an analytic derivative, for every model option that is not in `ANY_VALUE`."""
    return SUPPORTED_OPTIONS.get_values()


def find_unsupported_options(config: ModelConfig) -> list[str]:
    """Return "name=value" for every option of `config` that has no analytic derivative."""
    return SUPPORTED_OPTIONS.find_unsupported(config)


def require_derivative(config: ModelConfig) -> None:
    """Raise `InputError` unless the backward pass supports every option of `config`."""
    unsupported = find_unsupported_options(config)
    require(
        not unsupported,
        f"no derivative is written for {', '.join(unsupported)}. `twinformer train` and `check` need none. "
        "To step through it, implement it in reference/backward/, and list the option in reference/backward/options.py",
    )


def override_recipe(recipe: Recipe, overrides: Mapping[str, Any]) -> Recipe:
    """Return `recipe` with `overrides`, or raise `InputError` if the NumPy training loop cannot apply one of them."""
    validate_choices(overrides, RECIPE_SETTINGS, "setting")
    steps = overrides.get("steps", recipe.steps)
    require(steps in range(1, MAX_STEPS + 1), f"steps must be an integer between 1 and {MAX_STEPS}, not {steps!r}")
    recipe = recipe.with_overrides(overrides)
    for name in ("learning_rate", "weight_decay"):
        value = getattr(recipe, name)
        require(value <= 1, f"{name} must be at most 1, not {value}")
    return recipe
