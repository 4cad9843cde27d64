"""Checks how the steps of a model are connected, and reports every step that has no role in a known design."""

import itertools
import math

from parity_tests.checker.findings import Finding
from parity_tests.checker.model import output_head, parameters
from parity_tests.checker.model.positions import OffsetVerifier, verify_embedding_scale
from parity_tests.checker.model.report import Report, Topic
from parity_tests.checker.model.residuals import Residual, find_residual, verify_norm_placement, verify_residuals
from parity_tests.checker.model.steps import Defect, Kind, Step, StepGraph
from parity_tests.checker.model.sublayer_checks import verify_sublayer
from parity_tests.checker.model.sublayers import RESCALING_KINDS, Sublayer, find_sublayers, get_side
from parity_tests.checker.model.tracer import trace_recording
from parity_tests.checker.model.under_test import Recording

_EMBEDDING_KINDS = {*RESCALING_KINDS, Kind.EMBEDDING, Kind.FEATURES, Kind.PROJECTION, Kind.OFFSET}
_SUBLAYER_ORDER = ("self_attention", "cross_attention", "feed_forward")


def verify_architecture(recording: Recording, report: Report, is_causal: bool) -> None:
    """Fill in `report`. If it gets no findings, every step from the inputs to the logits has been verified."""
    graph = trace_recording(recording, is_causal)
    if graph is None:
        message = "The oracle expects each id to select a row of an embedding table, and found no such lookup."
        report.unexplained.append(Finding(message, recording.output.location))
        return
    if discarded_projection := parameters.find_discarded_projection(recording):
        report.add_defect(discarded_projection)
    _ArchitectureVerifier(graph, recording, report).verify()


def verify_embedding_only(recording: Recording, side: str, report: Report) -> None:
    """Check the positions in a `recording` that stops at the first projection of `side`."""
    graph = trace_recording(recording, is_causal=True)
    if graph is None:
        return
    offsets = [step for step in graph.steps if step.kind is Kind.OFFSET and get_side(step) == side]
    verifier = OffsetVerifier(side, recording.non_padding_masks.get(side), graph.tolerance, report)
    verifier.verify_offsets(offsets, has_relative_positions=False)
    for step in graph.steps:
        for defect in step.defects:
            if not defect.is_unexplained:
                report.add_defect(defect, f"{_get_stack_name(side, is_causal=True)}.embedding")


def _get_stack_name(side: str, is_causal: bool) -> str:
    return "decoder" if side == "target" and is_causal else "encoder"


