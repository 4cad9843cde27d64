"""The design of the `toy` preset: a tiny vocabulary, a frozen position table, Conv1d, and True for "masked"."""

import numpy as np
import torch
from torch import nn

WIDTH = 12
HEAD_COUNT = 3
KEY_WIDTH = 8
VALUE_WIDTH = 6


def build_position_table(length):
    angles = np.arange(length)[:, None] / 10000 ** (np.arange(WIDTH) // 2 * 2 / WIDTH)
    table = np.where(np.arange(WIDTH) % 2, np.cos(angles), np.sin(angles))
    return nn.Embedding.from_pretrained(torch.FloatTensor(table))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q = nn.Linear(WIDTH, HEAD_COUNT * KEY_WIDTH, bias=False)
        self.k = nn.Linear(WIDTH, HEAD_COUNT * KEY_WIDTH, bias=False)
        self.v = nn.Linear(WIDTH, HEAD_COUNT * VALUE_WIDTH, bias=False)
        self.o = nn.Linear(HEAD_COUNT * VALUE_WIDTH, WIDTH, bias=False)
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x, context, is_masked):
        q = self.q(x).unflatten(2, (HEAD_COUNT, -1)).transpose(1, 2)
        k = self.k(context).unflatten(2, (HEAD_COUNT, -1)).transpose(1, 2)
        v = self.v(context).unflatten(2, (HEAD_COUNT, -1)).transpose(1, 2)
        scores = torch.matmul(q, k.mT) / np.sqrt(KEY_WIDTH)
        scores.masked_fill_(is_masked.unsqueeze(1), -1e9)
        head_outputs = torch.matmul(nn.Softmax(dim=-1)(scores), v)
        return self.norm(self.o(head_outputs.transpose(1, 2).flatten(2)) + x)


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolutions = nn.Sequential(nn.Conv1d(WIDTH, 20, 1), nn.ReLU(inplace=True), nn.Conv1d(20, WIDTH, 1))
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x):
        return self.norm(self.convolutions(x.transpose(1, 2)).transpose(1, 2) + x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.source = nn.Embedding(6, WIDTH)
        self.target = nn.Embedding(9, WIDTH)
        self.positions = build_position_table(6)
        self.encoder_attention = Attention()
        self.decoder_attention = Attention()
        self.cross_attention = Attention()
        self.encoder_mlp = FeedForward()
        self.decoder_mlp = FeedForward()
        self.output = nn.Linear(WIDTH, 9, bias=False)

    def forward(self, source, target):
        memory = self.source(source) + self.positions(torch.arange(source.size(1)) + 1)
        x = self.target(target) + self.positions(torch.arange(target.size(1)) + 1)
        padding = source.data.eq(0).unsqueeze(1)
        causal_mask = torch.from_numpy(np.triu(np.ones((1, x.size(1), x.size(1))), k=1)).bool()
        memory = self.encoder_mlp(self.encoder_attention(memory, memory, padding))
        x = self.decoder_mlp(self.cross_attention(self.decoder_attention(x, x, causal_mask), memory, padding))
        return self.output(x).flatten(0, 1), causal_mask
