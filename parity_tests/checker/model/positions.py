"""Checks the start of a stack: the scale of the embeddings, and the positions and segments that are added to them."""

import linecache
import math
import re
from collections.abc import Callable, Iterator

import numpy as np
from torch import nn

from parity_tests.checker import known_bugs
from parity_tests.checker.model.report import Report, Topic
from parity_tests.checker.model.steps import Defect, Kind, Step
from parity_tests.checker.model.subgraphs import get_storage_epsilon, is_trainable
from parity_tests.checker.recorder import Node
from parity_tests.checker.source_location import SourceLocation
from parity_tests.checker.tolerance import get_position_tolerance, is_close
from reference.config import POSITION_BASE
from reference.embedding import position_angles
from reference.primitives import Bools, Floats

# The orders in which a table may hold the oracle's features. Any of them only renames the features.
_LAYOUTS: dict[str, Callable[[Floats], Floats]] = {
    "": lambda table: table,
    " in halves": known_bugs.to_half_split,
    " with the cosines first": lambda table: table[:, np.arange(table.shape[1]) ^ 1],
    " in halves, with the cosines first": lambda table: np.roll(
        known_bugs.to_half_split(table), table.shape[1] // 2, 1
    ),
}
_MAX_SEGMENT_COUNT = 16


def verify_embedding_scale(embedding: Step, width: int, report: Report) -> None:
    """Describe the constant that the rows of `embedding` are multiplied by, or add its known bug."""
    step = embedding
    scale = 1.0
    while len(step.consumers) == 1 and step.consumers[0].kind is Kind.SCALE:
        step = step.consumers[0]
        scale *= step.factor
    traits = {1.0: "unscaled embeddings", math.sqrt(width): "embeddings × √d"}
    bugs = {float(width): "scaled by d, not √d", 1 / math.sqrt(width): "divided by √d, not multiplied"}
    nearest_scale = min([*traits, *bugs], key=lambda candidate: abs(candidate - scale))
    if not math.isclose(scale, nearest_scale, rel_tol=4e-3):  # a model may round √d to bfloat16
        report.add_design_property(Topic.EMBEDDING_SCALE, f"embeddings × {scale:.4g}")
    elif nearest_scale in traits:
        report.add_design_property(Topic.EMBEDDING_SCALE, traits[nearest_scale])
    else:
        step.defects.append(Defect(f"embed {bugs[nearest_scale]}", step.node, "scaled", choice="embedding_scale"))


class OffsetVerifier:
    """Checks the constants that are added to the embeddings of `side`. `non_padding_BT` is None for float features."""

    def __init__(self, side: str, non_padding_BT: Bools | None, tolerance: float, report: Report) -> None:
        self.side = side
        self.non_padding_BT = non_padding_BT
        self.tolerance = tolerance
        self.report = report

    def verify_offsets(self, offsets: list[Step], has_relative_positions: bool) -> bool:
        """Add traits or defects for the OFFSET steps `offsets`. Return whether the stack has positions of any kind."""
        results = {step: self._verify_positions(step) for step in offsets}
        segments = [step for step in offsets if isinstance(results[step], Defect) and _is_segment_embedding(step)]
        has_other_positions = has_relative_positions or len(segments) < len(offsets)
        has_valid_positions = any(isinstance(result, str) for result in results.values())
        for step, result in results.items():
            if isinstance(result, str):
                self.report.add_design_property(Topic.POSITIONS, result)
            elif has_other_positions and step in segments:
                self.report.add_design_property(Topic.OTHER, "segment embeddings")
            elif has_valid_positions:  # this constant is not meant to be positions
                step.defects.append(Defect("no second constant to be added", step.node, "placed", is_unexplained=True))
            else:
                step.defects.append(result)
        return has_relative_positions or bool(offsets)

    def _verify_positions(self, step: Step) -> str | Defect:
        """Return the description of the positions that `step` adds, or their defect."""
        offsets_BTD: Floats = step.details
        positions_TD = offsets_BTD[0]  # row 0 has no padding
        constants = [step.weight] if step.weight else []
        tolerance = max(self.tolerance, get_position_tolerance(len(positions_TD)), get_storage_epsilon(constants))
        if defect := self._verify_rows(step, tolerance):
            return defect
        tables = _get_tables(step)
        row_counts = [len(table) for _, table in tables]
        self.report.position_table_lengths[self.side] = max(row_counts, default=0)
        if repetition := known_bugs.describe_repeated_positions(positions_TD):
            return Defect(f"embed {repetition}", step.node, "placed")
        for is_learned, table_LD in tables:
            if is_learned and _has_consecutive_rows(positions_TD, table_LD, tolerance):
                return "learned positions"
        return _verify_sinusoids(step, positions_TD, tolerance)

    def _verify_rows(self, step: Step, tolerance: float) -> Defect | None:
        """Return a defect unless the tokens of every row get the same positions as those of row 0."""
        offsets_BTD: Floats = step.details
        non_padding_BT = self.non_padding_BT
        if non_padding_BT is None or non_padding_BT.shape != offsets_BTD.shape[:2]:
            non_padding_BT = np.ones(offsets_BTD.shape[:2], dtype=bool)
        actual_ND = offsets_BTD[non_padding_BT]
        row_indices_N, indices_N = np.nonzero(non_padding_BT)
        positions_N = (non_padding_BT.cumsum(axis=1) - 1)[non_padding_BT]
        if is_close(actual_ND, offsets_BTD[0, positions_N], tolerance):
            return None
        if is_close(actual_ND, offsets_BTD[0, indices_N], tolerance):
            return Defect("embed with positions that count the left padding", step.node, "placed")
        if is_close(actual_ND, offsets_BTD[row_indices_N, 0], tolerance):
            return Defect(f"embed {known_bugs.POSITIONS_ALONG_BATCH}", step.node, "placed")
        return Defect("the same positions in every row", step.node, "placed", is_unexplained=True)


