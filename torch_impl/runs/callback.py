"""The training callback of a run: dev set evaluation, model selection, checkpoints and the report."""

import dataclasses
import json
import sys
from typing import Any

from reference.runtime.model_folder import Model, save_model
from torch_impl.corpus.progress_bar import ProgressBar
from torch_impl.decoding.metrics import evaluate_translator
from torch_impl.decoding.translator import Translator
from torch_impl.reports.tensorboard_log import log_evaluation
from torch_impl.runs.run_directory import RunDirectory
from torch_impl.training.checkpoint import Progress, save_checkpoint
from torch_impl.training.step import TrainStep

SAMPLE_COUNT = 8  # dev set translations stored with each evaluation, for the report


class RunCallback:
    """Implements `TrainingCallback`. `model` supplies everything in the saved model except the weights."""

    def __init__(self, directory: RunDirectory, model: Model) -> None:
        self.directory = directory
        self.model = model
        self.dev_pairs = json.loads(directory.dev_path.read_bytes())
        self._unsaved_best_model: Model | None = None

    def evaluate(self, step: TrainStep, progress: Progress, metrics: dict[str, Any]) -> None:
        """Add the dev scores of the current weights to `metrics`, append it to `progress.history`, and print it."""
        model = self._get_current_model(step)
        if self.dev_pairs:
            metrics |= self._score_dev_set(Translator(model, str(step.device), step.recipe.precision))
        progress.history.append(metrics)
        metrics["is_best"] = max(progress.history, key=get_selection_key) is metrics
        if metrics["is_best"]:
            self._unsaved_best_model = model
        ProgressBar.write(format_metrics(metrics), file=sys.stderr)

    def save(self, step: TrainStep, progress: Progress) -> None:
        """Write the best model and the metrics before the checkpoint, so that it never refers to unsaved results."""
        if not progress.history:  # before the first evaluation, the latest weights count as the best
            self._unsaved_best_model = self._get_current_model(step)
        if self._unsaved_best_model:
            save_model(self._unsaved_best_model, self.directory.path)
            self._unsaved_best_model = None
        self.directory.write_metrics(progress.history)
        save_checkpoint(self.directory.checkpoint_path, step, progress)
        self.directory.set_state("training")
        self.directory.write_report()
        # Log only after the checkpoint is written, so that a resumed run never logs a step twice.
        if step.recipe.tensorboard and progress.history and progress.history[-1]["step"] == progress.step:
            log_evaluation(self.directory.path, progress.history[-1])

    def _get_current_model(self, step: TrainStep) -> Model:
        return dataclasses.replace(self.model, weights=step.parameters.to_numpy())

    def _score_dev_set(self, translator: Translator) -> dict[str, Any]:
        # The fallbacks of `keep_literals` would hide the model's errors, and are slow while it makes many.
        scores, translations = evaluate_translator(translator, self.dev_pairs, beam=1, keep_literals=False)
        samples = zip(self.dev_pairs[:SAMPLE_COUNT], translations, strict=False)
        return {
            "dev_loss": scores["loss"],
            "dev_chrf": scores["chrf"],
            "dev_bleu": scores["bleu"],
            "samples": [[source, reference, translation] for (source, reference), translation in samples],
        }


def get_selection_key(metrics: dict[str, Any]) -> tuple[float, ...]:
    """Return the sort key for model selection: dev chrF, then dev loss. With no dev set, the latest step is best."""
    return metrics.get("dev_chrf", 0.0), -metrics.get("dev_loss", 0.0), metrics["step"]


def format_metrics(metrics: dict[str, Any]) -> str:
    line = f"step {metrics['step']:,}, epoch {metrics['epoch']:.1f}"
    if "loss" in metrics:
        line += f": loss {metrics['loss']:.3f}"
    if "dev_loss" in metrics:
        line += f", dev loss {metrics['dev_loss']:.3f}, dev chrF {metrics['dev_chrf']:.1f}"
        if metrics["is_best"]:
            line += " (best)"
    return line
