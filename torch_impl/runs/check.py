"""Selecting the model and the settings for the `check` command."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

from reference.batch import BatchShape
from reference.errors import require
from reference.runtime.model_folder import load_model
from reference.runtime.paths import get_data_path
from torch_impl.devices.selection import select_device
from torch_impl.parity.check import check_parity
from torch_impl.runs.hardware import adapt_to_device
from torch_impl.runs.optimizations import select_kernels
from torch_impl.runs.settings import inherit_model, validate_model_size
from torch_impl.training.presets import get_preset

BATCH_SHAPE = BatchShape(rows=3, source_length=48, target_length=40)


def check_settings(
    model_directory: Path | None, preset_name: str | None, overrides: dict[str, Any], device_name: str | None
) -> dict[str, Any]:
    """Run the parity check on the weights in `model_directory`, or on random weights for a preset and `overrides`.

    If all three are empty, check the bundled model.
    """
    require(not (model_directory and preset_name), "--model and --preset cannot be combined: remove one of them")
    device = select_device(device_name)
    if not (model_directory or preset_name or overrides):
        model_directory = get_data_path("model")

    preset = get_preset(preset_name or "small")
    if model_directory:
        settings = inherit_model(preset, load_model(model_directory).config, overrides, option="--model")
    else:
        settings = preset.with_overrides(overrides)
    validate_model_size(settings.model)

    recipe = adapt_to_device(settings, device)
    kernels = select_kernels(settings.model, recipe, device, BATCH_SHAPE, log_message=partial(print, file=sys.stderr))
    model_name = str(model_directory) if model_directory else None
    return check_parity(settings.model, recipe, device, BATCH_SHAPE, kernels, model_name)
