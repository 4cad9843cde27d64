"""The training loop."""

import signal
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from reference.errors import require
from torch_impl.training.checkpoint import Progress
from torch_impl.training.distributed import ProcessGroup
from torch_impl.training.packing import BatchPlan, BatchSampler
from torch_impl.training.progress_logger import ProgressLogger, format_divergence_error
from torch_impl.training.step import TrainStep

CHECKPOINT_SECONDS = 300.0  # the maximum interval between checkpoints
WEIGHT_BROADCAST_STEPS = 100


class TrainingCallback(Protocol):
    """The loop's hooks for evaluation and checkpointing. Only rank 0 calls them."""

    def evaluate(self, step: TrainStep, progress: Progress, metrics: dict[str, Any]) -> None:
        """Add the dev scores of the current weights to `metrics`, and append it to `progress.history`."""

    def save(self, step: TrainStep, progress: Progress) -> None:
        """Write a checkpoint, and the best model so far."""


def fit(
    step: TrainStep,
    sampler: BatchSampler,
    progress: Progress,
    *,
    callback: TrainingCallback,
    process_group: ProcessGroup,
) -> None:
    """Train from `progress` to the end of the run.

    On SIGINT (Ctrl-C) or SIGTERM, finish the step, save a checkpoint and raise `KeyboardInterrupt`.
    """
    trainer = Trainer(step, sampler, progress, callback=callback, process_group=process_group)
    trainer.warm_up()
    trainer.check_early_stopping()
    logger = ProgressLogger(step, progress, trainer.fraction_done, is_enabled=process_group.rank == 0)
    with defer_stop_signals() as received_signals, logger:
        trainer.start_timer()
        while not trainer.is_finished:
            trainer.train_next_batch()
            trainer.synchronize_weights()
            trainer.synchronize_clock(is_interrupted=bool(received_signals))
            logger.log_loss(trainer.fraction_done, force=trainer.is_checkpoint_due)
            if not trainer.is_checkpoint_due:
                continue

            trainer.validate_weights()
            if trainer.is_evaluation_due:
                trainer.evaluate(logger.pop_metrics())
            trainer.save_checkpoint()
            trainer.check_early_stopping()
            if trainer.is_interrupted:
                raise KeyboardInterrupt
            logger.reset_timer()  # excludes evaluation and checkpointing from the reported throughput


class Trainer:
    """The state of `fit`, and its steps. Every rank computes the same value for each `is_` attribute."""

    def __init__(
        self,
        step: TrainStep,
        sampler: BatchSampler,
        progress: Progress,
        *,
        callback: TrainingCallback,
        process_group: ProcessGroup,
    ) -> None:
        self.step = step
        self.recipe = step.recipe
        self.sampler = sampler
        self.bidirectional_sampler = sampler.with_both_directions() if self.recipe.both_ways else None
        self.progress = progress
        self.callback = callback
        self.process_group = process_group

        self.fraction_before_step = self.fraction_done
        self.start_time = 0.0
        self.last_checkpoint_seconds = progress.seconds
        self.is_bidirectional = False
        self.is_interrupted = False
        self.is_stopped_early = False

    @property
    def fraction_done(self) -> float:
        """The completed fraction of the run's minutes, steps or epochs."""
        if self.recipe.minutes:
            return min(1.0, self.progress.seconds / (60 * self.recipe.minutes))
        total_steps = self.recipe.steps or self.recipe.epochs * self.sampler.steps_per_epoch
        return min(1.0, self.progress.step / total_steps)

    @property
    def is_finished(self) -> bool:
        return self.fraction_done >= 1 or self.is_stopped_early

    @property
    def is_evaluation_due(self) -> bool:
        """Whether the last step crossed one of `recipe.evaluations` evenly spaced points of the run."""
        return self._count_evaluations(self.fraction_done) > self._count_evaluations(self.fraction_before_step)

    @property
    def is_checkpoint_due(self) -> bool:
        has_interval_elapsed = self.progress.seconds > self.last_checkpoint_seconds + CHECKPOINT_SECONDS
        return self.is_evaluation_due or self.is_interrupted or has_interval_elapsed

    def warm_up(self) -> None:
        samplers = [self.sampler]
        if self.bidirectional_sampler:
            samplers.append(self.bidirectional_sampler)
        warm_up_step(self.step, samplers, self.process_group)

    def start_timer(self) -> None:
        self.start_time = time.monotonic() - self.progress.seconds

    def train_next_batch(self) -> None:
        self.fraction_before_step = self.fraction_done
        self.is_bidirectional = self.fraction_before_step < self.recipe.both_ways
        sampler = self.sampler
        if self.bidirectional_sampler and self.is_bidirectional:
            sampler = self.bidirectional_sampler
        plan = sampler.get_plan(self.progress.step)
        self.progress.step += 1
        train_step(
            self.step,
            sampler,
            plan,
            self.progress.step,
            fraction_done=self.fraction_before_step,
            process_group=self.process_group,
        )

    def synchronize_weights(self) -> None:
        """Periodically copy rank 0's weights to all ranks. Different GPU models round Muon's matmuls differently."""
        if self.process_group.size > 1 and self.progress.step % WEIGHT_BROADCAST_STEPS == 0:
            self.process_group.broadcast(self.step.parameters.master)
            self.step.parameters.update_working_copy()

    def synchronize_clock(self, *, is_interrupted: bool) -> None:
        """Give every rank the maximum elapsed time, and interrupt all ranks if any of them `is_interrupted`."""
        elapsed_seconds = time.monotonic() - self.start_time
        self.progress.seconds, is_any_interrupted = self.process_group.all_reduce_max(elapsed_seconds, is_interrupted)
        self.is_interrupted = bool(is_any_interrupted)

    def validate_weights(self) -> None:
        """Raise `InputError` if a weight is NaN or infinite, so that it is never saved."""
        is_finite = bool(self.step.parameters.master.isfinite().all())
        require(is_finite, format_divergence_error(self.progress.step))

    def evaluate(self, training_metrics: dict[str, float]) -> None:
        metrics: dict[str, Any] = {
            "step": self.progress.step,
            "epoch": self.progress.step / self.sampler.steps_per_epoch,
            "seconds": self.progress.seconds,
            **training_metrics,
        }
        if self.is_bidirectional:
            metrics["both_ways"] = True
        if self.process_group.rank == 0:
            self.callback.evaluate(self.step, self.progress, metrics)

    def save_checkpoint(self) -> None:
        if self.process_group.rank == 0:
            self.callback.save(self.step, self.progress)
        self.last_checkpoint_seconds = self.progress.seconds

    def check_early_stopping(self) -> None:
        """Set `is_stopped_early` on every rank. Only rank 0 has the dev scores."""
        should_stop = should_stop_early(self.progress.history, self.recipe.patience)
        [should_any_stop] = self.process_group.all_reduce_max(should_stop)
        self.is_stopped_early = bool(should_any_stop)

    def _count_evaluations(self, fraction_done: float) -> int:
        """Return how many evaluations are due by `fraction_done`. Without 1e-9, rounding could delay one by a step."""
        return int(fraction_done * self.recipe.evaluations + 1e-9)


