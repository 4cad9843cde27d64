"""Parsing a line into sentences to translate, and the text around them that is copied."""

from collections.abc import Iterator

from reference.text.brackets import find_content_bounds, find_label_end, match_brackets
from reference.text.glossary import Glossary
from reference.text.languages import UNSPACED_LANGUAGES, get_base_code, has_words, is_other_han_language
from reference.text.literals import extract_literals
from reference.text.markup import mask_markup
from reference.text.masks import ANY_MASK, BOUNDARY, CONNECTOR, NOUN, MaskTable
from reference.text.normalization import normalize
from reference.text.pairs import PairMasker
from reference.text.patterns import compile_lazily
from reference.text.phrases import mask_japanese_names, mask_list_markers, mask_phrase_spaces
from reference.text.punctuation import localize_punctuation
from reference.text.sentences import split_sentences
from reference.text.spans import SENTENCE_GAP, Constraint, Form, Layout, Sentence, Span
from reference.text.syntax import mask_syntax

LayoutParts = Iterator[str | Sentence | None]

_SPACES = " \xa0\u3000"
_QUOTES = "「」『』（）"
_SEGMENT_BOUNDARY = compile_lazily(f"([{CONNECTOR[0]}-{BOUNDARY[-1]}])")  # connectors, unpaired marks and boundaries
# Control characters become spaces, except for tabs, line breaks and the escape sequences that set a terminal's colors.
_CONTROL = compile_lazily(r"(?!\x1b\[[0-9;]*m|\r\n|\r\Z)[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")
_UNENCODABLE = compile_lazily("[\ufeff\ud800-\udfff]")
_WHITE_SPACE_BOUNDARY = compile_lazily(r"\t|\r?\n|\r\Z")


def parse_line(line: str, langs: tuple[str, str], glossary: Glossary, *, keep_literals: bool = True) -> Layout:
    """Return the layout of `line`. Without `keep_literals`, only glossary terms and line breaks are protected."""
    if not line.isprintable():
        line = _CONTROL.sub(" ", _UNENCODABLE.sub("", line))
    is_single_field = not _WHITE_SPACE_BOUNDARY.search(line)
    if glossary.targets and is_single_field and (entry := glossary.targets.get(normalize(line))):
        indentation = line[: len(line) - len(line.lstrip(_SPACES))]
        return (indentation, (Span(entry),), line[len(line.rstrip(_SPACES)) :])
    if keep_literals and is_single_field and is_other_han_language(line, langs[0]):
        return (line,)
    parser = _LineParser(langs, glossary, keep_literals=keep_literals)
    return parser.parse_masked(parser.mask_line(line))