class _ArchitectureVerifier:
    def __init__(self, graph: StepGraph, recording: Recording, report: Report) -> None:
        self.graph = graph
        self.recording = recording
        self.report = report
        last_steps = graph.get_steps(graph.get_labels(recording.output))
        self.last_step = last_steps[-1]
        self.steps = sorted({step for last in last_steps for step in last.get_ancestors()}, key=lambda step: step.index)
        for step in self.steps:
            for input_step in step.inputs:
                input_step.consumers.append(step)
        self.known_steps = {step for step in self.steps if step.kind in {*RESCALING_KINDS, Kind.EMBEDDING}}
        self.embeddings: dict[str, Step] = {}
        self.layer_counts: list[int] = []

    def verify(self) -> None:
        sublayers = find_sublayers(self.steps)
        output_head.verify_token_order(self.graph, self.recording.output, self.last_step)
        output_projection, logit_steps = output_head.verify_logit_transforms(self.last_step, self.report)
        self.known_steps.update(logit_steps)
        for side in self.recording.batch:
            self._verify_stack(side, [sublayer for sublayer in sublayers if sublayer.side == side])
        self._verify_memory(sublayers)
        for step in [*([output_projection] if output_projection else []), *logit_steps]:
            step.scope = f"{_get_stack_name('target', self.graph.is_causal)}.output"
        if "target" in self.embeddings:
            output_head.describe_tables(self.embeddings, output_projection, self.report)
        layer_counts = "+".join(map(str, self.layer_counts))
        self.report.add_design_property(Topic.LAYERS, "1 layer" if layer_counts == "1" else f"{layer_counts} layers")
        known_steps = [step for step in self.steps if step in self.known_steps]
        parameters.verify_weights_are_parameters(known_steps, self.recording)
        inner_steps = [step for step in known_steps if step is not output_projection]
        parameters.verify_weights_are_distinct(inner_steps, self.recording.model, self.report)
        self._describe_steps(known_steps)
        self._flag_steps_without_a_role()
        self._report_defects()

    def _verify_stack(self, side: str, sublayers: list[Sublayer]) -> None:
        stack_name = _get_stack_name(side, self.graph.is_causal)
        residuals = _select_layers([find_residual(sublayer) for sublayer in sublayers])
        if not residuals:
            if any(get_side(step) == side for step in self.steps):
                defect = Defect("at least one layer with attention", self.last_step.node, is_unexplained=True)
                self.last_step.defects.append(defect)
            return
        stream = residuals[0].sublayer.get_input_chain()
        embedding_steps = stream[0].get_ancestors()
        for step in embedding_steps:
            step.scope = f"{stack_name}.embedding"
        self.known_steps.update(verify_residuals(residuals, set(embedding_steps), self.report))
        self._verify_layer_order(residuals, side, stack_name)
        for residual in residuals:
            self.known_steps.update(residual.sublayer.steps)
            verify_sublayer(residual.sublayer, self.report, has_residual=residual.base is not None)
        origin = self._verify_embedding(side, embedding_steps, residuals)
        verify_norm_placement(residuals, origin, self.report)
        self._verify_prediction_head(residuals[-1], side)
        self.report.add_design_property(
            Topic.WIDTH, f"width {residuals[0].sublayer.input_projections[0].details.input_width}"
        )

    def _verify_layer_order(self, residuals: list[Residual], side: str, stack_name: str) -> None:
        """Name each sublayer, and add a defect if the stack does not repeat the usual sequence of sublayers."""
        has_cross_attention = any(residual.sublayer.kind == "cross_attention" for residual in residuals)
        expected_kinds = [kind for kind in _SUBLAYER_ORDER if kind != "cross_attention" or has_cross_attention]
        sequence: list[Sublayer] = []
        layer_index = -1
        # Sublayers that are added to the same states are parallel, and feed-forward networks among them count as one.
        for _, group in itertools.groupby(residuals, key=lambda residual: residual.base or residual):
            parallel = sorted(group, key=lambda residual: _SUBLAYER_ORDER.index(residual.sublayer.kind))
            sublayers_by_kind = {residual.sublayer.kind: residual.sublayer for residual in parallel}
            sequence.extend(sublayers_by_kind.values())
            layer_index += "self_attention" in sublayers_by_kind
            if len(sublayers_by_kind) > 1:
                self.report.add_design_property(Topic.OTHER, "parallel residuals")
            elif len(parallel) > 1:
                self.report.add_design_property(Topic.OTHER, "a shared expert")
            for residual in parallel:
                steps = [*residual.sublayer.steps, *residual.update_steps, *residual.get_input_branch()]
                for step in steps:
                    step.scope = f"{stack_name}.{max(layer_index, 0)}.{residual.sublayer.kind}"
        self.layer_counts.append(layer_index + 1)
        if side == "target" and "source" in self.recording.batch and not has_cross_attention:
            attentions = [sublayer.output for sublayer in sequence if sublayer.attentions]
            node = attentions[-1].node
            attentions[-1].defects.append(Defect("a decoder that never attends to the source", node, ""))
            return
        expected_sequence = expected_kinds * math.ceil(len(sequence) / len(expected_kinds))
        for sublayer, expected_kind in itertools.zip_longest(sequence, expected_sequence):
            if sublayer is None or sublayer.kind != expected_kind:
                output = (sublayer or sequence[-1]).output
                expected = f"each layer to be {', then '.join(expected_kinds)}"
                output.defects.append(Defect(expected, output.node, "update", is_unexplained=True))
                return

    def _verify_embedding(self, side: str, steps: list[Step], residuals: list[Residual]) -> Step:
        """Check `steps`, which precede the first sublayer, and return the embedding or the features among them."""
        origin = self.embeddings[side] = steps[0]
        kinds = set(_EMBEDDING_KINDS)
        if origin.kind is Kind.FEATURES:
            kinds.update([Kind.ACTIVATION, Kind.PRODUCT])
            self.report.add_design_property(Topic.OTHER, "a source of float features")
        elif origin.weight:
            verify_embedding_scale(origin, origin.weight.tensor.shape[-1], self.report)
            if any(step.kind is Kind.PROJECTION for step in steps):
                self.report.add_design_property(Topic.OTHER, "a projection after the embedding")
        for step in steps:
            is_weighted_sum = step.kind is Kind.SUM and all(term.kind is Kind.SCALE for term in step.inputs)
            if step.kind in kinds or is_weighted_sum:
                self.known_steps.add(step)
        attentions = [attention for residual in residuals for attention in residual.sublayer.attentions]
        has_relative_positions = any(attention.details.position_traits for attention in attentions)
        verifier = OffsetVerifier(side, self.recording.non_padding_masks.get(side), self.graph.tolerance, self.report)
        offsets = [step for step in steps if step.kind is Kind.OFFSET]
        has_positions = verifier.verify_offsets(offsets, has_relative_positions=has_relative_positions)
        # An unverified step may be what adds the positions.
        candidates = {*steps, *(step for attention in attentions for step in attention.get_ancestors(_is_in_sublayer))}
        is_verified = all(step in self.known_steps and not _has_unexplained_defect(step) for step in candidates)
        if not has_positions and is_verified and all(attention.details.scale for attention in attentions):
            description = "embed without positions, so that word order is lost"
            origin.defects.append(Defect(description, origin.node, "placed", choice="no_positions"))
        return origin

    def _verify_prediction_head(self, last_residual: Residual, side: str) -> None:
        """Accept the projections after the last layer, with activations between them, as in BERT's prediction head."""
        last_index = (last_residual.total or last_residual.sublayer.output).index
        steps = [step for step in self.steps if step.index > last_index and get_side(step) == side]
        projections = [step for step in steps if step.kind is Kind.PROJECTION and step not in self.known_steps]
        for projection in projections:
            *transforms, source = projection.inputs[0].get_chain({*RESCALING_KINDS, Kind.ACTIVATION})
            if len(projection.inputs) == 1:
                self.known_steps.add(projection)
            if source in projections:
                self.known_steps.update(transforms)
                self.report.add_design_property(Topic.OTHER, "a prediction head with two projections")

    def _verify_memory(self, sublayers: list[Sublayer]) -> None:
        """Add a defect unless every cross-attention reads the same output of the encoder."""
        projections = [sublayer.memory_projections[0] for sublayer in sublayers if sublayer.memory_projections]
        memories = [projection.inputs[0].get_chain(RESCALING_KINDS)[-1] for projection in projections]
        for projection, memory in zip(projections, memories, strict=True):
            if memory is not max(memories, key=lambda step: step.index):
                expected = "cross-attention to read the output of the encoder's last layer"
                projection.defects.append(Defect(expected, projection.node, "keys", is_unexplained=True))

    def _describe_steps(self, steps: list[Step]) -> None:
        for step in steps:
            if step.kind is Kind.NORM:
                self.report.add_design_property(Topic.NORM, step.name)
                self.report.add_design_property(Topic.EPSILON, step.details.epsilon)
            elif step.kind is Kind.CLAMP:
                self.report.add_design_property(Topic.OTHER, "clipped activations")
            elif step.kind is Kind.PROJECTION and step.name:
                self.report.add_design_property(Topic.OTHER, step.name)

    def _flag_steps_without_a_role(self) -> None:
        """Add a defect to each step that is not in `known_steps`, unless a neighbor is already unexplained."""
        flagged_steps = {step for step in self.steps if step.kind is Kind.UNKNOWN}
        for step in self.steps:
            if step in self.known_steps or step in flagged_steps:
                continue
            if flagged_steps.isdisjoint([*step.inputs, *step.consumers]) and not step.defects:
                expected = f"no {step.kind.name.lower()} step at this point of a Transformer"
                step.defects.append(Defect(expected, step.node, is_unexplained=True))
            flagged_steps.add(step)

    def _report_defects(self) -> None:
        is_verified_by_scope: dict[str, bool] = {}
        for step in self.steps:
            neighbor_scopes = [neighbor.scope for neighbor in [*step.inputs[::-1], *step.consumers] if neighbor.scope]
            step.scope = step.scope or next(iter(neighbor_scopes), "")
            for defect in step.defects:
                self.report.add_defect(defect, step.scope)
            is_verified = step in self.known_steps and all(map(self.report.is_accepted, step.defects))
            is_verified_by_scope[step.scope] = is_verified_by_scope.get(step.scope, True) and is_verified
        self.report.verified_scopes = [scope for scope, is_verified in is_verified_by_scope.items() if is_verified]


def _select_layers(residuals: list[Residual]) -> list[Residual]:
    """Drop the MLPs before the first attention and after the last layer that have no residual connection."""
    indices = [index for index, residual in enumerate(residuals) if residual.sublayer.attentions]
    if not indices:
        return []
    layers = []
    for index, residual in enumerate(residuals):
        has_complete_last_layer = index > indices[-1] + 1 or not residual.update_steps[-1].consumers
        is_outside = index < indices[0] or (index > indices[-1] and has_complete_last_layer)
        if residual.total or not is_outside:
            layers.append(residual)
    return layers


def _is_in_sublayer(step: Step) -> bool:
    return step.kind is not Kind.PROJECTION


def _has_unexplained_defect(step: Step) -> bool:
    return any(defect.is_unexplained for defect in step.defects)
