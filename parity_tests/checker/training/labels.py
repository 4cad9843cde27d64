"""Relates each row of the logits to the token that the model was given there, and checks that its label is the next."""

import math
from typing import NamedTuple

import numpy as np
import torch

from parity_tests.checker import known_bugs
from parity_tests.checker.dataflow import is_float, is_lookup
from parity_tests.checker.recorder import MATMUL_OPS, Node
from parity_tests.checker.replay import replay_node
from parity_tests.checker.training.loss import NO_LABEL, LogitGradient
from reference.primitives import Bools, Ints

_OUTSIDE = -2  # the token before the start of a sequence, or after its end
_INPUT_OFFSETS = (0, -1, 1, 2)  # of the model's input within the ids. It is −1 if a start token is prepended
_SELECTION_OPS = ("index", "index_select", "gather", "masked_select")
_MIN_AGREEMENT = 0.9


class DecoderInput(NamedTuple):
    """An embedding lookup, and the row and column of the step's ids to which each of its tokens corresponds."""

    lookup: Node
    rows: Ints  # both have the shape of the lookup's indices
    columns: Ints
    score: float  # the fraction of the tokens that equal those ids


class LabeledPositions(NamedTuple):
    """For each of N positions that have a label: its row and column in the step's ids, its input token and label."""

    rows_N: Ints
    columns_N: Ints
    inputs_N: Ints
    labels_N: Ints


def find_decoder_input(projection: Node, ids_BT: Ints) -> DecoderInput | None:
    """Return the lookup, among the ancestors of the output `projection`, whose indices are most like `ids_BT`."""
    candidates = []
    for lookup in filter(is_lookup, projection.get_ancestors()):
        tokens = lookup.inputs[1].value
        if tokens.ndim == 2 and tokens.size and lookup.inputs[1].input_names != {"source"}:
            candidates.append(DecoderInput(lookup, *_align_tokens(tokens, ids_BT)))
            rows_TB, columns_TB, score = _align_tokens(tokens.T, ids_BT)
            candidates.append(DecoderInput(lookup, rows_TB.T, columns_TB.T, score))
    return max(candidates, key=lambda candidate: candidate.score * candidate.rows.size, default=None)


def _align_tokens(tokens_MT: Ints, ids_BT: Ints) -> tuple[Ints, Ints, float]:
    """Match each row of `tokens_MT`, a micro-batch, to a row of `ids_BT`, all at the same offset."""
    alignments = []
    for offset in _INPUT_OFFSETS:
        columns_T = np.arange(tokens_MT.shape[1]) + offset
        window_BT = _get_tokens(ids_BT, np.arange(len(ids_BT))[:, None], columns_T)
        agreements_MB = (tokens_MT[:, None] == window_BT).mean(axis=2)
        rows_MT, columns_MT = np.broadcast_arrays(agreements_MB.argmax(axis=1)[:, None], columns_T)
        alignments.append((rows_MT, columns_MT, float(agreements_MB.max(axis=1).mean())))
    return max(alignments, key=lambda alignment: alignment[2])


def _get_tokens(ids_BT: Ints, rows: Ints, columns: Ints) -> Ints:
    """Return `ids_BT[rows, columns]`, with `_OUTSIDE` for indices that are out of range."""
    batch_size, length = ids_BT.shape
    is_inside = (rows >= 0) & (rows < batch_size) & (columns >= 0) & (columns < length)
    return np.where(is_inside, ids_BT[rows % batch_size, columns % length], _OUTSIDE)


def find_labeled_positions(gradient: LogitGradient, ids_BT: Ints) -> LabeledPositions | None:
    """Return the positions that have a label, or None if the rows of the logits cannot be traced to `ids_BT`."""
    decoder_input = find_decoder_input(gradient.projection, ids_BT)
    if decoder_input is None or decoder_input.score < 0.5:
        return None
    token_indices_N = _trace_token_indices(gradient.projection, decoder_input.rows.shape)
    labels_N = gradient.find_labels()
    if token_indices_N is None or len(token_indices_N) != len(labels_N):
        return None
    token_indices_N = token_indices_N[labels_N != NO_LABEL]
    return LabeledPositions(
        rows_N=decoder_input.rows.flat[token_indices_N],
        columns_N=decoder_input.columns.flat[token_indices_N],
        inputs_N=decoder_input.lookup.inputs[1].value.flat[token_indices_N],
        labels_N=labels_N[labels_N != NO_LABEL],
    )


