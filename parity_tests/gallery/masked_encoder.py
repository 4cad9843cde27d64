"""A masked language model: bidirectional, with segment embeddings, one layer applied twice, and a prediction head."""

import torch
from torch import nn

WIDTH = 12
CHECK_OPTIONS = {"causal": False}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(31, WIDTH)
        self.positions = nn.Embedding(24, WIDTH)
        self.segments = nn.Embedding(2, WIDTH)
        self.embedding_norm = nn.LayerNorm(WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 18, activation="gelu", batch_first=True)
        self.head = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 31))

    def forward(self, ids):
        positions = torch.arange(ids.size(1))
        x = self.tokens(ids) + self.positions(positions)
        x = self.embedding_norm(x + self.segments((positions >= 2).long()))
        for _ in range(2):
            x = self.layer(x, src_key_padding_mask=ids == 0)
        return self.head(x)
