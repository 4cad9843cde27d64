"""A GPT with learned positions, whose key-value cache grows by concatenation. For `check_decoding`."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 16
HEAD_COUNT = 2
MAX_LENGTH = 24
VOCABULARY_SIZE = 40


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.output = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, WIDTH))

    def forward(self, states, past):
        qkv = self.qkv(self.attention_norm(states)).unflatten(2, (3, HEAD_COUNT, -1))
        queries, keys, values = qkv.permute(2, 0, 3, 1, 4)
        if past is not None:
            keys = torch.cat([past[0], keys], dim=2)
            values = torch.cat([past[1], values], dim=2)
        heads = F.scaled_dot_product_attention(queries, keys, values, is_causal=past is None)
        states = states + self.output(heads.transpose(1, 2).flatten(2))
        return states + self.mlp(states), (keys, values)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY_SIZE, WIDTH)
        self.positions = nn.Embedding(MAX_LENGTH, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY_SIZE)

    def forward(self, ids, cache=None):
        offset = cache[0][0].size(2) if cache else 0
        positions = torch.arange(offset, offset + ids.size(1))
        states = self.tokens(ids) + self.positions(positions)
        new_cache = []
        for index, block in enumerate(self.blocks):
            states, keys_and_values = block(states, cache[index] if cache else None)
            new_cache.append(keys_and_values)
        return self.head(self.norm(states)), new_cache


def decode(model, ids, prefill_length):
    logits, cache = model(ids[:, :prefill_length])
    for position in range(prefill_length, ids.size(1)):
        next_logits, cache = model(ids[:, [position]], cache)
        logits = torch.cat([logits, next_logits], dim=1)
    return logits
