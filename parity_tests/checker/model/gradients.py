"""Checks that every parameter which affects the logits gets the right gradient."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from parity_tests.checker.calling import ModelError
from parity_tests.checker.findings import Finding
from parity_tests.checker.model.under_test import ModelUnderTest, Recording
from parity_tests.checker.recorder import Node


class GradientsUnavailable(Exception):
    """The gradients cannot be compared, for the reason in the message. That is not a bug in the model."""


class _Settings(NamedTuple):
    step_size: float
    tolerance: float  # relative to the norm of the terms of the directional derivative
    attempt_count: int  # a step may cross the kink of a ReLU, or change a router's choice


_SETTINGS = {torch.float64: _Settings(1e-8, 1e-5, 2), torch.float32: _Settings(3e-4, 2e-2, 6)}


def check_gradients(model: ModelUnderTest, recording: Recording) -> Finding | None:
    """Compare autograd with a central difference along a random direction, and bisect to the weight that is wrong."""
    if not model.supports_autograd:
        raise GradientsUnavailable("an operator has no backward pass")
    if recording.get_precision() not in _SETTINGS:
        raise GradientsUnavailable("16 bits are too few for finite differences")
    checker = _GradientChecker(model, recording)
    first_uses = {id(node.tensor): node for node in recording.nodes if node.op == "stored"}
    weights = {name: weight for name, weight in model.model.named_parameters() if weight.requires_grad}
    use_indices = {
        name: first_uses[id(weight)].index if id(weight) in first_uses else -1 for name, weight in weights.items()
    }
    names = sorted(weights, key=use_indices.__getitem__)
    if checker.has_correct_gradients([weights[name] for name in names]):
        return None
    while len(names) > 1:  # find the last weight that is wrong, which is the nearest to the cause
        middle = len(names) // 2
        is_later_half_right = checker.has_correct_gradients([weights[name] for name in names[middle:]])
        names = names[:middle] if is_later_half_right else names[middle:]
    message = f"An invariant is violated: {names[0]} changes the logits, but does not get the right gradient."
    node = first_uses.get(id(weights[names[0]]))
    if detached_node := _find_detached_node(recording, use_indices[names[0]]):
        if detached_node.is_opaque:
            raise GradientsUnavailable("an operator has no backward pass")
        message += " It matches a tensor cut from the graph, by detach(), .data or no_grad()."
        node = detached_node
    return Finding(message, node.location if node else None)


class _GradientChecker:
    """Runs one backward pass with a random cotangent, which fills the gradients of `model`."""

    def __init__(self, model: ModelUnderTest, recording: Recording) -> None:
        self.model = model
        self.settings = _SETTINGS[recording.get_precision()]
        self.batch = model.sampler.sample_batch(model.shape)
        self.padding_rows = []  # `padding_idx` rows get no gradient by design
        for node in recording.nodes:
            if node.op == "embedding" and node.scalars and node.scalars[0] >= 0:
                self.padding_rows.append((node.inputs[0].tensor, int(node.scalars[0])))
        logits = model.forward(self.batch)
        self.cotangent = torch.randn_like(logits)
        try:
            if logits.requires_grad:
                model.backward(logits, self.cotangent)
        except Exception as error:
            is_missing = isinstance(error, NotImplementedError) or "no autograd formula" in str(error)
            if is_missing or "is not implemented" in str(error):
                raise GradientsUnavailable("an operator has no backward pass") from error
            raise ModelError.from_exception(error, "In the backward pass", model.module_names) from error

    def has_correct_gradients(self, weights: list[Tensor]) -> bool:
        return any(self._matches_central_difference(weights) for _ in range(self.settings.attempt_count))

    def _matches_central_difference(self, weights: list[Tensor]) -> bool:
        # Each direction is the outer product of a column and a row, so that it takes no memory.
        directions = []
        for weight in weights:
            column = weight.new_empty(weight.shape[:1] + (1,) * (weight.ndim - 1)).normal_()
            for table, row_index in self.padding_rows:
                if table is weight:
                    column[row_index] = 0
            row = weight.new_empty(weight.shape[1:]).normal_(std=weight.shape[1:].numel() ** -0.5)
            directions.append((weight, column, row))

        def perturb_weights(distance: float) -> None:
            for weight, column, row in directions:
                weight.data.addcmul_(column, row, value=distance)

        step_size = self.settings.step_size
        perturb_weights(step_size)
        forward_logits = self.model.compute_logits(self.batch)
        perturb_weights(-2 * step_size)
        backward_logits = self.model.compute_logits(self.batch)
        perturb_weights(step_size)
        terms = (forward_logits - backward_logits) / (2 * step_size) * self.cotangent.double().numpy(force=True)
        derivative = 0.0
        for weight, column, row in directions:
            if weight.grad is not None:
                derivative += float((weight.grad.to_dense() * column * row).sum())
        scale = np.linalg.norm(terms) + np.linalg.norm(forward_logits)
        return bool(abs(terms.sum() - derivative) <= self.settings.tolerance * scale)


def _find_detached_node(recording: Recording, after: int) -> Node | None:
    """Return the first tensor on the way to the logits that needs no gradient, although one of its inputs does."""
    for node in recording.output.get_ancestors(after=after):
        is_constant = node.tensor.is_floating_point() and not node.tensor.requires_grad and not node.is_overwritten
        if is_constant and any(input_node.tensor.requires_grad for input_node in node.inputs):
            return node
    return None
