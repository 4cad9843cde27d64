"""Random arguments for a component. An array's shape is given as a string of axis letters, such as "BHTK"."""

import math
from typing import Any, NamedTuple

import numpy as np

from reference.config import PAD
from reference.primitives import Bools, Floats, Ints

Arguments = dict[str, Any]  # by parameter name, in positional order


class ArgumentSpec(NamedTuple):
    """Determines one set of arguments. The sizes of the axes K, D and V follow from those in `sizes`."""

    sizes: dict[str, int]  # of the axes B, H, T, S, P and F
    seed: int = 0
    scale: float = 1.0  # the standard deviation of the activations


class ArgumentSampler:
    """Samples arrays for `spec`. Values are rounded to two decimals, so that a failing input is readable."""

    def __init__(self, spec: ArgumentSpec) -> None:
        head_width = 2 * spec.sizes["P"]
        self.sizes = spec.sizes | {"K": head_width, "D": head_width * spec.sizes["H"], "V": spec.sizes["F"] + 4, "1": 1}
        self.scale = spec.scale
        self.rng = np.random.default_rng(spec.seed)

    def get_shape(self, axes: str) -> list[int]:
        return [self.sizes[axis] for axis in axes]

    def sample_activations(self, axes: str) -> Floats:
        return self.rng.standard_normal(self.get_shape(axes)).round(2) * self.scale

    def sample_weights(self, axes: str) -> Floats:
        """Return weights with a standard deviation of 1/√fan_in."""
        shape = self.get_shape(axes)
        return (self.rng.standard_normal(shape) / math.sqrt(shape[-1])).round(2)

    def sample_mask(self, axes: str, allow_empty_rows: bool = False) -> Bools:
        """Return a random mask. Unless `allow_empty_rows` is true, every row has at least one True."""
        mask = self.rng.random(self.get_shape(axes)) < 0.5
        if allow_empty_rows:
            return mask
        return mask | ~mask.any(axis=-1, keepdims=True)

    def sample_ids(self, axes: str) -> Ints:
        """Return token ids, padded on the right. Every row has at least one non-padding token."""
        row_count, length = self.get_shape(axes)
        lengths_B1 = self.rng.integers(1, length + 1, (row_count, 1))
        ids_BT = self.rng.integers(1, self.sizes["V"], (row_count, length))
        return np.where(np.arange(length) < lengths_B1, ids_BT, PAD)


def is_float_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"
