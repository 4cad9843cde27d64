"""The parsed form of a line: text that is copied, sentences that are translated, and protected spans within them."""

from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from reference.text.amounts import Amount


class Constraint(Enum):
    """What a translation must do with a span."""

    IN_ORDER = auto()  # have it exactly once, and in order with the other spans that have this constraint
    ONCE = auto()
    AT_LEAST_ONCE = auto()
    ANY_OCCURRENCE = auto()  # have it at least once, however often the sentence repeats it
    COPIED_OR_TRANSLATED = auto()  # as ANY_OCCURRENCE, unless it seems to be translated, and not corrupted or omitted
    BY_VALUE = auto()


class Form(Enum):
    """What represents a span in the model's input."""

    SOURCE = auto()  # `Span.source`
    NOUN = auto()  # the placeholder X1
    NUMBER = auto()  # the placeholder 42, which the model gives a counter
    QUANTITY = auto()  # the placeholder 42kg, $42 or 42%, which the model positions as an amount
    DATE = auto()  # the placeholder 11月23日, which the model positions as a date


class Span(NamedTuple):
    """A part of a sentence that is protected from translation."""

    text: str  # what the translation gets
    constraint: Constraint = Constraint.IN_ORDER
    forms: tuple[Form, ...] = (Form.NOUN,)  # each is tried if the model loses the span in the one before
    source: str = ""
    synonyms: tuple[str, ...] = ()  # what a translation may have instead of `text`
    opening: str = ""  # the tag or bracket before `text`
    closing: str = ""
    inner: "Layout" = ()  # if it is not empty, its translation becomes `text`
    amount: "Amount | None" = None
    is_address: bool = False  # a letter directly after it would become part of it

    @property
    def full_text(self) -> str:
        return self.opening + self.text + self.closing


Sentence = tuple[str | Span, ...]
SENTENCE_GAP = None  # becomes a space if the target language separates sentences with one
Layout = tuple[str | Sentence | None, ...]  # a string is copied, and a sentence is translated
