"""Tolerances for comparing a tensor with the oracle's, and the error message for a mismatch."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from reference.errors import ParityError
from torch_impl.devices.selection import PRECISIONS

FLOAT64_TOLERANCE = 1e-10  # relative to the largest magnitude in the expected tensor, or to 1 if that is larger
# In low precision, the tolerance is this multiple of a baseline implementation's error, as in FlashAttention's tests.
FORWARD_FACTOR = 2
GRADIENT_FACTOR = 5


class Comparison(NamedTuple):
    name: str
    error_ratio: float  # the error divided by the tolerance; the comparison passes if this is at most 1
    max_error_index: tuple[int, ...]
    actual: float  # the value under test at `max_error_index`
    expected: float  # the oracle's value at `max_error_index`
    replay_command: str = ""

    @property
    def passed(self) -> bool:
        return self.error_ratio <= 1  # false for NaN

    def __str__(self) -> str:
        message = (
            f"{self.name} differs: at index {list(self.max_error_index)}, got {self.actual:.12g}, "
            f"expected {self.expected:.12g} (the oracle). The error is {self.error_ratio:.3g} times the tolerance."
        )
        if self.replay_command:
            message += f"\nStep through it with:\n  {self.replay_command}"
        return message


def to_array(value: Any) -> np.ndarray:
    """Convert a tensor on any device, or an array-like value, to a float64 NumPy array."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().double()
    return np.asarray(value, dtype=np.float64)


def rms(values: np.ndarray) -> float:
    return math.sqrt(np.mean(np.square(values)))


def compare_arrays(name: str, actual: Any, expected: Any, rms_tolerance: float | None = None) -> Comparison:
    """Compare the RMS error with `rms_tolerance` or, if that is None, every element's with `FLOAT64_TOLERANCE`.

    Equal infinities match, and a NaN counts as an infinite error. Raises `ParityError` if the shapes differ.
    """
    actual = to_array(actual)
    expected = to_array(expected)
    if actual.shape != expected.shape:
        raise ParityError(f"{name} differs: its shape is {actual.shape}, and the oracle's is {expected.shape}")
    with np.errstate(invalid="ignore"):
        errors = np.where(actual == expected, 0.0, np.abs(actual - expected))
        errors = np.nan_to_num(errors, nan=np.inf, posinf=np.inf)
    if rms_tolerance is None:
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1.0)
        error_ratio = errors.max() / (FLOAT64_TOLERANCE * scale)
    else:
        error_ratio = rms(errors) / max(rms_tolerance, np.finfo(float).tiny)
    index = tuple(int(coordinate) for coordinate in np.unravel_index(errors.argmax(), errors.shape))
    return Comparison(name, float(error_ratio), index, actual=float(actual[index]), expected=float(expected[index]))


def compute_low_precision_tolerance(expected: Any, baseline: Any, precision: str) -> float:
    """Return `FORWARD_FACTOR` times the RMS error of `baseline`, plus one rounding of the result.

    `expected` is the oracle's result in float64, and `baseline` is its result when computed in `precision`.
    """
    expected = to_array(expected)
    unit_roundoff = torch.finfo(PRECISIONS.get(precision, torch.float32)).eps / 2
    baseline_error = rms(to_array(baseline) - expected)
    return FORWARD_FACTOR * baseline_error + unit_roundoff * rms(expected)


def compare_low_precision(name: str, actual: Any, expected: Any, baseline: Any, precision: str) -> Comparison:
    """Compare the RMS error with `compute_low_precision_tolerance` or, in float64, as `compare_arrays` does."""
    if precision == "float64":
        return compare_arrays(name, actual, expected)
    tolerance = compute_low_precision_tolerance(expected, baseline, precision)
    return compare_arrays(name, actual, expected, rms_tolerance=tolerance)


def assert_within_tolerance(comparisons: Iterable[Comparison]) -> Comparison:
    """Raise `ParityError` at the first comparison that fails. Otherwise return the one with the largest error ratio."""
    passed = []
    for comparison in comparisons:
        if not comparison.passed:
            raise ParityError(str(comparison))
        passed.append(comparison)
    return max(passed, key=lambda comparison: comparison.error_ratio)
