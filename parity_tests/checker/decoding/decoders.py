"""The decoding functions to check: the user's `decode`, or generation loops for a `transformers` model."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from parity_tests.checker.calling import get_input_names, is_transformers_model
from reference.errors import require

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")  # the name depends on the version and the model


class Decoder(NamedTuple):
    """`function(model, *inputs)` returns the logits of the target's last positions, usually all of them."""

    function: Callable[..., Any]
    description: str  # completes "decoding ..."


def list_decoders(
    model: nn.Module, decode: Callable[..., Any] | None, pad: int | None, prefill_lengths: list[int]
) -> list[Decoder]:
    """Return one decoder for each of `prefill_lengths`, or `decode` alone if it has no parameter `prefill_length`."""
    if decode is not None and "prefill_length" not in inspect.signature(decode).parameters:
        return [Decoder(decode, "with `decode`")]
    function = decode or functools.partial(_decode_with_transformers, pad=pad)
    decoders = []
    for length in prefill_lengths:
        description = "token by token" if length == 1 else f"after a prefill of {length} tokens"
        decoders.append(Decoder(functools.partial(function, prefill_length=length), description))
    # A layer with a convolution state, as in Mamba, accepts only one token at a time after the prefill.
    if decode is None and not any(isinstance(module, nn.Conv1d) for module in model.modules()):
        chunked_function = functools.partial(function, prefill_length=prefill_lengths[-1], chunk_length=2)
        decoders.append(Decoder(chunked_function, "two tokens at a time"))
    return decoders


def validate_decode(model: nn.Module, decode: Callable[..., Any] | None, input_names: tuple[str, ...]) -> None:
    signature = f"decode(model, {', '.join(input_names) if len(input_names) == 2 else 'ids'})"
    if decode is None:
        require(
            is_transformers_model(model) and bool(_get_cache_argument(model)),
            f"{type(model).__name__} is not a transformers model with a cache, so pass a function {signature} that "
            "feeds the tokens through the cache, and returns the logits as (batch, length, vocabulary)",
        )
        return
    require(callable(decode), f"decode must be a function {signature}, not {decode!r}")
    decode_names = get_input_names(functools.partial(decode, **_get_prefill_option(decode)), skip_count=1)
    require(
        decode_names == input_names,
        f"decode must take the same arguments as the full pass, as {signature}. If the model's forward takes something "
        "other than token ids, such as a start position, pass `call` too",
    )


def _get_prefill_option(decode: Callable[..., Any]) -> dict[str, int]:
    return {"prefill_length": 1} if "prefill_length" in inspect.signature(decode).parameters else {}


def _get_cache_argument(model: nn.Module) -> str:
    """Return the name of the cache parameter of a `transformers` model, or "" if it has none."""
    parameter_names = inspect.signature(model.forward).parameters
    return next((name for name in _CACHE_ARGUMENTS if name in parameter_names), "")


def _decode_with_transformers(
    model: Any, *inputs: Tensor, pad: int | None, prefill_length: int, chunk_length: int = 1
) -> Tensor:
    """Feed `prefill_length` tokens, and then `chunk_length` at a time, with the arguments that `generate` passes."""
    target_BT = inputs[-1]
    length = target_BT.shape[1]
    arguments: dict[str, Any] = {"use_cache": True, "return_dict": True}
    ids_argument = "input_ids"
    if model.config.is_encoder_decoder:
        source = inputs[0]
        source_mask = None if pad is None or source.is_floating_point() else (source != pad).long()
        arguments["encoder_outputs"] = model.get_encoder()(source, attention_mask=source_mask)
        arguments["attention_mask"] = source_mask
        ids_argument = "decoder_input_ids"
    cache_argument = _get_cache_argument(model)
    takes_cache_position = "cache_position" in inspect.signature(model.forward).parameters

    logits = []
    starts = [0, *range(prefill_length, length, chunk_length)]
    for start, end in zip(starts, [*starts[1:], length], strict=True):
        arguments[ids_argument] = target_BT[:, start:end]
        if takes_cache_position:
            arguments["cache_position"] = torch.arange(start, end, device=target_BT.device)
        result = model(**arguments)
        arguments[cache_argument] = result.get(cache_argument)
        logits.append(result.logits if "logits" in result else result[0])
    return torch.cat(logits, dim=1)
