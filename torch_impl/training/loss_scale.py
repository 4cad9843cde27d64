"""Dynamic loss scaling, which prevents small float16 gradients from underflowing (Micikevicius et al., 2018)."""

import torch
from torch import Tensor

# The loss is a sum over a few thousand tokens, so this corresponds to the customary 65,536 for a mean loss.
INITIAL_SCALE = 16.0
GROWTH_INTERVAL = 500


class LossScale:
    """Halves `scale` on overflow, and doubles it after `GROWTH_INTERVAL` finite steps, with no host synchronization."""

    def __init__(self, device: torch.device) -> None:
        self.scale = torch.full((), INITIAL_SCALE, dtype=torch.float32, device=device)
        self.finite_step_count = torch.zeros((), dtype=torch.int32, device=device)

    def check_overflow(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Zero `gradient` if any element is not finite, and update `scale`.

        Return the scale that `gradient` was computed with, and a flag that is 1.0 if it was finite and 0.0 otherwise.
        """
        previous_scale = self.scale.clone()
        is_finite = gradient.isfinite().all()
        gradient.masked_fill_(~is_finite, 0.0)
        self.finite_step_count.add_(1).mul_(is_finite)
        should_grow = self.finite_step_count == GROWTH_INTERVAL
        self.finite_step_count.mul_(~should_grow)
        self.scale.mul_(torch.where(is_finite, 1.0 + should_grow, 0.5))
        return previous_scale, is_finite.float()
