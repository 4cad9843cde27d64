"""Token embeddings (§3.4) and positional encodings (§3.5).

Positions are an argument, because they restart at 0 for each sentence pair in a packed row.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from reference.config import POSITION_BASE, ModelConfig
from reference.weights import Params

RopeCosSin = tuple[Tensor, ...]  # cosines_B1T1P, and signed_sines_B1T2P, which holds −sin and +sin


def embed(params: Params, config: ModelConfig, ids_BT: Tensor, positions_BT: Tensor) -> Tensor:
    """table[id] · √D + positional encoding. The stack applies the dropout, as it starts the residual stream."""
    rows_BTD = F.embedding(ids_BT, params["table"])
    scaled_BTD = rows_BTD * math.sqrt(config.width) if config.scale_embeddings else rows_BTD
    encoding = None
    if config.positions == "sinusoidal":
        encoding = _encode_positions(sinusoids, positions_BT, config.width, dtype=rows_BTD.dtype)
    placed_BTD = scaled_BTD if encoding is None else scaled_BTD + encoding
    return placed_BTD


def position_angles(positions_BT: Tensor, width: int) -> Tensor:
    """angle(t, p) = t / 10000^(2p / width), in float64: float32 angles have errors of 4e-4 at large positions."""
    exponents_P = torch.arange(0, width, 2, dtype=torch.float64, device=positions_BT.device) / width
    return positions_BT[..., None] / POSITION_BASE**exponents_P


def sinusoids(positions_BT: Tensor, width: int) -> Tensor:
    """The sinusoidal positional encoding: sines in the even features and cosines in the odd ones (§3.5)."""
    angles_BTP = position_angles(positions_BT, width)
    return torch.stack([angles_BTP.sin(), angles_BTP.cos()], dim=-1).flatten(-2)


def compute_rope_cos_sin(config: ModelConfig, positions_BT: Tensor, dtype: torch.dtype) -> RopeCosSin | None:
    """Return the cosines and sines that every layer of a stack passes to `rotate`, or None for a model without RoPE."""
    if config.positions != "rotary":
        return None
    cos_sin_BT3P = _encode_positions(_stack_cos_sin, positions_BT, config.head_width, dtype=dtype)
    return cos_sin_BT3P[:, None].split([1, 2], dim=-2)


def _stack_cos_sin(positions_BT: Tensor, head_width: int) -> Tensor:
    angles_BTP = position_angles(positions_BT, head_width)
    cosines_BTP = angles_BTP.cos()
    sines_BTP = angles_BTP.sin()
    # The compiler materializes one stacked tensor. With two, it recomputes the cosines for every head of every layer.
    return torch.stack([cosines_BTP, -sines_BTP, sines_BTP], dim=-2)


def _encode_positions(
    encode: Callable[[Tensor, int], Tensor], positions_BT: Tensor, width: int, dtype: torch.dtype
) -> Tensor:
    """Return `encode(positions_BT, width)` as `dtype`. Several rows repeat positions, so they share a lookup table."""
    if positions_BT.shape[0] == 1:
        return encode(positions_BT, width).to(dtype)
    positions_T = torch.arange(positions_BT.shape[1], device=positions_BT.device)
    table = encode(positions_T, width).to(dtype)
    return table.index_select(0, positions_BT.flatten()).unflatten(0, positions_BT.shape)


def rotate(heads_BHTK: Tensor, rope_cos_sin: RopeCosSin) -> Tensor:
    """RoPE: map each feature pair (x, y) to (x, y) · cos + (y, x) · (−sin, sin). Feature p is paired with p + K/2."""
    cosines_B1T1P, signed_sines_B1T2P = rope_cos_sin
    pairs_BHT2P = heads_BHTK.unflatten(-1, (2, -1))
    rotated_BHT2P = torch.addcmul(pairs_BHT2P * cosines_B1T1P, pairs_BHT2P.flip(-2), signed_sines_B1T2P)
    return rotated_BHT2P.flatten(-2)
