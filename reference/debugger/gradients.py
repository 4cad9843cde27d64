"""Trace the intermediates of the backward pass."""

from reference.backward.model import backward
from reference.backward.tape import Arrays, get_gradient_name, record_tape
from reference.config import ModelConfig
from reference.model import forward
from reference.primitives import Floats, Ints
from reference.trace import TracedTensor, trace
from reference.weights import TIED_TO_SHARED_TABLE, nest


def trace_gradients(
    weights: Arrays, masks: Arrays, config: ModelConfig, source_BS: Ints, target_BT: Ints, d_logits_BTV: Floats
) -> dict[str, TracedTensor]:
    """Return the gradients of the traced forward tensors and weight matrices by trace name, in order of computation."""
    forward_tensors = trace(forward, nest(weights | masks), config, source_BS, target_BT)
    gradient_names = {get_gradient_name(name) for name in [*forward_tensors, *weights, *TIED_TO_SHARED_TABLE]}
    tape = record_tape(weights, masks, config, source_BS, target_BT)
    backward_tensors = trace(backward, tape, config, source_BS, target_BT, d_logits_BTV)
    return {name: tensor for name, tensor in backward_tensors.items() if name in gradient_names}


def is_gradient_name(name: str) -> bool:
    """Return whether the trace name or variable name `name` denotes a gradient, as `output.d_logits` does."""
    return name.rpartition(".")[2].startswith("d_")
