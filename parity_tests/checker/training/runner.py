"""Calls the user's training step on a copy of the model, with random batches."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from parity_tests.checker.calling import ModelError, get_input_names
from parity_tests.checker.dataflow import find_activations, get_view_source, is_lookup
from parity_tests.checker.inputs import Batch, BatchShape, InputSampler
from parity_tests.checker.isolation import copy_model
from parity_tests.checker.recorder import Node
from parity_tests.checker.training.step_recorder import OperationKey, StepRecorder, find_output_projections
from parity_tests.checker.training.updates import UpdateMonitor
from reference.errors import InputError, require

MakeStep = Callable[[nn.Module], Callable[..., Any]]

# No micro-batch of 16 rows has as many rows as the target has tokens, so the two axes can be told apart.
BATCH_SHAPE = BatchShape(row_count=16, source_length=5, target_length=7)
_PADDING_GROUP_SIZE = 4  # rows have 0 to 3 padding tokens
_FIRST_VOCABULARY_SIZE = 13  # the smallest for which `InputSampler` leaves out the usual special ids


class StepRunner:
    """Runs `make_step` on a copy of `model`. With `is_sequence_first`, the step gets its ids as (length, batch)."""

    def __init__(self, model: nn.Module, make_step: MakeStep, pad: int | None, is_sequence_first: bool) -> None:
        self.is_sequence_first = is_sequence_first
        model_copy = copy_model(model)
        self.model = model_copy.model
        self.module_names = model_copy.module_names
        with self._wrap_exceptions("In make_step"):
            self.step = make_step(self.model)
        require(callable(self.step), f"make_step(model) must return a function step(ids), not {self.step!r}")
        self.monitor = UpdateMonitor(self.model, original_model=model)
        require(bool(self.monitor.states), "the model has no parameters that require gradients")
        self.device = next(self.model.parameters()).device
        self.sampler = InputSampler(_get_step_input_names(self.step), pad)
        self.sampler.vocabulary_sizes = dict.fromkeys(self.sampler.vocabulary_sizes, _guess_vocabulary_size(self.model))
        self.call_count = 0

    def sample_batch(self) -> Batch:
        group_shape = BATCH_SHAPE._replace(row_count=_PADDING_GROUP_SIZE)
        group_count = BATCH_SHAPE.row_count // _PADDING_GROUP_SIZE
        groups = [self.sampler.add_padding(self.sampler.sample_batch(group_shape)) for _ in range(group_count)]
        return {name: np.concatenate([group[name] for group in groups]) for name in groups[0]}

    def run_step(self, batch: Batch, output_keys: frozenset[OperationKey] = frozenset()) -> StepRecorder:
        """Call the step once, and return its recording. Raise `ModelError` if it raises."""
        self.call_count += 1
        inputs = {}
        for name, ids_BT in batch.items():
            inputs[name] = torch.tensor(ids_BT.T.copy() if self.is_sequence_first else ids_BT, device=self.device)
        shapes = " and ".join(f"{name} ids of shape {tuple(ids.shape)}" for name, ids in inputs.items())
        recorder = StepRecorder(inputs, self.module_names, self.monitor.observe_operator, output_keys)
        with self._wrap_exceptions(f"In call {self.call_count} of the step, with {shapes}"), recorder:
            self.step(*inputs.values())
        self.monitor.end_call()
        return recorder

    def set_vocabulary_sizes(self, nodes: list[Node]) -> None:
        """Widen the range of the sampled ids to the tables in `nodes`, the recording of a step."""
        projections = find_output_projections(nodes)
        token_tables = {"source": [], "target": [node.tensor.shape[-1] for node in projections]}
        for lookup in filter(is_lookup, find_activations(nodes)):
            indices = lookup.inputs[1]
            # Positions can be computed from the ids too, but only tokens have the sampled range.
            if indices.input_names and indices.value.max(initial=0) >= max(self.sampler.vocabulary_sizes.values()) - 1:
                for name in indices.input_names:
                    token_tables[name].append(len(get_view_source(lookup.inputs[0]).tensor))
        for name, size in self.sampler.vocabulary_sizes.items():
            # The last ids often have a special meaning, or only round the table's size up.
            self.sampler.vocabulary_sizes[name] = max(size, int(0.9 * min(token_tables[name], default=0)))

    @contextlib.contextmanager
    def _wrap_exceptions(self, context: str) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            raise ModelError.from_exception(error, context, self.module_names) from error


def _get_step_input_names(step: Callable[..., Any]) -> tuple[str, ...]:
    try:
        return get_input_names(step)
    except InputError:
        raise InputError("make_step(model) must return step(ids), or step(source, target)") from None


def _guess_vocabulary_size(model: nn.Module) -> int:
    """Return a size for the first batch. It is below `_FIRST_VOCABULARY_SIZE` only if some embedding table is."""
    sizes = [module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)]
    # A table of 2 rows holds token types, and not tokens.
    return min([_FIRST_VOCABULARY_SIZE, *(size for size in sizes if size > 2)])
