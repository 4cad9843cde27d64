"""A language model in which each head is a module with its own three projections."""

import torch
from torch import nn

WIDTH = 12
HEAD_COUNT = 3
MAX_LENGTH = 16


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.value = nn.Linear(WIDTH, WIDTH // HEAD_COUNT, bias=False)
        self.key = nn.Linear(WIDTH, WIDTH // HEAD_COUNT, bias=False)
        self.query = nn.Linear(WIDTH, WIDTH // HEAD_COUNT, bias=False)
        self.register_buffer("causal_mask", torch.full((MAX_LENGTH, MAX_LENGTH), -torch.inf).triu(1))

    def forward(self, x):
        keys = self.key(x)
        scores = self.query(x).bmm(keys.mT) * keys.size(-1) ** -0.5
        return (scores + self.causal_mask[: x.size(1), : x.size(1)]).softmax(-1).bmm(self.value(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(20, WIDTH)
        self.positions = nn.Parameter(torch.zeros(1, MAX_LENGTH, WIDTH))
        self.heads = nn.ModuleList(Head() for _ in range(HEAD_COUNT))
        self.attention_output = nn.Linear(WIDTH, WIDTH)
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.output = nn.Linear(WIDTH, 20)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 30), nn.ReLU(), nn.Linear(30, WIDTH))

    def forward(self, ids):
        x = self.tokens(ids)
        x += self.positions[:, : ids.size(1)]
        normed = self.attention_norm(x)
        x = x + self.attention_output(torch.cat([head(normed) for head in self.heads], dim=-1))
        return self.output(x + self.mlp(x))
