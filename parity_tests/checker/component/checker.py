"""`check`: a property-based test of any implementation of a component against the oracle."""

import numpy as np
import torch
from hypothesis import HealthCheck, Phase, find, settings
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample

from parity_tests.checker.component.arguments import ArgumentSpec
from parity_tests.checker.component.buggy_variants import Function
from parity_tests.checker.component.catalog import COMPONENTS
from parity_tests.checker.component.diagnosis import diagnose_component
from parity_tests.checker.component.gradients import describe_gradient_failure
from parity_tests.checker.component.harness import check_module_in_harness, is_harness_required
from parity_tests.checker.component.under_test import DISTINCT_SIZES, ArrayLibrary, ComponentUnderTest
from reference.errors import ParityError, require, validate_choices

_LONG_LENGTHS = (20, 70, 300)
_FLOAT64_SPECS = st.builds(
    ArgumentSpec,
    st.fixed_dictionaries({axis: st.integers(1, 5) for axis in DISTINCT_SIZES}),
    st.integers(0, 1000),
    st.sampled_from([1.0, 1.0, 1e-3, 1e3]),
)
_KERNEL_SIZES = {
    "B": st.integers(1, 3),
    "H": st.sampled_from([1, 2, 4]),
    "T": st.integers(1, 5) | st.sampled_from([16, 33]),
    "S": st.integers(1, 5) | st.sampled_from([16, 33]),
    "P": st.sampled_from([8, 16]),
    "F": st.sampled_from([16, 48]),
}
# At a scale of 6, attention scores overflow an exp that lacks the subtraction of the maximum.
_LOW_PRECISION_SPECS = st.builds(
    ArgumentSpec, st.fixed_dictionaries(_KERNEL_SIZES), st.integers(0, 1000), st.sampled_from([1.0, 1.0, 1e-2, 6.0])
)


def check(
    name: str,
    function: Function,
    arrays: ArrayLibrary | None = None,
    examples: int = 200,
    dtype: torch.dtype = torch.float64,
) -> None:
    """Raise `ParityError`, with the smallest failing input, unless `function` matches the oracle's component `name`.

    `function` gets arrays of `dtype`: NumPy arrays or tensors, whichever it accepts, unless `arrays` selects one. With
    tensors, its gradients are checked too. Below float64, its error may be twice that of the oracle when rounded to
    `dtype`. A module that has weights is checked as part of a small model, by `check_model`.
    """
    __tracebackhide__ = True
    validate_choices([name], COMPONENTS, "component")
    require(examples >= 1, f"examples must be at least 1, not {examples!r}")
    if isinstance(function, torch.nn.Module) and is_harness_required(name, function):
        check_module_in_harness(name, function, dtype)
        return
    with np.errstate(all="ignore"):
        under_test = ComponentUnderTest(name, function, arrays, dtype)
        failure = (
            _describe_exception(under_test)
            or _describe_smallest_failure(under_test, examples)
            or _describe_long_input_failure(under_test)
            or describe_gradient_failure(under_test)
        )
    if failure:
        raise ParityError(failure)


def _describe_exception(under_test: ComponentUnderTest) -> str:
    """Report an exception on the default arguments. On tiny inputs, whose axes are equal, a shape bug may not raise."""
    if not under_test.catch_exception(under_test.default_arguments):
        return ""
    shapes = [f"{name} {np.shape(value) or value}" for name, value in under_test.default_arguments.items()]
    return f"{under_test.describe_failure(under_test.default_spec)}\nIt was given {', '.join(shapes)}."


def _describe_smallest_failure(under_test: ComponentUnderTest, example_count: int) -> str:
    # A function that compiles for each new shape, as JAX and Triton do, is slow at unpredictable times.
    search_settings = settings(
        max_examples=example_count,
        derandomize=True,
        database=None,
        phases=(Phase.generate, Phase.shrink),
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    specs = _LOW_PRECISION_SPECS if under_test.is_low_precision else _FLOAT64_SPECS
    try:
        spec = find(specs, lambda spec: bool(under_test.describe_failure(spec)), settings=search_settings)
    except NoSuchExample:
        return ""
    arguments = under_test.sample_arguments(spec)
    lines = [under_test.describe_failure(spec), diagnose_component(under_test, arguments)]
    lines.append("The smallest failing input:")
    lines.extend(f"{name} = {value!r}" for name, value in arguments.items())
    lines.append(f"The oracle gives {under_test.component.oracle(*arguments.values())!r}")
    return "\n".join(filter(None, lines))


def _describe_long_input_failure(under_test: ComponentUnderTest) -> str:
    """Report a wrong output for a long input. An exception is accepted, because a function may limit the length."""
    for length in _LONG_LENGTHS:
        spec = ArgumentSpec(under_test.default_spec.sizes | {"B": 1, "T": length, "S": length + 1})
        arguments = under_test.sample_arguments(spec)
        if under_test.catch_exception(arguments):
            break
        if failure := under_test.describe_failure(spec):
            lines = [failure, f"Short inputs agree, but {length} tokens do not."]
            lines.append(diagnose_component(under_test, arguments))
            return "\n".join(filter(None, lines))
    return ""
