"""Write the `explain` page: attention maps, token probabilities and position encodings for one sentence."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reference.config import BEGIN, ModelConfig
from reference.debugger.labels import format_token, format_tokens
from reference.embedding import position_angles, sinusoids
from reference.errors import require
from reference.primitives import Floats, softmax
from reference.runtime.tokenizer import ModelTokenizer
from reference.runtime.translator import load
from reference.text.normalization import normalize, sanitize_output
from reference.trace import TracedTensor
from torch_impl.reports.heatmap import encode_heatmap
from torch_impl.reports.page import render_template

MAX_SOURCE_TOKENS = 64  # attention maps are quadratic in the length, and the oracle's search has no KV cache
ALTERNATIVE_COUNT = 4
MIN_PLOTTED_POSITIONS = 32  # with fewer, the periods of the sinusoids are not visible


class StepPrediction(NamedTuple):
    probability: float  # of the token in the translation
    alternatives: list[tuple[str, float]]  # the label and probability of the most probable other tokens


def write_explain_page(text: str, output_path: Path, model_directory: Path | None, beam: int) -> str:
    """Translate the sentence `text`, write its page to the new file `output_path`, and return the translation."""
    require(not os.path.lexists(output_path), f"{output_path} already exists: remove it, or choose another --out")
    require(output_path.parent.is_dir(), f"{output_path.parent} is not a directory: create it, or choose another --out")
    model = load(model_directory)
    config = model.config
    tokenizer = model.tokenizer
    source, target, _, tensors = model.walk(text, beam, max_tokens=MAX_SOURCE_TOKENS)
    translation = sanitize_output(tokenizer.decode(target))
    target_tokens = format_tokens(tokenizer, [BEGIN, *target])
    page = render_template(
        "explain.html",
        text=normalize(text),
        translation=translation,
        config=config,
        langs=model.langs,
        beam=beam,
        source_tokens=format_tokens(tokenizer, source),
        input_tokens=target_tokens[:-1],
        output_tokens=target_tokens[1:],
        cross_attention=_collect_attention(tensors, "decoder.{}.cross_attention", config.decoder_layers),
        encoder_attention=_collect_attention(tensors, "encoder.{}.self_attention", config.encoder_layers),
        decoder_attention=_collect_attention(tensors, "decoder.{}.self_attention", config.decoder_layers),
        predictions=_compute_predictions(tokenizer, target, tensors["output.logits"].value[0]),
        position_tables=_compute_position_tables(config, max(len(source), len(target), MIN_PLOTTED_POSITIONS)),
        linspace=np.linspace,
        encode_heatmap=encode_heatmap,
    )
    with output_path.open("xb") as file:
        file.write(page)
    return translation


def _collect_attention(tensors: dict[str, TracedTensor], path_template: str, layer_count: int) -> dict[str, Floats]:
    """Return the attention weights of each layer by trace name, with NaN at the masked positions."""
    weights_by_name = {}
    for layer_index in range(layer_count):
        path = path_template.format(layer_index)
        is_masked_HTS = np.isinf(tensors[f"{path}.masked"].value[0])
        weights_HTS = tensors[f"{path}.weights"].value[0]
        weights_by_name[f"{path}.weights"] = np.where(is_masked_HTS, np.nan, weights_HTS)
    return weights_by_name


def _compute_predictions(tokenizer: ModelTokenizer, target: list[int], logits_TV: Floats) -> list[StepPrediction]:
    """Return the probability of each token of `target`, and its most probable alternatives that are not banned."""
    allowed_ids = np.flatnonzero(~tokenizer.banned())
    predictions = []
    for target_id, probabilities_V in zip(target, softmax(logits_TV), strict=True):
        other_ids = allowed_ids[allowed_ids != target_id]
        top_ids = other_ids[np.argsort(-probabilities_V[other_ids])[:ALTERNATIVE_COUNT]]
        alternatives = [(format_token(tokenizer, token_id), probabilities_V[token_id]) for token_id in top_ids]
        predictions.append(StepPrediction(probabilities_V[target_id], alternatives))
    return predictions


def _compute_position_tables(config: ModelConfig, length: int) -> dict[str, Floats]:
    """Return the sines and the cosines of the position encoding for `length` positions, by caption."""
    if config.positions == "sinusoidal":
        table_TD = sinusoids(length, config.width)
        # In a single image, the interleaved sine and cosine columns would cause aliasing.
        return {"sines: the even features": table_TD[:, 0::2], "cosines: the odd features": table_TD[:, 1::2]}
    angles_TP = position_angles(length, config.head_width)
    return {"cosines": np.cos(angles_TP), "sines": np.sin(angles_TP)}
