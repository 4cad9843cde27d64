"""Masking everything that is not prose, whether or not a recognizer knows it.

The invariant: each run of characters that `Prose` does not accept is replaced by a mask here, and is copied
exactly. The rest of this module only chooses the mask's role, which affects the wording:

- A run that functions as a noun becomes a placeholder in its sentence, and keeps its order. A plain identifier is the
  one exception: the model may read it and move it, and its copy is verified.
- A run that opens a bracket or a quotation pairs with the run that closes it.
- Any other run is a boundary: the text on each side is translated separately.
"""

import re
import unicodedata

from reference.text.masks import BOUNDARY, CLOSING, CONNECTOR, NOUN, OPAQUE, OPENING, MaskTable, has_role, is_delimiter
from reference.text.nesting import NestingTracker
from reference.text.particles import is_noun_letter, is_sentence_continued
from reference.text.patterns import compile_lazily
from reference.text.prose import get_prose
from reference.text.spans import Form, Span

_NAME = rf"(?:[@$#./+]|--?)?[A-Za-z0-9_{NOUN}]++(?:(?:[-./@&+]|::)[A-Za-z0-9_{NOUN}]++)*+(?:\(\)|\+\+|[#%/])?"
# Such as os.path, --force, Python 3.14.1 and "SSL".
_IDENTIFIER = compile_lazily(rf"""{_NAME}(?: {_NAME})*+|(["']){_NAME}(?: {_NAME})*+\1""")
_CONNECTOR = compile_lazily("[-/／&＆+＋×→⇒>＞–＝〜～~]")
_UNSPACED_CONNECTORS = "/／＆>＞〜～"  # those that also connect when a number or a Latin word touches them
_COMMENT_MARKER = compile_lazily(r"(?<![^ ])(?://+|#+|--+>?|/\*+|\*/|%)(?![^ ])")
# What separates fields: a bar, a semicolon, a comma that no space follows, a key's colon or a comment marker.
_SEPARATOR = compile_lazily(
    rf"[|;]|,(?! )(?!(?<=[0-9],)[0-9]{{3}}(?![0-9]))|:(?= |$)|^:(?![^:]{{0,40}}:)|{_COMMENT_MARKER.pattern}"
)
_LINE_PREFIX = compile_lazily(rf" *+(?:[^\w\s{NOUN}{OPAQUE}]++ ++)*+")  # symbols and spaces, such as "- " or ">>> "
_LEADING_PUNCTUATION = compile_lazily(
    r"""(?:[\s，．！？：；・…‥—―]|[.!?]++(?=[ "'\\)\]}]|[^\0-~])|,(?= )|(?<=[ぁ-ゖ])\.(?=[A-Z0-9])(?!NET))*+"""
)
_SPACED_LEADING_PUNCTUATION = compile_lazily(r"""(?:(?:[,;:]|[.!?…]*+) ++)*+""")
_SPACED_TRAILING_PUNCTUATION = compile_lazily(r"(?<=[^\s!#-&(*-/:-@\\^_|~])(?:[,;:]|[.!?…]{1,3})$")
_PARENTHESIS_BEFORE_NAME = compile_lazily(rf"\([\w{NOUN}]")
_NAME_BEFORE_PARENTHESIS = compile_lazily(rf"[\w){NOUN}]\)")
_PHRASE_END = compile_lazily(r"(?:[はがをのなにで、。「（(]\w+|[すた])$")
_TRAILING_PUNCTUATION = " \xa0\u3000，．！？：；・…‥—―"
_SENTENCE_STARTS = "。！？「『（“\u3000"
_MAX_SPACE_COUNT = 8  # between the start of a sentence and its first run
_MAX_KEY_LENGTH = 24


def mask_syntax(text: str, language: str, masks: MaskTable) -> str:
    """Mask all the syntax in `text`, a line that is not yet normalized and whose markup is masked."""
    return get_prose(language).scanner.sub(_SyntaxMasker(text, language, masks).mask_stretch, text)


