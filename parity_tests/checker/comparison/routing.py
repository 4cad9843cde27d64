"""Makes two mixture-of-experts models break near ties in the same way, so that their outputs are comparable."""

from typing import Any

import torch
from torch import Tensor

from parity_tests.checker.comparison.baseline import Baseline
from parity_tests.checker.recorder import Node, UpcastMode

_TIE_FACTOR = 4  # two scores are tied if they differ by at most this multiple of their RMS tolerance


def find_top_k_indices(baseline: Baseline) -> list[Node]:
    """Return the indices that each `topk` in the expected model selected, in execution order."""
    return [node for node in baseline.nodes if node.op == "topk" and node.output_index == 1]


class TieBreakingMode(UpcastMode):
    """Each `topk` returns the expected model's indices for the rows in which their scores tie with its own choice.

    Otherwise a rounding error could send a token to another expert, which changes its output by far more than rounding.
    """

    def __init__(self, baseline: Baseline) -> None:
        super().__init__(upcast=False)
        self._expected_choices = [
            (node.tensor, baseline.get_tolerance(node.inputs[0])) for node in find_top_k_indices(baseline)
        ]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func is not torch.ops.aten.topk.default or not self._expected_choices:
            return result
        expected_indices, tolerance = self._expected_choices.pop(0)
        scores: Tensor = args[0]
        top_scores, indices = result
        is_comparable = indices.shape[:-1] == scores.shape[:-1] and indices.numel() == expected_indices.numel()
        if not is_comparable or expected_indices.max() >= scores.shape[-1]:
            return result
        expected_indices = expected_indices.reshape(indices.shape).to(indices.device)
        margins = top_scores.amin(dim=-1, keepdim=True) - scores.gather(-1, expected_indices).amin(dim=-1, keepdim=True)
        indices = torch.where(margins <= _TIE_FACTOR * tolerance, expected_indices, indices)
        return scores.gather(-1, indices), indices
