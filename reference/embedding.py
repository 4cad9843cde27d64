"""Token embeddings (§3.4) and two positional encodings: sinusoidal (§3.5) and rotary (RoPE)."""

import math

import numpy as np

from reference.config import POSITION_BASE, ModelConfig
from reference.primitives import Floats, Ints, dropout
from reference.weights import Params


def embed(params: Params, config: ModelConfig, ids_BT: Ints) -> Floats:
    """table[id] · √D + positional encoding (§3.4, §3.5). RoPE is applied later, in `multi_head_attention`."""
    rows_BTD = params["table"][ids_BT]
    scale = math.sqrt(config.width) if config.scale_embeddings else 1.0
    scaled_BTD = rows_BTD * scale
    length = ids_BT.shape[1]
    is_sinusoidal = config.positions == "sinusoidal"
    placed_BTD = scaled_BTD + sinusoids(length, config.width) if is_sinusoidal else scaled_BTD
    return dropout(placed_BTD, params.get("keep"), config.dropout)


def position_angles(length: int, width: int, base: float = POSITION_BASE) -> Floats:
    """angle(t, p) = t / base^(2p / width) for position t and feature pair p (§3.5). The paper's base is 10000."""
    positions_T1 = np.arange(length)[:, None]
    exponents_P = np.arange(0, width, 2) / width
    return positions_T1 / base**exponents_P


def sinusoids(length: int, width: int) -> Floats:
    """The sinusoidal positional encoding: PE(t, 2p) = sin angle(t, p), and PE(t, 2p + 1) = cos angle(t, p) (§3.5)."""
    angles_TP = position_angles(length, width)
    sines_TP = np.sin(angles_TP)
    cosines_TP = np.cos(angles_TP)
    encoding_TP2 = np.stack([sines_TP, cosines_TP], axis=-1)
    return encoding_TP2.reshape(length, width)


def rotate(heads_BHTK: Floats, base: float = POSITION_BASE) -> Floats:
    """RoPE: rotate each feature pair by its angle, so that query · key depends only on their relative position.

    Su et al. (2021) pair adjacent features. Here feature p is paired with p + K/2, which only permutes the features.
    """
    length, head_width = heads_BHTK.shape[-2:]
    angles_TP = position_angles(length, head_width, base)
    cosines_TP = np.cos(angles_TP)
    sines_TP = np.sin(angles_TP)
    x_BHTP, y_BHTP = np.split(heads_BHTK, 2, axis=-1)
    rotated_x_BHTP = x_BHTP * cosines_TP - y_BHTP * sines_TP
    rotated_y_BHTP = x_BHTP * sines_TP + y_BHTP * cosines_TP
    return np.concatenate([rotated_x_BHTP, rotated_y_BHTP], axis=-1)
