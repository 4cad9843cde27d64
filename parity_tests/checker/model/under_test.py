"""A copy of the user's model with random weights, in the highest precision that it runs in."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from parity_tests.checker.calling import ModelCall
from parity_tests.checker.inputs import Batch, BatchShape, InputSampler
from parity_tests.checker.isolation import copy_model, use_default_dtype
from parity_tests.checker.model.subgraphs import is_contraction
from parity_tests.checker.random_weights import randomize_weights
from parity_tests.checker.recorder import Node, Recorder, StopRecording, UpcastMode, upcast_value
from reference.errors import require
from reference.primitives import Bools, Floats


class Recording(NamedTuple):
    """One forward pass of `model` on `batch`. `model_tensor_ids` are the ids of the tensors that the model keeps."""

    model: nn.Module
    model_tensor_ids: set[int]
    batch: Batch
    non_padding_masks: dict[str, Bools]  # there is none for float features
    is_channels_first: bool  # the layout of float features
    nodes: list[Node]
    output: Node

    def get_logits(self) -> Floats:
        return _replace_banned_logits(self.output.value)

    def get_precision(self) -> torch.dtype:
        """Return the least precise type of any activation. An opaque kernel may compute in float32 internally."""
        nodes = [node for node in self.nodes if node.input_names and node.tensor.is_floating_point()]
        dtypes = {node.tensor.dtype for node in nodes if node.tensor.ndim}
        if any(node.is_opaque for node in nodes):
            dtypes.add(torch.float32)
        return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float64)


class ModelUnderTest:
    """A copy of `model` in eval mode. Its floating-point tensors are cast to `dtype`, unless that is None."""

    def __init__(self, model: nn.Module, call: ModelCall, sampler: InputSampler, dtype: torch.dtype | None) -> None:
        self.original = model
        self.call = call
        self.sampler = sampler
        self.dtype = dtype
        self.default_dtype = torch.float64 if dtype == torch.float64 else torch.get_default_dtype()
        self.supports_autograd = True
        self.shape = BatchShape(0, 0, 0)  # a shape that the model accepts, once one is found
        model_copy = copy_model(model)
        self.model = model_copy.model
        self.module_names = model_copy.module_names
        self.tensor_ids = set(map(id, model_copy.tensors))
        randomize_weights(model_copy)
        for tensor in model_copy.tensors:
            if dtype == torch.float64:
                tensor.data = upcast_value(tensor.data)
            elif dtype and tensor.is_floating_point():
                tensor.data = tensor.data.to(dtype)
        for module in model_copy.modules:  # including those that `eval` does not reach
            module.training = False
        self.model.eval()
        parameter = next(parameter for parameter in self.model.parameters() if parameter.requires_grad)
        self.device = parameter.device
        self.feature_dtype = parameter.dtype

    def forward(self, batch: Batch) -> Tensor:
        """Return the logits, with their autograd graph."""
        inputs = self.to_tensors(batch)
        with self._prepare_forward(), UpcastMode(self.dtype == torch.float64):
            return self.call.compute_logits(self.model, inputs, self.module_names)

    def backward(self, logits: Tensor, cotangent: Tensor) -> None:
        """Run the backward pass in the same precision, because activation checkpointing repeats the forward pass."""
        with use_default_dtype(self.default_dtype), UpcastMode(self.dtype == torch.float64):
            logits.backward(cotangent)

    def compute_logits(self, batch: Batch) -> Floats:
        with torch.no_grad():
            return _replace_banned_logits(self.forward(batch).double().numpy(force=True))

    def record(self, batch: Batch) -> Recording:
        return self._record(batch, stop=None)

    def record_embedding(self, batch: Batch, side: str) -> Recording:
        """Record only as far as the input of the first projection of `side`, which is cheap at any length."""

        def is_first_projection(node: Node) -> bool:
            return is_contraction(node) and side in node.input_names

        with torch.no_grad():
            return self._record(batch, stop=is_first_projection)

    def _record(self, batch: Batch, stop: Callable[[Node], bool] | None) -> Recording:
        inputs = self.to_tensors(batch)
        recorder = Recorder(inputs, self.module_names, upcast=self.dtype == torch.float64, stop=stop)
        try:
            with self._prepare_forward(), recorder:
                logits = self.call.compute_logits(self.model, inputs, self.module_names)
            output = recorder.get_node(logits)
        except StopRecording:
            output = next(node for node in recorder.nodes[-1].inputs if node.input_names)
        original_ids = set(map(id, self.original.parameters()))
        require(
            not any(id(node.tensor) in original_ids for node in recorder.nodes),
            "the check runs a copy of the model, but the original's weights were used: `call` must use the model that "
            "it is given, and the model must not reach itself through a global variable",
        )
        masks = {side: self.sampler.build_non_padding_mask(ids) for side, ids in batch.items() if ids.ndim == 2}
        feature_format = self.sampler.feature_format
        return Recording(
            model=self.model,
            model_tensor_ids=self.tensor_ids,
            batch=batch,
            non_padding_masks=masks,
            is_channels_first=bool(feature_format and feature_format.is_channels_first),
            nodes=recorder.nodes,
            output=output,
        )

    @contextlib.contextmanager
    def _prepare_forward(self) -> Iterator[None]:
        for buffer in self.model.buffers():
            if buffer.grad_fn:  # a static key-value cache, still attached to the previous pass's graph
                buffer.detach_()
        is_grad_enabled = self.supports_autograd and torch.is_grad_enabled()
        with use_default_dtype(self.default_dtype), torch.set_grad_enabled(is_grad_enabled):
            yield

    def to_tensors(self, batch: Batch) -> dict[str, Tensor]:
        tensors = {}
        for side, array in batch.items():
            dtype = self.feature_dtype if array.dtype.kind == "f" else torch.int64
            tensors[side] = torch.tensor(array.copy(), dtype=dtype, device=self.device)
        return tensors


def _replace_banned_logits(logits_BTV: Floats) -> Floats:
    """Return the logits with 0 for the ids that a model bans by giving them −∞ at every position."""
    is_banned_V = np.isneginf(logits_BTV).all(axis=(0, 1))
    return logits_BTV if is_banned_V.all() else np.where(is_banned_V, 0.0, logits_BTV)
