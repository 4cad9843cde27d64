"""The record that every corpus reader yields."""

from dataclasses import dataclass

# The statuses with which a translation tool marks a target as unusable.
REJECTED = "rejected"
FUZZY = "fuzzy"
UNTRANSLATED = "untranslated"
UNUSABLE_STATUSES = (REJECTED, FUZZY, UNTRANSLATED)


@dataclass(slots=True)
class Entry:
    """A raw sentence pair and its location in the input."""

    location: str  # The file and the unit that `number` counts, such as "a.tsv, line" or "a.json, record".
    number: int  # Starts at 1.
    source: str
    target: str
    status: str = ""  # One of UNUSABLE_STATUSES, or empty if the translation is usable.

    def to_pair(self) -> tuple[str, str]:
        """Return the source and the target, which is empty if `status` makes it unusable."""
        return self.source, "" if self.status else self.target
