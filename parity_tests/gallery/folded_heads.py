"""Heads folded into the batch, masks made from lengths and written in place, rotary positions, and a fused GeGLU."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 12
HEAD_COUNT = 3


def apply_rope(heads, start=0):
    angles = (start + torch.arange(heads.size(1)))[:, None] / 10000 ** torch.arange(0, 1, 2 / heads.size(2))
    x, y = heads.chunk(2, dim=-1)
    return torch.cat([x * angles.cos() - y * angles.sin(), x * angles.sin() + y * angles.cos()], dim=-1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.output = nn.Linear(WIDTH, WIDTH)
        self.query = nn.Linear(WIDTH, WIDTH)
        self.key_value = nn.Linear(WIDTH, 2 * WIDTH)

    def forward(self, x, key_counts, memory=None):
        normed = self.norm(x)
        q = self.query(normed).unflatten(2, (HEAD_COUNT, -1)).permute(2, 0, 1, 3).flatten(0, 1)
        pairs = self.key_value(normed if memory is None else memory).unflatten(2, (HEAD_COUNT, 2, -1))
        k, v = pairs.permute(3, 2, 0, 1, 4).flatten(1, 2)
        if memory is None:
            q = apply_rope(q)
            k = apply_rope(k)
        scores = torch.bmm(q, k.mT) / q.size(-1) ** 0.5
        is_masked = torch.arange(k.size(1)) >= key_counts.expand(x.shape[:2]).repeat(HEAD_COUNT, 1).reshape(-1, 1)
        scores.view(-1, k.size(1))[is_masked] = -1e6
        head_outputs = torch.bmm(scores.softmax(-1), v).unflatten(0, (HEAD_COUNT, -1))
        return x + self.output(torch.cat(head_outputs.unbind(), dim=-1))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.expand = nn.Linear(WIDTH, 28)
        self.contract = nn.Linear(14, WIDTH)

    def forward(self, x):
        values, gates = self.expand(self.norm(x)).chunk(2, dim=-1)
        return x + self.contract(values * F.gelu(gates))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(26, WIDTH)
        self.output = nn.Linear(WIDTH, 26)
        self.encoder_attention = Attention()
        self.decoder_attention = Attention()
        self.cross_attention = Attention()
        self.encoder_mlp = FeedForward()
        self.decoder_mlp = FeedForward()

    def forward(self, source, target):
        lengths = (source != 0).sum(1, keepdim=True)
        memory = self.encoder_mlp(self.encoder_attention(self.table(source), lengths)) * (source != 0)[..., None]
        x = self.decoder_attention(self.table(target), torch.arange(target.size(1)) + 1)
        return self.output(self.decoder_mlp(self.cross_attention(x, lengths, memory)))
