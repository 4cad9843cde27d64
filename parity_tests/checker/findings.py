"""The findings that the checkers report, and their formatting."""

import linecache
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from parity_tests.checker.source_location import SourceLocation
from reference.errors import ParityError


class Unexplained(ParityError):
    """No bug was found, but part of the model could not be verified: it matches no known design or known bug."""


class Finding(NamedTuple):
    """One paragraph of a report."""

    message: str
    location: SourceLocation | None = None
    tensor_name: str = ""  # the oracle's name for the first tensor that differs
    related_location: SourceLocation | None = None  # where an operand, such as the mask, was computed

    def __str__(self) -> str:
        lines = [*format_location(self.location), f"  {self.message}"]
        if self.tensor_name:
            lines.append(f"  The first tensor to differ is {self.tensor_name}.")
        related = self.related_location
        if related and self.location and _get_line_key(related) != _get_line_key(self.location):
            lines.extend(f"  {line}" for line in format_location(related, prefix="See also "))
        return "\n".join(lines)


def format_location(location: SourceLocation | None, prefix: str = "") -> list[str]:
    """Return the lines that cite `location`: "file:line, in module", and then the source line."""
    if location is None:
        return []
    if not location.file:
        return [f"{prefix}In {location.module}"] if location.module else []
    path = Path(location.file)
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    heading = f"{prefix}{path}:{location.line}"
    if location.module:
        heading += f", in {location.module}"
    source_line = linecache.getline(location.file, location.line).strip()
    return [heading, f"    {source_line}"] if source_line else [heading]


def format_findings(findings: Iterable[Finding]) -> str:
    """Return one paragraph per finding. A message that repeats on one source line, as in every layer, appears once."""
    distinct_findings: dict[object, Finding] = {}
    for finding in findings:
        distinct_findings.setdefault((finding.message, _get_line_key(finding.location)), finding)
    return "\n\n".join(map(str, distinct_findings.values()))


def _get_line_key(location: SourceLocation | None) -> tuple[str, int] | None:
    return (location.file, location.line) if location else None
