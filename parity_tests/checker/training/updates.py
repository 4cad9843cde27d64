"""Follows each parameter's gradient from the backward pass to the update, over several training steps."""

import contextlib
import functools
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from parity_tests.checker import known_bugs
from parity_tests.checker.findings import Finding
from parity_tests.checker.recorder import flatten_arguments, get_mutated_arguments
from parity_tests.checker.source_location import SourceLocation, locate_frames
from parity_tests.checker.training.step_recorder import is_in_backward_pass
from reference.errors import require

_MAX_LISTED_NAMES = 6
_MIN_REPEAT_COUNT = 3  # of updates, before a learning rate of 0 or a new optimizer counts as a bug
_NON_READING_OPS = ("zero_", "_foreach_zero_", "fill_", "detach", "detach_")
_ORIGINAL_MODEL_MESSAGE = (
    "the step uses the parameters of the original model: make_step(model) must create its optimizer from the copy "
    "that it is given, and the step must call that copy"
)


@dataclass(eq=False)
class ParameterState:
    name: str
    parameter: Tensor
    previous_value: Tensor  # at the end of the previous call of the step
    has_had_gradient: bool = False
    is_gradient_unread: bool = False  # no operator has read the gradient since the last backward pass
    is_gradient_applied: bool = False  # an update has used the gradient since the last backward pass
    had_gradient_before_backward: bool = False
    has_changed: bool = False
    discard_location: SourceLocation | None = None  # of a backward pass whose predecessor's gradient was never read
    optimizers: list[Optimizer] = field(default_factory=list)  # contain the parameter and have called step()