def _trace_token_indices(projection: Node, token_shape: tuple[int, ...]) -> Ints | None:
    """Return, for each row of `projection`, the flat index of its token in an array of the shape `token_shape`.

    The indices replace the last hidden states that have one vector for each token, and go through the same slicing.
    """
    chain = [projection.inputs[-2]]
    while tuple(chain[-1].tensor.shape[:-1]) not in (token_shape, token_shape[::-1]):
        float_inputs = list(filter(is_float, chain[-1].inputs))
        if not float_inputs:
            return None
        is_matmul = chain[-1].op in MATMUL_OPS
        chain.append(float_inputs[-2] if is_matmul else max(float_inputs, key=lambda node: node.tensor.numel()))
    states = chain.pop()
    indices = torch.arange(math.prod(token_shape), dtype=torch.float64, device=states.tensor.device).view(token_shape)
    if tuple(states.tensor.shape[:-1]) != token_shape:
        indices = indices.T
    indices = indices[..., None].expand(states.tensor.shape).contiguous()
    for node in reversed(chain):
        if (node.is_view and node.operator) or node.op in _SELECTION_OPS:
            indices = replay_node(node, {states: indices})
        elif node.tensor.shape[:-1] == indices.shape[:-1]:
            indices = indices[..., :1].expand(node.tensor.shape)
        else:
            return None
        states = node
    return indices[..., 0].flatten().long().cpu().numpy()


def is_masked_token_objective(positions: LabeledPositions, ids_BT: Ints) -> bool:
    """Return whether each label is the original token at its own position, which the input masks, as in BERT."""
    is_original_N = positions.labels_N == _get_tokens(ids_BT, positions.rows_N, positions.columns_N)
    is_hidden_N = positions.labels_N != positions.inputs_N
    return bool(is_original_N.all() and is_hidden_N.mean() > 0.5)


def describe_label_bugs(positions: LabeledPositions, ids_BT: Ints, pad: int | None) -> list[str]:
    descriptions = []
    is_padding_N = positions.labels_N == pad
    if is_padding_N.any():
        descriptions.append(known_bugs.LOSS_OVER_PADDING.format(pad=pad))
    positions = LabeledPositions(*(array[~is_padding_N] for array in positions))
    if len(positions.labels_N) and not is_masked_token_objective(positions, ids_BT):
        descriptions.append(_describe_shift(positions, ids_BT, pad))
    return list(filter(None, descriptions))


def _describe_shift(positions: LabeledPositions, ids_BT: Ints, pad: int | None) -> str:
    def compare_labels(row_offset: int, column_offset: int) -> Bools:
        """Return, for each position that has a token at those offsets, whether its label is that token."""
        tokens_N = _get_tokens(ids_BT, positions.rows_N + row_offset, positions.columns_N + column_offset)
        is_token_N = (tokens_N != _OUTSIDE) & (tokens_N != pad)  # after the last token, the step may add an end token
        return (positions.labels_N == tokens_N)[is_token_N]

    is_next_token = compare_labels(0, 1)
    if is_next_token.size and is_next_token.all():
        is_last_N = positions.columns_N == ids_BT.shape[1] - 1
        is_first_token = (positions.labels_N == ids_BT[positions.rows_N, 0])[is_last_N]
        return known_bugs.WRAPPED_LABELS if is_first_token.size > 1 and is_first_token.all() else ""
    for offset, description in known_bugs.LABEL_OFFSET_BUGS.items():
        if compare_labels(0, offset).mean() >= _MIN_AGREEMENT:
            return description
    if compare_labels(1, 0).mean() >= _MIN_AGREEMENT:
        return known_bugs.LABELS_SHIFTED_ALONG_BATCH
    return known_bugs.MISALIGNED_LABELS
