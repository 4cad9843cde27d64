"""The result of translating a line."""

from typing import NamedTuple

# The names of the fallbacks, as `Translation.fallbacks` and JSON output have them.
BEAM_FALLBACK = "beam"
PLACEHOLDER_FALLBACK = "stand_ins"
CLAUSE_FALLBACK = "clauses"
SEGMENT_FALLBACK = "pieces"
FALLBACKS = (BEAM_FALLBACK, PLACEHOLDER_FALLBACK, CLAUSE_FALLBACK, SEGMENT_FALLBACK)
LENGTH_LIMIT_WARNING = "the translation reached the length limit and may be incomplete"


class Translation(NamedTuple):
    text: str
    score: float = 0.0  # as defined by SearchConfig. For several searches, it is the sum of their scores
    reached_limit: bool = False  # the length limit ended one of its sentences, which may be incomplete
    warnings: tuple[str, ...] = ()  # what a reader should check, including the length limit
    fallbacks: tuple[str, ...] = ()  # those that were needed to pass verification
