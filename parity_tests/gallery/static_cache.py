"""RoPE and a sliding window, with a key-value cache that is preallocated for one sequence. For `check_decoding`."""

import torch
from torch import nn

WIDTH = 16
HEAD_COUNT = 2
HEAD_WIDTH = WIDTH // HEAD_COUNT
MAX_LENGTH = 24
WINDOW = 12


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.output = nn.Linear(WIDTH, WIDTH, bias=False)
        frequencies = 10_000 ** -(torch.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH)
        self.register_buffer("angles", torch.arange(MAX_LENGTH)[:, None] * frequencies.repeat(2))
        self.register_buffer("key_cache", torch.zeros(1, HEAD_COUNT, MAX_LENGTH, HEAD_WIDTH))
        self.register_buffer("value_cache", torch.zeros(1, HEAD_COUNT, MAX_LENGTH, HEAD_WIDTH))

    def rotate(self, heads, positions):
        first, second = heads.chunk(2, dim=-1)
        angles = self.angles[positions]
        return heads * angles.cos() + torch.cat([-second, first], dim=-1) * angles.sin()

    def forward(self, states, positions, use_cache):
        queries, new_keys, values = self.qkv(states).unflatten(2, (3, HEAD_COUNT, -1)).permute(2, 0, 3, 1, 4)
        keys = self.rotate(new_keys, positions)
        distances = positions[:, None] - positions
        may_attend = (distances >= 0) & (distances < WINDOW)
        if use_cache:
            self.key_cache[:, :, positions] = keys
            self.value_cache[:, :, positions] = values
            keys = self.key_cache
            values = self.value_cache
            cache_distances = positions[:, None] - torch.arange(MAX_LENGTH)
            may_attend = (cache_distances >= 0) & (cache_distances < WINDOW)
        scores = self.rotate(queries, positions) @ keys.mT / HEAD_WIDTH**0.5
        weights = scores.masked_fill(~may_attend, -torch.inf).softmax(dim=-1)
        return self.output((weights @ values).transpose(1, 2).flatten(2))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(30, WIDTH)
        self.attentions = nn.ModuleList([Attention(), Attention()])
        self.norm = nn.RMSNorm(WIDTH, elementwise_affine=False)
        self.head = nn.Linear(WIDTH, 30, bias=False)

    def forward(self, ids, cache_positions=None):
        use_cache = cache_positions is not None
        positions = cache_positions if use_cache else torch.arange(ids.size(1))
        states = self.tokens(ids)
        for attention in self.attentions:
            states = states + attention(self.norm(states), positions, use_cache)
        return self.head(self.norm(states))


def decode(model, ids, prefill_length):
    logits = [model(ids[:, :prefill_length], torch.arange(prefill_length))]
    for position in range(prefill_length, ids.size(1)):
        logits.append(model(ids[:, [position]], torch.tensor([position])))
    return torch.cat(logits, dim=1)
