"""Finds the known bug that reproduces the outputs of a component that has failed."""

from collections.abc import Iterator

import numpy as np

from parity_tests.checker.component import oracles
from parity_tests.checker.component.arguments import Arguments
from parity_tests.checker.component.buggy_variants import Function, build_scaled_attention
from parity_tests.checker.component.under_test import ComponentUnderTest
from parity_tests.checker.known_bugs import NormVariant, describe_repeated_positions, iterate_norm_variants
from parity_tests.checker.tolerance import get_step_tolerance
from reference.config import NORM_EPSILON
from torch_impl.parity.compare import FLOAT64_TOLERANCE, compare_arrays, rms, to_array

_EXACT_TOLERANCE = 1e-9
_FLOAT32_TOLERANCE = 1e-5


def diagnose_component(under_test: ComponentUnderTest, arguments: Arguments) -> str:
    """Return a sentence that names the bug behind the failure on `arguments`, or "" if no known bug matches."""
    if under_test.catch_exception(arguments):
        return ""
    with np.errstate(all="ignore"):
        description = next(_iterate_matching_bugs(under_test, arguments), "")
    return f"It matches {under_test.name} {description}." if description else ""


def _iterate_matching_bugs(under_test: ComponentUnderTest, failing_arguments: Arguments) -> Iterator[str]:
    """Yield the descriptions of the bugs that reproduce the function's outputs, the closest match first."""
    component = under_test.component
    samples = [failing_arguments, under_test.default_arguments]
    outputs = [under_test.compute_output(arguments) for arguments in samples]
    if outputs[1].shape != np.shape(component.oracle(*under_test.default_arguments.values())):
        return

    def is_reproduced_by(variant: Function, tolerance: float) -> bool:
        pairs = zip(samples, outputs, strict=True)
        return all(_is_output_of(under_test, variant, arguments, output, tolerance) for arguments, output in pairs)

    if under_test.name.endswith("_norm"):
        yield from _iterate_norm_bugs(under_test)
    for description, variant in component.bugs.items():
        if is_reproduced_by(variant, _EXACT_TOLERANCE):
            yield description
    if not under_test.is_low_precision:
        if is_reproduced_by(component.oracle, _FLOAT32_TOLERANCE):
            yield "to float32's precision only: compute in float64, or pass dtype=torch.float32"
        for description, variant in component.bugs.items():
            if is_reproduced_by(variant, _FLOAT32_TOLERANCE):
                yield description
    if under_test.name.startswith("attention"):
        factor = _fit_attention_scale(under_test.default_arguments, outputs[1])
        if is_reproduced_by(build_scaled_attention(lambda *sizes: factor), _FLOAT32_TOLERANCE):
            yield f"with the scale {factor:.3g}/√d, not 1/√d"
    if under_test.name in ("sinusoids", "embed"):
        for arguments, output in zip(samples, outputs, strict=True):
            positions_TD = output
            if under_test.name == "embed":
                positions_TD = (output - oracles.embed(arguments["ids"], arguments["table"], has_positions=False))[0]
            if repetition := describe_repeated_positions(positions_TD):
                yield repetition


def _is_output_of(
    under_test: ComponentUnderTest, variant: Function, arguments: Arguments, output: np.ndarray, tolerance: float
) -> bool:
    """Return whether `variant` gives `output`: within `tolerance` in float64, and otherwise within its own error."""
    expected = to_array(variant(*arguments.values()))
    if output.shape != expected.shape:
        return False
    if not under_test.is_low_precision:
        return np.allclose(output, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    rms_tolerance = under_test.compute_tolerance(variant, [arguments])
    return compare_arrays(under_test.name, output, expected, rms_tolerance=rms_tolerance).passed


def _fit_attention_scale(arguments: Arguments, output: np.ndarray) -> float:
    """Return the factor on 1/√d for which attention is closest to `output`, by a grid search that narrows."""
    queries, *remaining_arguments = arguments.values()
    best_factor = 1.0
    search_ratio = 64.0
    for _ in range(12):
        factors = best_factor * np.geomspace(1 / search_ratio, search_ratio, 9)
        errors = [rms(oracles.attention(queries * factor, *remaining_arguments) - output) for factor in factors]
        best_factor = float(factors[np.argmin(errors)])
        search_ratio **= 0.25
    return best_factor


def _iterate_norm_bugs(under_test: ComponentUnderTest) -> Iterator[str]:
    """Yield the description of the norm variant that fits the function, unless it is the oracle's."""
    small_states = under_test.default_arguments["states"] * 0.01  # at this variance, a small ε changes the output
    arguments = under_test.round_arguments(under_test.default_arguments | {"states": small_states})
    output = under_test.compute_output(arguments)
    tolerance = get_step_tolerance(under_test.dtype) if under_test.is_low_precision else FLOAT64_TOLERANCE
    for candidate in iterate_norm_variants():
        variant = candidate.fit_epsilon(
            arguments["states"],
            output,
            gain=arguments["gain"],
            bias=arguments.get("bias", 0.0),
            mask_BT=np.ones(output.shape[:2], dtype=bool),
            tolerance=tolerance,
        )
        if variant:
            # ε is a tenth of the variance, so its estimate is ten times less precise than the output.
            epsilon_tolerance = max(1e-4, 10 * tolerance)
            if description := _describe_norm(variant, under_test.name == "layer_norm", epsilon_tolerance):
                yield description
            return


def _describe_norm(variant: NormVariant, should_be_centered: bool, epsilon_tolerance: float) -> str:
    descriptions = []
    if variant.is_centered != should_be_centered:
        descriptions.append("with the mean subtracted" if variant.is_centered else "with the mean left in")
    if variant.describe_bug():
        descriptions.append(variant.describe_bug())
    if not variant.epsilon:
        descriptions.append("without ε")
    elif not np.isclose(variant.epsilon, NORM_EPSILON, rtol=epsilon_tolerance, atol=0):
        descriptions.append(f"with ε = {variant.format_epsilon()}, not 1e-5")
    return ", and ".join(descriptions)
