"""The names, shapes and roles of a model's weights and dropout masks, and the `params` tree that holds them.

A dropout mask is stored beside the weights of the component that uses it. Neither twin samples random numbers in its
forward pass: where the tree has no mask, as in evaluation, dropout is the identity.
"""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from reference.config import ModelConfig

Params = dict[str, Any]  # a nested dictionary, as in params["encoder"]["0"]["self_attention"]["query"]["weight"]

STACKS = ("encoder", "decoder")
SHARED_TABLE = "encoder.embedding.table"
TIED_TO_SHARED_TABLE = ("decoder.embedding.table", "output.weight")


class WeightSpec(NamedTuple):
    """A weight's shape and role. The role determines its initialization, its optimizer, and whether it is quantized."""

    role: Literal["table", "output", "hidden", "bias", "gain", "shift"]  # "shift" is LayerNorm's bias
    shape: tuple[int, ...]  # a linear layer's matrix is (outputs, inputs)
    matrix_name: str = ""  # for a linear layer's bias, the name of that layer's matrix


class Sublayer(NamedTuple):
    path: str  # the dotted prefix of its weights' names
    kind: Literal["self_attention", "cross_attention", "feed_forward"]
    token_axis: str  # "S" in the encoder, and "T" in the decoder


class DropoutSite(NamedTuple):
    rate: float
    axes: str  # the mask's axes, in the letters of the shape suffixes

    def get_mask_shape(self, config: ModelConfig, rows: int, source_length: int, target_length: int) -> tuple[int, ...]:
        axis_sizes = {
            "B": rows,
            "S": source_length,
            "T": target_length,
            "D": config.width,
            "F": config.ffn_width,
            "H": config.heads,
        }
        return tuple(axis_sizes[axis] for axis in self.axes)


def iterate_sublayers(config: ModelConfig, stack: str) -> Iterator[Sublayer]:
    """Yield the sublayers of `stack`, "encoder" or "decoder", in the order of the forward pass."""
    is_decoder = stack == "decoder"
    token_axis = "T" if is_decoder else "S"
    layer_count = config.decoder_layers if is_decoder else config.encoder_layers
    for index in range(layer_count):
        yield Sublayer(f"{stack}.{index}.self_attention", "self_attention", token_axis)
        if is_decoder:
            yield Sublayer(f"{stack}.{index}.cross_attention", "cross_attention", token_axis)
        yield Sublayer(f"{stack}.{index}.feed_forward", "feed_forward", token_axis)


def get_weight_specs(config: ModelConfig) -> dict[str, WeightSpec]:
    """Return the spec of every stored weight by dotted name, in the order in which a pre-norm model first uses them."""
    specs: dict[str, WeightSpec] = {}
    for stack in STACKS:
        specs[f"{stack}.embedding.table"] = WeightSpec("table", (config.vocab_size, config.width))
        for sublayer in iterate_sublayers(config, stack):
            specs |= _get_norm_specs(config, f"{sublayer.path}.norm")
            specs |= get_sublayer_weight_specs(config, sublayer)
        if config.final_norm:
            specs |= _get_norm_specs(config, f"{stack}.norm")
    specs |= _get_linear_specs(config, "output", WeightSpec("output", (config.vocab_size, config.width)))
    if config.tied_embeddings:
        for name in TIED_TO_SHARED_TABLE:
            del specs[name]
    return specs


def get_sublayer_weight_specs(config: ModelConfig, sublayer: Sublayer) -> dict[str, WeightSpec]:
    """Return the weight specs of an attention or feed-forward sublayer, excluding its norm."""
    if sublayer.kind == "feed_forward":
        matrix_shapes = {"expand": (config.ffn_width, config.width)}
        if config.activation == "swiglu":
            matrix_shapes["gate"] = (config.ffn_width, config.width)
        matrix_shapes["contract"] = (config.width, config.ffn_width)
    else:
        matrix_shapes = dict.fromkeys(["query", "key", "value", "output"], (config.width, config.width))
    specs: dict[str, WeightSpec] = {}
    for name, shape in matrix_shapes.items():
        specs |= _get_linear_specs(config, f"{sublayer.path}.{name}", WeightSpec("hidden", shape))
    return specs


def _get_linear_specs(config: ModelConfig, path: str, matrix_spec: WeightSpec) -> dict[str, WeightSpec]:
    specs = {f"{path}.weight": matrix_spec}
    if config.biases:
        specs[f"{path}.bias"] = WeightSpec("bias", matrix_spec.shape[:1], matrix_name=f"{path}.weight")
    return specs


def _get_norm_specs(config: ModelConfig, path: str) -> dict[str, WeightSpec]:
    specs = {f"{path}.gain": WeightSpec("gain", (config.width,))}
    if config.biases and config.norm == "layer":
        specs[f"{path}.bias"] = WeightSpec("shift", (config.width,))
    return specs


def get_weight_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    return {name: spec.shape for name, spec in get_weight_specs(config).items()}


def get_dropout_sites(config: ModelConfig) -> dict[str, DropoutSite]:
    """Return every dropout site by the dotted name of its mask, including the sites whose rate is zero."""
    sites = {
        "encoder.embedding.keep": DropoutSite(config.dropout, "BSD"),
        "decoder.embedding.keep": DropoutSite(config.dropout, "BTD"),
    }
    for stack in STACKS:
        for path, kind, token_axis in iterate_sublayers(config, stack):
            key_axis = token_axis if kind == "self_attention" else "S"
            inner_axes = f"B{token_axis}F" if kind == "feed_forward" else f"BH{token_axis}{key_axis}"
            sites[f"{path}.inner_keep"] = DropoutSite(config.inner_dropout, inner_axes)
            sites[f"{path}.keep"] = DropoutSite(config.dropout, f"B{token_axis}D")
    return sites


def nest(arrays: Mapping[str, Any]) -> Params:
    """Convert `arrays`, keyed by dotted name, to a `params` tree. A tied weight appears under each of its names."""
    tied = {name: arrays[SHARED_TABLE] for name in TIED_TO_SHARED_TABLE if SHARED_TABLE in arrays}
    tree: Params = {}
    for name, array in {**tied, **arrays}.items():
        *parent_keys, leaf_key = name.split(".")
        node = tree
        for key in parent_keys:
            node = node.setdefault(key, {})
        node[leaf_key] = array
    return tree
