"""Grouped queries, QK-norm, partial rotary positions with scaled frequencies, a window, soft caps, sandwich norms."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 20
HEAD_COUNT = 4
KEY_HEAD_COUNT = 2
HEAD_WIDTH = 8
ROTARY_WIDTH = 6
WINDOW_SIZE = 12


def compute_angles(length):
    frequencies = 10_000 ** -(torch.arange(0, ROTARY_WIDTH, 2) / ROTARY_WIDTH)
    frequencies = torch.where(frequencies < 0.01, frequencies / 8, frequencies)
    angles = torch.arange(length)[:, None] * frequencies
    return angles.repeat(1, 2)


def apply_rope(heads):
    rotated, unrotated = heads.split([ROTARY_WIDTH, HEAD_WIDTH - ROTARY_WIDTH], dim=-1)
    angles = compute_angles(heads.size(2))
    x, y = rotated.chunk(2, dim=-1)
    rotated = rotated * angles.cos() + torch.cat([-y, x], dim=-1) * angles.sin()
    return torch.cat([rotated, unrotated], dim=-1)


def split_heads(states):
    return states.unflatten(2, (-1, HEAD_WIDTH)).transpose(1, 2)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Linear(WIDTH, HEAD_COUNT * HEAD_WIDTH)
        self.key = nn.Linear(WIDTH, KEY_HEAD_COUNT * HEAD_WIDTH)
        self.value = nn.Linear(WIDTH, KEY_HEAD_COUNT * HEAD_WIDTH)
        self.output = nn.Linear(HEAD_COUNT * HEAD_WIDTH, WIDTH)
        self.query_norm = nn.RMSNorm(HEAD_WIDTH, 1e-6)
        self.key_norm = nn.RMSNorm(HEAD_WIDTH, 1e-6)

    def forward(self, x):
        q = apply_rope(self.query_norm(split_heads(self.query(x))))
        k = apply_rope(self.key_norm(split_heads(self.key(x))))
        v = split_heads(self.value(x))
        group_size = HEAD_COUNT // KEY_HEAD_COUNT
        v = v.repeat_interleave(group_size, dim=1)
        scores = 0.3 * q @ k.repeat_interleave(group_size, dim=1).mT
        scores = 40 * torch.tanh(scores / 40)
        may_attend = torch.ones(x.size(1), x.size(1), dtype=torch.bool).tril().triu(1 - WINDOW_SIZE)
        head_outputs = scores.masked_fill(~may_attend, -torch.inf).softmax(dim=-1) @ v
        return self.output(head_outputs.transpose(1, 2).flatten(2))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(30, WIDTH, padding_idx=17)
        self.attention = Attention()
        self.expand = nn.Linear(WIDTH, 26)
        self.contract = nn.Linear(26, WIDTH)
        self.norms = nn.ModuleList(nn.RMSNorm(WIDTH, 1e-6) for _ in range(5))
        self.output = nn.Linear(WIDTH, 30)

    def forward(self, ids):
        x = 3 * self.embedding(ids)
        x = x + self.norms[1](self.attention(self.norms[0](x)))
        update = self.contract(F.relu(self.expand(self.norms[2](x))).square())
        x = x + self.norms[3](update)
        return 25 * torch.tanh(self.output(self.norms[4](x)) / 25)
