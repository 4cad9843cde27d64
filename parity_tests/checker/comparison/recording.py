"""One recorded forward pass of a model that is being compared."""

import copy
import inspect
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from parity_tests.checker.calling import ModelError, extract_logits, is_transformers_model, resolve_call
from parity_tests.checker.dataflow import find_activations
from parity_tests.checker.isolation import copy_model
from parity_tests.checker.recorder import Node, Recorder


class Recording(NamedTuple):
    nodes: list[Node]
    activations: set[Node]
    outputs: list[Node]  # the logits, and then any other floating-point tensors in the result
    weight_names: dict[int, str]  # by `id(tensor)`
    output_mask: Tensor | None  # False at padding positions, whose outputs are arbitrary


def record_forward_pass(model: nn.Module, inputs: Sequence[Any], keyword_inputs: Mapping[str, Any]) -> Recording:
    """Run a copy of `model` in evaluation mode, on copies of the inputs. Raise `ModelError` if it raises."""
    model_copy = copy_model(model)
    model = model_copy.model.eval()
    for module in model_copy.modules:  # including those in plain lists, which `eval` does not reach
        module.training = False
    inputs, keyword_inputs = _convert_inputs(model, (tuple(inputs), dict(keyword_inputs)))
    tensors = [value for value in tree_leaves((inputs, keyword_inputs)) if isinstance(value, Tensor)]
    named_inputs = {f"input {index}": tensor for index, tensor in enumerate(tensors)}
    # The second positional parameter of a `transformers` encoder-decoder is a mask, and not the target.
    takes_source_and_target = is_transformers_model(model) and _is_encoder_decoder(model) and len(inputs) == 2
    try:
        with torch.no_grad(), Recorder(named_inputs, model_copy.module_names) as recorder:
            if takes_source_and_target and not keyword_inputs:
                result = resolve_call(model, call=None, pad=None).function(model, *inputs)
            else:
                result = model(*inputs, **keyword_inputs)
    except Exception as error:
        raise ModelError.from_exception(error, "Given the inputs", model_copy.module_names) from error

    logits = extract_logits(result)
    other_outputs = [value for value in tree_leaves(result) if isinstance(value, Tensor) and value is not logits]
    outputs = [recorder.get_node(tensor) for tensor in [logits, *filter(torch.is_floating_point, other_outputs)]]
    named_weights = itertools.chain(model.named_parameters(), model.named_buffers())
    return Recording(
        nodes=recorder.nodes,
        activations=find_activations(recorder.nodes),
        outputs=outputs,
        weight_names={id(tensor): name for name, tensor in named_weights},
        output_mask=_get_output_mask(model, inputs, keyword_inputs),
    )


def _convert_inputs(model: nn.Module, inputs: Any) -> Any:
    """Return a copy of `inputs` on the device of `model`, with floating-point tensors in the dtype of its weights."""
    weight = next(filter(torch.is_floating_point, model.parameters()), None)

    def convert_tensor(tensor: Tensor) -> Tensor:
        if weight is None:
            return tensor
        return tensor.to(weight.device, weight.dtype if tensor.is_floating_point() else tensor.dtype)

    return tree_map_only(Tensor, convert_tensor, copy.deepcopy(tree_map_only(Tensor, Tensor.detach, inputs)))


def _is_encoder_decoder(model: Any) -> bool:
    return bool(model.config.is_encoder_decoder)


def _get_output_mask(model: nn.Module, inputs: Sequence[Any], keyword_inputs: Mapping[str, Any]) -> Tensor | None:
    if not is_transformers_model(model):
        return None
    arguments = inspect.signature(model.forward).bind(*inputs, **keyword_inputs).arguments
    mask = arguments.get("decoder_attention_mask" if _is_encoder_decoder(model) else "attention_mask")
    return mask.bool().cpu() if isinstance(mask, Tensor) and mask.ndim == 2 else None
