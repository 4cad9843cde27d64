"""Markers and model configs for the tests of the exported decoder. The ONNX packages are optional dependencies."""

import pytest

from reference.config import ModelConfig
from reference.runtime.model_folder import load_model
from torch_impl.decoding.exported.store import has_onnx_runtime

requires_onnx_runtime = pytest.mark.skipif(not has_onnx_runtime(), reason="ONNX Runtime is not installed")

BUNDLED_CONFIG = load_model().config
# Every option differs from the bundled model's.
CUSTOM_CONFIG = ModelConfig(
    width=18,
    heads=3,
    ffn_width=10,
    activation="gelu",
    encoder_layers=1,
    decoder_layers=1,
    norm="layer",
    norm_placement="post",
    final_norm=False,
    positions="sinusoidal",
    biases=True,
    tied_embeddings=False,
    scale_embeddings=False,
)
