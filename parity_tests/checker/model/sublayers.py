"""Groups steps into sublayers: input projections, an attention or an activation, and an output projection."""

from dataclasses import dataclass, field

from parity_tests.checker.model.attention import HEAD_TRANSFORM_KINDS
from parity_tests.checker.model.steps import Defect, Kind, Step

# Steps that may occur anywhere, because they only rescale their input.
RESCALING_KINDS = {Kind.NORM, Kind.SCALE, Kind.CLAMP}
_NONLINEAR_KINDS = {Kind.ACTIVATION, Kind.PRODUCT, Kind.UNKNOWN}
_INNER_KINDS = {*RESCALING_KINDS, *_NONLINEAR_KINDS, Kind.OFFSET, Kind.ROTATION}


@dataclass(eq=False)
class Sublayer:
    """`kind` is "self_attention", "cross_attention" or "feed_forward". `steps` are those that have a role in it."""

    kind: str
    side: str
    output: Step
    steps: list[Step]
    input_projections: list[Step]  # of the residual stream
    memory_projections: list[Step] = field(default_factory=list)  # of the encoder's output
    attentions: list[Step] = field(default_factory=list)  # several, if each head is a separate module
    traits: list[str] = field(default_factory=list)

    def get_input_chain(self) -> list[Step]:
        """Return the step that the sublayer reads, and those before it, back through norms and what may be norms."""
        chain = [self.input_projections[0].inputs[0]]
        while len(chain[-1].inputs) == 1 and chain[-1].kind in _INNER_KINDS:
            chain.append(chain[-1].inputs[0])
        return chain


def get_side(step: Step) -> str:
    return "target" if "target" in step.node.input_names else "source"


def find_sublayers(steps: list[Step]) -> list[Sublayer]:
    """Return the sublayers among `steps`, in order."""
    sublayers: dict[Step, Sublayer] = {}  # by output
    for step in steps:
        sublayer = None
        if step.kind is Kind.PROJECTION:
            sublayer = _match_sublayer(step, sublayers)
        elif step.kind is Kind.MIXTURE:
            sublayer = _merge_experts(step, sublayers)
        if sublayer:
            sublayers[step] = sublayer
    projected_attentions = {attention for sublayer in sublayers.values() for attention in sublayer.attentions}
    for step in steps:
        if step.kind is Kind.ATTENTION and step not in projected_attentions:
            sublayer = _build_attention_sublayer(step, [step], sublayers)
            if sublayer:
                sublayers[step] = sublayer
    return sorted(sublayers.values(), key=lambda sublayer: sublayer.output.index)


def _match_sublayer(projection: Step, sublayers: dict[Step, Sublayer]) -> Sublayer | None:
    """Return the sublayer of which `projection` is the output projection, if there is one."""
    ancestors = projection.get_ancestors(follow=lambda step: step.kind in _INNER_KINDS)[:-1]
    leaves = [step for step in ancestors if step.kind not in _INNER_KINDS]
    if not leaves or not all(leaf.kind in (Kind.PROJECTION, Kind.ATTENTION) for leaf in leaves):
        return None
    if any(leaf.kind is Kind.ATTENTION for leaf in leaves):
        return _build_attention_sublayer(projection, [*ancestors, projection], sublayers)
    if any(leaf in sublayers for leaf in leaves):
        return None  # it reads the output of a sublayer that has no residual connection
    if not any(step.kind in _NONLINEAR_KINDS for step in ancestors):
        is_added = all(consumer.kind is Kind.SUM for consumer in projection.consumers)
        if not projection.consumers or not is_added or len(ancestors) != 1:
            return None
        projection.defects.append(Defect("feed_forward without an activation", projection.node, "active"))
    known_steps = [step for step in ancestors if step.kind not in (Kind.ROTATION, Kind.UNKNOWN) and not _is_table(step)]
    return Sublayer("feed_forward", get_side(projection), projection, [*known_steps, projection], leaves)


def _is_table(step: Step) -> bool:
    """Return whether `step` adds a constant that is not just a scalar."""
    return step.kind is Kind.OFFSET and step.weight is not None and step.weight.tensor.numel() > 1


