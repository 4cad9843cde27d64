"""A user's implementation of one component: calling it, and comparing its outputs with the oracle's."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch

from parity_tests.checker.component.arguments import Arguments, ArgumentSampler, ArgumentSpec, is_float_array
from parity_tests.checker.component.buggy_variants import Function
from parity_tests.checker.component.catalog import COMPONENTS
from parity_tests.checker.tolerance import compute_rms_tolerance, get_position_tolerance, get_precision_name
from reference.errors import ParityError, require, validate_choices
from torch_impl.parity.compare import Comparison, compare_arrays, to_array
from torch_impl.parity.rounding import EMULATED_TYPES, downcast_arrays

ArrayLibrary = Literal["numpy", "torch"]

# All the sizes differ, so that no two known bugs give the same output, and a wrong axis raises an exception.
DISTINCT_SIZES = {"B": 3, "H": 2, "T": 4, "S": 5, "P": 3, "F": 7}
# Low-precision kernels usually require widths that are multiples of 16.
_DISTINCT_KERNEL_SIZES = {"B": 3, "H": 2, "T": 7, "S": 11, "P": 8, "F": 48}
_POSITIONAL_COMPONENTS = ("sinusoids", "embed", "rotate")
_POOLED_SAMPLE_COUNT = 32


class ComponentUnderTest:
    """`function`, as an implementation of the component `name` in `dtype`. If `arrays` is None, it is detected."""

    def __init__(
        self, name: str, function: Function, arrays: ArrayLibrary | None, dtype: torch.dtype = torch.float64
    ) -> None:
        self.name = name
        self.function = function
        self.component = COMPONENTS[name]
        self.dtype = dtype
        self.precision = get_precision_name(dtype)
        self.is_low_precision = dtype != torch.float64
        self.default_spec = ArgumentSpec(_DISTINCT_KERNEL_SIZES if self.is_low_precision else DISTINCT_SIZES)
        self.default_arguments = self.sample_arguments(self.default_spec)
        self._failing_distributions: set[tuple[Any, ...]] = set()  # sizes and scales that fail over many seeds
        if arrays is None:
            self._detect_array_library()
        else:
            validate_choices([arrays], ("numpy", "torch"), "value of arrays")
            require(arrays == "torch" or dtype != torch.bfloat16, 'NumPy has no bfloat16: pass arrays="torch"')
            self.arrays = arrays

    def sample_arguments(self, spec: ArgumentSpec) -> Arguments:
        return self.round_arguments(self.component.sample_arguments(ArgumentSampler(spec)))

    def round_arguments(self, arguments: Arguments) -> Arguments:
        """Return `arguments` with float64 values that `dtype` represents exactly."""
        rounded_arguments = dict(arguments)
        for name, value in arguments.items():
            if is_float_array(value):
                rounded_arguments[name] = to_array(torch.tensor(value).to(self.dtype))
        return rounded_arguments

    def convert_argument(self, value: Any) -> Any:
        """Return a copy of the array `value` in the function's library and dtype. Other values are unchanged."""
        if not isinstance(value, np.ndarray):
            return value
        tensor = torch.tensor(value, dtype=self.dtype if is_float_array(value) else None)
        return tensor if self.arrays == "torch" else tensor.numpy()

    def call_function(self, *arguments: Any) -> Any:
        result = self.function(*arguments)
        return result[0] if isinstance(result, tuple) else result  # attention often returns (output, weights)

    def compute_output(self, arguments: Arguments) -> np.ndarray:
        """Return the output in the oracle's format: no broadcasting axes, and an additive mask as 1 and 0."""
        output = self._compute_raw_output(arguments)
        if self.name in ("causal_mask", "sinusoids") and set(output.shape[:-2]) == {1}:
            output = output.reshape(output.shape[-2:])
        if self.name.endswith("_mask") and self._compute_raw_output(self.default_arguments).min() < 0:
            unmasked_output = np.where(output <= -1e4, 0.0, output)
            return np.where(output == 0, 1.0, unmasked_output)
        return output

    def catch_exception(self, arguments: Arguments) -> Exception | None:
        """Return the exception that the function raises for `arguments`, or None."""
        try:
            self.compute_output(arguments)
        except Exception as error:
            return error
        return None

    def describe_failure(self, spec: ArgumentSpec) -> str:
        """Return how the function differs from the oracle on the arguments of `spec`, or "" if it does not."""
        arguments = self.sample_arguments(spec)
        try:
            actual = self.compute_output(arguments)
        except Exception as error:
            return f"{self.name}({', '.join(arguments)}) raised {error!r} on {self.arrays} arrays."
        expected = to_array(self.component.oracle(*arguments.values()))
        tolerance = self.compute_tolerance(self.component.oracle, [arguments]) if self.is_low_precision else None
        try:
            comparison = compare_arrays(self.name, actual, expected, rms_tolerance=tolerance)
        except ParityError as error:  # the shapes differ
            return str(error)
        if comparison.passed or self._is_float32_table(actual, expected):
            return ""
        return self._confirm_low_precision_failure(spec, comparison) if self.is_low_precision else str(comparison)

    def compute_tolerance(self, oracle: Function, samples: Sequence[Arguments]) -> float:
        """Return the RMS tolerance for the outputs on all of `samples`, from the error of `oracle` in `dtype`."""
        expected_outputs = []
        baseline_outputs = []
        for arguments in samples:
            expected_outputs.append(oracle(*arguments.values()))
            baseline = oracle(*downcast_arrays(arguments, self.precision).values())
            baseline_outputs.append(EMULATED_TYPES[self.precision].from_array(baseline))
        expected = to_array(expected_outputs)
        length = expected.shape[-2] if self.name in _POSITIONAL_COMPONENTS else 0
        return compute_rms_tolerance(expected, to_array(baseline_outputs), self.dtype, length=length)

    def _confirm_low_precision_failure(self, spec: ArgumentSpec, comparison: Comparison) -> str:
        """Repeat a failed `comparison` over many seeds, because the RMS error of a few elements is a noisy estimate."""
        distribution = (*spec.sizes.items(), spec.scale)
        if distribution not in self._failing_distributions and self._passes_over_many_seeds(spec):
            return ""
        self._failing_distributions.add(distribution)
        rule = f"The tolerance is twice the oracle's own RMS error in {self.precision}, plus one rounding."
        return f"{comparison}\n{rule}"

    def _passes_over_many_seeds(self, spec: ArgumentSpec) -> bool:
        seeds = range(spec.seed, spec.seed + _POOLED_SAMPLE_COUNT)
        samples = [self.sample_arguments(spec._replace(seed=seed)) for seed in seeds]
        actual = [self.compute_output(arguments) for arguments in samples]
        expected = [self.component.oracle(*arguments.values()) for arguments in samples]
        tolerance = self.compute_tolerance(self.component.oracle, samples)
        return compare_arrays(self.name, actual, expected, rms_tolerance=tolerance).passed

    def _detect_array_library(self) -> None:
        """Set `arrays` to the first library whose arrays the function accepts."""
        libraries: list[ArrayLibrary] = ["torch", "numpy"] if self.is_low_precision else ["numpy", "torch"]
        self.arrays = libraries[0]
        first_error = self.catch_exception(self.default_arguments)
        if first_error is None or self.dtype == torch.bfloat16:
            return
        self.arrays = libraries[1]
        second_error = self.catch_exception(self.default_arguments)
        # If both raise, report the exception that is not caused by the wrong array type.
        array_type_errors = (AttributeError, TypeError)
        if isinstance(second_error, array_type_errors) and not isinstance(first_error, array_type_errors):
            self.arrays = libraries[0]

    def _compute_raw_output(self, arguments: Arguments) -> np.ndarray:
        return to_array(self.call_function(*map(self.convert_argument, arguments.values())))

    def _is_float32_table(self, actual: np.ndarray, expected: np.ndarray) -> bool:
        """Return whether the error is no more than that of a position table that was computed in float32."""
        if self.name not in _POSITIONAL_COMPONENTS:
            return False
        magnitude = np.abs(expected).max() if self.name == "rotate" else 1.0
        return bool(np.abs(actual - expected).max() <= get_position_tolerance(actual.shape[-2]) * magnitude)
