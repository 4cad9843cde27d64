"""`check_training`: runs a few training steps on a copy of the model, and checks the loss and the updates."""

import importlib
from dataclasses import dataclass, field

import numpy as np
from torch import nn

from parity_tests.checker import known_bugs
from parity_tests.checker.calling import ModelError, validate_pad
from parity_tests.checker.dataflow import SOFTMAX_OPS, find_activations
from parity_tests.checker.findings import Finding, Unexplained, format_findings
from parity_tests.checker.isolation import isolate_global_state
from parity_tests.checker.recorder import Node
from parity_tests.checker.source_location import SourceLocation
from parity_tests.checker.training import labels, loss
from parity_tests.checker.training.runner import BATCH_SHAPE, MakeStep, StepRunner
from parity_tests.checker.training.step_recorder import OperationKey, find_output_projections
from parity_tests.checker.training.updates import format_names
from reference.errors import ParityError, require

_MIN_CALL_COUNT = 3
# A step may accumulate gradients over many calls, and GradScaler skips the updates that overflow.
_MAX_CALL_COUNT = 40
_MAX_PROBE_COUNT = 8


@dataclass
class _Report:
    findings: list[Finding] = field(default_factory=list)  # bugs
    unverified: list[Finding] = field(default_factory=list)  # limits of the checker
    verified: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_sequence_first: bool = False  # the step shifts, and the model attends, along the first axis of the ids


def check_training(model: nn.Module, make_step: MakeStep, pad: int | None = 0) -> str:
    """Raise `ParityError` unless the training step learns to predict the next token. Return a summary if it does.

    `make_step(model)` gets a copy of `model`, creates the optimizer, and returns `step(ids)` or `step(source, target)`.
    The step gets random ids as (batch, length), padded on the right with `pad` unless that is None. It must shift
    them, compute the loss and update the weights. `Unexplained` is raised if part of it could not be verified.
    """
    __tracebackhide__ = True
    validate_pad(pad)
    require(callable(make_step), f"make_step must be a function that takes the model, not {make_step!r}")
    importlib.import_module("torch._dynamo")  # so that `isolate_global_state` also disables a compilation in the step
    report = _run_checks(model, make_step, pad, is_sequence_first=False)
    if report.is_sequence_first:
        report = _run_checks(model, make_step, pad, is_sequence_first=True)
    subject = f"The training step of {type(model).__name__}"
    if report.findings:
        raise ParityError(f"{subject} fails the check.\n\n{format_findings(report.findings)}")
    summary = " ".join([f"Verified: {'; '.join(report.verified)}.", *report.notes])
    if report.unverified:
        raise Unexplained(f"{subject} could not be fully checked.\n\n{format_findings(report.unverified)}\n\n{summary}")
    return summary


def _run_checks(model: nn.Module, make_step: MakeStep, pad: int | None, is_sequence_first: bool) -> _Report:
    report = _Report()
    with isolate_global_state():
        try:
            runner = StepRunner(model, make_step, pad, is_sequence_first)
            with runner.monitor.register_hooks():
                _TrainingCheck(runner, report).run()
        except ModelError as error:
            report.findings.append(error.to_finding())
    return report


