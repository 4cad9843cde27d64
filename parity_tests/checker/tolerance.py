"""The tolerance rule that all the checkers share.

A single step that is recomputed from its own inputs is compared with `is_close`. A whole computation in float32 or
less is held to the rule of the project's own kernels, through `compute_rms_tolerance`.
"""

import numpy as np
import torch

from reference.errors import require
from torch_impl.devices.selection import PRECISIONS
from torch_impl.parity.compare import compute_low_precision_tolerance, rms

# A float64 step may use a constant, such as √d, that the model computed in float32.
MIN_STEP_TOLERANCE = 1e-6
_PRECISION_NAMES = {dtype: name for name, dtype in PRECISIONS.items()}


def is_close(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    """Return whether the shapes are equal and no error exceeds `tolerance` times the largest expected magnitude."""
    if actual.shape != expected.shape:
        return False
    return bool(np.abs(actual - expected).max(initial=0.0) <= tolerance * np.abs(expected).max(initial=0.0))


def get_step_tolerance(dtype: torch.dtype) -> float:
    """Return the `is_close` tolerance for one step, such as a norm or a softmax, that is computed in `dtype`."""
    rounding_count = 4 if torch.finfo(dtype).bits <= 16 else 100  # 16-bit kernels accumulate in float32
    return max(MIN_STEP_TOLERANCE, rounding_count * torch.finfo(dtype).eps)


def get_position_tolerance(length: int) -> float:
    """Return the tolerance for a float32 position table of `length` rows. An angle's error grows with its position."""
    return 4 * float(np.finfo(np.float32).eps) * (length + 1)


def get_precision_name(dtype: torch.dtype) -> str:
    """Return the name of `dtype`, such as "bfloat16". Raise `InputError` if it has no tolerance rule."""
    require(dtype in _PRECISION_NAMES, f"dtype must be one of {', '.join(map(str, _PRECISION_NAMES))}, not {dtype!r}")
    return _PRECISION_NAMES[dtype]


def compute_rms_tolerance(expected: np.ndarray, baseline: np.ndarray, dtype: torch.dtype, length: int = 0) -> float:
    """Return the largest RMS error that is accepted from a computation in `dtype` over `length` positions.

    `expected` is the result in float64, and `baseline` is the result with every operation rounded to `dtype`.
    """
    # The baseline has no error from the order of a float32 sum, or from the formula of a float32 position table.
    accumulation_dtype = torch.promote_types(dtype, torch.float32)
    min_tolerance = max(get_step_tolerance(accumulation_dtype), get_position_tolerance(length)) * rms(expected)
    return max(min_tolerance, compute_low_precision_tolerance(expected, baseline, get_precision_name(dtype)))