def _get_tables(step: Step) -> list[tuple[bool, Floats]]:
    """Return the stored tables, as (rows, width), that `step` reads, each with whether it is learned."""
    width = step.details.shape[-1]
    tables = []
    for node in step.weight.get_ancestors() if step.weight else []:
        if node.op == "stored" and node.tensor.shape[-1:] == (width,) and node.tensor.is_floating_point():
            table_LD = node.value.reshape(-1, width)
            # A frozen parameter is a learned table, unless its values reach 1 as cosines do.
            is_frozen_table = isinstance(node.tensor, nn.Parameter) and abs(np.abs(table_LD).max() - 1) > 1e-2
            tables.append((node.tensor.requires_grad or is_frozen_table, table_LD))
    return tables


def _is_segment_embedding(step: Step) -> bool:
    is_learned = step.weight is not None and is_trainable(step.weight)
    return is_learned and all(len(table) <= _MAX_SEGMENT_COUNT for _, table in _get_tables(step))


def _has_consecutive_rows(positions_TD: Floats, table_LD: Floats, tolerance: float) -> bool:
    """Return whether `positions_TD` are consecutive rows of `table_LD`, up to a scale and a constant vector."""
    start_count = len(table_LD) - len(positions_TD) + 1
    if start_count < 1:
        return False
    actual_TD = positions_TD - positions_TD[0]
    differences_LD = np.diff(table_LD, axis=0)[:start_count]
    start = int(np.nan_to_num(differences_LD @ actual_TD[1] / np.linalg.norm(differences_LD, axis=1)).argmax())
    expected_TD = table_LD[start : start + len(positions_TD)] - table_LD[start]
    scale = np.linalg.norm(actual_TD) / np.linalg.norm(expected_TD)
    return is_close(actual_TD, scale * expected_TD, tolerance)


def _verify_sinusoids(step: Step, positions_TD: Floats, tolerance: float) -> str | Defect:
    length, width = positions_TD.shape
    expected = "the positions to be sinusoids, or consecutive rows of a learned table"
    unexplained = Defect(expected, step.node, "placed", is_unexplained=True)
    if width % 2:
        return unexplained
    description = _fit_sinusoids(positions_TD, tolerance)
    if description is None or "base" in description:
        for bug, build_table in known_bugs.SINUSOID_BUGS.items():
            # With the sign flipped, the angles are in the thousands, of which float32 keeps few decimals.
            bug_tolerance = 0.05 if "sign" in bug else tolerance
            tables = _iterate_arrangements(build_table(length + 2, width), length)
            if any(is_close(positions_TD, table, bug_tolerance) for table in tables):
                return Defect(f"sinusoids {bug}", step.node, "placed", _find_formula(step.node), "sinusoids")
    if description is None:
        return unexplained
    for consumer in step.consumers:
        if consumer.kind is Kind.SCALE and math.isclose(consumer.factor, math.sqrt(width), rel_tol=4e-3):
            return Defect("embed scaled after adding the positions", consumer.node, "placed", choice="embedding_scale")
    return description


def _fit_sinusoids(positions_TD: Floats, tolerance: float) -> str | None:
    """Describe `positions_TD` if it has the oracle's form, with any base, first position and amplitude."""
    length, width = positions_TD.shape
    amplitude = math.sqrt(2 * np.mean(positions_TD**2))
    for layout, arrange in _LAYOUTS.items():
        order_D = np.argsort(arrange(np.arange(width)[None].astype(np.float64))[0])
        table_TD = positions_TD[:, order_D]
        phases_TP = table_TD[:, 1::2] + 1j * table_TD[:, 0::2]
        frequencies_P = np.angle((phases_TP[1:] / phases_TP[:-1]).mean(axis=0))
        if not (frequencies_P[:2] > 0).all():
            continue
        # tensor2tensor and fairseq space the frequencies so that the last is exactly 1 / 10,000.
        standard_bases = [POSITION_BASE, POSITION_BASE ** (width / max(width - 2, 2))]
        inferred_base = float(frequencies_P[:2].min() ** (-width / 2))
        for base in [*standard_bases, float(f"{inferred_base:.3g}"), inferred_base]:
            rates_P = position_angles(2, width, base)[1]
            slow_pair = int(np.abs(np.log(rates_P / 2e-3)).argmin())  # its angle stays below π for 1,500 positions
            for start in {0, 1, 2, round(np.angle(phases_TP[0, slow_pair]) / rates_P[slow_pair])}:
                expected_TP = amplitude * np.exp(1j * np.arange(start, start + length)[:, None] * rates_P)
                if base > 2 and is_close(phases_TP, expected_TP, tolerance + get_position_tolerance(abs(start))):
                    start_text = f" counted from {start}" if start else ""
                    base_text = "" if base in standard_bases else f" with base {base:,.0f}"
                    return f"sinusoidal positions{layout}{start_text}{base_text}"
    return None


def _iterate_arrangements(table_LD: Floats, length: int) -> Iterator[Floats]:
    for start in range(3):  # counting from 1 or 2 leaves a row for padding
        for arrange in _LAYOUTS.values():
            yield arrange(table_LD[start : start + length])


def _find_formula(user: Node) -> SourceLocation | None:
    """Return the nearest line above `user` that has the base 10,000. The table was filled before the recording."""
    file = user.location.file
    lines = linecache.getlines(file)[: user.location.line]
    for line_number in range(len(lines), 0, -1):
        if re.search(r"\b(10_?000?|1e4)\b", lines[line_number - 1].partition("#")[0]):
            return SourceLocation("", file, line_number)
    return None