def train_step(
    step: TrainStep,
    sampler: BatchSampler,
    plan: BatchPlan,
    step_number: int,
    fraction_done: float,
    process_group: ProcessGroup,
) -> None:
    """Accumulate the gradients of this rank's micro-batches of `plan`, all-reduce them, and update the weights."""
    recipe = step.recipe
    micro_batches = sampler.collate(plan, recipe.accumulation * process_group.size)
    for index in range(process_group.rank, len(micro_batches), process_group.size):
        step.accumulate(micro_batches[index], [recipe.seed, step_number, index])
    process_group.all_reduce_sum(step.parameters.gradient, step.parameters.loss_and_tokens)
    step.update(step_number, fraction_done)


def warm_up_step(step: TrainStep, samplers: Iterable[BatchSampler], process_group: ProcessGroup) -> None:
    """Run the longest batch of each shape, so that an out-of-memory error occurs before step 1."""
    micro_batch_count = step.recipe.accumulation * process_group.size
    longest_batches = {}
    for sampler in samplers:
        plans = [sampler.get_plan(index) for index in range(sampler.steps_per_epoch)]
        longest_plans = {plan.shape: plan for plan in sorted(plans, key=sampler.get_max_length)}
        for shape, plan in longest_plans.items():
            longest_batches[shape] = sampler.collate(plan, micro_batch_count)[0]
    step.warm_up_update()
    step.warm_up(list(longest_batches.values()))


def should_stop_early(history: list[dict[str, Any]], patience: int) -> bool:
    """Return whether neither dev chrF nor dev loss has improved in the last `patience` evaluations."""
    # Bidirectional training lowers the dev scores while it lasts, so its evaluations are excluded.
    evaluations = [metrics for metrics in history if "dev_loss" in metrics and "both_ways" not in metrics]
    if not patience or not evaluations:
        return False
    chrf_scores = [metrics["dev_chrf"] for metrics in evaluations]
    losses = [metrics["dev_loss"] for metrics in evaluations]
    last_improvement_index = max(chrf_scores.index(max(chrf_scores)), losses.index(min(losses)))
    return len(evaluations) - 1 - last_improvement_index >= patience


@contextmanager
def defer_stop_signals() -> Iterator[list[int]]:
    """Append SIGINT and SIGTERM to the yielded list, so that the step can finish. Restore the handlers on exit."""
    is_main_thread = threading.current_thread() is threading.main_thread()  # no other thread may install handlers
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    received_signals: list[int] = []

    def record_signal(signal_number: int, frame: object) -> None:
        received_signals.append(signal_number)

    previous_handlers = {number: signal.signal(number, record_signal) for number in signal_numbers}
    try:
        yield received_signals
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
