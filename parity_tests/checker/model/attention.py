"""Traces attention: from the queries, keys and values to the output of each head."""

import functools
from dataclasses import dataclass, field

import numpy as np

from parity_tests.checker.model import labels as label_fields
from parity_tests.checker.model.attention_bugs import (
    SOFTMAX_OPS,
    AttentionMasks,
    AttentionMatch,
    iterate_masks,
    list_attention_defects,
    match_known_attention,
)
from parity_tests.checker.model.attention_operands import (
    AttentionOperands,
    LayoutError,
    extract_fused_operands,
    extract_unfused_operands,
    find_score_matmul,
    is_activation_matmul,
)
from parity_tests.checker.model.attention_variants import (
    ALIBI_SIGN_BUG,
    AttentionProbe,
    AttentionVariant,
    infer_variant,
)
from parity_tests.checker.model.rotary_positions import find_rotation_steps, gather_rotation, verify_rotation
from parity_tests.checker.model.steps import Defect, Kind, Step, StepGraph, find_node
from parity_tests.checker.model.subgraphs import is_trainable
from parity_tests.checker.recorder import Node
from parity_tests.checker.tolerance import is_close
from reference.primitives import Floats, Ints

HEAD_TRANSFORM_KINDS = {Kind.SCALE, Kind.NORM, Kind.CLAMP, Kind.ROTATION}


@dataclass
class AttentionDetails:
    """The sizes are 0, and `scale` is None, where they could not be inferred."""

    head_count: int = 0
    key_head_count: int = 0
    head_width: int = 0
    scale: float | None = None  # all the constant factors between the projections and the softmax
    scale_node: Node | None = None
    has_query_key_norm: bool = False
    position_traits: list[str] = field(default_factory=list)
    traits: list[str] = field(default_factory=list)


def trace_attention(graph: StepGraph, node: Node) -> Ints | None:
    """Return the labels of `node` if it is the output of an attention, and otherwise None."""
    operands = None
    if is_activation_matmul(graph, node) and (matmul_inputs := find_score_matmul(graph, node)):
        weights, products = matmul_inputs
        try:
            operands = extract_unfused_operands(graph, node, weights, products)
        except LayoutError as error:
            value_node = next(operand for operand in node.inputs[-2:] if operand is not weights)
            return _add_unverified_attention(graph, node, [*products.inputs[-2:], value_node], error.defect)
    elif node.is_opaque:
        operands = extract_fused_operands(graph, node)
    if operands is None:
        return None
    all_heads = [operands.queries, operands.keys, operands.values]
    input_steps = [step for heads in all_heads for step in graph.get_steps(heads.labels_BHTK)]
    row_count, head_count, length, head_width = operands.queries.labels_BHTK.shape
    details = AttentionDetails(head_count, head_width=head_width)
    step = graph.add_step(Kind.ATTENTION, operands.nodes[0], input_steps, details=details)
    query_side = label_fields.get_side(operands.queries.labels_BHTK)
    key_side = label_fields.get_side(operands.keys.labels_BHTK)
    value_side = label_fields.get_side(operands.values.labels_BHTK)
    if key_side != value_side or (query_side, key_side) == ("source", "target"):
        description = "cross-attention with its arguments mixed up: only the queries come from the decoder"
        step.defects.append(Defect(description, step.node, "keys", step.node.location.caller))
    else:
        masks = AttentionMasks(
            is_query_BT=graph.is_non_padding(operands.queries.labels_BHTK[:, 0, :, 0]),
            is_key_BS=graph.is_non_padding(operands.keys.labels_BHTK[:, 0, :, 0]),
            is_causal=graph.is_causal and key_side == "target",
            is_self_attention=query_side == key_side,
        )
        _verify_head_groups(graph, step, operands)
        _verify_rotary_positions(graph, step, operands, masks)
        _verify_outputs(graph, step, operands, node.value.ravel()[operands.output_indices_BHTK], masks)
    tokens_B1T1 = label_fields.build_tokens(query_side, row_count, length)[:, None, :, None]
    features_H1K = np.arange(operands.output_indices_BHTK[0, :, 0].size).reshape(head_count, 1, -1)
    labels = np.zeros(node.tensor.numel(), dtype=np.int64)
    labels[operands.output_indices_BHTK] = label_fields.pack_labels(step.index, tokens_B1T1, features_H1K)
    return labels.reshape(node.tensor.shape)


