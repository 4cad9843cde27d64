"""Complex-step differentiation, which needs only the forward pass: the oracle for analytic and autograd gradients."""

from collections.abc import Callable
from typing import Any

import numpy as np

from reference.backward.tape import Arrays
from reference.primitives import Floats

STEP_SIZE = 1e-30


def compute_directional_derivative(function: Callable[[Arrays], Any], weights: Arrays, directions: Arrays) -> Floats:
    """Return the derivative of `function` at `weights` along `directions`, from f(w + ih·d) = f(w) + ih·f′(w)·d + …

    Unlike a finite difference, this has no subtraction and so no cancellation error. The step h can be too small to
    cross ReLU's kink at 0, and the result is as accurate as `function` itself.
    """
    imaginary_step = np.complex128(1j * STEP_SIZE)
    perturbed = {name: weights[name] + imaginary_step * direction for name, direction in directions.items()}
    return function(weights | perturbed).imag / STEP_SIZE
