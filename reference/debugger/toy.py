"""`--train`: train a model that is small enough to print on the four sentence pairs in toy.tsv."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from reference.backward.options import DEFAULT_RECIPE, RECIPE_SETTINGS, get_supported_values, override_recipe
from reference.backward.tape import Arrays
from reference.backward.training import sample_weights, train
from reference.batch import make_batch
from reference.config import BEGIN, END, PAD, UNKNOWN, ModelConfig, SearchConfig
from reference.debugger.labels import format_tokens
from reference.debugger.session import DebugSession
from reference.debugger.tables import pad_cell, print_paragraph
from reference.errors import require, validate_choices
from reference.primitives import Ints
from reference.runtime.paths import get_data_path
from reference.runtime.tokenizer import SPECIAL_TOKENS
from reference.search import greedy_search
from reference.weights import get_weight_shapes, nest

TOY_MODEL_SETTINGS = {"width": 8, "heads": 2, "ffn_width": 16, "encoder_layers": 1, "decoder_layers": 1, "dropout": 0.0}
TOY_SEARCH = SearchConfig(beam=1, limit_ratio=0.0, limit_extra=4)
MAX_PARAMETERS = 100_000  # the NumPy optimizer keeps the gradients of every step in memory
MAX_PROGRESS_ROWS = 12  # after the row for step 0
TRANSLATION_COLUMN_WIDTH = 16  # fits three four-letter words; fixed because rows are printed during training


class ToyTokenizer:
    """A word-level vocabulary: one token per Chinese character and per English word."""

    def __init__(self, sentences: list[list[str]]) -> None:
        unique_words = dict.fromkeys(word for sentence in sentences for word in sentence)
        self.tokens = [*SPECIAL_TOKENS, *unique_words]

    def encode(self, sentences: list[list[str]]) -> list[list[int]]:
        return [[*map(self.tokens.index, sentence), END] for sentence in sentences]

    def piece(self, token_id: int) -> str:
        return self.tokens[token_id]


def create_toy_session(overrides: Mapping[str, Any]) -> DebugSession:
    """Create a session with random weights and the toy batch. `overrides` holds model and recipe settings."""
    rows = [line.split("\t") for line in get_data_path("toy.tsv").read_text(encoding="utf-8").splitlines()]
    sources = [list(source) for source, _ in rows]
    targets = [target.split() for _, target in rows]
    tokenizer = ToyTokenizer(sources + targets)
    vocab_size = len(tokenizer.tokens)

    model_fields = ModelConfig.get_field_names()
    validate_choices(overrides, [*model_fields, *RECIPE_SETTINGS], "setting")
    require("vocab_size" not in overrides, f"--train cannot set vocab_size: the toy corpus fixes it at {vocab_size}")
    model_overrides = {name: value for name, value in overrides.items() if name in model_fields}
    recipe_overrides = {name: value for name, value in overrides.items() if name not in model_fields}
    model_settings = TOY_MODEL_SETTINGS | {"vocab_size": vocab_size} | model_overrides
    config = get_differentiable_config().with_overrides(model_settings)
    recipe = override_recipe(DEFAULT_RECIPE, recipe_overrides)

    parameter_count = sum(map(math.prod, get_weight_shapes(config).values()))
    require(
        parameter_count <= MAX_PARAMETERS,
        f"--train supports at most {MAX_PARAMETERS:,} parameters, not {parameter_count:,}: use `twinformer train`",
    )
    return DebugSession(
        weights=sample_weights(config, np.random.default_rng([recipe.seed, 0])),
        config=config,
        recipe=recipe,
        batch=make_batch(tokenizer.encode(sources), tokenizer.encode(targets)),
        tokenizer=tokenizer,
    )


def get_differentiable_config() -> ModelConfig:
    """Return the default `ModelConfig`, with a supported value for any default that has no analytic derivative."""
    default_config = ModelConfig()
    overrides = {}
    for name, supported_values in get_supported_values().items():
        if getattr(default_config, name) not in supported_values:
            overrides[name] = supported_values[0]
    return default_config.with_overrides(overrides)


def print_training(session: DebugSession) -> None:
    """Check the gradients, then train, and print the loss and the translations at regular intervals."""
    session.check_gradients(session.compute_gradients())
    parameter_count = sum(weight.size for weight in session.weights.values())
    print_paragraph(
        f"Training a model of width {session.config.width}, with {parameter_count:,} parameters, on four sentence "
        "pairs. Each row shows the loss and the greedy translations after that step. * marks a correct translation."
    )
    print()
    _print_header(session)
    correct_count = _print_evaluation(session, 0, session.weights)
    step_count = session.recipe.steps
    print_interval = math.ceil(step_count / MAX_PROGRESS_ROWS)
    for step, (_, weights) in enumerate(train(session.weights, session.config, session.recipe, session.batch), start=1):
        if step % print_interval == 0 or step == step_count:
            correct_count = _print_evaluation(session, step, weights)
    print(f"\n{correct_count} of {session.batch.shape.rows} translations are correct.")


def print_training_result(session: DebugSession) -> None:
    """Train, and print only the final loss and translations, so that no output interleaves with a pdb session."""
    final_weights = session.run_training()
    print()
    _print_header(session)
    _print_evaluation(session, session.recipe.steps, final_weights)


def _print_header(session: DebugSession) -> None:
    sources = ["".join(_format_words(session, ids)) for ids in _remove_padding(session.batch.source_BS)]
    _print_row("step", "loss", sources)


def _print_evaluation(session: DebugSession, step: int, weights: Arrays) -> int:
    """Print the loss and the translations with `weights`, and return the number of correct translations."""
    sources = _remove_padding(session.batch.source_BS)
    targets = _remove_padding(session.batch.labels_BT)
    banned_V = np.isin(np.arange(session.config.vocab_size), [PAD, UNKNOWN, BEGIN])
    cells = []
    correct_count = 0
    for source, target in zip(sources, targets, strict=True):
        hypothesis = greedy_search(nest(weights), session.config, source, banned_V=banned_V, search=TOY_SEARCH)
        words = _format_words(session, hypothesis.ids)
        if hypothesis.ids == target:
            words.append("*")
            correct_count += 1
        cells.append(" ".join(words))
    _print_row(str(step), f"{session.compute_loss(weights):.4f}", cells)
    return correct_count


def _remove_padding(ids_BT: Ints) -> list[list[int]]:
    return [ids_T[ids_T != PAD].tolist() for ids_T in ids_BT]


def _format_words(session: DebugSession, ids: list[int]) -> list[str]:
    """Return the labels of `ids`, without special tokens."""
    return format_tokens(session.tokenizer, [token_id for token_id in ids if token_id > END])


def _print_row(step: str, loss: str, cells: list[str]) -> None:
    columns = "".join(pad_cell(cell, TRANSLATION_COLUMN_WIDTH) for cell in cells)
    print(f"{step:>4} {loss:>8}  ", columns.rstrip(), flush=True)
