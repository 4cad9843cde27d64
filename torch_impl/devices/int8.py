"""Weight quantization for int8 decoding. It uses NumPy, so that the ONNX decoder loads without importing torch."""

from collections.abc import Mapping

import numpy as np

from reference.config import ModelConfig
from reference.weights import SHARED_TABLE, get_weight_specs


def quantize_weights(config: ModelConfig, weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Quantize each linear layer's matrix to int8, with one scale per output feature. Other weights become float32."""
    quantized = {name: np.asarray(array, dtype=np.float32) for name, array in weights.items()}
    hidden_names = [name for name, spec in get_weight_specs(config).items() if spec.role == "hidden"]
    for name in [*hidden_names, "output.weight"]:
        matrix_FD = quantized.get(name, quantized[SHARED_TABLE])
        scales_F = np.abs(matrix_FD).max(axis=1).clip(min=1e-30) / 127
        quantized[name] = np.rint(matrix_FD / scales_F[:, None]).astype(np.int8)
        layer_path = name.rpartition(".")[0]
        quantized[f"{layer_path}.scales"] = scales_F
    return quantized
