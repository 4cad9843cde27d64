"""Runs the full forward pass and the decoders on copies of the user's model."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from parity_tests.checker.calling import ModelError, extract_logits
from parity_tests.checker.decoding.decoders import Decoder
from parity_tests.checker.inputs import BatchShape
from parity_tests.checker.isolation import ModelCopy, copy_model, use_default_dtype
from parity_tests.checker.model.under_test import ModelUnderTest
from parity_tests.checker.recorder import Node, Recorder, UpcastMode
from reference.errors import require

Inputs = dict[str, Tensor]  # "target", after "source" if the model has one
_SOURCE_LENGTH = 6


class ForwardPass(NamedTuple):
    logits_BTV: Tensor
    nodes: list[Node]  # empty if the pass was not recorded
    output: Node | None


class ModelRunner:
    """Runs copies of `template.model`. The template itself never runs, so any cache in it keeps its initial state."""

    def __init__(self, template: ModelUnderTest) -> None:
        self.template = template
        self.model = template.model
        self.upcast = template.dtype == torch.float64

    def create_copy(self) -> ModelCopy:
        return copy_model(self.model, share_parameters=True)

    def sample_inputs(self, batch_size: int, length: int) -> Inputs:
        """Return random inputs. Only the source is padded, because generation feeds no padding to the decoder."""
        sampler = self.template.sampler
        batch = sampler.sample_batch(BatchShape(batch_size, _SOURCE_LENGTH, length))
        return self.template.to_tensors(sampler.add_padding(batch) | {"target": batch["target"]})

    def run_full_pass(self, inputs: Inputs) -> ForwardPass:
        model_copy = self.create_copy()
        inputs = _clone_inputs(inputs)
        with self._use_precision(), Recorder(inputs, model_copy.module_names, upcast=self.upcast) as recorder:
            logits_BTV = self.template.call.compute_logits(model_copy.model, inputs, model_copy.module_names)
        return ForwardPass(logits_BTV, recorder.nodes, recorder.get_node(logits_BTV))

    def run_decoder(self, decoder: Decoder, inputs: Inputs, model_copy: ModelCopy, record: bool = False) -> ForwardPass:
        """Decode with `model_copy`. Raise `ModelError` if `decoder` raises."""
        inputs = _clone_inputs(inputs)
        recorder = Recorder(inputs, model_copy.module_names, upcast=self.upcast)
        try:
            with self._use_precision(), recorder if record else UpcastMode(self.upcast):
                result = decoder.function(model_copy.model, *inputs.values())
        except Exception as error:
            context = f"Decoding target ids of shape {tuple(inputs['target'].shape)} {decoder.description}"
            raise ModelError.from_exception(error, context, model_copy.module_names) from error
        require(not isinstance(result, list), "decode returned a list: concatenate the logits along the length axis")
        logits_BTV = extract_logits(result)
        if logits_BTV.ndim == 2 and logits_BTV.is_floating_point():
            logits_BTV = logits_BTV[:, None]  # the last position alone
        if not record:
            return ForwardPass(logits_BTV, [], None)
        return ForwardPass(logits_BTV, recorder.nodes, recorder.get_node(logits_BTV))

    @contextlib.contextmanager
    def _use_precision(self) -> Iterator[None]:
        with torch.no_grad(), use_default_dtype(self.template.default_dtype):
            yield


def _clone_inputs(inputs: Inputs) -> Inputs:
    return {name: tensor.clone() for name, tensor in inputs.items()}