def _merge_experts(mixture: Step, sublayers: dict[Step, Sublayer]) -> Sublayer | None:
    router, *expert_outputs = mixture.inputs
    if not all(output in sublayers for output in expert_outputs):
        return None
    sublayer = Sublayer("feed_forward", get_side(mixture), mixture, [router, mixture], [router])
    for output in expert_outputs:
        expert = sublayers.pop(output)
        sublayer.steps.extend(expert.steps)
        sublayer.input_projections.extend(expert.input_projections)
    if mixture.name:
        sublayer.traits.append(mixture.name)
    return sublayer


def _build_attention_sublayer(
    output: Step, later_steps: list[Step], sublayers: dict[Step, Sublayer]
) -> Sublayer | None:
    """`later_steps` are the attentions, `output`, and the steps between them."""
    attentions = [step for step in later_steps if step.kind is Kind.ATTENTION]
    sublayer = Sublayer("self_attention", get_side(output), output, [], [], attentions=attentions)
    # Between the attention and its output projection, only a sigmoid gate, a norm or a scale is a known design.
    is_gated = any(step.kind is Kind.PRODUCT and any(map(is_sigmoid_gate, step.inputs)) for step in later_steps)
    if is_gated:
        sublayer.traits.append("gated attention")
    for step in later_steps:
        if step.kind in (Kind.ATTENTION, Kind.PROJECTION) or (
            is_gated and step.kind in (Kind.PRODUCT, Kind.ACTIVATION)
        ):
            sublayer.steps.append(step)
    projections = [step for step in later_steps if step.kind is Kind.PROJECTION and step is not output]
    for attention in attentions:
        for step in attention.inputs:
            projections.extend(_collect_head_projections(step, sublayer))
    for projection in dict.fromkeys(projections):
        sublayer.steps.append(projection)
        previous_step = projection.inputs[0].get_chain(RESCALING_KINDS)[-1]
        if _is_down_projection(previous_step, sublayers):
            sublayer.traits.append("low-rank query or key projections")
            sublayer.steps.append(previous_step)
            projection = previous_step
        if get_side(projection) == sublayer.side:
            sublayer.input_projections.append(projection)
        else:
            sublayer.memory_projections.append(projection)
            sublayer.kind = "cross_attention"
    return sublayer if sublayer.input_projections else None


def _collect_head_projections(step: Step, sublayer: Sublayer) -> list[Step]:
    """Return the projections that `step`, an attention's input, comes from. Add the known steps to `sublayer`."""
    *transforms, root = step.get_chain(HEAD_TRANSFORM_KINDS)
    sublayer.steps.extend(transforms)
    if root.kind is Kind.PROJECTION:
        return [root]
    if root.kind is Kind.SUM and (value_embedding := _match_value_embedding(root)):
        sublayer.traits.append("value embeddings")
        sublayer.steps.extend(value_embedding)
        return [step for step in value_embedding if step.kind is Kind.PROJECTION]
    ancestors = root.get_ancestors(follow=lambda step: step.kind in _INNER_KINDS)
    if root.kind in _INNER_KINDS and (projections := [step for step in ancestors if step.kind is Kind.PROJECTION]):
        return projections
    expected = "the queries, keys and values to be projections"
    sublayer.output.defects.append(Defect(expected, root.node, "queries", is_unexplained=True))
    return []


def _match_value_embedding(total: Step) -> list[Step]:
    """If `total` adds a second, possibly gated, embedding of the tokens to a projection, return those steps."""
    followed_kinds = {Kind.SCALE, Kind.PRODUCT, Kind.ACTIVATION}
    steps = total.get_ancestors(follow=lambda step: step.kind in followed_kinds)
    leaf_kinds = {step.kind for step in steps[:-1] if step.kind not in followed_kinds}
    return steps if leaf_kinds == {Kind.EMBEDDING, Kind.PROJECTION} else []


def _is_down_projection(step: Step, sublayers: dict[Step, Sublayer]) -> bool:
    """Return whether `step` is the first half of a low-rank projection, as in multi-head latent attention."""
    if step.kind is not Kind.PROJECTION or step in sublayers:
        return False
    readers = [*step.consumers, *(reader for consumer in step.consumers for reader in consumer.consumers)]
    return all(reader.kind not in (Kind.SUM, Kind.OFFSET) for reader in readers)  # not on the residual stream


def is_sigmoid_gate(step: Step) -> bool:
    gate = step.get_chain({Kind.SCALE})[-1]
    return gate.name == "sigmoid" and gate.inputs[0].kind is Kind.PROJECTION
