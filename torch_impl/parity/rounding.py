"""Array types that make the oracle emulate a lower precision. Its error is the baseline for low-precision tolerances.

This code is independent of the PyTorch twin, so a bug in the twin cannot increase the twin's tolerance.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from reference.config import ModelConfig
from reference.weights import SHARED_TABLE, get_weight_specs


class Float32(np.ndarray):
    """An array whose operations compute in float32 and then apply `round_values`, which subclasses override."""

    @staticmethod
    def round_values(values: np.ndarray) -> np.ndarray:
        return values

    @classmethod
    def from_array(cls, value: Any) -> Any:
        """Round a floating-point NumPy array or scalar to this type. Any other `value` is returned unchanged."""
        if not isinstance(value, np.ndarray | np.floating) or value.dtype.kind != "f":
            return value
        return cls.round_values(np.asarray(value, dtype=np.float32)).view(cls)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, out: Any = None, **kwargs: Any) -> Any:
        operands = []
        for operand in inputs:
            if isinstance(operand, np.ndarray | np.floating):
                operand = np.asarray(self.from_array(operand))
            operands.append(operand)
        return self.from_array(getattr(ufunc, method)(*operands, **kwargs))

    def __array_function__(self, *args: Any) -> Any:
        return self.from_array(super().__array_function__(*args))


class BFloat16(Float32):
    @staticmethod
    def round_values(values: np.ndarray) -> np.ndarray:
        return _round_mantissa(values, dropped_bits=16)


class Float16(Float32):
    """float16's mantissa with float32's exponent range, so that overflow and underflow never increase a tolerance."""

    @staticmethod
    def round_values(values: np.ndarray) -> np.ndarray:
        return _round_mantissa(values, dropped_bits=13)


def _round_mantissa(values: np.ndarray, dropped_bits: int) -> np.ndarray:
    """Round float32 `values` to the nearest, with ties to even, so that their lowest `dropped_bits` bits are zero."""
    bits = values.view(np.uint32)
    lowest_kept_bit = (bits >> dropped_bits) & 1
    rounding_bias = 2 ** (dropped_bits - 1) - 1 + lowest_kept_bit
    rounded_bits = (bits + rounding_bias) >> dropped_bits << dropped_bits
    return np.asarray(rounded_bits).view(np.float32)


class Int8Weight(Float32):
    """A linear layer's weight, whose matmul quantizes each row of the inputs and of the weight to int8."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, out: Any = None, **kwargs: Any) -> Any:
        left = np.asarray(inputs[0], dtype=np.float32)
        right = np.asarray(inputs[1], dtype=np.float32)
        return Float32.from_array(_fake_quantize_rows(left) @ _fake_quantize_rows(right.T).T)


def _fake_quantize_rows(values: np.ndarray) -> np.ndarray:
    """Quantize each row of `values` symmetrically to the integers from -127 to 127, and dequantize it."""
    scales = np.maximum(np.abs(values).max(axis=-1, keepdims=True), 1e-30) / 127
    return np.round(values / scales) * scales


EMULATED_TYPES = {"float32": Float32, "bfloat16": BFloat16, "float16": Float16}


def quantize_arrays(arrays: Mapping[str, np.ndarray], config: ModelConfig) -> dict[str, np.ndarray]:
    """Return `arrays` with the linear layers' matrices as `Int8Weight`, and the other weights as `Float32`."""
    quantized = downcast_arrays(arrays, "float32")
    quantized["output.weight"] = Int8Weight.from_array(arrays[SHARED_TABLE])  # replaced below if the output is untied
    for name, spec in get_weight_specs(config).items():
        if spec.role in ("hidden", "output"):
            quantized[name] = Int8Weight.from_array(arrays[name])
    return quantized


def downcast_arrays(arrays: Mapping[str, np.ndarray], precision: str) -> dict[str, np.ndarray]:
    """Convert the floating-point `arrays` to the type that emulates `precision`. For float64 they are unchanged."""
    if precision not in EMULATED_TYPES:
        return dict(arrays)
    return {name: EMULATED_TYPES[precision].from_array(array) for name, array in arrays.items()}