class _SyntaxMasker:
    def __init__(self, text: str, language: str, masks: MaskTable) -> None:
        self.text = text
        self.language = language
        self.masks = masks
        self.prose = get_prose(language)
        self.nesting = NestingTracker(masks)

    def mask_stretch(self, match: re.Match[str]) -> str:
        """Return the replacement for a match of `Prose.scanner`."""
        if match[1] is None:
            return match[0]
        start, end = match.span()
        if self.prose.code == "ja" and match[1].startswith(": ") and self._follows_phrase(start):
            start += 1
        if self._is_prose(start, end):
            return match[0]
        start, end = self._trim_punctuation(start, end)
        return self.text[match.start() : start] + self._mask_run(start, end) + self.text[end : match.end()]

    def _follows_phrase(self, index: int) -> bool:
        """Return whether the colon at `index` is sentence punctuation, because what precedes it cannot be a key."""
        return bool(_PHRASE_END.search(self.text, max(0, index - _MAX_KEY_LENGTH), index))

    def _is_prose(self, start: int, end: int) -> bool:
        stretch = self.text[start:end]
        if self.nesting.is_closed_by(stretch):
            return False
        if stretch[0] in "\"'" and has_role(self.text[start - 1 : start], BOUNDARY):  # the value after a key
            return False
        return self.prose.is_prose(stretch)

    def _trim_punctuation(self, start: int, end: int) -> tuple[int, int]:
        """Return the bounds of `text[start:end]` without the spaces and sentence punctuation at its edges."""
        leading = _LEADING_PUNCTUATION if self.prose.is_han else _SPACED_LEADING_PUNCTUATION
        expects_parenthesis = self.nesting.is_closed_by(")")
        if self.text[start] == ")" and not expects_parenthesis and end - start > 1:
            start += 1
        match = leading.match(self.text, start, end)
        start = match.end() if match else start
        end = start + len(self.text[start:end].rstrip(_TRAILING_PUNCTUATION))
        run = self.text[start:end]
        if run.count("(") > run.count(")") and _PARENTHESIS_BEFORE_NAME.match(run):
            start += 1  # the sentence's own parenthesis, as in (os.path を参照)
        elif run.count(")") > run.count("(") and _NAME_BEFORE_PARENTHESIS.match(run[-2:]) and not expects_parenthesis:
            end -= 1
        if not self.prose.is_han and (match := _SPACED_TRAILING_PUNCTUATION.search(self.text, start, end)):
            end = match.start()
        return start, end

    def _mask_run(self, start: int, end: int) -> str:
        """Split a run into a left operand, a delimiter and a right operand, and mask each.

        In `foo_bar", "b": "PDF`, only the middle part delimits. The operands belong to the sentences on either side.
        """
        if start == end:
            return ""
        run = self.text[start:end]
        if self.text[start - 1 : start] + self.text[end : end + 1] in ("「」", "『』", "（）", "“”"):
            return self._add_noun(run)
        brackets = self.nesting.match_brackets(run)
        delimiters = sorted(brackets.unmatched + self._find_separators(run, start, brackets.enclosed))
        if not delimiters or (not brackets.unmatched and self._is_command(start, end)):
            return self._mask_operand(start, end)
        first = start + delimiters[0]
        last = start + delimiters[-1] + 1
        is_opening = brackets.depth_after > brackets.depth_before
        if (is_opening and delimiters[0] in brackets.unmatched) or not self._is_operand(start, first, start - 1):
            first = start
        if not self._is_operand(last, end, end):
            last = end
        source = self.masks.unmask(self.text[first:last])
        if is_opening:
            delimiter = self.masks.add(OPENING, source, pair_name=f"depth {brackets.depth_before}")
        elif brackets.depth_after < brackets.depth_before:
            delimiter = self.masks.add(CLOSING, source, pair_name=f"depth {brackets.depth_after}")
        else:
            delimiter = self.masks.add(BOUNDARY, source)
        return self._mask_side(start, first) + delimiter + self._mask_side(last, end)

    def _is_command(self, start: int, end: int) -> bool:
        """Return whether `text[start:end]` is code that a sentence mentions, such as `ls | wc`."""
        run = self.text[start:end]
        if not (run.isascii() and run[0].isalpha() and is_sentence_continued(self.text, end, self.language)):
            return False
        return not _COMMENT_MARKER.search(run) and (" | " in run or not self._is_sentence_start(start))

    def _is_operand(self, start: int, end: int, neighbor_index: int) -> bool:
        """Return whether `text[start:end]` is a word, number or identifier of the sentence at `neighbor_index`."""
        neighbor = self.text[neighbor_index : neighbor_index + 1]
        has_neighbor = bool(neighbor) and not is_delimiter(neighbor)
        operand = self.text[start:end].strip(" ")
        is_word = any(map(_is_word, operand)) and (self.prose.is_prose(operand) or bool(_IDENTIFIER.fullmatch(operand)))
        return has_neighbor and is_word

    def _mask_side(self, start: int, end: int) -> str:
        """Mask the operand on one side of a delimiter, unless it is prose."""
        side = self.text[start:end]
        if not side or self.prose.is_prose(side):
            return side
        identifier = side.strip(" ")
        return side.replace(identifier, self._add_noun(identifier))

    def _find_separators(self, run: str, start: int, enclosed: set[int]) -> list[int]:
        """Return the indices in `run` of the characters that separate it from an operand."""
        indices: list[int] = []
        for match in _SEPARATOR.finditer(run):
            indices += [index for index in range(*match.span()) if index not in enclosed]
        if self._is_sentence_start(start) and (prefix := _LINE_PREFIX.match(run)) and prefix.end():
            indices += [0, prefix.end() - 1]
        if any(map(_is_content, run)):
            for index, character in enumerate(run):
                is_group_end = index in enclosed and index + 1 not in enclosed
                if is_group_end and _is_content(run[index + 1 : index + 2]):  # [wait]3回
                    indices += [0, index]
                elif index not in enclosed and _is_pictograph(character):
                    indices.append(index)
        return indices

    def _mask_operand(self, start: int, end: int) -> str:
        """Mask a run without delimiters, as a noun if its context allows that."""
        run = self.text[start:end]
        if ", " in run and all(map(_IDENTIFIER.fullmatch, names := run.split(", "))):
            return ", ".join(name if self.prose.is_prose(name) else self._add_noun(name) for name in names)
        if self.prose.code == "ja" and len(run) > 1:  # a connector between a Japanese noun and a number or Latin word
            previous = self.text[start - 1 : start]
            following = self.text[end : end + 1]
            if run[-1] in _UNSPACED_CONNECTORS and is_noun_letter(following) and self.prose.is_prose(run[:-1]):
                return run[:-1] + self.masks.add(CONNECTOR, run[-1])
            if run[0] in _UNSPACED_CONNECTORS and is_noun_letter(previous) and self.prose.is_prose(run[1:]):
                return self.masks.add(CONNECTOR, run[0]) + run[1:]
        if self._is_noun(start, end):
            return self._add_noun(run)
        is_dash = run in "-–" and self.text[start - 1 : start] == " "
        is_connector = self.prose.code == "ja" and _CONNECTOR.fullmatch(run) and not is_dash
        return self.masks.add(CONNECTOR if is_connector else BOUNDARY, self.masks.unmask(run))

    def _is_noun(self, start: int, end: int) -> bool:
        """Return whether `text[start:end]` is part of the sentence around it, as in `\\alpha を使う`."""
        run = self.text[start:end]
        is_start = self._is_sentence_start(start)
        is_continued = is_sentence_continued(self.text, end, self.language)
        if _IDENTIFIER.fullmatch(run):
            # A timestamp, a number or a mention that starts a line is not part of the sentence.
            is_label = is_start and run[0] in "0123456789@#" and self.text.startswith(" ", end)
            return is_continued or not is_label
        if run[-1] in "=>" and run[0] != "<" and not has_role(run[-1], OPAQUE) and is_start:  # a key or a prompt
            return False
        has_content = any(map(_is_content, run))
        is_last = end == len(self.text) or has_role(self.text[end], BOUNDARY)
        if self.prose.code != "ja":
            is_inner_symbol = not is_last and (is_continued or not _is_pictograph(run[0]))
            return not is_start and (has_content or is_inner_symbol)
        if is_continued:
            return has_content or is_start or self.text[start - 1] in "はがをにのと、" or _is_pictograph(run[0])
        if is_start:
            return _is_word(run[0]) and _is_content(run[-1]) and self.text[end : end + 1].isalpha()
        return has_content and not is_last and (_is_word(run[0]) or run[0] in "\"'(" or self.text[start - 1] == "の")

    def _is_sentence_start(self, index: int) -> bool:
        before = self.text[max(0, index - _MAX_SPACE_COUNT) : index].rstrip(" ")
        return not before or before[-1] in _SENTENCE_STARTS or is_delimiter(before[-1])

    def _add_noun(self, run: str) -> str:
        source = self.masks.unmask(run)
        span = Span(source, is_address=has_role(run[-1], NOUN) and self.masks.spans[run[-1]].is_address)
        if _IDENTIFIER.fullmatch(run):
            span = span._replace(constraint=self.masks.get_constraint(run))
            if run == source:  # a model translates the sentence better if it can read the name
                name = source.strip("\"'")
                quote = source[0] if name != source else ""
                forms = (Form.SOURCE, Form.NOUN)
                span = span._replace(text=name, forms=forms, source=name, opening=quote, closing=quote)
        return self.masks.add(NOUN, source, span)


def _is_word(character: str) -> bool:
    return character.isalpha() or character.isdecimal() or has_role(character, NOUN)


def _is_content(character: str) -> bool:
    return _is_word(character) or has_role(character, OPAQUE)


def _is_pictograph(character: str) -> bool:
    """Return whether `character` is an emoji, a bullet, an arrow, or a circled number or letter."""
    is_symbol = character > "\u2190" and unicodedata.category(character) in ("So", "No")
    return is_symbol or character in "※←→⇒•"
