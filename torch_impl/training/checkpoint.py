"""Saving and loading checkpoints. The data order and the dropout masks depend only on the seed and the step number."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from reference.errors import InputError
from reference.runtime.atomic import write_bytes
from torch_impl.training.step import TrainStep

# Only float16 checkpoints have these tensors. A run may start in another precision and resume in float16.
_OPTIONAL_TENSORS = ("loss_scale", "good_steps")


@dataclasses.dataclass
class Progress:
    """The training loop's state. Checkpoints store it by field name."""

    step: int = 0  # the number of completed steps
    seconds: float = 0.0  # the elapsed training time
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # the metrics of every evaluation
    # The summed loss, the target token count and the elapsed seconds since the last evaluation.
    since_evaluation: list[float] = dataclasses.field(default_factory=lambda: [0.0, 0.0, 0.0])


def save_checkpoint(path: Path, step: TrainStep, progress: Progress) -> None:
    """Atomically write the master weights and optimizer state of `step`, with `progress` as metadata."""
    tensors = {name: tensor.to("cpu", copy=True) for name, tensor in _get_state_dict(step).items()}
    metadata = {"progress": json.dumps(dataclasses.asdict(progress))}
    write_bytes(path, safetensors.torch.save(tensors, metadata))


def load_checkpoint(path: Path, step: TrainStep) -> Progress:
    """Copy the checkpoint's weights and optimizer state into `step`, and return its `Progress`."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            stored_names = file.keys()
            for name, tensor in _get_state_dict(step).items():
                if name in stored_names or name not in _OPTIONAL_TENSORS:
                    tensor.copy_(file.get_tensor(name))
            progress = Progress(**json.loads(file.metadata()["progress"]))
    except safetensors.SafetensorError as error:
        raise InputError(
            f"the checkpoint {path} is damaged ({error}): pass its run directory to --init-from, with a new --out"
        ) from error
    step.parameters.update_working_copy()
    return progress


def _get_state_dict(step: TrainStep) -> dict[str, Tensor]:
    """Return views of the tensors that a checkpoint holds, keyed by their stored names."""
    optimizer_state = step.optimizer.state
    flat_buffers = {
        "weights": step.parameters.master,
        "mean": optimizer_state["mean"],
        "mean_square": optimizer_state["mean_square"],
    }
    state_dict = {}
    for prefix, flat_buffer in flat_buffers.items():
        for name, view in step.parameters.get_views(flat_buffer).items():
            state_dict[f"{prefix}/{name}"] = view
    scalars = {name: tensor for name, tensor in optimizer_state.items() if name not in flat_buffers}
    return state_dict | scalars
