"""Checks a module that has its own sizes and weights, as one part of a small model that is otherwise correct."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from parity_tests.checker.comparison.checker import compare_models
from parity_tests.checker.isolation import copy_model, isolate_global_state, use_default_dtype
from parity_tests.checker.model.checker import check_model
from parity_tests.checker.recorder import UpcastMode
from parity_tests.checker.tolerance import get_precision_name
from reference.config import PAD
from reference.errors import InputError, ParityError

# Calls a module. Its arguments are (module, states, ids), or (module, states, context, may_attend) for attention.
ModuleCall = Callable[..., Any]

_VOCABULARY_SIZE = 20
_MAX_LENGTH = 300


def _call_torch_attention(module: nn.MultiheadAttention, states: Tensor, context: Tensor, may_attend: Tensor) -> Tensor:
    is_blocked = ~may_attend[:, 0].repeat_interleave(module.num_heads, dim=0)
    batch_axis = 0 if module.batch_first else 1
    states = states.transpose(0, batch_axis)
    context = context.transpose(0, batch_axis)
    output, _ = module(states, context, context, attn_mask=is_blocked)
    return output.transpose(0, batch_axis)


_STATE_CALLS: dict[str, ModuleCall] = {"(states)": lambda module, states, ids: module(states)}
_SELF_ATTENTION_CALLS: dict[str, ModuleCall] = {
    "(states, may_attend)": lambda module, states, context, mask: module(states, mask[..., : states.shape[1]]),
    "(states), with a causal mask of its own": lambda module, states, context, mask: module(states),
}
_ATTENTION_CALLS: dict[str, ModuleCall] = {
    "the arguments of nn.MultiheadAttention": _call_torch_attention,
    "(queries, keys, values, may_attend)": lambda module, states, context, mask: module(states, context, context, mask),
    "(queries, keys, values, a mask with no axis for heads)": (
        lambda module, states, context, mask: module(states, context, context, mask[:, 0])
    ),
    "(states, context, may_attend)": lambda module, states, context, mask: module(states, context, mask),
    **_SELF_ATTENTION_CALLS,
}
# The signatures that each component's module may have, in the order in which they are tried.
_CALLS_BY_COMPONENT: dict[str, dict[str, ModuleCall]] = {
    "layer_norm": _STATE_CALLS,
    "rms_norm": _STATE_CALLS,
    "feed_forward": _STATE_CALLS,
    "sinusoids": _STATE_CALLS | {"(ids)": lambda module, states, ids: states + module(ids)},
    "embed": {"(ids)": lambda module, states, ids: module(ids)},
    "multi_head_attention": _ATTENTION_CALLS,
}
# The phrases that `check_model`'s description must contain. No other part of the harness produces them.
_EXPECTED_PHRASES = {
    "layer_norm": ["LayerNorm"],
    "rms_norm": ["RMSNorm"],
    "sinusoids": ["sinusoidal positions"],
    "embed": ["sinusoidal positions", "embeddings × √d"],
}


def is_harness_required(name: str, module: nn.Module) -> bool:
    """Return False for a module without weights or tables that takes the component's arguments, like a function."""
    if name not in _CALLS_BY_COMPONENT:
        return False
    return bool(module.state_dict()) or len(inspect.signature(module.forward).parameters) == 1


def check_module_in_harness(name: str, module: nn.Module, dtype: torch.dtype) -> None:
    """Raise `ParityError` unless `module` implements the component `name`, and gives the same outputs in `dtype`."""
    __tracebackhide__ = True
    precision = get_precision_name(dtype)
    with isolate_global_state(), use_default_dtype(torch.float64):
        module_copy = copy_model(module).model.cpu().double()
        module_call, width = _find_call_and_width(name, module_copy)
        harness = _Harness(name, module_copy, module_call, width)
        source, target = torch.randint(PAD + 1, _VOCABULARY_SIZE, (2, 4, 8))
    heading = f"{type(module).__name__} differs from the oracle's {name}"
    try:
        description = check_model(harness)
    except ParityError as error:
        harness_prefixes = (_Harness.__name__, "Verified", "  The first tensor")
        lines = [line for line in str(error).splitlines() if not line.startswith(harness_prefixes)]
        if name == "feed_forward":
            lines.append("If it has a norm or a residual connection of its own, give its whole model to check_model.")
        raise type(error)("\n".join([f"{heading}.", *lines])) from None
    for phrase in _EXPECTED_PHRASES.get(name, []):
        if phrase not in description:
            raise ParityError(f"{heading}, which has {phrase}.")
    if dtype != torch.float64:
        try:
            compare_models(harness, copy_model(harness).model.to(dtype), source, target)
        except ParityError as error:
            _, _, findings = str(error).partition("\n")
            raise type(error)(f"{heading} in {precision}, though not in float64.\n{findings}") from None


