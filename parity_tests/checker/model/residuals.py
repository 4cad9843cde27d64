"""Checks each sublayer's residual connection, and the placement of the norms around it."""

import os
import re
from dataclasses import dataclass, field

from parity_tests.checker.model.report import Report, Topic
from parity_tests.checker.model.steps import Defect, Kind, Step
from parity_tests.checker.model.subgraphs import is_trainable
from parity_tests.checker.model.sublayers import RESCALING_KINDS, Sublayer, is_sigmoid_gate


@dataclass(eq=False)
class Residual:
    """How `sublayer` is connected: total = base + update."""

    sublayer: Sublayer
    update_steps: list[Step]  # the sublayer's output, and then each step on the way to the sum
    total: Step | None = None
    base: Step | None = None  # None unless the connection is verified
    sum_steps: list[Step] = field(default_factory=list)
    terms: list[Step] = field(default_factory=list)  # of `total`, with repetitions
    reads_stream: bool = False  # its input is known to come from the embedding or from an earlier sublayer

    def drops_input(self) -> bool:
        """Return whether the residual stream is known to pass only through projections."""
        chain = self.sublayer.get_input_chain()
        consumers = [consumer for step in chain for consumer in step.consumers if consumer not in chain]
        output = self.sublayer.output
        input_width = self.sublayer.input_projections[0].details.input_width
        if output.kind is Kind.PROJECTION and output.details.output_width != input_width:
            return False  # a bottleneck, whose input cannot be added to its output
        return self.reads_stream and all(consumer.kind in (Kind.PROJECTION, Kind.NORM) for consumer in consumers)

    def may_have_unknown_norm(self) -> bool:
        """Return whether a step that is not a known norm is at a valid norm position."""
        steps = [*self.get_input_branch(), *self.update_steps]
        if self.total:
            steps.extend(_follow_sole_consumers(self.total, {*RESCALING_KINDS, Kind.UNKNOWN, Kind.ACTIVATION}))
        return any(step.kind in (Kind.UNKNOWN, Kind.ACTIVATION) for step in steps)

    def get_input_branch(self) -> list[Step]:
        """Return the steps between the residual stream and the sublayer."""
        chain = self.sublayer.get_input_chain()
        return chain[: chain.index(self.base)] if self.base else []

    def get_input_norms(self) -> list[Step]:
        return [step for step in self.get_input_branch() if step.kind is Kind.NORM]

    def get_update_norms(self) -> list[Step]:
        return [step for step in self.update_steps if step.kind is Kind.NORM]

    def get_output_norms(self) -> list[Step]:
        """Return the norms on the residual stream itself that follow the sum."""
        steps = _follow_sole_consumers(self.total, RESCALING_KINDS) if self.total else []
        return [step for step in steps if step.kind is Kind.NORM]


def find_residual(sublayer: Sublayer) -> Residual:
    """Follow the output of `sublayer` to the sum that it is added to, if there is one."""
    kinds = {*RESCALING_KINDS, Kind.ACTIVATION, Kind.PRODUCT, Kind.UNKNOWN}
    update_steps = _follow_sole_consumers(sublayer.output, kinds)
    residual = Residual(sublayer, update_steps)
    consumers = update_steps[-1].consumers
    if len(consumers) == 1 and consumers[0].kind is Kind.SUM:
        following_steps = _follow_sole_consumers(consumers[0], {Kind.SUM, Kind.SCALE})
        residual.total = [step for step in following_steps if step.kind is Kind.SUM][-1]
    return residual


def verify_residuals(residuals: list[Residual], embedding_steps: set[Step], report: Report) -> list[Step]:
    """Add a defect for each wrong residual connection, and return the steps that have a role in the right ones."""
    updates = {residual.update_steps[-1] for residual in residuals}
    stream_steps = {step for step in embedding_steps if step.kind in (Kind.EMBEDDING, Kind.FEATURES, Kind.PROJECTION)}
    for residual in residuals:
        stream_steps.add(residual.total or residual.sublayer.output)
    known_steps = []
    for residual in residuals:
        residual.reads_stream = residual.sublayer.get_input_chain()[-1] in stream_steps
        known_steps.extend(_verify_update(residual, report))
        if residual.total:
            _collect_terms(residual, residual.total, {*updates, *residual.sublayer.get_input_chain()})
            known_steps.extend(residual.sum_steps)
            _verify_sum(residual, residual.total, updates, embedding_steps, report)
            continue
        update = residual.sublayer.output
        reader = update.consumers[0].node if update.consumers else update.node
        if not residual.drops_input():
            expected = "the sublayer's update to be added to its input"
            defect = Defect(expected, residual.update_steps[-1].node, "summed", is_unexplained=True)
        else:
            defect = Defect("a sublayer without its residual connection", reader, "summed", reader.location.caller)
        update.defects.append(defect)
    return known_steps


def _follow_sole_consumers(step: Step, kinds: set[Kind]) -> list[Step]:
    steps = [step]
    while len(steps[-1].consumers) == 1 and steps[-1].consumers[0].kind in kinds:
        steps.append(steps[-1].consumers[0])
    return steps


