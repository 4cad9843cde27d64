"""A mixture of experts with top-2 routing, and a norm and an attention that are opaque kernels."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

WIDTH = 16
HEAD_COUNT = 2
EXPERT_COUNT = 4


class NumpyRmsNorm(torch.autograd.Function):
    """Like a Triton kernel, `forward` writes into an empty tensor, where PyTorch's dispatcher cannot see it."""

    @staticmethod
    def forward(context, x, gain):
        context.save_for_backward(x, gain)
        output = torch.empty_like(x)
        values = x.numpy(force=True)
        output.numpy()[:] = values / np.sqrt(np.mean(values**2, -1, keepdims=True) + 1e-6) * gain.numpy(force=True)
        return output

    @staticmethod
    def backward(context, cotangent):
        x, gain = context.saved_tensors
        return torch.autograd.functional.vjp(lambda x, gain: F.rms_norm(x, [WIDTH], gain, 1e-6), (x, gain), cotangent)[
            1
        ]


def compute_attention(q, k, v):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


class MixtureOfExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERT_COUNT, bias=False)
        self.expand = nn.Parameter(torch.randn(EXPERT_COUNT, WIDTH, 24))
        self.contract = nn.Parameter(torch.randn(EXPERT_COUNT, 24, WIDTH))

    def forward(self, x):
        tokens = x.flatten(0, 1)
        top_logits, expert_ids = self.router(tokens).topk(2)
        sorted_ids, order = expert_ids.flatten().sort()
        token_indices = order // 2
        expert_outputs = self.run_experts(tokens[token_indices], sorted_ids.bincount(minlength=EXPERT_COUNT))
        weights = top_logits.softmax(dim=-1).flatten()[order, None]
        return torch.zeros_like(tokens).index_add(0, token_indices, weights * expert_outputs).view_as(x)

    def run_experts(self, tokens, token_counts):
        groups = zip(tokens.split(token_counts.tolist()), self.expand, self.contract, strict=True)
        return torch.cat([F.silu(group @ expand) @ contract for group, expand, contract in groups])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(29, WIDTH)
        self.positions = nn.Embedding(24, WIDTH)
        self.attention_gain = nn.Parameter(torch.ones(WIDTH))
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.attention_output = nn.Linear(WIDTH, WIDTH)
        self.mlp_norm = nn.RMSNorm(WIDTH, 1e-6)
        self.mlp = MixtureOfExperts()
        self.output = nn.Linear(WIDTH, 29)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.size(1)))
        normed = NumpyRmsNorm.apply(x, self.attention_gain)
        q, k, v = self.qkv(normed).unflatten(2, (3, HEAD_COUNT, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.attention_output(compute_attention(q, k, v).transpose(1, 2).flatten(2))
        return self.output(x + self.mlp(self.mlp_norm(x)))
