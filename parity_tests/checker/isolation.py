"""Keeps a check from changing the user's model, random state or global settings."""

import contextlib
import copy
import functools
import random
import sys
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from reference.errors import require


@contextlib.contextmanager
def isolate_global_state(unfused: bool = True) -> Iterator[None]:
    """Seed all generators, enable gradients and disable `torch.compile`. Restore every setting on exit.

    With `unfused`, PyTorch's attention runs as separate matmuls and a softmax, which the recorder can see.
    """
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(np.errstate(all="ignore"))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        # Without these modules nothing is compiled, and `set_stance` would spend seconds importing the compiler.
        if "torch._dynamo" in sys.modules or "torch.nn.attention.flex_attention" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if unfused:
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
        yield


@contextlib.contextmanager
def use_default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Set PyTorch's default dtype to `dtype`, and restore it on exit."""
    previous_dtype = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous_dtype)


class ModelCopy(NamedTuple):
    """A copy of a model. `modules` and `tensors` include those in plain lists, attributes and closures."""

    model: nn.Module
    modules: list[nn.Module]
    tensors: list[Tensor]
    module_names: dict[int, str]  # from `id(module)` to "path (Class)", as `Recorder` takes it


def copy_model(model: nn.Module, share_parameters: bool = False) -> ModelCopy:
    """Deep-copy `model`, with its stored closures rebound to the copy and `torch.compile` wrappers removed.

    With `share_parameters`, the copy uses the parameters of `model`, and only the rest of its state is copied.
    """
    require(isinstance(model, nn.Module), f"the model must be an instance of nn.Module, not {model!r}")
    has_lazy_parameters = any(map(nn.parameter.is_lazy, model.parameters()))
    require(not has_lazy_parameters, "the model has uninitialized lazy layers: run it once first")
    memo: dict[int, Any] = {id(parameter): parameter for parameter in model.parameters()} if share_parameters else {}
    with _DetachedCopyMode():
        model_copy = _ClosureCopier(memo).rebind(copy.deepcopy(model, memo))
    copies = list(memo.values())
    modules = [value for value in copies if isinstance(value, nn.Module)]
    tensors = [value for value in copies if isinstance(value, Tensor)]
    # A stateless module outside the module tree only wraps a function, whose caller is the better name to report.
    stateful_modules = [module for module in modules if list(module.parameters())]
    module_names = {id(module): type(module).__name__ for module in [model_copy, *stateful_modules]}
    for name, module in model_copy.named_modules():
        if name:
            module_names[id(module)] = f"{name} ({type(module).__name__})"
    return ModelCopy(model_copy, modules, tensors, module_names)


class _DetachedCopyMode(TorchFunctionMode):
    """Lets `deepcopy` copy a tensor that has a `grad_fn`, such as the attention weights that a model has kept."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return args[0].detach().clone().requires_grad_(args[0].requires_grad)
        return func(*args, **(kwargs or {}))


class _ClosureCopier:
    """Completes a `deepcopy` that used `memo`. `deepcopy` shares functions, whose closures refer to the original."""

    def __init__(self, memo: dict[int, Any]) -> None:
        self.memo = memo
        self.replacements: dict[int, tuple[Any, Any]] = {}  # from an id to that object and its replacement

    def rebind(self, value: Any) -> Any:
        """Return `value`, which is part of the copy, with copied closures and without `torch.compile` wrappers."""
        if id(value) in self.replacements:
            return self.replacements[id(value)][1]
        if isinstance(value, nn.Module) and "_orig_mod" in value._modules:
            return self.rebind(value._modules["_orig_mod"])
        if isinstance(value, FunctionType):
            return self._copy_function(value)
        if isinstance(value, functools.partial):
            return functools.partial(self.rebind(value.func), *self.rebind(value.args), **self.rebind(value.keywords))
        if type(value) is tuple:
            return tuple(map(self.rebind, value))
        self.replacements[id(value)] = value, value
        if isinstance(value, nn.Module):
            self.rebind(vars(value))
        elif isinstance(value, list):
            value[:] = map(self.rebind, value)
        elif type(value) in (dict, OrderedDict):
            value.update({key: self.rebind(item) for key, item in value.items()})
        return value

    def _copy_function(self, function: FunctionType) -> Any:
        if hasattr(function, "_torchdynamo_orig_callable"):
            return self._copy_captured(function._torchdynamo_orig_callable)
        cells = function.__closure__ or ()
        cell_copies = tuple(CellType() for _ in cells)
        function_copy = FunctionType(function.__code__, function.__globals__, function.__name__, closure=cell_copies)
        self.replacements[id(function)] = function, function_copy  # before the cells, which may refer to the function
        function_copy.__dict__.update(function.__dict__)
        function_copy.__defaults__ = tuple(map(self._copy_captured, function.__defaults__ or ()))
        keyword_defaults = function.__kwdefaults__ or {}
        function_copy.__kwdefaults__ = {name: self._copy_captured(value) for name, value in keyword_defaults.items()}
        for cell, cell_copy in zip(cells, cell_copies, strict=True):
            with contextlib.suppress(ValueError):  # an empty cell
                cell_copy.cell_contents = self._copy_captured(cell.cell_contents)
        return function_copy

    def _copy_captured(self, value: Any) -> Any:
        is_copied = id(value) in self.memo or _may_hold_state(value)
        return self.rebind(copy.deepcopy(value, self.memo)) if is_copied else value


def _may_hold_state(value: Any) -> bool:
    """Return whether `value`, a closure variable or a default argument, may lead to a module or a tensor."""
    if isinstance(value, MethodType):
        return isinstance(value.__self__, nn.Module)
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return not value or any(map(_may_hold_state, items))  # an empty container may be a cache or a log
    return isinstance(value, nn.Module | Tensor | FunctionType | functools.partial)
