"""Reads the labels and the form of the loss from the gradient at the logits.

For cross-entropy, the gradient of a position's logits is c · (softmax(logits) − q), where c > 0 is its weight and q is
its smoothed one-hot label. So the most negative element is the label, and a position that is ignored has c = 0.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from parity_tests.checker import known_bugs
from parity_tests.checker.dataflow import SOFTMAX_OPS, find_float_descendants, get_view_source
from parity_tests.checker.findings import Finding
from parity_tests.checker.recorder import Node
from parity_tests.checker.source_location import SourceLocation
from reference.primitives import Bools, Floats, Ints, softmax
from torch_impl.parity.compare import to_array

NO_LABEL = -1
_NORMALIZATION_OPS = ("log_softmax", "logsumexp", *SOFTMAX_OPS)
_LOSS_OPS = ("nll_loss_forward", "nll_loss2d_forward", "gather")
_MIN_LABEL_FRACTION = 0.25  # of a row's total gradient magnitude. It is 0.5 for cross-entropy without smoothing
_MIN_CORRELATION = 0.9


class LogitGradient(NamedTuple):
    """The logits of one output projection and their gradient, with one row for each of N positions."""

    projection: Node
    logits_NV: Floats
    gradient_NV: Floats

    @classmethod
    def from_projection(cls, projection: Node, gradient: Tensor) -> "LogitGradient":
        vocabulary_size = gradient.shape[-1]
        logits_NV = _find_biased_logits(projection).value.reshape(-1, vocabulary_size)
        return cls(projection, logits_NV, to_array(gradient).reshape(-1, vocabulary_size))

    def find_labels(self, sign: int = 1) -> Ints:
        """Return each row's label, or `NO_LABEL` if no element dominates. A `sign` of −1 assumes a negated loss."""
        gradient_NV = sign * self.gradient_NV
        has_label_N = -gradient_NV.min(axis=1) > _MIN_LABEL_FRACTION * np.abs(gradient_NV).sum(axis=1)
        return np.where(has_label_N, gradient_NV.argmin(axis=1), NO_LABEL)


class LossForm(NamedTuple):
    bug: str = ""  # the description of a known bug
    is_cross_entropy: bool = False


def classify_loss(gradients: list[LogitGradient]) -> LossForm:
    labels_N = np.concatenate([gradient.find_labels() for gradient in gradients])
    negated_labels_N = np.concatenate([gradient.find_labels(sign=-1) for gradient in gradients])
    if np.count_nonzero(negated_labels_N != NO_LABEL) > 2 * np.count_nonzero(labels_N != NO_LABEL):
        return LossForm(bug=known_bugs.NEGATED_LOSS)
    has_label_N = labels_N != NO_LABEL
    if not has_label_N.any():
        return LossForm()
    gradient_NV = np.concatenate([gradient.gradient_NV for gradient in gradients])[has_label_N]
    probabilities_NV = softmax(np.concatenate([gradient.logits_NV for gradient in gradients])[has_label_N])
    is_label_NV = np.arange(gradient_NV.shape[1]) == labels_N[has_label_N, None]

    # Through a softmax that no logarithm follows, a row's gradient is also proportional to its label's probability.
    log_magnitudes_N = np.log(-gradient_NV[is_label_NV])
    if _correlate(log_magnitudes_N, np.log(probabilities_NV[is_label_NV])) > _MIN_CORRELATION:
        return LossForm(bug=known_bugs.SOFTMAX_BEFORE_LOSS)
    if _is_softmax_gradient(gradient_NV, probabilities_NV, is_label_NV):
        return LossForm(is_cross_entropy=True)
    may_underflow = gradients[0].projection.tensor.dtype == torch.float16
    if np.mean(gradient_NV == 0) > 0.5 and not may_underflow:
        return LossForm(bug=known_bugs.LOSS_WITHOUT_LOG_SOFTMAX)
    return LossForm()


