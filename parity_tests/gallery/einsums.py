"""Bare parameters and `einsum`, with the heads as an axis of the weights, and the softmax written out."""

import torch
from torch import einsum, nn

WIDTH = 12
HEAD_COUNT = 2
HEAD_WIDTH = 4


def make_parameter(*shape):
    return nn.Parameter(torch.randn(shape) * 0.02)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = make_parameter(25, WIDTH)
        self.positions = make_parameter(24, WIDTH)
        self.output = make_parameter(WIDTH, 25)
        self.q = make_parameter(HEAD_COUNT, WIDTH, HEAD_WIDTH)
        self.k = make_parameter(HEAD_COUNT, WIDTH, HEAD_WIDTH)
        self.v = make_parameter(HEAD_COUNT, WIDTH, HEAD_WIDTH)
        self.q_bias = make_parameter(HEAD_COUNT, HEAD_WIDTH)
        self.o = make_parameter(HEAD_COUNT, HEAD_WIDTH, WIDTH)
        self.expand = make_parameter(WIDTH, 18)
        self.expand_bias = make_parameter(18)
        self.contract = make_parameter(18, WIDTH)
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, 1e-6, elementwise_affine=False) for _ in range(3))

    def self_attention(self, x):
        q = einsum("btd,hdk->bthk", x, self.q)
        k = einsum("btd,hdk->bthk", x, self.k)
        v = einsum("btd,hdk->bthk", x, self.v)
        scores = einsum("bthk,bshk->bhts", (q + self.q_bias) / HEAD_WIDTH**0.5, k)
        scores = torch.where(torch.ones_like(scores).tril() > 0, scores, -1e5)
        exponentials = (scores - scores.amax(-1, keepdim=True).detach()).exp()
        head_outputs = einsum("bhts,bshk->bthk", exponentials / exponentials.sum(-1, keepdim=True), v)
        return einsum("bthk,hkd->btd", head_outputs, self.o)

    def forward(self, ids):
        x = self.tokens[ids] + self.positions[: ids.size(1)]
        x = x + self.self_attention(self.norms[0](x))
        hidden = self.norms[1](x) @ self.expand + self.expand_bias
        x = x + nn.functional.gelu(hidden, approximate="tanh") @ self.contract
        return self.norms[2](x) @ self.output