def _verify_update(residual: Residual, report: Report) -> list[Step]:
    """Return the steps between the sublayer's output and the sum that are a known design or a known bug."""
    activation_names = {step.name for step in residual.sublayer.steps if step.kind is Kind.ACTIVATION}
    known_steps = []
    for step in residual.update_steps[1:]:
        gate = next(filter(is_sigmoid_gate, step.inputs), None)
        if step.kind is Kind.PRODUCT and gate:
            gate_steps = gate.get_chain({Kind.SCALE, Kind.ACTIVATION})
            residual.sublayer.input_projections.append(gate_steps[-1])
            known_steps.extend([step, *gate_steps])
            report.add_design_property(Topic.OTHER, "a sigmoid gate on an update")
        elif step.inputs == [residual.sublayer.output] and step.name in activation_names and residual.total:
            step.defects.append(Defect(f"feed_forward with a second {step.name} at the end", step.node, "update"))
            known_steps.append(step)
        elif step.kind is Kind.SCALE:
            report.add_design_property(Topic.OTHER, "scaled updates")
    return known_steps


def _collect_terms(residual: Residual, step: Step, leaves: set[Step]) -> None:
    """Expand the sum `step` into `residual.terms`, through the sums and scales that nothing else reads."""
    residual.sum_steps.append(step)
    for term in step.inputs * 2 if step.name == "doubled" else step.inputs:
        if term not in leaves and term.kind in (Kind.SUM, Kind.SCALE) and len(term.consumers) == 1:
            _collect_terms(residual, term, leaves)
        else:
            residual.terms.append(term)


def _verify_sum(
    residual: Residual, total: Step, updates: set[Step], embedding_steps: set[Step], report: Report
) -> None:
    chain = residual.sublayer.get_input_chain()
    bases = [term for term in residual.terms if term in chain]
    other_terms = []
    for term in residual.terms:
        unscaled_term = term.get_chain({Kind.SCALE})[-1]
        if term in chain or term in updates:
            continue
        if unscaled_term in embedding_steps and bases and any(step.weight for step in residual.sum_steps):
            report.add_design_property(Topic.OTHER, "weighted skip connections from the embedding")
        else:
            other_terms.append(term)
    is_weighted = any(step.kind is Kind.SCALE for step in residual.sum_steps)
    if len(bases) > 1 and not is_weighted:
        defect = Defect("a residual connection that is added twice", total.node, "summed")
    elif not bases and residual.drops_input():
        description = "a residual connection from an earlier state than this sublayer's input"
        if not other_terms:
            description = "a sublayer without its residual connection"
        defect = Defect(description, total.node, "summed")
    elif len(set(bases)) != 1 or other_terms:
        defect = Defect("the sublayer's update to be added to its input", total.node, "summed", is_unexplained=True)
    else:
        residual.base = bases[0]
        if is_weighted:
            report.add_design_property(Topic.OTHER, "a scaled residual stream")
        return
    residual.sublayer.output.defects.append(defect)


def verify_norm_placement(residuals: list[Residual], embedding: Step, report: Report) -> None:
    """Describe the norm placement of one stack, and add a defect for each sublayer that has none."""
    first = residuals[0]
    last = residuals[-1]
    has_embedding_norm = bool(first.base and first.base.kind is Kind.NORM)
    if first.base and has_embedding_norm and not first.get_input_norms() and _is_in_layer(first, embedding):
        description = (
            "pre-norm whose residual connection starts after the norm: norm(x) + f(norm(x)), not x + f(norm(x))"
        )
        _add_defect(first, description, choice="residual_after_norm")
        return
    if has_embedding_norm:
        report.add_design_property(Topic.EMBEDDING_NORM, "a norm after the embedding")
    is_stream_normalized = any(residual.get_output_norms() for residual in residuals[:-1])
    has_branch_norms = any(residual.get_input_norms() or residual.get_update_norms() for residual in residuals)
    is_post_norm = is_stream_normalized or not has_branch_norms
    for residual in residuals:
        if not residual.base or residual.may_have_unknown_norm():
            continue
        if residual.get_input_norms():
            report.add_design_property(
                Topic.NORM_PLACEMENT, "sandwich norms" if residual.get_update_norms() else "pre-norm"
            )
        elif residual.get_output_norms() and is_post_norm:
            report.add_design_property(Topic.NORM_PLACEMENT, "post-norm")
        elif residual.get_update_norms():
            report.add_design_property(Topic.NORM_PLACEMENT, "a norm on each update")
            if is_stream_normalized or not last.get_output_norms():
                description = "a norm of the update alone: x + norm(f(x)), not norm(x + f(x))"
                _add_defect(residual, description, choice="update_norm")
        elif any(
            step.weight and is_trainable(step.weight) for step in residual.update_steps if step.kind is Kind.SCALE
        ):
            report.add_design_property(Topic.NORM_PLACEMENT, "a learned scale instead of a norm")
        elif residual is not first or not has_embedding_norm:
            _add_defect(residual, "a sublayer with no norm, either before it or after it", choice="no_norm")
    sublayer_norm_count = int(is_post_norm and not last.get_input_norms())
    has_final_norm = len(last.get_output_norms()) > sublayer_norm_count
    report.add_design_property(Topic.FINAL_NORM, "a final norm" if has_final_norm else "no final norm")


def _add_defect(residual: Residual, description: str, choice: str) -> None:
    node = (residual.total or residual.sublayer.output).node
    residual.sublayer.output.defects.append(Defect(description, node, "summed", node.location.caller, choice))


def _is_in_layer(residual: Residual, embedding: Step) -> bool:
    """Return whether the norm that `residual` starts from is in the same numbered module as its sublayer.

    BART's embedding norm computes the same values as that bug, so only the module that owns the norm tells them apart.
    """
    steps = [residual.base or embedding, residual.sublayer.input_projections[0]]
    layer = re.match(r"(.*\.)?\d+\.", os.path.commonprefix([step.node.location.module for step in steps]))
    return bool(layer and not embedding.node.location.module.startswith(layer[0]))
