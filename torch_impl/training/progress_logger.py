"""The training progress bar, which also accumulates the training loss and the throughput."""

import math
import sys
import time

from reference.errors import require
from torch_impl.corpus.progress_bar import ProgressBar
from torch_impl.training.checkpoint import Progress
from torch_impl.training.step import TrainStep

READ_INTERVAL_SECONDS = 1.0
LOG_FILE_REDRAW_SECONDS = 30  # when stderr is not a terminal, every redraw stays in the output


def format_divergence_error(step_number: int) -> str:
    return (
        f"training diverged: the loss or a weight is not finite at step {step_number:,}. The last checkpoint is kept. "
        "Train into a new --out with a lower --set learning_rate=... or, after float16, with --set precision=float32"
    )


class ProgressLogger(ProgressBar):
    """Reads the loss about once per second. That is the only time that a step waits for the device's queue to empty."""

    def __init__(self, step: TrainStep, progress: Progress, fraction_done: float, *, is_enabled: bool) -> None:
        super().__init__(
            total=1.0,
            initial=fraction_done,
            bar_format="{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}",
            smoothing=0,
            miniters=0,
            mininterval=0 if sys.stderr.isatty() else LOG_FILE_REDRAW_SECONDS,
            disable=not is_enabled,
        )
        self.step = step
        self.progress = progress
        self.reset_timer()

    def reset_timer(self) -> None:
        self.last_read_time = time.monotonic()

    def log_loss(self, fraction_done: float, *, force: bool) -> None:
        """Add the loss since the last read to `progress.since_evaluation`, and redraw the bar.

        Unless `force` is true, do nothing until `READ_INTERVAL_SECONDS` have elapsed since the last read.
        """
        if not force and time.monotonic() < self.last_read_time + READ_INTERVAL_SECONDS:
            return
        loss_sum, token_count = self.step.loss_and_tokens.tolist()
        require(math.isfinite(loss_sum), format_divergence_error(self.progress.step))
        self.step.loss_and_tokens.zero_()
        elapsed_seconds = time.monotonic() - self.last_read_time
        self.reset_timer()

        total_loss, total_tokens, total_seconds = self.progress.since_evaluation
        total_loss += loss_sum
        total_tokens += token_count
        total_seconds += elapsed_seconds
        self.progress.since_evaluation = [total_loss, total_tokens, total_seconds]

        mean_loss = loss_sum / token_count
        tokens_per_second = total_tokens / total_seconds
        postfix = f"step {self.progress.step:,}, loss {mean_loss:.3f}, {tokens_per_second:,.0f} tokens/s"
        self.set_postfix_str(postfix, refresh=False)
        self.n = fraction_done
        self.update(0)

    def pop_metrics(self) -> dict[str, float]:
        """Return the mean loss and the throughput since the last evaluation, and reset their totals."""
        total_loss, total_tokens, total_seconds = self.progress.since_evaluation
        self.progress.since_evaluation = [0.0, 0.0, 0.0]
        return {"loss": total_loss / total_tokens, "tokens_per_second": total_tokens / total_seconds}
