"""ALiBi, attention and an MLP in parallel, a stored closure, and padding on the left."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 12
HEAD_COUNT = 3
CHECK_OPTIONS = {"padding_side": "left"}


def build_attention_bias(ids):
    positions = torch.arange(ids.size(1))
    distances = positions[:, None] - positions
    slopes = 0.5 ** torch.arange(1, HEAD_COUNT + 1)
    bias = -slopes[:, None, None] * distances
    may_attend = (distances >= 0) & (ids != 0)[:, None, None, :]
    return bias.masked_fill(~may_attend, -1e9)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(27, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.attention_output = nn.Linear(WIDTH, WIDTH)
        self.expand = nn.Linear(WIDTH, 20)
        self.contract = nn.Linear(20, WIDTH)
        self.mlp = lambda x: self.contract(F.gelu(self.expand(x)))
        self.output = nn.Linear(WIDTH, 27)

    def forward(self, ids):
        x = self.embedding(ids)
        normed = self.norm(x)
        q, k, v = self.qkv(normed).unflatten(2, (HEAD_COUNT, 3, -1)).permute(3, 0, 2, 1, 4)
        head_outputs = F.scaled_dot_product_attention(q, k, v, build_attention_bias(ids))
        attention_update = self.attention_output(head_outputs.transpose(1, 2).flatten(2))
        x = self.mlp(normed) + attention_update + x
        return self.output(x)
