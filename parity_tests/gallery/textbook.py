"""Explicit norms and attention: post-norm, a float32 sinusoid table, and layers copied from an unused template."""

import copy
import math

import torch
from torch import nn

WIDTH = 24
HEAD_COUNT = 4


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(WIDTH))
        self.bias = nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        mean = x.mean(-1, keepdim=True)
        variance = x.var(-1, keepdim=True, unbiased=False)
        normalized = (x - mean) / torch.sqrt(variance + 1e-12)
        return self.gain * normalized + self.bias


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Linear(WIDTH, WIDTH)
        self.key = nn.Linear(WIDTH, WIDTH)
        self.value = nn.Linear(WIDTH, WIDTH)
        self.output = nn.Linear(WIDTH, WIDTH)

    def split_heads(self, x):
        return x.view(len(x), -1, HEAD_COUNT, WIDTH // HEAD_COUNT).transpose(1, 2)

    def forward(self, x, context, mask):
        q = self.split_heads(self.query(x))
        k = self.split_heads(self.key(context))
        v = self.split_heads(self.value(context))
        scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))
        scores = scores.masked_fill(mask == 0, -1e9)
        self.weights = scores.softmax(dim=-1)
        head_outputs = self.weights @ v
        merged = head_outputs.transpose(1, 2).reshape(len(x), -1, WIDTH)
        return self.output(merged)


class Layer(nn.Module):
    def __init__(self, is_decoder):
        super().__init__()
        self.attention = Attention()
        self.cross_attention = Attention() if is_decoder else None
        self.expand = nn.Linear(WIDTH, 40)
        self.contract = nn.Linear(40, WIDTH)
        self.norms = nn.ModuleList(Norm() for _ in range(3))
        self.dropout = nn.Dropout(0.1)

    def forward(self, states, mask, memory=None, memory_mask=None):
        x = self.norms[0](states + self.dropout(self.attention(states, states, mask)))
        if self.cross_attention:
            x = self.norms[1](x + self.cross_attention(x, memory, memory_mask))
        update = self.contract(torch.relu(self.expand(x)))
        return self.norms[2](x + update)


class Embedding(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.table = nn.Embedding(vocab_size, WIDTH)
        angles = torch.arange(100.0)[:, None] / 10000 ** (torch.arange(0, WIDTH, 2) / WIDTH)
        self.register_buffer("positions", torch.stack([angles.sin(), angles.cos()], -1).flatten(1))

    def forward(self, ids):
        rows = self.table(ids) * math.sqrt(WIDTH)
        return rows + self.positions[: ids.size(1)]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.source = Embedding(31)
        self.target = Embedding(37)
        self.template = Layer(is_decoder=False)
        self.encoder = nn.ModuleList(copy.deepcopy(self.template) for _ in range(2))
        self.decoder = nn.ModuleList([Layer(is_decoder=True)])
        self.output = nn.Linear(WIDTH, 37)

    def forward(self, source, target):
        source_mask = (source != 0)[:, None, None, :]
        causal = torch.ones(target.size(1), target.size(1), dtype=torch.bool).tril()
        target_mask = causal & (target != 0)[:, None, None, :]
        memory = self.source(source)
        x = self.target(target)
        for layer in self.encoder:
            memory = layer(memory, source_mask)
        for layer in self.decoder:
            x = layer(x, target_mask, memory, source_mask)
        return self.output(x).log_softmax(-1)
