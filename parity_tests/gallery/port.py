"""A decoder and a port of it with other names, weight layouts and operators. For `compare_models`."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 16
HEAD_COUNT = 2
HEAD_WIDTH = WIDTH // HEAD_COUNT
VOCABULARY_SIZE = 30


def compute_angles(length, base):
    return torch.arange(length)[:, None] / base ** (torch.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH)


class Conv1D(nn.Module):
    """A linear layer that stores its weight as (inputs, outputs), as GPT-2's does."""

    def __init__(self, output_width):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, output_width) / WIDTH**0.5)

    def forward(self, states):
        return states @ self.weight


class OriginalBlock(nn.Module):
    """Fused projections, RoPE on the two halves of each head, and PyTorch's attention."""

    def __init__(self):
        super().__init__()
        self.ln = nn.RMSNorm(WIDTH, eps=1e-5)
        nn.init.normal_(self.ln.weight, mean=1, std=0.1)
        self.qkv = Conv1D(3 * WIDTH)
        self.proj = Conv1D(WIDTH)
        self.w1 = Conv1D(WIDTH)
        self.w3 = Conv1D(WIDTH)

    def rotate(self, heads):
        angles = compute_angles(heads.size(2), 10_000).repeat(1, 2)
        first, second = heads.chunk(2, dim=-1)
        return heads * angles.cos().to(heads.dtype) + torch.cat([-second, first], -1) * angles.sin().to(heads.dtype)

    def forward(self, states):
        queries, keys, values = self.qkv(self.ln(states)).unflatten(2, (3, HEAD_COUNT, -1)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(self.rotate(queries), self.rotate(keys), values, is_causal=True)
        states = states + self.proj(heads.transpose(1, 2).flatten(2))
        return states + F.silu(self.w1(states)) * self.w3(states)


class Original(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte = nn.Embedding(VOCABULARY_SIZE, WIDTH)
        self.h = nn.Sequential(OriginalBlock(), OriginalBlock())

    def forward(self, ids):
        return self.h(self.wte(ids)) @ self.wte.weight.T


class Attention(nn.Module):
    """Separate projections, RoPE on interleaved pairs as complex numbers, and an explicit softmax."""

    def __init__(self):
        super().__init__()
        self.query = nn.Linear(WIDTH, WIDTH, bias=False)
        self.key = nn.Linear(WIDTH, WIDTH, bias=False)
        self.value = nn.Linear(WIDTH, WIDTH, bias=False)
        self.output = nn.Linear(WIDTH, WIDTH, bias=False)

    def rotate(self, states):
        pairs = torch.view_as_complex(states.float().unflatten(2, (HEAD_COUNT, -1, 2)))
        angles = compute_angles(states.size(1), base=10_000)[:, None]
        rotated_pairs = pairs * torch.polar(torch.ones_like(angles), angles)
        return torch.view_as_real(rotated_pairs).flatten(3).to(states.dtype)

    def forward(self, states):
        queries = self.rotate(self.query(states))
        keys = self.rotate(self.key(states))
        values = self.value(states).unflatten(2, (HEAD_COUNT, -1))
        scores = torch.einsum("bthk,bshk->bhts", queries, keys) / HEAD_WIDTH**0.5
        is_future = torch.ones(scores.shape[2:], dtype=torch.bool).triu(1)
        weights = scores.masked_fill(is_future, -torch.inf).softmax(dim=-1)
        return self.output(torch.einsum("bhts,bshk->bthk", weights, values).flatten(2))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(WIDTH))
        self.attention = Attention()
        self.gate = nn.Linear(WIDTH, WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, states):
        normalized = states * (states.square().mean(dim=-1, keepdim=True) + 1e-5).rsqrt() * self.gain
        states = states + self.attention(normalized)
        return states + F.silu(self.gate(states)) * self.up(states)


class Port(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY_SIZE, WIDTH)
        self.layers = nn.Sequential(Layer(), Layer())
        self.head = nn.Linear(WIDTH, VOCABULARY_SIZE, bias=False)

    def forward(self, ids):
        return self.head(self.layers(self.embedding(ids)))


def interleave_rows(weight):
    """Reorder each head's rows from halves (x₀ x₁ y₀ y₁) to pairs (x₀ y₀ x₁ y₁)."""
    return weight.unflatten(0, (HEAD_COUNT, 2, -1)).transpose(1, 2).flatten(0, 2)


@torch.no_grad()
def convert_model(original):
    port = Port()
    port.embedding.weight.copy_(original.wte.weight)
    port.head.weight.copy_(original.wte.weight)
    for layer, block in zip(port.layers, original.h, strict=True):
        query_weight, key_weight, value_weight = block.qkv.weight.T.chunk(3)
        layer.gain.copy_(block.ln.weight)
        layer.attention.query.weight.copy_(interleave_rows(query_weight))
        layer.attention.key.weight.copy_(interleave_rows(key_weight))
        layer.attention.value.weight.copy_(value_weight)
        layer.attention.output.weight.copy_(block.proj.weight.T)
        layer.gate.weight.copy_(block.w1.weight.T)
        layer.up.weight.copy_(block.w3.weight.T)
    return port
