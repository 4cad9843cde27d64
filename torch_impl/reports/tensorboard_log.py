"""Log evaluation metrics to TensorBoard."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from reference.errors import require

TAGS_BY_METRIC = {
    "loss": "train/loss",
    "tokens_per_second": "train/tokens_per_second",
    "dev_loss": "dev/loss",
    "dev_chrf": "dev/chrf",
    "dev_bleu": "dev/bleu",
}


def require_tensorboard() -> None:
    require(find_spec("tensorboard") is not None, 'tensorboard=true needs an extra: pip install ".[tensorboard]"')


def log_evaluation(run_directory: Path, entry: dict[str, Any]) -> None:
    """Write the metrics in `entry`, a record of metrics.jsonl, to `run_directory`/tensorboard."""
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(run_directory / "tensorboard")) as writer:
        for metric in TAGS_BY_METRIC.keys() & entry.keys():
            writer.add_scalar(TAGS_BY_METRIC[metric], entry[metric], entry["step"])
