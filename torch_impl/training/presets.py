"""Presets: named pairs of a model configuration and a training recipe."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from reference.config import ModelConfig
from reference.errors import validate_choices
from reference.recipe import DURATIONS, Recipe

MIN_PAIRS_FOR_SMALL = 4000


def apply_overrides(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `overrides` into `settings`. Any of `epochs`, `steps` and `minutes` in `overrides` replaces all three."""
    if overrides.keys() & DURATIONS:
        settings = {name: value for name, value in settings.items() if name not in DURATIONS}
    return {**settings, **overrides}


class Preset(NamedTuple):
    model: ModelConfig
    recipe: Recipe

    def with_overrides(self, overrides: Mapping[str, Any]) -> "Preset":
        """Return a copy with `overrides` applied. Their keys are fields of either `ModelConfig` or `Recipe`."""
        model_fields = ModelConfig.get_field_names()
        validate_choices(overrides, model_fields + Recipe.get_field_names(), "setting")
        model_overrides = {name: value for name, value in overrides.items() if name in model_fields}
        recipe_overrides = {name: value for name, value in overrides.items() if name not in model_fields}
        if overrides.keys() & DURATIONS:
            recipe_overrides = dict.fromkeys(DURATIONS, 0) | recipe_overrides
        return Preset(self.model.with_overrides(model_overrides), self.recipe.with_overrides(recipe_overrides))


# The settings that the two tutorial presets, `classic` and `toy`, have in common.
_TUTORIAL = Preset(
    ModelConfig(
        width=512,
        heads=8,
        norm="layer",
        norm_placement="post",
        final_norm=False,
        positions="sinusoidal",
        biases=True,
        tied_embeddings=False,
        inner_dropout=0.1,
    ),
    Recipe(
        optimizer="adamw",
        learning_rate=1e-4,
        weight_decay=0.0,
        warmup_steps=0,
        decay_fraction=0.0,
        clip_norm=0.0,
        smoothing=0.0,
        patience=0,
    ),
)

PRESETS = {
    "tiny": Preset(
        ModelConfig(vocab_size=2000, width=128, ffn_width=384, encoder_layers=2, decoder_layers=2),
        Recipe(epochs=16, learning_rate=6e-3),
    ),
    "small": Preset(ModelConfig(), Recipe()),
    "base": Preset(
        ModelConfig(width=384, heads=6, ffn_width=1536, encoder_layers=8),
        Recipe(epochs=64, weight_decay=0.15),
    ),
    "classic": _TUTORIAL.with_overrides(
        {
            "vocab_size": 16000,
            "ffn_width": 512,
            "encoder_layers": 3,
            "decoder_layers": 3,
            "init": "xavier",
            "batch_pairs": 8,
            "epochs": 16,
            "evaluations": 16,
        }
    ),
    "toy": _TUTORIAL.with_overrides(
        {
            "ffn_width": 2048,
            "encoder_layers": 6,
            "decoder_layers": 6,
            "scale_embeddings": False,
            "init": "torch",
            "batch_pairs": 256,
            "steps": 50,
            "evaluations": 5,
        }
    ),
}


def get_preset(name: str) -> Preset:
    validate_choices([name], PRESETS, "preset")
    return PRESETS[name]


def select_preset(pair_count: int) -> str:
    """Return the name of the default preset for a corpus of `pair_count` pairs."""
    return "tiny" if pair_count < MIN_PAIRS_FOR_SMALL else "small"
