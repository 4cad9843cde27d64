"""An encoder-decoder that caches the decoder layer's inputs in an attribute. For `check_decoding`."""

import torch
from torch import nn

WIDTH = 16
MAX_LENGTH = 16
VOCABULARY_SIZE = 30
PAD = 1


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY_SIZE, WIDTH)
        self.encoder = nn.TransformerEncoderLayer(WIDTH, 2, 24, batch_first=True)
        self.self_attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        self.cross_attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        self.head = nn.Linear(WIDTH, VOCABULARY_SIZE)
        angles = torch.arange(MAX_LENGTH)[:, None] / 10_000 ** (torch.arange(0, WIDTH, 2) / WIDTH)
        self.register_buffer("sinusoids", torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1))
        self.cache = []

    def embed(self, ids, offset=0):
        return self.tokens(ids) + self.sinusoids[offset : offset + ids.size(1)]

    def encode(self, source):
        return self.encoder(self.embed(source), src_key_padding_mask=source == PAD)

    def predict(self, states, context, memory, is_source_padding, is_future=None):
        states = states + self.self_attention(states, context, context, attn_mask=is_future)[0]
        states = states + self.cross_attention(states, memory, memory, key_padding_mask=is_source_padding)[0]
        return self.head(states)

    def forward(self, source, target):
        states = self.embed(target)
        is_future = torch.ones(target.size(1), target.size(1), dtype=torch.bool).triu(1)
        return self.predict(states, states, self.encode(source), source == PAD, is_future=is_future)

    def decode_token(self, token, memory, is_source_padding):
        self.cache.append(self.embed(token, offset=len(self.cache)))
        return self.predict(self.cache[-1], torch.cat(self.cache, dim=1), memory, is_source_padding)


def decode(model, source, target):
    model.cache.clear()
    memory = model.encode(source)
    logits = [model.decode_token(token, memory, source == PAD) for token in target.split(1, dim=1)]
    return torch.cat(logits, dim=1)