def _is_softmax_gradient(gradient_NV: Floats, probabilities_NV: Floats, is_label_NV: Bools) -> bool:
    """Return whether a typical row sums to 0 and, apart from its label, increases with the softmax of its logits."""
    is_in_loss_V = (gradient_NV != 0).any(axis=0)  # false for tokens that only pad the vocabulary
    correlations = []
    for gradient_V, probabilities_V, is_label_V in zip(gradient_NV, probabilities_NV, is_label_NV, strict=True):
        is_used_V = is_in_loss_V & ~is_label_V
        correlations.append(_correlate(gradient_V[is_used_V], probabilities_V[is_used_V]))
    relative_sums_N = np.abs(gradient_NV.sum(axis=1)) / np.abs(gradient_NV).sum(axis=1)
    return bool(np.median(correlations) > _MIN_CORRELATION and np.median(relative_sums_N) < 0.1)


def _correlate(first: Floats, second: Floats) -> float:
    """Return the correlation coefficient, or 0 if either array is constant."""
    return float(np.nan_to_num(np.corrcoef(first, second)[0, 1]))


def _find_biased_logits(projection: Node) -> Node:
    """Return `projection` or, if a bias is added to it by a separate operator, that sum."""
    node = projection
    while len(node.users) == 1 and node.users[0].tensor.numel() == node.tensor.numel():
        user = node.users[0]
        adds_bias = user.op == "add" and get_view_source(user.inputs[-1]).op == "stored"
        if not adds_bias and user.op not in ("view", "unsafe_view", "to_copy"):
            break
        node = user
    return node


def find_loss_nodes(nodes: list[Node], projection: Node) -> list[Node]:
    """Return the nodes that are computed from the output `projection`, in execution order."""
    descendants = find_float_descendants(nodes, lambda node: node is projection)
    return [node for node in nodes if node in descendants]


def locate_loss(loss_nodes: list[Node], bug: str = "") -> SourceLocation:
    """Return the line that reads the labels or, for the `bug` of a softmax before the loss, the softmax's line."""
    ops_by_priority = [_LOSS_OPS, _NORMALIZATION_OPS]
    if bug == known_bugs.SOFTMAX_BEFORE_LOSS:
        ops_by_priority.insert(0, SOFTMAX_OPS)
    candidates = [node for ops in ops_by_priority for node in loss_nodes if node.op in ops]
    return (candidates or loss_nodes[-1:])[0].location


def is_untrained(model: nn.Module) -> bool:
    """Return whether the norm gains of `model` still have their constant initial values, which training changes."""
    vectors = [parameter.detach() for parameter in model.parameters() if parameter.ndim == 1 and len(parameter) > 1]
    gains = [vector for vector in vectors if vector.float().mean() > 0.5]
    if gains:
        return all(gain.min() == gain.max() for gain in gains)
    return any(not vector.any() for vector in vectors)  # a gain that is stored as an offset from 1, as in Gemma


def check_first_loss(loss_nodes: list[Node]) -> Finding | None:
    """Return a finding if the cross-entropy of the logits, for uniformly random labels, is far above ln V."""
    logits = loss_nodes[0].tensor
    axis: int | list[int] = -1
    for node in loss_nodes:  # the softmax's input includes any scale or soft cap that follows the projection
        if node.op in _NORMALIZATION_OPS:
            logits = node.inputs[0].tensor
            axis = node.args[1]
            break
    logits = logits.detach().double()
    token_losses = logits.logsumexp(axis, keepdim=True) - logits
    loss = float(token_losses[logits > -1e4].mean())  # banned tokens are left out
    uniform_loss = math.log(loss_nodes[0].tensor.shape[-1])
    if not loss > max(2 * uniform_loss, uniform_loss + 3):
        return None
    message = (
        f"The first loss is about {loss:.1f}, far above ln V = {uniform_loss:.1f}, the loss of a uniform prediction. "
        "The initial logits are too large: initialize the output weights with a standard deviation near 1/√d. An "
        "output that is tied to nn.Embedding inherits its standard deviation of 1."
    )
    return Finding(message, loss_nodes[0].location)