class _TrainingCheck:
    def __init__(self, runner: StepRunner, report: _Report) -> None:
        self.runner = runner
        self.monitor = runner.monitor
        self.report = report

    def run(self) -> None:
        if not self._check_finite_weights("before the first step", nodes=[]):
            return
        is_untrained = loss.is_untrained(self.runner.model)
        nodes = self.runner.run_step(self.runner.sample_batch()).nodes
        self.runner.set_vocabulary_sizes(nodes)
        projections = find_output_projections(nodes)
        if projections:
            self._check_first_loss(loss.find_loss_nodes(nodes, projections[0]), is_untrained)
        while self._check_finite_weights(f"after call {self.runner.call_count} of the step", nodes):
            if self._should_stop_calling():
                self.report.verified.append(f"the weights are finite after {self.runner.call_count} calls")
                self._check_labels(frozenset(map(OperationKey.from_node, projections)))
                self._check_updates()
                return
            nodes = self.runner.run_step(self.runner.sample_batch()).nodes

    def _should_stop_calling(self) -> bool:
        """Return whether an update has run, or never will. `_check_labels` makes one further call."""
        if self.runner.call_count < _MIN_CALL_COUNT:
            return False
        has_changed = any(state.has_changed for state in self.monitor.states.values())
        is_updated = has_changed or self.monitor.updating_call_count >= _MIN_CALL_COUNT
        return is_updated or bool(self.monitor.build_findings()) or self.runner.call_count >= _MAX_CALL_COUNT

    def _check_finite_weights(self, time: str, nodes: list[Node]) -> bool:
        """Return whether all the weights are finite. If not, report the first of `nodes` that is not."""
        names = [name for name, weight in self.runner.model.named_parameters() if not weight.isfinite().all()]
        if not names:
            return True
        message = f"These weights are not finite {time}: {format_names(names)}."
        activations = find_activations(nodes)
        first_node = next((node for node in nodes if node in activations and node.tensor.isnan().any()), None)
        if first_node:
            message += f" The first NaN in the forward pass is the result of `{first_node.op}`."
        elif nodes:
            message += (
                " The forward pass has no NaN, so look at the gradients, the learning rate and the optimizer's ε."
            )
        else:
            message += " A parameter that is created by torch.empty must be initialized."
        self.report.findings.append(Finding(message, first_node.location if first_node else None))
        return False

    def _check_first_loss(self, loss_nodes: list[Node], is_untrained: bool) -> None:
        finding = loss.check_first_loss(loss_nodes)
        if finding is None:
            self.report.verified.append("the first loss is not far above ln V")
        elif is_untrained:
            self.report.findings.append(finding)
        else:
            self.report.notes.append("The first loss was not checked: a trained model's is high on random tokens.")

    def _check_updates(self) -> None:
        self.report.findings.extend(self.monitor.build_findings())
        states = self.monitor.states.values()
        if not any(state.has_changed for state in states):
            message = f"No weight changed in {self.runner.call_count} calls. Is optimizer.step() missing?"
            is_still_accumulating = not self.monitor.updating_call_count
            if is_still_accumulating:
                self.report.unverified.append(Finding(message))
            elif not self.report.findings:
                self.report.findings.append(Finding(message, self.monitor.optimizer_location))
            return
        self.report.verified.append("every parameter that gets a gradient is updated, and no gradient is used twice")
        if unused_names := [state.name for state in states if not state.has_had_gradient and not state.has_changed]:
            self.report.notes.append(f"These parameters got no gradient: {format_names(unused_names)}.")

    def _check_labels(self, output_keys: frozenset[OperationKey]) -> None:
        """Call the step with random logits, and read its labels from their gradient."""
        for _ in range(_MAX_PROBE_COUNT):
            batch = self.runner.sample_batch()
            recorder = self.runner.run_step(batch, output_keys)
            gradients = [loss.LogitGradient.from_projection(*item) for item in recorder.logit_gradients.items()]
            if all(np.isfinite(gradient.gradient_NV).all() for gradient in gradients):
                break  # otherwise, GradScaler lowers its scale and the next call may not overflow
        if not gradients:
            message = "The loss was not checked, because no output projection with a gradient was found."
            self.report.unverified.append(Finding(message))
            return

        loss_nodes = loss.find_loss_nodes(recorder.nodes, gradients[0].projection)
        form = loss.classify_loss(gradients)
        location = loss.locate_loss(loss_nodes)
        if form.bug:
            self.report.findings.append(Finding(form.bug, loss.locate_loss(loss_nodes, form.bug)))
        elif form.is_cross_entropy:
            self.report.verified.append("the loss is a cross-entropy over the vocabulary")
        else:
            message = "The gradient at the logits is not that of a cross-entropy with one label for each position."
            self.report.unverified.append(Finding(message, location))
        if form.is_cross_entropy or form.bug == known_bugs.SOFTMAX_BEFORE_LOSS:
            self._check_label_positions(gradients, batch["target"], location, recorder.nodes)

    def _check_label_positions(
        self, gradients: list[loss.LogitGradient], ids_BT: np.ndarray, location: SourceLocation, nodes: list[Node]
    ) -> None:
        micro_batches = [labels.find_labeled_positions(gradient, ids_BT) for gradient in gradients]
        if None in micro_batches:
            message = "The labels were not checked, because the rows of the logits could not be traced to the ids."
            self.report.unverified.append(Finding(message, gradients[0].projection.location))
            return
        positions = labels.LabeledPositions(*map(np.concatenate, zip(*filter(None, micro_batches), strict=True)))
        pad = self.runner.sampler.pad
        descriptions = labels.describe_label_bugs(positions, ids_BT, pad)
        self.report.findings.extend(Finding(description, location) for description in descriptions)
        if known_bugs.LABELS_SHIFTED_ALONG_BATCH in descriptions:
            key_counts = [node.tensor.shape[-1] for node in nodes if node.op in SOFTMAX_OPS]
            self.report.is_sequence_first = BATCH_SHAPE.row_count - 1 in key_counts
        token = "masked token" if labels.is_masked_token_objective(positions, ids_BT) else "next token"
        self.report.verified.append(f"each of {len(positions.labels_N)} labels is the {token}")
        if pad is not None:
            self.report.verified.append("padding is ignored")