def _add_unverified_attention(graph: StepGraph, node: Node, operands: list[Node], defect: Defect) -> Ints:
    input_steps = [step for operand in operands for step in graph.get_steps(graph.get_labels(operand))]
    if not _reads_only_projections(input_steps):  # after an unknown step, the tokens' labels are only a guess
        defect = Defect("the products of each head's queries and keys", defect.node, "products", is_unexplained=True)
    step = graph.add_step(Kind.ATTENTION, defect.node, input_steps, details=AttentionDetails(), defects=[defect])
    tokens = np.full(tuple(node.tensor.shape), label_fields.UNKNOWN_TOKEN)
    return label_fields.pack_labels(step.index, tokens, np.arange(node.tensor.shape[-1]))


def _reads_only_projections(input_steps: list[Step]) -> bool:
    """Return whether only known steps lie between the projections and an attention that reads `input_steps`."""
    return all(step.get_chain(HEAD_TRANSFORM_KINDS)[-1].kind is Kind.PROJECTION for step in input_steps)


def _verify_head_groups(graph: StepGraph, step: Step, operands: AttentionOperands) -> None:
    """Check that each head has its own queries, and that heads which share keys also share values."""
    head_ids = []
    for heads in (operands.queries, operands.keys, operands.values):
        first_labels_H = heads.labels_BHTK[0, :, 0, 0]
        steps = [graph.steps[index] for index in label_fields.get_step_indices(first_labels_H)]
        projections = [step.get_chain(HEAD_TRANSFORM_KINDS)[-1] for step in steps]
        head_ids.append(list(zip(projections, label_fields.get_features(first_labels_H).tolist(), strict=True)))
    query_ids, key_ids, value_ids = head_ids
    step.details.key_head_count = len(set(key_ids))
    pair_count = len(set(zip(key_ids, value_ids, strict=True)))
    if pair_count > max(len(set(key_ids)), len(set(value_ids))):
        description = (
            "grouped-query attention that repeats the keys and the values in different orders "
            "(repeat and repeat_interleave), so that a head reads the keys of one group and the values of another"
        )
        step.defects.append(Defect(description, step.node, "value_heads", step.node.location.caller))
    elif _has_unread_key_heads(head_ids, step.details.head_width):
        description = "grouped-query attention in which some heads of the keys are never read"
        step.defects.append(Defect(description, step.node, "key_heads", step.node.location.caller, "unused_weights"))
    elif len({*query_ids, *key_ids, *value_ids}) < len(query_ids) + len(set(key_ids)) + len(set(value_ids)):
        expected = "each head's queries, keys and values to be different projected features"
        step.defects.append(Defect(expected, step.node, "query_heads", is_unexplained=True))


def _has_unread_key_heads(head_ids: list[list[tuple[Step, int]]], head_width: int) -> bool:
    """Return whether heads share keys, although a projection of only keys has more heads than are read."""
    query_ids, key_ids, value_ids = head_ids
    projection, _ = key_ids[0]
    is_fused = any(step is projection for step, _ in [*query_ids, *value_ids])
    if projection.kind is not Kind.PROJECTION or is_fused or len(set(key_ids)) == len(key_ids):
        return False
    return projection.details.output_width > len(set(key_ids)) * head_width


def _verify_rotary_positions(graph: StepGraph, step: Step, operands: AttentionOperands, masks: AttentionMasks) -> None:
    query_steps = find_rotation_steps(graph, operands.queries.labels_BHTK)
    key_steps = find_rotation_steps(graph, operands.keys.labels_BHTK)
    value_steps = find_rotation_steps(graph, operands.values.labels_BHTK)
    if value_steps:
        description = "attention with rotary positions on the values too"
        step.defects.append(Defect(description, step.node, "value_heads", choice="rotary_values"))
    if not query_steps and not key_steps:
        return
    result: str | Defect = "rotary positions"
    if not masks.is_self_attention:
        result = Defect("cross-attention without rotary positions", step.node, "products", is_unexplained=True)
    elif (not query_steps or not key_steps) and not _reads_only_projections(step.inputs):
        result = Defect("rotary positions on both queries and keys", step.node, "products", is_unexplained=True)
    elif not query_steps or not key_steps:
        rotated = "the queries but not the keys" if query_steps else "the keys but not the queries"
        result = Defect(f"attention with rotary positions on {rotated}", step.node, "products")
    elif not any(rotation.defects for rotation in [*query_steps.values(), *key_steps.values()]):
        queries = gather_rotation(graph, operands.queries.labels_BHTK)
        keys = gather_rotation(graph, operands.keys.labels_BHTK)
        result = verify_rotation(queries, keys, masks.is_query_BT)
    if isinstance(result, Defect):
        step.defects.append(result)
    step.details.position_traits.append(result if isinstance(result, str) else "rotary positions")


