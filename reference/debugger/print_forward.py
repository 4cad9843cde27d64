"""Print the tokens, attention weights, predictions and intermediate tensors of a forward pass."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from reference.debugger.arrays import AxisLabeler, format_shape, print_array
from reference.debugger.labels import format_token, format_tokens
from reference.debugger.session import DebugSession
from reference.debugger.tables import (
    COLUMN_SEPARATOR,
    get_table_width,
    get_terminal_width,
    print_paragraph,
    print_table,
    print_tokens,
)
from reference.primitives import softmax
from reference.trace import TracedTensor

TOP_K = 4
MAX_PREVIEW_VALUES = 5
PREVIEW_VALUE_WIDTH = 8  # seven characters and a space


def print_sentence_pair(session: DebugSession) -> None:
    print_tokens("source:", format_tokens(session.tokenizer, session.batch.source_BS[0]))
    print_tokens("target:", format_tokens(session.tokenizer, session.batch.labels_BT[0]))


def format_decoder_steps(session: DebugSession) -> list[tuple[str, str]]:
    """Return the decoder's input token and its label at each target position of the first sentence."""
    ids = [session.batch.target_BT[0, 0], *session.batch.labels_BT[0]]
    return list(pairwise(format_tokens(session.tokenizer, ids)))


def print_cross_attention(session: DebugSession, tensors: Mapping[str, TracedTensor]) -> None:
    """Print the last layer's cross-attention weights: all of them if they fit the terminal, and else the top ones."""
    name = f"decoder.{session.config.decoder_layers - 1}.cross_attention.weights"
    weights_TS = tensors[name].value[0].mean(axis=0)
    print_paragraph(f"Attention over the source at each decoder step ({name}, averaged over the heads):")
    source_tokens = format_tokens(session.tokenizer, session.batch.source_BS[0])
    full_rows = [["input", "output", *source_tokens]]
    top_rows = [["input", "output", "top weights"] + [""] * (TOP_K - 1)]
    for step_tokens, weights_S in zip(format_decoder_steps(session), weights_TS, strict=True):
        full_cells = [f"{weight:.0%}" for weight in weights_S]
        full_rows.append([*step_tokens, *full_cells])
        top_cells = [f"{weights_S[index]:4.0%} {source_tokens[index]}" for index in np.argsort(-weights_S)[:TOP_K]]
        top_rows.append([*step_tokens, *top_cells])
    if len(source_tokens) <= TOP_K or get_table_width(full_rows) < get_terminal_width():
        print_table(full_rows, align="<<>", header_column_count=2)
    else:
        print_table(top_rows, align="<", header_column_count=2)


def print_top_predictions(session: DebugSession, tensors: Mapping[str, TracedTensor]) -> None:
    print_paragraph("The most probable next tokens (the softmax of output.logits):")
    probabilities_TV = softmax(tensors["output.logits"].value[0])
    rows = []
    for (input_token, _), probabilities_V in zip(format_decoder_steps(session), probabilities_TV, strict=True):
        row = [f"after {input_token}"]
        for token_id in np.argsort(-probabilities_V)[:TOP_K]:
            row.append(f"{probabilities_V[token_id]:6.1%} {format_token(session.tokenizer, token_id)}")
        rows.append(row)
    print_table(rows, align="<")


def print_tensor(session: DebugSession, name: str, tensor: TracedTensor) -> None:
    """Print `tensor`, whose trace name is `name`, with the tokens of `session.batch` as labels."""
    labeler = AxisLabeler.from_path(name, session.tokenizer, session.batch.source_BS, session.batch.target_BT)
    print()
    print_array(name, tensor.value, tensor.axes, labeler)


def print_tensor_summaries(tensors: Mapping[str, TracedTensor]) -> None:
    print_paragraph("Each trace name, its shape, and the first values of its last row:")
    rows = [[name, format_shape(tensor.axes, tensor.value.shape)] for name, tensor in tensors.items()]
    available_width = get_terminal_width() - get_table_width(rows) - len(COLUMN_SEPARATOR)
    value_count = min(max(available_width // PREVIEW_VALUE_WIDTH, 1), MAX_PREVIEW_VALUES)
    for row, tensor in zip(rows, tensors.values(), strict=True):
        last_row = tensor.value.reshape(-1, tensor.value.shape[-1])[-1].astype(float)
        row.append(" ".join(map(_format_preview_value, last_row[:value_count])))
    print_table(rows, align="<", header_column_count=3)


def _format_preview_value(value: float) -> str:
    return f"{value:7.0e}" if 0 < abs(value) < 5e-3 else f"{value:7.3f}"