class UpdateMonitor:
    """Monitors the trainable parameters of `model`, a copy of `original_model`, which the step must not modify."""

    def __init__(self, model: nn.Module, original_model: nn.Module) -> None:
        self.states = {
            id(parameter): ParameterState(name, parameter, parameter.detach().clone())
            for name, parameter in model.named_parameters()
            if parameter.requires_grad
        }
        self.original_ids = {id(parameter) for parameter in original_model.parameters()}
        self.findings: list[Finding] = []
        self.has_run_backward = False
        self.updating_call_count = 0  # of the calls of the step that ran an optimizer or changed a weight
        self.learning_rates: list[float] = []  # the largest in each call of `Optimizer.step`
        self.optimizer_location: SourceLocation | None = None
        self._unread_gradients: dict[int, list[ParameterState]] = {}  # by the address of their storage
        self._has_optimizer_stepped = False

    @contextlib.contextmanager
    def register_hooks(self) -> Iterator[None]:
        for state in self.states.values():
            state.parameter.register_hook(functools.partial(self._before_accumulation, state))
            state.parameter.register_post_accumulate_grad_hook(functools.partial(self._after_accumulation, state))
        with (
            register_optimizer_step_pre_hook(self._before_optimizer_step),
            register_optimizer_step_post_hook(self._after_optimizer_step),
        ):
            yield

    def observe_operator(self, operator: Any, args: Any, kwargs: Any) -> None:
        """Record the gradients that `operator` reads. Raise `InputError` before it can modify the original model."""
        if is_in_backward_pass():
            self.has_run_backward = True
            return
        tensors = [value for value in flatten_arguments((args, kwargs)) if isinstance(value, Tensor)]
        modified_tensors = get_mutated_arguments(operator, args, kwargs)
        if torch.is_grad_enabled():
            modified_tensors.extend(tensor for tensor in tensors if tensor.requires_grad)
        require(not any(id(tensor) in self.original_ids for tensor in modified_tensors), _ORIGINAL_MODEL_MESSAGE)
        if self._unread_gradients and operator.overloadpacket.__name__ not in _NON_READING_OPS:
            for tensor in tensors:
                for state in self._unread_gradients.pop(_get_address(tensor), []):
                    state.is_gradient_unread = False

    def end_call(self) -> None:
        """Record the weights that the call of the step has changed."""
        has_any_changed = False
        for state in self.states.values():
            if torch.equal(state.parameter, state.previous_value):
                continue
            state.previous_value.copy_(state.parameter.detach())
            state.has_changed = True
            has_any_changed = True
            if not state.optimizers and not state.is_gradient_unread:  # a manual update
                state.is_gradient_applied = True
        if has_any_changed or self._has_optimizer_stepped:
            self.updating_call_count += 1
        self._has_optimizer_stepped = False

    def build_findings(self) -> list[Finding]:
        """Return the findings of all the calls so far."""
        if not self.has_run_backward:
            return [Finding("The step never calls backward(), so no gradient is computed.")]
        findings = list(self.findings)
        if len(self.learning_rates) >= _MIN_REPEAT_COUNT and not any(self.learning_rates):
            findings.append(Finding(known_bugs.ZERO_LEARNING_RATE, self.optimizer_location))
        for state in self.states.values():
            # A parameter that is missing from the optimizer also loses its gradients, but has a finding of its own.
            if state.discard_location and (state.optimizers or state.has_changed or not self.updating_call_count):
                findings.append(Finding(known_bugs.EARLY_ZERO_GRAD, state.discard_location))
            if sum(bool(optimizer.state) for optimizer in state.optimizers) >= _MIN_REPEAT_COUNT:
                findings.append(Finding(known_bugs.RECREATED_OPTIMIZER, self.optimizer_location))
        if missing_names := self._list_parameters_without_update():
            message = (
                f"These parameters get gradients, but no optimizer updates them: {format_names(missing_names)}. "
                "Add them to an optimizer whose step() is called, or freeze them with requires_grad_(False)."
            )
            findings.append(Finding(message, self.optimizer_location))
        return findings

    def _list_parameters_without_update(self) -> list[str]:
        if not self.updating_call_count:
            return []
        states = [state for state in self.states.values() if state.has_had_gradient and not state.has_changed]
        if any(state.optimizers for state in self.states.values()):
            return [state.name for state in states if not state.optimizers]
        # The update is manual, or uses master weights. A small one can leave a gain of 1 unchanged.
        return [state.name for state in states if state.parameter.ndim >= 2]

    def _before_accumulation(self, state: ParameterState, gradient: Tensor) -> None:
        state.had_gradient_before_backward = _is_nonzero(state.parameter.grad)
        state.has_had_gradient = state.has_had_gradient or _is_nonzero(gradient)

    def _after_accumulation(self, state: ParameterState, parameter: Tensor) -> None:
        """This hook does not run for `autograd.grad`, which accumulates nothing and so needs no `zero_grad`."""
        if state.is_gradient_applied and state.had_gradient_before_backward:
            self.findings.append(Finding(known_bugs.MISSING_ZERO_GRAD, _locate_caller()))
        if state.is_gradient_unread and not state.had_gradient_before_backward:
            state.discard_location = _locate_caller()
        state.is_gradient_applied = False
        state.is_gradient_unread = _is_nonzero(parameter.grad)
        if parameter.grad is not None:
            self._unread_gradients.setdefault(_get_address(parameter.grad), []).append(state)

    def _before_optimizer_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        require(
            not any(id(tensor) in self.original_ids for tensor in _list_tensors(optimizer)), _ORIGINAL_MODEL_MESSAGE
        )
        self.optimizer_location = _locate_caller()
        self.learning_rates.append(max(_get_learning_rate(group) for group in optimizer.param_groups))

    def _after_optimizer_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._has_optimizer_stepped = True
        for tensor in _list_tensors(optimizer):
            if state := self.states.get(id(tensor)):
                state.is_gradient_applied = True
                if optimizer not in state.optimizers:
                    state.optimizers.append(optimizer)


def format_names(names: list[str]) -> str:
    listed_names = ", ".join(names[:_MAX_LISTED_NAMES])
    remaining_count = len(names) - _MAX_LISTED_NAMES
    return f"{listed_names} and {remaining_count} more" if remaining_count > 0 else listed_names


def _list_tensors(optimizer: Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def _get_learning_rate(group: dict[str, Any]) -> float:
    """Return NaN for an optimizer that chooses its own step size, as Adafactor can."""
    learning_rate = group.get("lr")
    return torch.nan if learning_rate is None else float(learning_rate)


def _is_nonzero(gradient: Tensor | None) -> bool:
    return gradient is not None and bool(gradient.to_dense().count_nonzero())


def _get_address(tensor: Tensor) -> int:
    """Return a key that views of `tensor`, such as `tensor.data`, share with it."""
    with torch._C.DisableTorchFunction():  # the recorder would treat the access as an export to an external kernel
        return id(tensor) if tensor.is_sparse else tensor.untyped_storage().data_ptr()


def _locate_caller() -> SourceLocation:
    return locate_frames(traceback.walk_stack(sys._getframe(1)), module_names={})
