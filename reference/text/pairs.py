"""Nested text: a pair of tags or brackets with its content, or nouns that symbols connect, as one span.

The content is translated separately. The sentence around it has a single mask, so a pair cannot be broken or crossed.
"""

import re
from collections import deque
from collections.abc import Callable

from reference.text.brackets import MAX_NESTING_DEPTH
from reference.text.masks import ANY_MASK, BOUNDARY, CLOSING, CONNECTOR, NOUN, OPENING, MaskTable, has_role
from reference.text.particles import NOUN_CHARACTER, is_sentence_continued, starts_with_particle
from reference.text.patterns import compile_lazily
from reference.text.punctuation import localize_punctuation
from reference.text.spans import Constraint, Form, Layout, Span

_QUOTES = {"「": "」", "『": "』", "（": "）", "(": ")", "“": "”"}
_PAIRED_MARK = compile_lazily(f"([{''.join(_QUOTES)}{''.join(_QUOTES.values())}{OPENING}{CLOSING}])")
_SEGMENT_EDGE = compile_lazily(f"[{OPENING}{CLOSING}{BOUNDARY}]")
_SENTENCE_STOPS = ("。", "！", "？", "!", "?", ".")
_OPERAND = rf"(?:{NOUN_CHARACTER}|(?<=[0-9])[.,:](?=[0-9])|[%％℃]){{1,24}}+"
_COMPOUND = rf"{_OPERAND}(?: ?[{CONNECTOR}] ?{_OPERAND})++"
_ANY_CONNECTOR = compile_lazily(f"[{CONNECTOR}]")


class PairMasker:
    """`parse` returns the layout of masked text, which becomes the `inner` of a span."""

    def __init__(self, masks: MaskTable, langs: tuple[str, str], parse: Callable[[str], Layout]) -> None:
        self.masks = masks
        self.langs = langs
        self.parse = parse

    def mask_compounds(self, masked: str) -> str:
        """Mask each noun such as 入力/出力 that a particle follows. Other connectors remain, as boundaries."""

        def mask_compound(match: re.Match[str]) -> str:
            if not starts_with_particle(masked, match.end()):
                return match[0]
            span = Span("", self.masks.get_constraint(_ANY_CONNECTOR.sub("", match[0])), inner=self.parse(match[0]))
            return self.masks.add(NOUN, self.masks.unmask(match[0]), span)

        return re.sub(_COMPOUND, mask_compound, masked) if _ANY_CONNECTOR.search(masked) else masked

    def mask_pairs(self, masked: str) -> str:
        """Mask each pair that is part of a sentence, innermost first. Other marks remain, as boundaries."""
        tokens = _PAIRED_MARK.split(masked)  # text at even indices, and marks at odd ones
        output = [tokens[0]]
        stack: deque[tuple[str, int]] = deque(maxlen=MAX_NESTING_DEPTH)  # pair names, with indices into `output`
        for index in range(1, len(tokens), 2):
            mark, next_text = tokens[index], tokens[index + 1]
            name = self.masks.pair_names.get(mark) or _QUOTES.get(mark, mark)
            output.append(mark)
            if mark in _QUOTES or has_role(mark, OPENING):
                stack.append((name, len(output) - 1))
            elif any(open_name == name for open_name, _ in stack):
                open_name, start = stack.pop()
                while open_name != name:
                    open_name, start = stack.pop()
                before = "".join(output[max(0, start - 2) : start])[-8:].rstrip(" ")
                after = next_text[:8] + "".join(tokens[index + 2 : index + 3])
                if mask := self._mask_pair("".join(output[start:]), before, after):
                    output[start:] = [mask]
            output.append(next_text)
        return "".join(output)

    def _mask_pair(self, pair: str, before: str, after: str) -> str | None:
        """Return a mask for `pair`, or None to leave it as it is. `before` and `after` are the adjacent text."""
        opening, content, closing = pair[0], pair[1:-1], pair[-1]
        is_start = not before or before.endswith(_SENTENCE_STOPS) or bool(_SEGMENT_EDGE.match(before[-1]))
        is_end = not after.strip() or bool(_SEGMENT_EDGE.match(after.lstrip()) and not has_role(after[0], OPENING))
        if is_start and is_end:
            return None
        is_continued = is_sentence_continued(after, 0, self.langs[0])
        has_segments = bool(_SEGMENT_EDGE.search(content))
        if opening in _QUOTES:  # the model can translate a quotation of one sentence in context
            has_sentences = any(stop in content.rstrip("。！？ ") for stop in "。！？")
            if not (has_segments or has_sentences) or (is_start and not is_continued):
                return None
        elif not is_continued:
            # Brackets at an edge, without a tag or command name, are a label: 【重要】, [必須].
            is_label = self.masks.spans[opening].constraint is Constraint.IN_ORDER and (
                is_end or (is_start and not self.masks.unmask(opening).startswith("\\"))
            )
            if is_label or has_segments or content.endswith(_SENTENCE_STOPS):
                return None
        return self.masks.add(NOUN, self.masks.unmask(pair), self._build_span(opening, content, closing))

    def _build_span(self, opening: str, content: str, closing: str) -> Span:
        constraint = self.masks.get_constraint(opening + content)
        inner = self.parse(content)
        # Plain `content` stays in the model input. The hypothesis must then contain the translation of `inner`.
        is_plain = opening not in _QUOTES and not ANY_MASK.search(content) and inner == ((content,),)
        return Span(
            text="",
            constraint=constraint,
            forms=(Form.SOURCE, Form.NOUN) if is_plain else (Form.NOUN,),
            source=content if is_plain else "",
            opening=self.masks.unmask(localize_punctuation(opening, self.langs[1])),
            closing=self.masks.unmask(localize_punctuation(closing, self.langs[1])),
            inner=inner,
        )
