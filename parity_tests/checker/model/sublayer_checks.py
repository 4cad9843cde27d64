"""Checks and describes one sublayer as a whole: what its projections read, its heads, its scale and its activation."""

import math

from parity_tests.checker.known_bugs import SCALE_BUGS
from parity_tests.checker.model.attention import AttentionDetails
from parity_tests.checker.model.attention_variants import LEARNED_BIAS
from parity_tests.checker.model.report import Report, Topic
from parity_tests.checker.model.steps import Defect, Kind, Step
from parity_tests.checker.model.subgraphs import find_reshape, get_view_chain
from parity_tests.checker.model.sublayers import RESCALING_KINDS, Sublayer


def verify_sublayer(sublayer: Sublayer, report: Report, has_residual: bool) -> None:
    """`has_residual` is whether the output of `sublayer` is known to be added to its input."""
    _verify_common_input(sublayer.input_projections)
    _verify_common_input(sublayer.memory_projections)
    for trait in sublayer.traits:
        report.add_design_property(Topic.OTHER, trait)
    if sublayer.attentions:
        _verify_attention(sublayer, report, has_residual)
    else:
        _describe_activation(sublayer, report)


def _verify_common_input(projections: list[Step]) -> None:
    """Add a defect unless all of `projections` read the same states, either all or none through a norm."""
    chains = [projection.inputs[0].get_chain(RESCALING_KINDS) for projection in projections]
    norm_counts = [sum(step.kind is Kind.NORM for step in chain) for chain in chains]
    for projection, chain, norm_count in zip(projections, chains, norm_counts, strict=True):
        if len(projection.inputs) > 1 or chain[-1] is not chains[0][-1]:
            expected = "the projections of a sublayer to read the same states"
            projection.defects.append(Defect(expected, projection.node, "keys", is_unexplained=True))
        elif norm_count != norm_counts[0]:
            description = "projections that should read the same states, but read x and norm(x)"
            node = projection.node
            projection.defects.append(Defect(description, node, "keys", node.location.caller, "unnormalized_keys"))


def _verify_attention(sublayer: Sublayer, report: Report, has_residual: bool) -> None:
    all_details: list[AttentionDetails] = [attention.details for attention in sublayer.attentions]
    head_count = sum(details.head_count for details in all_details)
    key_head_count = sum(details.key_head_count for details in all_details)
    if head_count:
        trait = "1 head" if head_count == 1 else f"{head_count} heads"
        if 0 < key_head_count < head_count:
            trait += f" ({key_head_count} for keys and values)"
        report.add_design_property(Topic.HEADS, trait)
    projections = [*sublayer.input_projections, *sublayer.memory_projections]
    report.add_design_property(
        Topic.PROJECTIONS, "fused projections" if len(projections) < 3 else "separate projections"
    )
    for projection in projections:
        if projection.details.is_shared_by_heads:
            description = "attention that splits into heads before projecting, so that each sees only its own features"
            projection.defects.append(Defect(description, projection.node, "queries", choice="per_head_projection"))
    output = sublayer.output
    # With one head, the value projection subsumes the output projection.
    if output.kind is Kind.ATTENTION and has_residual and head_count > 1:
        node = output.consumers[0].node if output.consumers else output.node
        node = find_reshape(get_view_chain(max(node.inputs, key=lambda operand: operand.index)), node)
        description = "attention without the output projection that mixes the heads"
        output.defects.append(Defect(description, node, "update", choice="no_output_projection"))
    for attention in sublayer.attentions:
        for trait in attention.details.position_traits:
            report.add_design_property(Topic.POSITIONS, trait)
        _verify_scale(attention, head_count, report)
        for trait in attention.details.traits:
            report.add_design_property(Topic.OTHER, trait)


def _verify_scale(attention: Step, head_count: int, report: Report) -> None:
    """Describe any constant scale, but add a defect for one that is a known bug."""
    details: AttentionDetails = attention.details
    if details.has_query_key_norm:
        report.add_design_property(Topic.OTHER, "QK-norm")
    if details.scale is None:
        return
    ratio = details.scale * math.sqrt(details.head_width)
    if math.isclose(ratio, 1.0, rel_tol=4e-3):  # a model may round the scale to bfloat16
        return
    report.add_design_property(Topic.OTHER, f"scores × {details.scale:.4g} instead of 1/√{details.head_width}")
    is_like_t5 = LEARNED_BIAS in report.traits.get(Topic.POSITIONS, []) and math.isclose(details.scale, 1, rel_tol=1e-3)
    if details.has_query_key_norm or is_like_t5:
        return  # a norm's gain sets the scale, and T5's initialization does
    for bug, compute_ratio in SCALE_BUGS.items():
        if math.isclose(ratio, compute_ratio(details.head_width, head_count), rel_tol=1e-3):
            node = details.scale_node or attention.node
            attention.defects.append(Defect(f"attention {bug}", node, "scores", choice="attention_scale"))
            return


def _describe_activation(sublayer: Sublayer, report: Report) -> None:
    is_gated = any(step.kind is Kind.PRODUCT for step in sublayer.steps)
    names = [step.name for step in sublayer.steps if step.kind is Kind.ACTIVATION]
    for name in names:
        gated_name = "SwiGLU" if name == "SiLU" else f"gated {name}"
        report.add_design_property(Topic.ACTIVATION, gated_name if is_gated else name)
    if is_gated and not names and not any(step.kind is Kind.UNKNOWN for step in sublayer.steps):
        description = "a gated feed_forward without an activation"
        sublayer.output.defects.append(Defect(description, sublayer.output.node, "active", choice="no_activation"))
