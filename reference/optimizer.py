"""The learning-rate schedule, gradient clipping, AdamW and Muon, as formulas for one weight and one step.

They specify the PyTorch optimizer, and `update` in backward/training.py combines them to train the NumPy twin.
"""

import math

import numpy as np

from reference.primitives import Floats


def rate_factor(step: int, progress: float, warmup_steps: int, decay_fraction: float) -> float:
    """Return the learning-rate factor at `step`, counted from 1, when the fraction `progress` of the run is complete.

    It rises linearly over `warmup_steps`, stays at 1, and decays linearly to 0 over the last `decay_fraction` of the
    run. The paper decays it with the inverse square root of the step instead (§5.3).
    """
    warmup_factor = step / warmup_steps if warmup_steps else 1.0
    decay_factor = (1.0 - progress) / decay_fraction if decay_fraction else 1.0
    return min(warmup_factor, 1.0, decay_factor)


def clip(gradients: dict[str, Floats], max_norm: float) -> dict[str, Floats]:
    """Scale `gradients` so that their global L2 norm is at most `max_norm`. A `max_norm` of 0 disables clipping."""
    sum_of_squares = sum(np.sum(gradient**2) for gradient in gradients.values())
    global_norm = math.sqrt(sum_of_squares)
    scale = max_norm / global_norm if 0 < max_norm < global_norm else 1.0
    return {name: gradient * scale for name, gradient in gradients.items()}


def adam_direction(gradients: list[Floats], beta1: float, beta2: float, epsilon: float) -> Floats:
    """Adam: m̂ / (√v̂ + ε), from one weight's `gradients` at every step, oldest first (§5.3; Kingma and Ba, 2015)."""
    first_moment = np.zeros_like(gradients[0])
    second_moment = np.zeros_like(gradients[0])
    for gradient in gradients:
        first_moment = beta1 * first_moment + (1.0 - beta1) * gradient
        second_moment = beta2 * second_moment + (1.0 - beta2) * gradient**2
    step = len(gradients)
    unbiased_first_moment = first_moment / (1.0 - beta1**step)
    unbiased_second_moment = second_moment / (1.0 - beta2**step)
    return unbiased_first_moment / (np.sqrt(unbiased_second_moment) + epsilon)


def muon_direction(gradients: list[Floats], momentum: float) -> Floats:
    """Muon: a matrix's Nesterov momentum, orthogonalized so that its singular values are near 1 (Jordan et al., 2024).

    The final scale gives the result about the same RMS as Adam's direction, so that both can use one learning rate.
    """
    momentum_FD = np.zeros_like(gradients[0])
    for gradient_FD in gradients:
        momentum_FD = momentum * momentum_FD + (1.0 - momentum) * gradient_FD
    nesterov_FD = momentum * momentum_FD + (1.0 - momentum) * gradients[-1]
    frobenius_norm = np.sqrt(np.sum(nesterov_FD**2))
    matrix_FD = nesterov_FD / (frobenius_norm + 1e-7)
    for _ in range(5):  # Newton–Schulz iteration: each singular value s becomes 3.4445 s − 4.775 s³ + 2.0315 s⁵
        gram_FF = matrix_FD @ matrix_FD.T
        cubic_term_FD = gram_FF @ matrix_FD
        quintic_term_FD = gram_FF @ cubic_term_FD
        matrix_FD = 3.4445 * matrix_FD - 4.775 * cubic_term_FD + 2.0315 * quintic_term_FD
    return matrix_FD * 0.2 * math.sqrt(max(matrix_FD.shape))


def weight_update(weight: Floats, direction: Floats, learning_rate: float, weight_decay: float) -> Floats:
    """Return the change in `weight`, with decoupled weight decay on matrices only (Loshchilov and Hutter, 2019)."""
    decay = weight_decay if weight.ndim == 2 else 0.0
    return -learning_rate * (direction + decay * weight)
