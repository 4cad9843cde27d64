"""The brackets, quotation marks and labels at the edges of a sentence, which are copied around its translation."""

from reference.text.masks import NOUN
from reference.text.particles import is_sentence_continued
from reference.text.patterns import compile_lazily
from reference.text.punctuation import BRACKETS

ANY_BRACKET = compile_lazily(f"[{''.join(BRACKETS)}{''.join(BRACKETS.values())}]")
MAX_NESTING_DEPTH = 16

# 注意：, or the speaker in 太郎「おはよう」, or the argument in "%s: no such file".
_LABEL = compile_lazily(rf"[^\s、。：「（(]{{1,12}}：|(?:[^\Wぁ-ゖ]|[{NOUN}]){{1,10}}(?=「[^「」]*」$)|[{NOUN}]: ")
_EDGE_PUNCTUATION = " 、，"


def match_brackets(sentence: str) -> dict[int, int | None]:
    """Map the index of each bracket and quotation mark to that of its partner, or to None. Pairs never cross."""
    partners: dict[int, int | None] = {}
    stack: list[tuple[str, int]] = []  # the expected closing bracket, and the index of the opening one
    for match in ANY_BRACKET.finditer(sentence):
        bracket, index = match[0], match.start()
        partners[index] = None
        if any(closing_bracket == bracket for closing_bracket, _ in stack[-MAX_NESTING_DEPTH:]):
            closing_bracket, opening_index = stack.pop()
            while closing_bracket != bracket:
                closing_bracket, opening_index = stack.pop()
            partners[index] = opening_index
            partners[opening_index] = index
        elif bracket in BRACKETS:
            stack.append((BRACKETS[bracket], index))
    return partners


def find_content_bounds(sentence: str, partners: dict[int, int | None]) -> tuple[int, int]:
    """Return the bounds of `sentence` without the commas, unmatched brackets and enclosing brackets at its edges."""
    start, end = 0, len(sentence)
    while start < end:
        first, last = sentence[start], sentence[end - 1]
        if partners.get(start) == end - 1:
            start += 1
            end -= 1
        elif last in _EDGE_PUNCTUATION or (partners.get(end - 1, 0) is None and last != '"'):  # 13" is a length
            end -= 1
        elif first in _EDGE_PUNCTUATION or partners.get(start, 0) is None:
            start += 1
        else:
            break
    return start, end


def find_label_end(sentence: str, partners: dict[int, int | None], language: str) -> int:
    """Return the index after a label at the start of `sentence`, such as （美咲） or 注意：, or 0 if there is none."""
    if sentence[0] in "（(" and (closing_index := partners[0]):
        return 0 if is_sentence_continued(sentence, closing_index + 1, language) else closing_index + 1
    label = _LABEL.match(sentence)
    return label.end() if label else 0
