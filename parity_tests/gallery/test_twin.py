"""`check_model` passes this project's PyTorch twin, in the designs that its settings allow."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from parity_tests import check_model
from reference.config import BEGIN, ModelConfig
from reference.weights import get_weight_specs, nest
from torch_impl.model.model import forward

SIZES = {"vocab_size": 24, "width": 16, "heads": 2, "ffn_width": 20, "encoder_layers": 1, "decoder_layers": 1}


class TwinModule(nn.Module):
    """The twin's `forward` function, with its weights as parameters."""

    def __init__(self, config):
        super().__init__()
        self.config = config
        self.weight_names = list(get_weight_specs(config))
        self.weights = nn.ParameterList(torch.ones(spec.shape) for spec in get_weight_specs(config).values())

    def forward(self, source, target):
        params = nest(dict(zip(self.weight_names, self.weights, strict=True)))
        return forward(params, self.config, source, F.pad(target[:, 1:], (1, 0), value=BEGIN))


@pytest.mark.parametrize(
    ("settings", "phrases"),
    [
        ({"activation": "swiglu"}, ["pre-norm, RMSNorm", "SwiGLU", "rotary positions (pairs in halves, base 10,000)"]),
        (
            {"norm": "layer", "norm_placement": "post", "positions": "sinusoidal", "biases": True},
            ["post-norm, LayerNorm", "ReLU, sinusoidal positions, embeddings × √d"],
        ),
    ],
)
def test_the_twin_passes_and_is_described(settings, phrases):
    description = check_model(TwinModule(ModelConfig(**SIZES, **settings)))
    assert [phrase for phrase in phrases if phrase not in description] == [], description