class _LineParser:
    def __init__(self, langs: tuple[str, str], glossary: Glossary, *, keep_literals: bool) -> None:
        self.langs = langs
        self.glossary = glossary
        self.keep_literals = keep_literals
        self.masks = MaskTable()

    def mask_line(self, line: str) -> str:
        """Return `line` with a mask in place of everything that the model must not read."""
        language = self.langs[0]
        if not self.keep_literals:
            return _WHITE_SPACE_BOUNDARY.sub(lambda match: self.masks.add(BOUNDARY, match[0]), ANY_MASK.sub("", line))
        masked = mask_markup(line, self.masks)
        masked = mask_list_markers(masked, self.masks)
        if get_base_code(language) == "ja":
            masked = mask_japanese_names(masked, self.masks)
        masked = self._mask_terms(masked, symbols_only=True)  # a term such as C++ would be masked as syntax
        masked = mask_syntax(masked, language, self.masks)
        masked = mask_list_markers(masked, self.masks)
        masked = mask_phrase_spaces(masked, language, self.masks)
        pair_masker = PairMasker(self.masks, self.langs, self.parse_masked)
        return pair_masker.mask_pairs(pair_masker.mask_compounds(masked))

    def parse_masked(self, masked: str) -> Layout:
        parts: list[str | Sentence | None] = []
        for index, segment in enumerate(_SEGMENT_BOUNDARY.split(masked)):
            if index % 2:
                parts.append(self._format_boundary(segment))
            else:
                parts += self._parse_segment(segment)
        return tuple(part for part in parts if part != "")

    def _format_boundary(self, mask: str) -> str:
        source = self.masks.unmask(mask)
        is_phrase_space = not source.strip(_SPACES)
        return " " if is_phrase_space and get_base_code(self.langs[1]) not in UNSPACED_LANGUAGES else source

    def _parse_segment(self, segment: str) -> LayoutParts:
        """Yield the parts of the text between two boundaries."""
        text = self._mask_terms(normalize(segment))
        if not self._needs_translation(text):
            yield self.masks.unmask(self._localize_quotes(segment))
            return
        if self.keep_literals:
            yield segment[: len(segment) - len(segment.lstrip(_SPACES))]
        yield from self._parse_sentences(text)
        if self.keep_literals:
            yield segment[len(segment.rstrip(_SPACES)) :]

    def _localize_quotes(self, segment: str) -> str:
        """Localize `segment` if it has only punctuation, such as the 」 after the symbol in 「待って♪」."""
        is_punctuation = not any(map(str.isalnum, self.masks.unmask(segment)))
        return localize_punctuation(segment, self.langs[1]) if is_punctuation and self.masks.spans else segment

    def _mask_terms(self, text: str, *, symbols_only: bool = False) -> str:
        parts = []
        position = 0
        for start, end in self.glossary.find_terms(text, self.langs[0]):
            term = text[start:end]
            if symbols_only and term.replace(" ", "").isalnum():
                continue
            span = Span(self.glossary.targets[term], Constraint.AT_LEAST_ONCE, (Form.SOURCE, Form.NOUN), source=term)
            parts += [text[position:start], self.masks.add(NOUN, term, span)]
            position = end
        return "".join(parts) + text[position:]

    def _needs_translation(self, masked: str) -> bool:
        """Return whether `masked` has words of the source language, nested text or a glossary term."""
        if has_words(masked, self.langs[0]):
            return True
        spans = (self.masks.spans[mask] for mask in ANY_MASK.findall(masked))
        return any(span.inner or span.constraint is Constraint.AT_LEAST_ONCE for span in spans)

    def _parse_sentences(self, masked: str) -> LayoutParts:
        for index, sentence in enumerate(split_sentences(masked, self.langs[0])):
            if index:
                yield SENTENCE_GAP
            source = self.masks.unmask(sentence)
            if entry := self.glossary.targets.get(source):
                yield (Span(entry),)
            elif not self._needs_translation(sentence):
                yield source
            elif not self.keep_literals:
                yield tuple(self.masks.spans.get(part, part) for part in ANY_MASK.split(sentence) if part)
            elif is_other_han_language(source, self.langs[0]):
                yield source
            else:
                yield from self._parse_sentence(sentence)

    def _parse_sentence(self, sentence: str) -> LayoutParts:
        """Yield the sentence, with its label and the brackets at its edges as separate parts."""
        partners = match_brackets(sentence)
        start, end = find_content_bounds(sentence, partners)
        unmatched_quotes = [index for index in partners if partners[index] is None and sentence[index] in _QUOTES]
        if end - start < len(sentence):
            yield self._copy_punctuation(sentence[:start])
            yield from self._parse_sentences(sentence[start:end])
            yield self._copy_punctuation(sentence[end:])
        elif unmatched_quotes:  # the partner is in another sentence
            yield from self._split_at(sentence, unmatched_quotes[0], unmatched_quotes[0] + 1)
        elif 0 < (label_end := find_label_end(sentence, partners, self.langs[0])) < len(sentence):
            label = sentence[:label_end].rstrip("：: ")
            yield from self._split_at(sentence, len(label), label_end)
        else:
            yield extract_literals(sentence, self.masks, self.langs)

    def _split_at(self, sentence: str, start: int, end: int) -> LayoutParts:
        """Yield the text on each side of the punctuation `sentence[start:end]` as separate sentences."""
        yield from self._parse_sentences(sentence[:start])
        yield self._copy_punctuation(sentence[start:end])
        if start == end and get_base_code(self.langs[1]) not in UNSPACED_LANGUAGES:
            yield SENTENCE_GAP
        yield from self._parse_sentences(sentence[end:])

    def _copy_punctuation(self, punctuation: str) -> str:
        return localize_punctuation(punctuation, self.langs[1])
