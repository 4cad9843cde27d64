"""Compares a component's autograd gradients with the oracle's complex-step derivatives, along random directions."""

import numpy as np
import torch

from parity_tests.checker.component.arguments import Arguments, is_float_array
from parity_tests.checker.component.under_test import ComponentUnderTest
from torch_impl.parity.compare import FORWARD_FACTOR, GRADIENT_FACTOR, rms, to_array

_COMPLEX_STEP = 1e-30
_DIRECTION_COUNT = 8
# Rounding can move a ReLU's input across 0, which changes a correct gradient by several percent. That depends on the
# sample, and a bug does not, so a low-precision gradient fails only if it is wrong on this many samples.
_LOW_PRECISION_SAMPLE_COUNT = 3


def describe_gradient_failure(under_test: ComponentUnderTest) -> str:
    """Return the message for the first wrong gradient, or "" if all are right or the function has none to check."""
    if under_test.arrays != "torch" or not any(map(is_float_array, under_test.default_arguments.values())):
        return ""
    sample_count = _LOW_PRECISION_SAMPLE_COUNT if under_test.is_low_precision else 1
    failures = [_compare_gradients(under_test, seed) for seed in range(sample_count)]
    return failures[0] if all(failures) else ""


def _compare_gradients(under_test: ComponentUnderTest, seed: int) -> str:
    rng = np.random.default_rng(seed)
    arguments = under_test.sample_arguments(under_test.default_spec._replace(seed=seed))
    float_names = [name for name, value in arguments.items() if is_float_array(value)]
    for name in float_names:  # values with two decimals could give exactly 0, where ReLU has no derivative
        arguments[name] = arguments[name] + 1e-3 * rng.random(arguments[name].shape)
    arguments = under_test.round_arguments(arguments)
    tensors = {name: under_test.convert_argument(value) for name, value in arguments.items()}
    for name in float_names:
        tensors[name].requires_grad_()

    output = torch.empty(0)
    try:
        with torch.enable_grad():
            output = torch.as_tensor(under_test.call_function(*tensors.values()))
            cotangent = torch.tensor(rng.standard_normal(output.shape)).to(output)
            if output.requires_grad:
                output.backward(cotangent)
    except RuntimeError as error:
        if output.requires_grad or not under_test.is_low_precision:
            return f"{under_test.name} gives the right values, but its backward pass raised {error!r}."
    if under_test.is_low_precision and not output.requires_grad:
        return ""  # an inference-only kernel

    tolerance = _compute_relative_tolerance(under_test, arguments)
    for name in float_names:
        directions = rng.standard_normal((_DIRECTION_COUNT, *arguments[name].shape))
        gradient = 0.0 if tensors[name].grad is None else to_array(tensors[name].grad)
        actual = np.array([np.sum(gradient * direction) for direction in directions])
        derivatives = [_differentiate_oracle(under_test, arguments, name, direction) for direction in directions]
        expected = np.array([np.sum(derivative * to_array(cotangent)) for derivative in derivatives])
        if not rms(actual - expected) <= tolerance * rms(expected):
            return (
                f"{under_test.name} gives the right values, but the wrong gradient for {name}: along one direction it "
                f"is {actual[0]:.6g}, and the oracle's is {expected[0]:.6g}. Look for detach(), .data or no_grad()."
            )
    return ""


def _differentiate_oracle(
    under_test: ComponentUnderTest, arguments: Arguments, name: str, direction: np.ndarray
) -> np.ndarray:
    """Return the derivative of the oracle's output along `direction` in the argument `name`."""
    perturbed_arguments = arguments | {name: arguments[name] + 1j * _COMPLEX_STEP * direction}
    return np.imag(under_test.component.oracle(*perturbed_arguments.values())) / _COMPLEX_STEP


def _compute_relative_tolerance(under_test: ComponentUnderTest, arguments: Arguments) -> float:
    if not under_test.is_low_precision:
        return 1e-5 if under_test.name == "rotate" else 1e-8  # RoPE's table may be float32
    oracle = under_test.component.oracle
    forward_tolerance = under_test.compute_tolerance(oracle, [arguments]) / rms(oracle(*arguments.values()))
    return forward_tolerance * GRADIENT_FACTOR / FORWARD_FACTOR
