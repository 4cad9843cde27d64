"""A language model made of `nn.TransformerEncoder` with a causal mask: pre-norm, batch first."""

from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(21, 8)
        self.positions = nn.Embedding(50, 8)
        self.output = nn.Linear(8, 21)
        layer = nn.TransformerEncoderLayer(8, 1, 14, activation="gelu", norm_first=True, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, nn.RMSNorm(8), enable_nested_tensor=False)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions.weight[: ids.size(1)]
        causal_mask = nn.Transformer.generate_square_subsequent_mask(ids.size(1))
        return self.output(self.layers(x, causal_mask))
