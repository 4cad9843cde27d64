"""A source of float features behind a strided convolution, a learned relative position bias, and no attention scale."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 12
HEAD_COUNT = 2
FEATURE_COUNT = 10
MAX_DISTANCE = 3


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH, 1e-6)
        self.query = nn.Linear(WIDTH, WIDTH)
        self.key_value = nn.Linear(WIDTH, 2 * WIDTH)
        self.output = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, bias=None, memory=None):
        normed = self.norm(x)
        q = self.query(normed).unflatten(2, (HEAD_COUNT, -1)).transpose(1, 2)
        keys_and_values = self.key_value(normed if memory is None else memory)
        k, v = keys_and_values.unflatten(2, (2, HEAD_COUNT, -1)).permute(2, 0, 3, 1, 4)
        head_outputs = F.scaled_dot_product_attention(q, k, v, bias, scale=1.0)
        return x + self.output(head_outputs.transpose(1, 2).flatten(2))


def build_mlp():
    return nn.Sequential(nn.RMSNorm(WIDTH, 1e-6), nn.Linear(WIDTH, 16), nn.ReLU(), nn.Linear(16, WIDTH))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.subsample = nn.Conv1d(FEATURE_COUNT, WIDTH, kernel_size=3, stride=2, padding=1)
        self.embedding = nn.Embedding(25, WIDTH)
        self.relative_bias = nn.Embedding(2 * MAX_DISTANCE + 1, HEAD_COUNT)
        self.attentions = nn.ModuleList(Attention() for _ in range(3))
        self.mlps = nn.ModuleList(build_mlp() for _ in range(2))
        self.output = nn.Linear(WIDTH, 25)

    def compute_bias(self, length):
        distances = torch.arange(length)[:, None] - torch.arange(length)
        return self.relative_bias(distances.clamp(-MAX_DISTANCE, MAX_DISTANCE) + MAX_DISTANCE).permute(2, 0, 1)

    def forward(self, features, target):
        memory = F.gelu(self.subsample(features.mT)).mT
        memory = self.attentions[0](memory, self.compute_bias(memory.size(1)))
        memory = memory + self.mlps[0](memory)
        causal_mask = nn.Transformer.generate_square_subsequent_mask(target.size(1))
        x = self.attentions[1](self.embedding(target), self.compute_bias(target.size(1)) + causal_mask)
        x = self.attentions[2](x, memory=memory)
        return self.output(x + self.mlps[1](x))
