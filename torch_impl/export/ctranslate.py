"""Converting a model to CTranslate2's format. `torch_impl.parity.ctranslate` verifies the result."""

from pathlib import Path
from typing import Any

import numpy as np

from reference.config import BEGIN, END, NORM_EPSILON, POSITION_BASE, UNKNOWN, ModelConfig, SupportedOptions
from reference.embedding import sinusoids
from reference.errors import InputError, require
from reference.runtime.model_folder import Model, get_tokenizer_files
from reference.weights import Params, nest

try:
    import ctranslate2
except ImportError as error:
    raise InputError('export requires CTranslate2: run pip install ".[export]" in the project directory') from error

MAX_POSITIONS = 4096  # CTranslate2 reads sinusoidal position encodings from a table with this many rows
_ACTIVATIONS = {"relu": "RELU", "gelu": "GELUTanh", "swiglu": "SWISH"}
SUPPORTED_OPTIONS = SupportedOptions(
    any_value=(
        *("vocab_size", "width", "heads", "ffn_width", "encoder_layers", "decoder_layers"),
        *("final_norm", "biases", "tied_embeddings", "scale_embeddings", "dropout", "inner_dropout"),
    ),
    choices={
        "activation": list(_ACTIVATIONS),
        "norm": ["rms", "layer"],
        "norm_placement": ["pre", "post"],
        "positions": ["rotary", "sinusoidal"],
    },
)
# The projections that CTranslate2 concatenates into each linear layer of an attention.
_SELF_ATTENTION_GROUPS = [["query", "key", "value"], ["output"]]
_CROSS_ATTENTION_GROUPS = [["query"], ["key", "value"], ["output"]]


def validate_config(config: ModelConfig) -> None:
    """Raise `InputError` if CTranslate2 cannot represent the architecture of `config`."""
    unsupported = SUPPORTED_OPTIONS.find_unsupported(config)
    if config.norm_placement == "post" and config.final_norm:
        unsupported.append("final_norm=true with norm_placement=post")
    require(not unsupported, f"export does not support {', '.join(unsupported)}: use `twinformer translate`")


def save_ctranslate2_model(model: Model, directory: Path) -> None:
    """Write `model` and its tokenizer to the new directory `directory`. Its config must pass `validate_config`."""
    spec = _build_spec(model)
    directory.mkdir()
    spec.save(str(directory))
    for name, tokenizer in get_tokenizer_files(model.tokenizer).items():
        (directory / name).write_bytes(tokenizer.proto)


def load_ctranslate2_model(directory: Path, thread_count: int) -> Any:
    """Return a float32 `ctranslate2.Translator` for `directory`. It sets OpenMP's thread count to `thread_count`."""
    return ctranslate2.Translator(str(directory), compute_type="float32", intra_threads=thread_count)


def to_token_strings(model: Model, ids: list[int]) -> list[str]:
    """Convert `ids`, which end with END, to CTranslate2's input. END is dropped, because CTranslate2 appends it."""
    return [model.tokenizer.piece(token_id) for token_id in ids[:-1]]


def _build_spec(model: Model) -> Any:
    config = model.config
    params = nest({name: weight.astype(np.float32) for name, weight in model.weights.items()})
    stack_options = _get_stack_options(config)
    spec = ctranslate2.specs.TransformerSpec(
        ctranslate2.specs.TransformerEncoderSpec(config.encoder_layers, config.heads, **stack_options),
        ctranslate2.specs.TransformerDecoderSpec(config.decoder_layers, config.heads, **stack_options),
    )
    spec.encoder.embeddings[0].weight = params["encoder"]["embedding"]["table"]
    spec.decoder.embeddings.weight = params["decoder"]["embedding"]["table"]
    _set_stack(spec.encoder, params["encoder"], config)
    _set_stack(spec.decoder, params["decoder"], config)
    _set_linear(spec.decoder.projection, params["output"])

    vocabulary = [model.tokenizer.piece(token_id) for token_id in range(config.vocab_size)]
    spec.register_source_vocabulary(vocabulary)
    spec.register_target_vocabulary(vocabulary)
    spec.config.unk_token = vocabulary[UNKNOWN]
    spec.config.bos_token = vocabulary[BEGIN]
    spec.config.eos_token = vocabulary[END]
    spec.config.decoder_start_token = vocabulary[BEGIN]
    spec.config.add_source_eos = True
    spec.config.layer_norm_epsilon = NORM_EPSILON
    spec.validate()
    spec.optimize()
    return spec


def _get_stack_options(config: ModelConfig) -> dict[str, Any]:
    """Return the keyword arguments that CTranslate2's encoder and decoder specs share."""
    options = {
        "pre_norm": config.norm_placement == "pre",
        "no_final_norm": not config.final_norm,
        "rms_norm": config.norm == "rms",
        "activation": getattr(ctranslate2.specs.Activation, _ACTIVATIONS[config.activation]),
        "ffn_glu": config.activation == "swiglu",
    }
    if config.positions == "rotary":
        options |= {"rotary_dim": 0, "rotary_interleave": False, "rotary_base": POSITION_BASE}
    return options


def _set_stack(spec: Any, params: Params, config: ModelConfig) -> None:
    spec.scale_embeddings = config.scale_embeddings
    if config.positions == "sinusoidal":
        spec.position_encodings.encodings = sinusoids(MAX_POSITIONS, config.width).astype(np.float32)
    if config.final_norm:
        _set_norm(spec.layer_norm, params["norm"])
    for index, layer_spec in enumerate(spec.layer):
        layer_params = params[str(index)]
        _set_attention(layer_spec.self_attention, layer_params["self_attention"], _SELF_ATTENTION_GROUPS)
        if "cross_attention" in layer_params:
            _set_attention(layer_spec.attention, layer_params["cross_attention"], _CROSS_ATTENTION_GROUPS)
        _set_feed_forward(layer_spec.ffn, layer_params["feed_forward"])


def _set_attention(spec: Any, params: Params, projection_groups: list[list[str]]) -> None:
    _set_norm(spec.layer_norm, params["norm"])
    for linear_spec, names in zip(spec.linear, projection_groups, strict=True):
        _set_linear(linear_spec, *(params[name] for name in names))


def _set_feed_forward(spec: Any, params: Params) -> None:
    _set_norm(spec.layer_norm, params["norm"])
    # CTranslate2 applies the activation function to the output of linear_0.
    if "gate" in params:
        _set_linear(spec.linear_0, params["gate"])
        _set_linear(spec.linear_0_noact, params["expand"])
    else:
        _set_linear(spec.linear_0, params["expand"])
    _set_linear(spec.linear_1, params["contract"])


def _set_linear(spec: Any, *projections: Params) -> None:
    """Set the weight and the optional bias of `spec` to those of `projections`, concatenated on the output axis."""
    for name in projections[0]:
        setattr(spec, name, np.concatenate([projection[name] for projection in projections]))


def _set_norm(spec: Any, params: Params) -> None:
    spec.gamma = params["gain"]
    if hasattr(spec, "beta"):
        spec.beta = params.get("bias", np.zeros_like(params["gain"]))
