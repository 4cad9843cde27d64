"""Checks that each weight is a parameter, is used once, and reaches the logits."""

from collections import Counter

from torch import nn

from parity_tests.checker.model.report import Report, Topic
from parity_tests.checker.model.steps import Defect, Kind, Step
from parity_tests.checker.model.subgraphs import is_contraction
from parity_tests.checker.model.under_test import Recording
from parity_tests.checker.recorder import Node


def verify_weights_are_parameters(steps: list[Step], recording: Recording) -> None:
    """Add a defect to each of `steps` whose weight is a plain tensor that the model keeps."""
    for step in steps:
        if not step.weight or step.kind not in (Kind.EMBEDDING, Kind.PROJECTION, Kind.NORM):
            continue
        tensors = [tensor for tensor in step.weight.get_stored_tensors() if tensor.is_floating_point()]
        is_parameter = any(tensor.requires_grad or isinstance(tensor, nn.Parameter) for tensor in tensors)
        if not is_parameter and any(id(tensor) in recording.model_tensor_ids for tensor in tensors):
            description = "a weight that is a plain tensor, not an nn.Parameter, and so is never trained"
            step.defects.append(Defect(description, step.node, choice="constant_weights"))


def verify_weights_are_distinct(steps: list[Step], model: nn.Module, report: Report) -> None:
    """Add a defect to the first of `steps` that reuses a weight, unless a loop applies one layer repeatedly."""
    name_counts = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    first_users: dict[bytes, Step] = {}
    for step in steps:
        if not step.weight or step.kind not in (Kind.PROJECTION, Kind.NORM):
            continue
        parameters = [tensor for tensor in _get_direct_sources(step.weight) if tensor.requires_grad]
        # The weights are random, so their first values identify them, even as slices of a fused parameter.
        key = step.weight.tensor.detach()[(0,) * (step.weight.tensor.ndim - 1)][:4].double().numpy(force=True).tobytes()
        first_user = first_users.setdefault(key, step)
        if not parameters or first_user.node is step.node:
            continue
        is_loop = first_user.node.location.get_call_stack() == step.node.location.get_call_stack()
        if is_loop and first_user.inputs != step.inputs and name_counts[id(parameters[0])] == 1:
            report.add_design_property(Topic.OTHER, "one set of weights for several layers")
            continue
        description = "one module used in two places, such as [layer] * n, so that both have the same weights"
        step.defects.append(Defect(description, step.node, "", step.node.location.caller, "shared_weights"))
        return


def _get_direct_sources(weight: Node) -> list[nn.Parameter]:
    """Return the parameters that `weight` is computed from, except through the indices that select an expert."""
    nodes = weight.get_ancestors(stop=lambda node: not node.tensor.is_floating_point())
    return [node.tensor for node in nodes if isinstance(node.tensor, nn.Parameter)]


def find_discarded_projection(recording: Recording) -> Defect | None:
    """Return a defect for a projection inside the layers whose weights never affect the logits.

    A second head, such as a value head, comes after the layers, and is not reported.
    """
    used_nodes = set(recording.output.get_ancestors())
    used_projections = [node for node in recording.nodes if is_contraction(node) and node in used_nodes]
    if len(used_projections) < 2:
        return None
    for node in recording.nodes[: used_projections[-2].index]:
        if not is_contraction(node) or node in used_nodes or not node.input_names or not node.tensor.numel():
            continue
        weights = [operand for operand in node.inputs if not operand.input_names]
        sources = {source for weight in weights for source in weight.get_ancestors() if source.op == "stored"}
        if sources and sources.isdisjoint(used_nodes):
            description = "a projection whose result never reaches the logits, so that its weights are never trained"
            return Defect(description, node, "", node.location.caller, "unused_weights")
    return None
