"""Validation of the settings, and of the options and recipe settings that a consumer supports."""

import dataclasses
import re

import pytest

from reference.backward.options import DEFAULT_RECIPE, RECIPE_SETTINGS, override_recipe
from reference.config import ModelConfig, SearchConfig, SupportedOptions, declare_option
from reference.errors import InputError
from reference.recipe import Recipe


@pytest.mark.parametrize(
    ("settings_class", "name", "value"),
    [
        (ModelConfig, "width", 1.5),
        (ModelConfig, "heads", 0),
        (ModelConfig, "heads", 7),
        (ModelConfig, "decoder_layers", 101),
        (ModelConfig, "vocab_size", 3),
        (ModelConfig, "norm", "batch"),
        (ModelConfig, "biases", 1),
        (ModelConfig, "inner_dropout", 1.0),
        (ModelConfig, "dropout", float("nan")),
        (SearchConfig, "n_best", 9),
        (SearchConfig, "limit_extra", 0),
        (Recipe, "steps", 7),
        (Recipe, "learning_rate", 0.0),
        (Recipe, "beta2", 1.0),
        (Recipe, "both_ways", 1.5),
        (Recipe, "varied", 17),
    ],
)
def test_an_invalid_settings_error_gives_its_name_and_value(settings_class, name, value):
    with pytest.raises(InputError, match=rf"{name}.*[ =(]{re.escape(repr(value))}"):
        settings_class(**{name: value})


def test_an_unlisted_option_is_supported_only_at_its_legacy_value():
    @dataclasses.dataclass(frozen=True)
    class ExtendedConfig(ModelConfig):
        qk_norm: bool = declare_option(True, legacy_value=False)

    supported = SupportedOptions(any_value=tuple(ModelConfig.get_field_names()), choices={})
    assert supported.find_unsupported(ExtendedConfig(qk_norm=False)) == []
    assert supported.find_unsupported(ExtendedConfig()) == ["qk_norm=True"]


def test_an_unlisted_option_without_a_legacy_value_is_unsupported():
    other_names = tuple(name for name in ModelConfig.get_field_names() if name != "biases")
    assert SupportedOptions(any_value=other_names, choices={}).find_unsupported(ModelConfig()) == ["biases=False"]


def test_listed_choices_override_the_legacy_value():
    other_names = tuple(name for name in ModelConfig.get_field_names() if name != "activation")
    supported = SupportedOptions(any_value=other_names, choices={"activation": ["gelu"]})
    assert supported.find_unsupported(ModelConfig(activation="gelu")) == []
    assert supported.find_unsupported(ModelConfig(activation="relu")) == ["activation=relu"]


def test_the_numpy_training_loop_rejects_recipe_settings_that_it_would_ignore():
    ignored_names = set(Recipe.get_field_names()) - set(RECIPE_SETTINGS)
    assert {"epochs", "precision"} <= ignored_names
    for name in ignored_names:
        with pytest.raises(InputError, match=f"unknown setting '{name}'"):
            override_recipe(DEFAULT_RECIPE, {name: getattr(DEFAULT_RECIPE, name)})


@pytest.mark.parametrize(("name", "value"), [("steps", 0), ("steps", 301), ("steps", "many"), ("learning_rate", 2.0)])
def test_the_numpy_training_loop_rejects_values_out_of_its_range(name, value):
    with pytest.raises(InputError, match=rf"^{name} must .* not {value!r}"):
        override_recipe(DEFAULT_RECIPE, {name: value})
