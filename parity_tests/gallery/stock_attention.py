"""`nn.MultiheadAttention`, a norm after the embedding, one shared embedding table, and sines before cosines."""

import torch
from torch import nn

WIDTH = 16
PAD = 2


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(33, WIDTH, padding_idx=PAD)
        self.attentions = nn.ModuleList(nn.MultiheadAttention(WIDTH, 4, 0.1, batch_first=True) for _ in range(3))
        self.mlps = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, 9), nn.SiLU(), nn.Linear(9, WIDTH)) for _ in range(2))
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(7))

    def embed(self, ids):
        angles = (ids != PAD).cumsum(1)[..., None] * torch.logspace(0, -4, WIDTH // 2)
        return self.table(ids) * WIDTH**0.5 + torch.cat([angles.sin(), angles.cos()], dim=-1)

    def forward(self, source, target):
        x = self.norms[0](self.embed(source))
        x = self.norms[1](x + self.attentions[0](x, x, x, key_padding_mask=source == PAD)[0])
        memory = self.norms[2](x + self.mlps[0](x))
        causal_mask = torch.ones(target.size(1), target.size(1)).triu(1).bool()
        y = self.norms[3](self.embed(target))
        y = self.norms[4](y + self.attentions[1](y, y, y, attn_mask=causal_mask)[0])
        y = self.norms[5](y + self.attentions[2](y, memory, memory, key_padding_mask=source == PAD)[0])
        return self.norms[6](y + self.mlps[1](y)) @ self.table.weight.T
