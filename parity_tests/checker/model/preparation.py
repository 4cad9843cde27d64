"""Finds a precision, an input format and a batch shape that the model runs with."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from parity_tests.checker.calling import ModelCall, ModelError
from parity_tests.checker.inputs import BatchShape, FeatureFormat, InputSampler
from parity_tests.checker.model.embeddings import is_lookup
from parity_tests.checker.model.under_test import ModelUnderTest, Recording
from reference.errors import require

# The sizes in a shape all differ, so that no two axes can be confused. The second suits short position tables.
_SHAPES = (BatchShape(3, 7, 5), BatchShape(5, 4, 3))
_SQUARE_SHAPE = BatchShape(3, 5, 5)
_MAX_FEATURE_FORMAT_COUNT = 8


def prepare_model(model: nn.Module, call: ModelCall, sampler: InputSampler) -> tuple[ModelUnderTest, ModelError | None]:
    """Return a copy of `model` that runs. If it needs equal source and target lengths, also return its error."""
    models = []
    for dtype in _list_dtypes(model):
        models.append(ModelUnderTest(model, call, sampler, dtype))
        error = _find_input_format(models[-1])
        if error is None:
            return models[-1], None
    assert error  # from the last dtype, which is the model's own
    sampler.feature_format = next(_iterate_feature_formats(model, call), None)
    try:
        _run_first_batch(models[0], _SQUARE_SHAPE)
    except ModelError:
        raise _add_batch_first_advice(models[0], error) from None
    return models[0], error


def _find_input_format(model: ModelUnderTest) -> ModelError | None:
    """Set the shape and the feature format of `model` to the first that run. If none does, return the first error."""
    errors = []
    for feature_format, shape in itertools.product(_iterate_feature_formats(model.original, model.call), _SHAPES):
        model.sampler.feature_format = feature_format
        try:
            _run_first_batch(model, shape)
        except ModelError as error:
            errors.append(error)
        else:
            return None
    return errors[0]


def _has_16_bit_parameters(model: nn.Module) -> bool:
    return any(parameter.dtype in (torch.float16, torch.bfloat16) for parameter in model.parameters())


def _list_dtypes(model: nn.Module) -> list[torch.dtype | None]:
    """Return the precisions to try, highest first. None keeps the model's own."""
    dtypes: list[torch.dtype | None] = [torch.float32, None] if _has_16_bit_parameters(model) else [None]
    supports_float64 = next(model.parameters()).device.type != "mps"
    return [torch.float64, *dtypes] if supports_float64 else dtypes


def _iterate_feature_formats(model: Any, call: ModelCall) -> Iterator[FeatureFormat | None]:
    """Yield None for a source of ids, and the formats of float features that the model's layers could take."""
    if getattr(model, "main_input_name", "input_ids") == "input_ids" or "source" not in call.input_names:
        yield None
    if "source" not in call.input_names:
        return
    formats = []
    for module in model.modules():
        if isinstance(module, nn.Conv1d | nn.Linear):
            width = module.in_channels if isinstance(module, nn.Conv1d) else module.in_features
            formats += [FeatureFormat(width, is_channels_first=False), FeatureFormat(width, is_channels_first=True)]
    yield from list(dict.fromkeys(formats))[:_MAX_FEATURE_FORMAT_COUNT]
    config = getattr(model, "config", None)
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):  # Whisper takes only this length
        yield FeatureFormat(model.config.num_mel_bins, True, length=2 * model.config.max_source_positions)


def _run_first_batch(model: ModelUnderTest, shape: BatchShape) -> None:
    """Run `model` on the smallest ids, and read its vocabularies from the recording. Raises `ModelError`."""
    batch = model.sampler.sample_batch(shape)
    try:
        recording = model.record(batch)
    except ModelError as error:
        if not isinstance(error.__cause__, NotImplementedError):
            raise
        with torch.no_grad():  # `flex_attention` has no backward pass on a CPU, and rejects inputs that need one
            recording = model.record(batch)
        model.supports_autograd = False
    model.shape = shape
    _read_vocabularies(model.sampler, recording)


def _read_vocabularies(sampler: InputSampler, recording: Recording) -> None:
    for side, ids in recording.batch.items():
        lookups = [node for node in recording.nodes if is_lookup(node) and node.input_names == {side}]
        # The ids are only 0, 1 and 2. So are segment ids, but those do not vary in the same way.
        lookups = [node for node in lookups if _has_similar_values(node.inputs[1].value, ids)]
        if not lookups:
            continue
        size = sampler.vocabulary_sizes[side] = min(len(node.inputs[0].tensor) for node in lookups)
        require((sampler.pad or 0) < size, f"pad is {sampler.pad}, but the {side}'s table has only {size} rows")
        for node in lookups:
            if node.op == "embedding" and node.scalars:
                sampler.reserved_ids.add(int(node.scalars[0]))  # `padding_idx`, which a model may treat as padding


def _has_similar_values(indices: np.ndarray, ids: np.ndarray) -> bool:
    """Return whether `indices` are `ids`, except perhaps one in each row, which a model may insert."""
    is_id = np.isin(indices, ids)
    return len(np.unique(indices[is_id])) > 1 and len(np.unique(indices[~is_id])) <= 1 and float(is_id.mean()) > 0.65


def _add_batch_first_advice(model: ModelUnderTest, error: ModelError) -> ModelError:
    """Return `error`, with advice if the model runs once `batch_first` is inverted in PyTorch's own modules."""
    modules = [module for module in model.model.modules() if isinstance(module, nn.MultiheadAttention | nn.Transformer)]
    if not modules:
        return error
    for module in modules:
        module.batch_first = not module.batch_first
    try:
        model.compute_logits(model.sampler.sample_batch(_SHAPES[0]))
    except ModelError:
        return error
    advice = f"It matches axes in the wrong order: the model runs with batch_first={modules[0].batch_first}."
    return ModelError(f"{error}\n  {advice}", error.location)
