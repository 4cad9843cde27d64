"""Amounts, weekdays and Latin words: prose that the model reads, and that its translation must keep."""

from collections.abc import Iterator

from reference.text.amounts import Amount, find_amounts, format_amount, is_day_of_month
from reference.text.bounds import format_bound
from reference.text.cldr import REGION_PREFIX, load_table
from reference.text.dates import WEEKDAY, get_weekday_names
from reference.text.languages import HAN_SCRIPT_LANGUAGES, LATIN_LETTERS, get_base_code, uses_latin_script
from reference.text.masks import ANY_MASK, MaskTable
from reference.text.patterns import compile_lazily
from reference.text.spans import Constraint, Form, Sentence, Span
from reference.text.units import get_table_name

_WORD_CHARACTER = f"[{LATIN_LETTERS}0-9]"
_LATIN_WORD = rf"(?<!{_WORD_CHARACTER})[0-9]*+[{LATIN_LETTERS}]{_WORD_CHARACTER}*+(?:['’.-]{_WORD_CHARACTER}++)*+"
_LATIN_WORDS = compile_lazily(_LATIN_WORD)
# In Latin text, only a word with a letter before a digit is a name: h264 and COVID-19, but not 2nd or 4x3.
_ALPHANUMERIC_NAME = compile_lazily("(?!x[0-9])[A-Za-z]-?[0-9]")
# A model can translate Apple or CEO, but often mistranslates EV, which has many expansions, h264 and iPhone.
_UNTRANSLATABLE_WORD = compile_lazily("^[A-Z]{2}$|[A-Za-z][0-9]|[0-9][A-Za-z]|(?:^|[a-z])[a-z][A-Z]")

_Literal = tuple[int, int, Span]  # the start and end indices, and the span


def extract_literals(sentence: str, masks: MaskTable, langs: tuple[str, str]) -> Sentence:
    """Split the masked `sentence` into text and spans."""
    amounts = [amount for amount in find_amounts(sentence, langs[0]) if amount.is_certain]
    # Where two overlap, the earlier kind applies: cm in 30cm is a unit, and 264 in h264 is not a number.
    candidates = [
        *((match.start(), match.end(), masks.spans[match[0]]) for match in ANY_MASK.finditer(sentence)),
        *(_build_amount_literal(amount, sentence, langs) for amount in amounts if amount.unit),
        *_find_latin_words(sentence, amounts, langs),
        *(_build_amount_literal(amount, sentence, langs) for amount in amounts if not amount.unit),
        *_find_weekdays(sentence, langs),
    ]
    is_covered = bytearray(len(sentence))
    literals = []
    for start, end, span in candidates:
        if not any(is_covered[start:end]):
            is_covered[start:end] = b"\1" * (end - start)
            literals.append((start, end, span))
    parts: list[str | Span] = []
    position = 0
    for start, end, span in sorted(literals, key=lambda literal: literal[0]):
        parts += [sentence[position:start], span]
        position = end
    parts.append(sentence[position:])
    return tuple(part for part in parts if part)


def _find_latin_words(sentence: str, amounts: list[Amount], langs: tuple[str, str]) -> list[_Literal]:
    """Return the Latin words that must be copied. Adjacent ones, as in Visual Studio, are one literal."""
    unit_ends = {amount.end for amount in amounts if amount.unit}
    literals: list[_Literal] = []
    for match in _LATIN_WORDS.finditer(sentence):
        start, end = match.span()
        if end in unit_ends or (uses_latin_script(langs[0]) and not _ALPHANUMERIC_NAME.search(match[0])):
            continue
        is_translatable = not _UNTRANSLATABLE_WORD.search(match[0])
        is_adjacent = bool(literals) and sentence[literals[-1][1] : start] == " "
        if is_translatable and is_adjacent and literals[-1][2].constraint is Constraint.COPIED_OR_TRANSLATED:
            start = literals.pop()[0]
        words = sentence[start:end]
        constraint = Constraint.COPIED_OR_TRANSLATED if is_translatable else Constraint.ANY_OCCURRENCE
        region_names = load_table(get_table_name(langs[1])).get(REGION_PREFIX + words, [])
        span = Span(words, constraint, (Form.SOURCE, Form.NOUN), source=words, synonyms=tuple(region_names))
        literals.append((start, end, span))
    return literals


def _find_weekdays(sentence: str, langs: tuple[str, str]) -> Iterator[_Literal]:
    for match in WEEKDAY.finditer(sentence):
        if names := get_weekday_names(match[1], langs[1]):
            forms = (Form.SOURCE, Form.NOUN)
            span = Span(names[0], Constraint.ANY_OCCURRENCE, forms, source=match[0], synonyms=tuple(names[1:]))
            yield match.start(), match.end(), span


def _build_amount_literal(amount: Amount, sentence: str, langs: tuple[str, str]) -> _Literal:
    text = format_amount(amount, langs)
    source = amount.text
    end = amount.end
    forms: tuple[Form, ...] = (Form.SOURCE, Form.QUANTITY, Form.NOUN) if amount.unit else (Form.SOURCE, Form.NUMBER)
    if is_day_of_month(amount) and get_base_code(langs[1]) in HAN_SCRIPT_LANGUAGES:
        end = sentence.index("日", end) + 1
        text += "日"
        source = sentence[amount.start : end]
        # A model translates a bare 20日 as a duration, but a day after a month as a date.
        is_after_month = "月" in sentence[max(0, amount.start - 2) : amount.start]
        forms = (Form.SOURCE if is_after_month else Form.DATE, Form.NOUN)
    opening = format_bound(amount.bound, langs[1]) if amount.bound else ""
    return amount.start, end, Span(text, Constraint.BY_VALUE, forms, source=source, opening=opening, amount=amount)
