"""A small GPT: one projection for queries, keys and values, PyTorch's fused attention, and a tied output."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 16
HEAD_COUNT = 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.mlp_norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.output = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def self_attention(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3 * HEAD_COUNT, -1)).transpose(1, 2).chunk(3, dim=1)
        head_outputs = F.scaled_dot_product_attention(q, k, v, is_causal=True, dropout_p=0.1 if self.training else 0.0)
        return self.output(head_outputs.transpose(1, 2).flatten(2))

    def forward(self, x):
        x = x + self.self_attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(40, WIDTH)
        self.positions = nn.Embedding(32, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.norm = nn.LayerNorm(WIDTH)
        self.output = nn.Linear(WIDTH, 40, bias=False)
        self.output.weight = self.tokens.weight

    def forward(self, ids, labels=None):
        x = self.tokens(ids) + self.positions(torch.arange(ids.size(1)))
        return self.output(self.norm(self.blocks(x))), None
