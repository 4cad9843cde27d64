"""The graph of steps that the tracer builds from a recording."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from parity_tests.checker.model import labels as label_fields
from parity_tests.checker.recorder import Node
from parity_tests.checker.source_location import SourceLocation
from reference.primitives import Bools, Ints


class Kind(Enum):
    CONSTANT = auto()  # step 0, for elements that do not depend on the tokens
    EMBEDDING = auto()
    FEATURES = auto()  # an input of float features
    PROJECTION = auto()
    NORM = auto()
    SCALE = auto()  # multiplication by a scalar, or by one factor per feature
    OFFSET = auto()  # addition of a constant tensor, such as positions
    CLAMP = auto()
    ACTIVATION = auto()
    SOFTMAX = auto()
    ROTATION = auto()
    SUM = auto()
    PRODUCT = auto()
    ATTENTION = auto()
    MIXTURE = auto()  # the weighted sum of a mixture of experts
    UNKNOWN = auto()


class Defect(NamedTuple):
    """A known bug, or with `is_unexplained`, the description of what the oracle expected instead."""

    description: str
    node: Node
    tensor_name: str = ""  # the oracle's name for the first tensor that differs, within its sublayer
    related_location: SourceLocation | None = None
    choice: str = ""  # if some models do this deliberately, the name that `allow` accepts
    is_unexplained: bool = False


@dataclass(eq=False, repr=False)
class Step:
    """One operation of the architecture, which may span many recorded operators. Reports cite `node`."""

    index: int
    kind: Kind
    node: Node
    inputs: list["Step"]
    name: str = ""  # the variant, such as "RMSNorm" or "GELU"
    factor: float = 1.0  # of a SCALE step by a scalar
    weight: Node | None = None  # a table, a matrix or a gain
    details: Any = None  # the inferred parameters, whose type depends on `kind`
    defects: list[Defect] = field(default_factory=list)
    consumers: list["Step"] = field(default_factory=list)  # only those that lead to the logits
    scope: str = ""  # the oracle's name for its sublayer, such as "decoder.0.self_attention"

    def get_ancestors(self, follow: Callable[["Step"], bool] | None = None) -> list["Step"]:
        """Return this step and its ancestors in order. An ancestor's inputs are included if `follow` is true of it."""
        visited = {self}
        pending = list(self.inputs)
        while pending:
            step = pending.pop()
            if step not in visited:
                visited.add(step)
                if follow is None or follow(step):
                    pending.extend(step.inputs)
        return sorted(visited, key=lambda step: step.index)

    def get_chain(self, kinds: Collection[Kind]) -> list["Step"]:
        """Return this step and its successive first inputs, up to and including the first that is not of `kinds`."""
        chain = [self]
        while chain[-1].kind in kinds and chain[-1].inputs:
            chain.append(chain[-1].inputs[0])
        return chain


class StepGraph:
    """The steps found so far, and the labels of the nodes that they cover.

    `trace_node` computes a node's labels on demand. `tolerance` applies to one step in the model's precision.
    """

    def __init__(
        self,
        activations: set[Node],
        non_padding_masks: dict[str, Bools],
        trace_node: Callable[["StepGraph", Node], Ints],
        *,
        tolerance: float,
        is_causal: bool,
    ) -> None:
        self.activations = activations  # the floating-point nodes that depend on the tokens' embeddings
        self.non_padding_masks = non_padding_masks  # there is none for float features
        self.tolerance = tolerance
        self.is_causal = is_causal
        self.steps = [Step(0, Kind.CONSTANT, min(activations, key=lambda node: node.index), [])]
        self.labels: dict[Node, Ints] = {}
        self._trace_node = trace_node
        self._steps_by_key: dict[object, Step] = {}
        self._is_non_padding = np.ones(label_fields.UNKNOWN_TOKEN + 1, dtype=bool)
        for side, mask_BT in non_padding_masks.items():
            self._is_non_padding[label_fields.build_tokens(side, *mask_BT.shape)] = mask_BT

    def get_labels(self, node: Node) -> Ints:
        if node not in self.labels:
            self.labels[node] = self._trace_node(self, node)
        return self.labels[node]

    def get_steps(self, labels: Ints) -> list[Step]:
        """Return the steps that computed the elements of `labels`."""
        return [self.steps[index] for index in label_fields.get_distinct_step_indices(labels) if index]

    def get_activation_inputs(self, node: Node) -> list[Node]:
        return [input_node for input_node in node.inputs if input_node in self.activations]

    def get_constant_inputs(self, nodes: Iterable[Node]) -> list[Node]:
        return [input_node for node in nodes for input_node in node.inputs if input_node not in self.activations]

    def is_non_padding(self, labels: Ints) -> Bools:
        return self._is_non_padding[label_fields.get_tokens(labels)]

    def add_step(self, kind: Kind, node: Node, inputs: Iterable[Step], **fields: Any) -> Step:
        step = Step(len(self.steps), kind, node, list(dict.fromkeys(inputs)), **fields)
        self.steps.append(step)
        return step

    def add_elementwise_step(self, kind: Kind, node: Node, labels: Ints, key: object = None, **fields: Any) -> Ints:
        """Add one step for each step in `labels`, and return the new labels, with the same tokens and features.

        Steps with the same input and `key` are merged, as when a model computes `norm(x)` three times.
        """
        for input_step in self.get_steps(labels):
            full_key = (kind, input_step, node if key is None else key)
            if full_key not in self._steps_by_key:
                self._steps_by_key[full_key] = self.add_step(kind, node, [input_step], **fields)
            labels = label_fields.replace_step_index(labels, input_step.index, self._steps_by_key[full_key].index)
        return labels

    def add_unknown_step(self, node: Node, inputs: Iterable[Step], defect: Defect, tokens: Ints | None = None) -> Ints:
        """Add a step that could not be verified, and return labels for `node`, so that tracing can resume after it."""
        step = self.add_step(Kind.UNKNOWN, defect.node, inputs, defects=[defect])
        shape = tuple(node.tensor.shape)
        if tokens is None:
            tokens = np.full(shape, label_fields.UNKNOWN_TOKEN)
        features = np.arange(shape[-1]) if shape else np.zeros((), dtype=np.int64)
        return label_fields.pack_labels(step.index, np.broadcast_to(tokens, shape), features)


def find_node(nodes: Iterable[Node], ops: Collection[str], default: Node) -> Node:
    """Return the first of `nodes` whose operator is one of `ops`, or `default`."""
    return next((node for node in nodes if node.op in ops), default)