def _verify_outputs(
    graph: StepGraph, step: Step, operands: AttentionOperands, actual_BHTK: Floats, masks: AttentionMasks
) -> None:
    """Infer the variant, and compare its outputs with `actual_BHTK`. If they differ, look for a known bug."""
    details: AttentionDetails = step.details
    operand_scale = _collect_operand_scale(graph, details, operands)
    scale_nodes = [node for node in operands.nodes if node in graph.activations]
    details.scale_node = details.scale_node or find_node(scale_nodes, ("div", "mul"), step.node)
    probe = _build_probe(graph, operands, masks)
    variant = _fit_variant(probe, operands, actual_BHTK)
    if variant:
        details.scale = variant.scale * operand_scale
        _describe_variant(step, variant)
        return
    match = match_known_attention(operands, actual_BHTK, masks, operand_scale, graph.tolerance)
    if match and (match.mask_bug or match.weights_bug or _is_sensitive_to_scale(graph, operands, masks, match.scale)):
        details.scale = match.scale * operand_scale
        step.defects.extend(list_attention_defects(match, operands.nodes))
        return
    for mask_bug, mask_BTS in iterate_masks(masks):  # a mask bug in a variant that has a bias or a soft cap
        variant = _fit_variant(probe._replace(may_attend_BTS=mask_BTS), operands, actual_BHTK) if mask_bug else None
        if variant:
            step.defects.extend(list_attention_defects(AttentionMatch(mask_bug, "", variant.scale), operands.nodes))
            return
    expected = "softmax(mask(scale · products + bias)), which then averages the values"
    softmax_node = find_node(operands.nodes, SOFTMAX_OPS, step.node)
    step.defects.append(Defect(expected, softmax_node, "weights", is_unexplained=True))


def _collect_operand_scale(graph: StepGraph, details: AttentionDetails, operands: AttentionOperands) -> float:
    """Return the product of the scalars that the queries and keys were multiplied by, after any norm."""
    scale = 1.0
    for heads in (operands.queries, operands.keys):
        for step in graph.get_steps(heads.labels_BHTK[0, 0, 0, :1])[0].get_chain(HEAD_TRANSFORM_KINDS):
            if step.kind is Kind.NORM:
                details.has_query_key_norm = True
                break
            if step.kind is Kind.SCALE:
                scale *= step.factor
                details.scale_node = step.node
    return scale


def _build_probe(graph: StepGraph, operands: AttentionOperands, masks: AttentionMasks) -> AttentionProbe:
    return AttentionProbe(
        functools.cache(operands.compute_weights),
        products_BHTS=operands.queries.values_BHTK @ operands.keys.values_BHTK.mT,
        may_attend_BTS=masks.build_expected_mask(),
        is_query_BT=masks.is_query_BT,
        is_self_attention=masks.is_self_attention,
        has_parameters=any(_is_learned_constant(node) for node in graph.get_constant_inputs(operands.nodes)),
        tolerance=graph.tolerance,
    )


def _fit_variant(probe: AttentionProbe, operands: AttentionOperands, actual_BHTK: Floats) -> AttentionVariant | None:
    """Return the variant that `probe` reveals, if the oracle then gives the recorded outputs `actual_BHTK`."""
    try:
        variant = infer_variant(probe)
    except (NotImplementedError, RuntimeError):  # an opaque kernel that cannot be replayed
        return None
    if variant is None:
        return None
    expected_BHTK = variant.compute_outputs(
        operands.queries.values_BHTK, operands.keys.values_BHTK, operands.values.values_BHTK
    )
    return variant if probe.is_close_at_queries(actual_BHTK, expected_BHTK, variant) else None


def _is_learned_constant(node: Node) -> bool:
    return node.tensor.is_floating_point() and is_trainable(node)


def _is_sensitive_to_scale(graph: StepGraph, operands: AttentionOperands, masks: AttentionMasks, scale: float) -> bool:
    """Return whether a 20% error in `scale` is detectable. With equal values, no output depends on `scale`."""
    first_row = [heads.values_BHTK[:1] for heads in (operands.queries, operands.keys, operands.values)]
    variant = AttentionVariant(masks.build_expected_mask()[:1], scale)
    wrong_outputs = variant._replace(scale=1.2 * scale).compute_outputs(*first_row)
    return not is_close(wrong_outputs, variant.compute_outputs(*first_row), graph.tolerance)


def _describe_variant(step: Step, variant: AttentionVariant) -> None:
    details: AttentionDetails = step.details
    if variant.bias_description == ALIBI_SIGN_BUG:
        step.defects.append(Defect(ALIBI_SIGN_BUG, step.node, "scores"))
    if variant.bias_description:
        details.position_traits.append(variant.bias_description)
    if variant.mask_description:
        details.traits.append(variant.mask_description)
    if variant.soft_cap:
        details.traits.append(f"scores soft-capped at {variant.soft_cap:.4g}")
    if variant.sinks_H is not None:
        details.traits.append("attention sinks")
