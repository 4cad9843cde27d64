"""Weight initialization, for a new model and for fine-tuning with an extended vocabulary."""

import math

import numpy as np

from reference.config import UNKNOWN, ModelConfig
from reference.recipe import Recipe
from reference.runtime.model_folder import Model
from reference.runtime.tokenizer import ModelTokenizer, map_token_ids
from reference.weights import SHARED_TABLE, WeightSpec, get_weight_specs


def initialize_weights(config: ModelConfig, recipe: Recipe) -> dict[str, np.ndarray]:
    """Sample float32 weights with the scheme `recipe.init`, from the seed `recipe.seed`."""
    rng = np.random.default_rng(recipe.seed)
    specs = get_weight_specs(config)

    def sample_weight(spec: WeightSpec) -> np.ndarray:
        role, shape, matrix_name = spec
        if role == "gain":
            return np.ones(shape)
        if role == "shift":
            return np.zeros(shape)
        if role == "bias":
            fan_in = specs.get(matrix_name, specs[SHARED_TABLE]).shape[1]  # a tied output layer uses the embeddings
            bias = rng.uniform(-1, 1, shape) / math.sqrt(fan_in)
            return 0.0 * bias if recipe.init == "scaled" else bias
        if recipe.init == "xavier":
            return rng.uniform(-1, 1, shape) * math.sqrt(6 / sum(shape))
        if role == "table":
            embeddings = rng.standard_normal(shape)
            return embeddings / math.sqrt(config.width) if recipe.init == "scaled" else embeddings
        return rng.uniform(-1, 1, shape) / math.sqrt(shape[1])

    return {name: sample_weight(spec).astype(np.float32) for name, spec in specs.items()}


def extend_embeddings(model: Model, tokenizer: ModelTokenizer) -> dict[str, np.ndarray]:
    """Return the weights of `model`, with one row for each token of `tokenizer` along every vocabulary axis.

    A token that `model.tokenizer` has keeps its row. A new token's row is the mean of the rows of the tokens that
    `model.tokenizer` splits it into.
    """
    initial_ids_V = map_token_ids(tokenizer, model.tokenizer)
    initial_encodings = {}
    for token_id in np.flatnonzero(initial_ids_V < 0).tolist():
        encode = model.tokenizer.encode_target if token_id < tokenizer.target_vocab_size else model.tokenizer.encode
        [ids] = encode([tokenizer.piece(token_id)])
        initial_encodings[token_id] = ids[:-1] or [UNKNOWN]  # without END; normalization may delete the whole token

    weights = dict(model.weights)
    for name, spec in get_weight_specs(model.config).items():
        if spec.role == "table" or name.startswith("output."):
            weights[name] = model.weights[name][initial_ids_V]
            for token_id, ids in initial_encodings.items():
                weights[name][token_id] = model.weights[name][ids].mean(axis=0)
    return weights
