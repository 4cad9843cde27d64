"""The design of the `classic` preset: `nn.Transformer`, sequence first, with masks built outside and 1 for padding."""

import math

import torch
from torch import nn

PAD = 1


class Model(nn.Module):
    def __init__(self, width=16, head_count=2, layer_count=1, ffn_width=20, vocab_size=30, max_length=320):
        super().__init__()
        self.source = nn.Embedding(vocab_size, width)
        self.target = nn.Embedding(vocab_size + 4, width)
        self.transformer = nn.Transformer(width, head_count, layer_count, layer_count, ffn_width)
        self.output = nn.Linear(width, vocab_size + 4)
        angles = torch.arange(max_length)[:, None] * torch.exp(torch.arange(0, width, 2) * -math.log(10000) / width)
        table = torch.zeros(max_length, 1, width)
        table[:, 0, 0::2] = angles.sin()
        table[:, 0, 1::2] = angles.cos()
        self.register_buffer("table", table)

    def add_positions(self, rows):
        return rows * math.sqrt(rows.size(-1)) + self.table[: len(rows)]

    def forward(self, source, target, causal_mask, source_padding, target_padding):
        source = self.add_positions(self.source(source))
        target = self.add_positions(self.target(target))
        masks = {"src_key_padding_mask": source_padding, "tgt_key_padding_mask": target_padding}
        return self.output(
            self.transformer(source, target, tgt_mask=causal_mask, memory_key_padding_mask=source_padding, **masks)
        )


def call(model, source, target):
    causal_mask = nn.Transformer.generate_square_subsequent_mask(target.size(1))
    return model(source.T, target.T, causal_mask, source == PAD, target == PAD).transpose(0, 1)
