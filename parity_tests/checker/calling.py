"""Calling a user's model: its arguments, the default call for `transformers` models, and its logits."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from parity_tests.checker.findings import Finding
from parity_tests.checker.source_location import SourceLocation, locate_exception
from reference.errors import require


class ModelError(Exception):
    """The model raised an exception, or returned logits of the wrong shape. `location` is None for the latter."""

    def __init__(self, message: str, location: SourceLocation | None) -> None:
        super().__init__(message)
        self.location = location

    @classmethod
    def from_exception(cls, error: Exception, context: str, module_names: Mapping[int, str]) -> "ModelError":
        """Wrap `error`. `context` starts the message, as "In the backward pass" does."""
        return cls(f"{context}, it raised {type(error).__name__}: {error}", locate_exception(error, module_names))

    def to_finding(self) -> Finding:
        return Finding(str(self), self.location)


class ModelCall(NamedTuple):
    """How to call a model: `function(model, *inputs)`, with one input for each of `input_names`."""

    function: Callable[..., Any]
    input_names: tuple[str, ...]  # ("source", "target"), or ("target",) for a model with one stack

    def compute_logits(self, model: nn.Module, inputs: Mapping[str, Tensor], module_names: Mapping[int, str]) -> Tensor:
        """Return the logits as (batch, target length, vocabulary), or raise `ModelError`."""
        descriptions = []
        for name, tensor in inputs.items():
            kind = "features" if tensor.is_floating_point() else "ids"
            descriptions.append(f"{name} {kind} of shape {tuple(tensor.shape)}")
        context = "Given " + " and ".join(descriptions)
        try:
            result = self.function(model, *inputs.values())
        except Exception as error:
            raise ModelError.from_exception(error, context, module_names) from error
        logits = extract_logits(result)
        batch_size, length = inputs["target"].shape
        require(
            length == 1 or logits.shape[:-1] not in [(batch_size,), (batch_size, 1)],
            f"the model returned one vector for each row, as {tuple(logits.shape)}, and the check needs one for each "
            "token: pass a `call` that returns all the logits, or the hidden states before the pooling",
        )
        if logits.shape[:-1] not in [(batch_size, length), (batch_size * length,)]:
            message = f"{context}, it returned logits of shape {tuple(logits.shape)}, not (batch, target, vocabulary)."
            raise ModelError(message, None)
        return logits.reshape(batch_size, length, -1)


def resolve_call(model: nn.Module, call: Callable[..., Any] | None, pad: int | None) -> ModelCall:
    """Return the user's `call`, or else the default call for `model`. `pad` is the padding id, or None."""
    validate_pad(pad)
    if call is not None:
        return ModelCall(call, get_input_names(call, skip_count=1))
    if is_transformers_model(model):
        return _build_transformers_call(model, pad)
    return ModelCall(lambda model, *inputs: model(*inputs), get_input_names(model.forward))


def validate_pad(pad: int | None) -> None:
    is_valid_pad = pad is None or (isinstance(pad, int | np.integer) and pad >= 0)
    require(is_valid_pad, f"pad must be a token id or None, not {pad!r}")


def get_input_names(function: Callable[..., Any], skip_count: int = 0) -> tuple[str, ...]:
    """Return ("target",) or ("source", "target"), from the required arguments after the first `skip_count`."""
    required_names = []
    for parameter in inspect.signature(function).parameters.values():
        is_positional = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        if is_positional and parameter.default is parameter.empty:
            required_names.append(parameter.name)
    required_names = required_names[skip_count:]
    require(
        len(required_names) in (1, 2),
        f"cannot tell how to call the model, which needs ({', '.join(required_names)}): pass a function that builds "
        "any masks and returns the logits, as call(model, source, target), or as call(model, ids) for a single stack",
    )
    return ("source", "target") if len(required_names) == 2 else ("target",)


def extract_logits(result: Any) -> Tensor:
    """Return the logits in a model's `result`: the tensor itself, its `logits` field, or its first item."""
    logits = result
    if isinstance(result, Mapping):
        logits = result.get("logits", next(iter(result.values()), None))
    elif hasattr(result, "logits"):
        logits = result.logits
    elif isinstance(result, tuple | list) and result:
        logits = result[0]
    require(isinstance(logits, Tensor), f"`call` must return the logits as a tensor, not {type(logits).__name__}")
    return logits


def is_transformers_model(model: nn.Module) -> bool:
    """Return whether `model` is a `transformers.PreTrainedModel`, without importing that package."""
    return any(base.__module__ == "transformers.modeling_utils" for base in type(model).__mro__)


def _build_transformers_call(model: Any, pad: int | None) -> ModelCall:
    parameter_names = inspect.signature(model.forward).parameters
    takes_position_ids = "position_ids" in parameter_names and model.can_generate()
    options = {"use_cache": False} if "use_cache" in parameter_names else {}

    def build_mask(ids: Tensor) -> Tensor | None:
        return None if pad is None or ids.is_floating_point() else (ids != pad).long()

    def call_encoder_decoder(model: Any, source: Tensor, target: Tensor) -> Any:
        masks = {"attention_mask": build_mask(source), "decoder_attention_mask": build_mask(target)}
        return model(**{model.main_input_name: source}, decoder_input_ids=target, **masks, **options)

    def call_single_stack(model: Any, ids: Tensor) -> Any:
        mask = build_mask(ids)
        if takes_position_ids and mask is not None and not mask[:, 0].all():
            position_ids = (mask.cumsum(dim=1) - 1).clamp(min=0)  # as `generate` does for left padding
            return model(input_ids=ids, attention_mask=mask, position_ids=position_ids, **options)
        return model(input_ids=ids, attention_mask=mask, **options)

    if model.config.is_encoder_decoder:
        return ModelCall(call_encoder_decoder, ("source", "target"))
    return ModelCall(call_single_stack, ("target",))
