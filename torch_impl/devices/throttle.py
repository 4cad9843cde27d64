"""A limit on the number of training steps that the host queues on the GPU."""

from collections import deque

import torch

MAX_QUEUED_STEPS = 2  # enough to overlap the host's work for one step with GPU execution


class StepThrottle:
    """Without a limit, the host can queue minutes of work on a slow GPU, which delays `--minutes` and Ctrl-C."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._pending_events: deque[torch.cuda.Event] = deque()

    def end_step(self) -> None:
        """Record the end of a step, and block until at most `MAX_QUEUED_STEPS` steps are unfinished."""
        if self.device.type != "cuda":
            return
        event = torch.cuda.Event()
        event.record()
        self._pending_events.append(event)
        if len(self._pending_events) > MAX_QUEUED_STEPS:
            self._pending_events.popleft().synchronize()
