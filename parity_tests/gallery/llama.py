"""RMSNorm in float32, rotary positions as complex numbers, SwiGLU, and grouped-query attention."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 16
HEAD_COUNT = 4
KEY_HEAD_COUNT = 2
HEAD_WIDTH = 4


class RMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        scale = x.float().pow(2).mean(-1, keepdim=True).add(1e-6).rsqrt()
        return (x * scale).type_as(x) * self.gain


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(28, WIDTH)
        self.output = nn.Linear(WIDTH, 28, bias=False)
        self.qkv = nn.Linear(WIDTH, (HEAD_COUNT + 2 * KEY_HEAD_COUNT) * HEAD_WIDTH, bias=False)
        self.attention_output = nn.Linear(WIDTH, WIDTH, bias=False)
        self.gate = nn.Linear(WIDTH, 22)
        self.up = nn.Linear(WIDTH, 22)
        self.down = nn.Linear(22, WIDTH)
        self.norms = nn.ModuleList(RMSNorm() for _ in range(3))
        angles = torch.arange(400)[:, None] * 500_000 ** -(torch.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH)
        self.rope_phases = torch.polar(torch.ones_like(angles), angles)

    def apply_rope(self, heads):
        pairs = torch.view_as_complex(heads.float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * self.rope_phases[: heads.size(2)]).flatten(-2).type_as(heads)

    def self_attention(self, x):
        q, k, v = (
            self.qkv(x)
            .unflatten(2, (-1, HEAD_WIDTH))
            .transpose(1, 2)
            .split([HEAD_COUNT, KEY_HEAD_COUNT, KEY_HEAD_COUNT], dim=1)
        )
        options = {"is_causal": True, "enable_gqa": True}
        head_outputs = F.scaled_dot_product_attention(self.apply_rope(q), self.apply_rope(k), v, **options)
        return self.attention_output(head_outputs.transpose(1, 2).flatten(2))

    def forward(self, ids):
        x = self.tokens(ids)
        x = x + self.self_attention(self.norms[0](x))
        normed = self.norms[1](x)
        x = x + self.down(F.silu(self.gate(normed)) * self.up(normed))
        return self.output(self.norms[2](x)).float()
