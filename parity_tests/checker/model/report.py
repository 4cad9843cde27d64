"""Collects what a check finds: bugs, unexplained steps, and the traits that describe the design."""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import IntEnum, auto
from pathlib import Path

from parity_tests.checker.findings import Finding
from parity_tests.checker.model.steps import Defect


class Topic(IntEnum):
    """The parts of a description, in order."""

    LAYERS = auto()
    WIDTH = auto()
    HEADS = auto()
    PROJECTIONS = auto()
    NORM_PLACEMENT = auto()
    NORM = auto()
    EPSILON = auto()
    FINAL_NORM = auto()
    ACTIVATION = auto()
    POSITIONS = auto()
    EMBEDDING_SCALE = auto()
    EMBEDDING_NORM = auto()
    TABLES = auto()
    TYING = auto()
    OTHER = auto()
    OUTPUT = auto()


@dataclass
class Report:
    """`allow` is `check_model`'s argument. With `is_transformers_model`, that library's choices are all accepted."""

    allow: Collection[str] = ()
    is_transformers_model: bool = False
    bugs: list[Finding] = field(default_factory=list)
    unexplained: list[Finding] = field(default_factory=list)
    accepted_choices: list[str] = field(default_factory=list)
    verified_scopes: list[str] = field(default_factory=list)
    position_table_lengths: dict[str, int] = field(default_factory=dict)  # by side
    traits: dict[Topic, list[str]] = field(default_factory=dict)

    def add_design_property(self, topic: Topic, trait: str) -> None:
        if trait not in self.traits.setdefault(topic, []):
            self.traits[topic].append(trait)

    def add_defect(self, defect: Defect, scope: str = "") -> None:
        """Add a finding for `defect`, which is in the sublayer `scope`, unless it is an accepted choice."""
        tensor_name = f"{scope}.{defect.tensor_name}" if scope and defect.tensor_name else ""
        finding = Finding("", defect.node.location, tensor_name, defect.related_location)
        if defect.is_unexplained:
            message = f"The oracle expects {defect.description}. This matches no known design or known bug."
            self.unexplained.append(finding._replace(message=message))
        elif self.is_accepted(defect):
            if defect.description not in self.accepted_choices:
                self.accepted_choices.append(defect.description)
        else:
            message = f"It matches {defect.description}."
            if defect.choice:
                message += f' If that is deliberate, pass allow=["{defect.choice}"].'
            self.bugs.append(finding._replace(message=message))

    def is_accepted(self, defect: Defect) -> bool:
        if not defect.choice:
            return False
        if self.is_transformers_model and "transformers" in Path(defect.node.location.file).parts[-4:-1]:
            return True  # a published architecture, such as T5 without the scale or ALBERT with shared layers
        return any(entry == defect.choice or entry in defect.description for entry in self.allow)

    def format_design(self) -> str:
        parts = []
        for topic in sorted(self.traits):
            separator = ", " if topic is Topic.OTHER else " and "
            parts.append(separator.join(self.traits[topic]))
        return ", ".join(parts)