def _get_first_output(result: Any) -> Tensor:
    return result[0] if isinstance(result, tuple) else result


def _list_candidate_widths(module: nn.Module) -> list[int]:
    """Return the distinct sizes of the tensors in `module`, last axes first, and then a default width."""
    tensors = list(module.state_dict().values())
    tensors.extend(value for value in vars(module).values() if isinstance(value, Tensor))
    sizes = [size for tensor in tensors for size in reversed(tensor.shape) if size > 1]
    return list(dict.fromkeys([*sizes, *getattr(module, "normalized_shape", ()), 16]))


def _find_call_and_width(name: str, module: nn.Module) -> tuple[ModuleCall, int]:
    """Return a call and a width for which `module` returns states of its input's shape, or raise `InputError`."""
    module_calls = _CALLS_BY_COMPONENT[name]
    failures = []
    for width in _list_candidate_widths(module):
        states = torch.ones(2, 3, width)
        other_arguments = [torch.ones(2, 3, dtype=torch.long)]
        if name == "multi_head_attention":
            other_arguments = [torch.ones(2, 5, width), torch.ones(2, 1, 3, 5, dtype=torch.bool)]
        for signature, module_call in module_calls.items():
            try:
                with torch.no_grad(), UpcastMode():
                    shape = _get_first_output(module_call(module, states, *other_arguments)).shape
            except Exception as error:
                failures.append(f"given {signature}, it raised {error!r}")
                continue
            if shape == states.shape:
                return module_call, width
            failures.append(f"given {signature}, it returned the shape {tuple(shape)}, not {tuple(states.shape)}")
    first_width_failures = "".join(f"\n  {failure}" for failure in failures[: len(module_calls)])
    raise InputError(f"this module cannot be called as {name}, with the batch first:{first_width_failures}")


class _Harness(nn.Module):
    """A pre-norm encoder layer and decoder layer. `module` replaces the component `name` in the decoder."""

    def __init__(self, name: str, module: nn.Module, module_call: ModuleCall, width: int) -> None:
        super().__init__()
        self.name = name
        self.module = module
        self.module_call = module_call
        is_attention = name == "multi_head_attention"
        supports_cross_attention = is_attention and module_call not in _SELF_ATTENTION_CALLS.values()
        self.self_attention = module if is_attention else None
        self.cross_attention = copy_model(module).model if supports_cross_attention else None
        self.tokens = nn.Embedding(_VOCABULARY_SIZE, width)
        self.positions = nn.Embedding(_MAX_LENGTH, width)
        norm_class = nn.RMSNorm if name == "layer_norm" else nn.LayerNorm
        self.norms = nn.ModuleList(norm_class(width) for _ in range(5))
        self.attentions = nn.ModuleList(nn.MultiheadAttention(width, 1, batch_first=True) for _ in range(3))
        self.mlps = nn.ModuleList(nn.Sequential(nn.Linear(width, 8), nn.ReLU(), nn.Linear(8, width)) for _ in range(2))

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        source_mask = (source != PAD)[:, None, None]
        memory = self.tokens(source) + self.positions.weight[: source.shape[1]]
        memory = memory + self._attend(0, memory, source_mask)
        memory = memory + self.mlps[0](self.norms[3](memory))

        states = self._embed_target(target)
        causal_mask = torch.ones(target.shape[1], target.shape[1], dtype=torch.bool).tril()
        states = states + self._attend(1, states, causal_mask, module=self.self_attention)
        states = states + self._attend(2, states, source_mask, module=self.cross_attention, memory=memory)
        normalized = self._call_module(states, target) if self.name.endswith("_norm") else self.norms[4](states)
        update = self._call_module(normalized, target) if self.name == "feed_forward" else self.mlps[1](normalized)
        return (states + update) @ self.tokens.weight.T

    def _call_module(self, states: Tensor | None, target: Tensor) -> Tensor:
        return _get_first_output(self.module_call(self.module, states, target))

    def _embed_target(self, target: Tensor) -> Tensor:
        if self.name == "embed":
            return self._call_module(None, target)
        if self.name == "sinusoids":
            return self._call_module(self.tokens(target), target)
        return self.tokens(target) + self.positions.weight[: target.shape[1]]

    def _attend(
        self, index: int, states: Tensor, mask: Tensor, module: nn.Module | None = None, memory: Tensor | None = None
    ) -> Tensor:
        """Run attention sublayer `index`, with `module` or, if that is None, with PyTorch's attention."""
        normalized = self.norms[index](states)
        context = normalized if memory is None else memory
        may_attend = mask.expand(len(states), 1, states.shape[1], context.shape[1])
        module_call: ModuleCall = self.module_call if module else _call_torch_attention
        return _get_first_output(module_call(module or self.attentions[index], normalized, context, may_attend))
