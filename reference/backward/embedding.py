"""The backward passes of the token embedding and of RoPE."""

import math

import numpy as np

from reference.backward.primitives import dropout_backward
from reference.backward.tape import Tape
from reference.config import ModelConfig
from reference.embedding import position_angles
from reference.primitives import Floats, Ints


def embed_backward(tape: Tape, config: ModelConfig, ids_BT: Ints, d_embedded_BTD: Floats) -> None:
    """Add each token's gradient to its row of the table. Token ids have no gradient, so backpropagation ends here."""
    d_placed_BTD = dropout_backward(tape.get("keep"), config.dropout, d_embedded_BTD)
    d_scaled_BTD = d_placed_BTD  # the positional encoding is an added constant, so the gradient is unchanged
    scale = math.sqrt(config.width) if config.scale_embeddings else 1.0
    d_rows_BTD = d_scaled_BTD * scale
    np.add.at(tape["d_table"], ids_BT, d_rows_BTD)  # indexing with += would count a repeated id only once


def rotate_backward(d_rotated_BHTK: Floats) -> Floats:
    """Rotate each feature pair of the gradient by the negative angle, which is the transpose of `rotate`."""
    length, head_width = d_rotated_BHTK.shape[-2:]
    angles_TP = position_angles(length, head_width)
    cosines_TP = np.cos(angles_TP)
    sines_TP = np.sin(angles_TP)
    d_rotated_x_BHTP, d_rotated_y_BHTP = np.split(d_rotated_BHTK, 2, axis=-1)
    d_x_BHTP = d_rotated_x_BHTP * cosines_TP + d_rotated_y_BHTP * sines_TP
    d_y_BHTP = d_rotated_y_BHTP * cosines_TP - d_rotated_x_BHTP * sines_TP
    return np.concatenate([d_x_BHTP, d_y_BHTP], axis=-1)
