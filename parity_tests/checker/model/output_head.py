"""Checks the end of a model: the output projection, and what is done to the logits."""

import numpy as np

from parity_tests.checker.model import labels as label_fields
from parity_tests.checker.model.projections import TRANSPOSE_BUG
from parity_tests.checker.model.report import Report, Topic
from parity_tests.checker.model.steps import Defect, Kind, Step, StepGraph
from parity_tests.checker.model.subgraphs import find_reshape, get_view_chain
from parity_tests.checker.recorder import Node

_LOGIT_KINDS = {Kind.SCALE, Kind.ACTIVATION, Kind.SOFTMAX, Kind.CLAMP, Kind.UNKNOWN}


def verify_token_order(graph: StepGraph, output: Node, last_step: Step) -> None:
    """Add a defect to `last_step` unless `output` has each token's vector at that token's row and position."""
    labels_BT2 = graph.get_labels(output)[..., [0, -1]]
    if not label_fields.has_known_tokens(labels_BT2) and labels_BT2.all():
        return  # an earlier step has been reported
    tokens_BT = label_fields.build_tokens("target", *labels_BT2.shape[:2])
    if (label_fields.get_tokens(labels_BT2) == tokens_BT[..., None]).all():
        return
    views = get_view_chain(output)
    if views[0].op in ("roll", "flip", "cat", "index") or not labels_BT2.all():
        defect = Defect("each token's logits at its own position", views[0], "logits", is_unexplained=True)
    else:
        defect = Defect(TRANSPOSE_BUG, find_reshape(views, views[-1]), "logits")
    last_step.defects.append(defect)


def verify_logit_transforms(last_step: Step, report: Report) -> tuple[Step | None, list[Step]]:
    """Return the output projection, or None if the model returns hidden states, and the known steps after it."""
    *transforms, projection = last_step.get_chain(_LOGIT_KINDS)
    if projection.kind is Kind.NORM and projection.inputs[0].kind is Kind.PROJECTION:
        expected = "the output projection to be the last step"
        projection.defects.append(Defect(expected, projection.node, "logits", is_unexplained=True))
    if projection.kind is not Kind.PROJECTION:
        report.add_design_property(Topic.OUTPUT, "returns hidden states")
        return None, []
    known_steps = []
    output = "logits"
    scale = 1.0
    for step in reversed(transforms):
        if step.kind is Kind.SCALE:
            scale *= step.factor
        elif step.name == "tanh" and step.consumers and step.consumers[0].kind is Kind.SCALE:
            report.add_design_property(Topic.OTHER, f"logits soft-capped at {step.consumers[0].factor:.4g}")
        elif step.name == "log-softmax" and step.details == "features":
            output = "log-probabilities"
        elif description := _describe_output_bug(step):
            step.defects.append(Defect(description, step.node, "logits", choice="output_activation"))
        else:
            continue
        known_steps.append(step)
    if not np.isclose(scale, 1.0):
        output += f" × {scale:.4g}"
    report.add_design_property(Topic.OUTPUT, f"returns {output}")
    return projection, known_steps


def _describe_output_bug(step: Step) -> str | None:
    if step.kind is Kind.SOFTMAX and step.details == "tokens":
        return f"a {step.name} over the tokens, not the vocabulary"
    if step.kind is Kind.SOFTMAX:
        return "a softmax at the end, to which cross_entropy would add a second"
    return f"a {step.name} on the logits" if step.kind is Kind.ACTIVATION else None


def describe_tables(embeddings: dict[str, Step], projection: Step | None, report: Report) -> None:
    """Describe which of the embedding tables and the output projection are the same parameter."""

    def get_tensor_ids(step: Step) -> set[int]:
        return set(map(id, step.weight.get_stored_tensors())) if step.weight else set()

    target_ids = get_tensor_ids(embeddings["target"])
    if projection:
        report.add_design_property(
            Topic.TYING, "tied output" if target_ids & get_tensor_ids(projection) else "untied output"
        )
    if "source" in embeddings and embeddings["source"].kind is Kind.EMBEDDING:
        is_shared = target_ids & get_tensor_ids(embeddings["source"])
        report.add_design_property(Topic.TABLES, "one embedding table" if is_shared else "separate embedding tables")
