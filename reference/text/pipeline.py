"""The path from lines of text, through either twin's search, to their translations."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, Protocol

from reference.config import Hypothesis, SearchConfig
from reference.errors import InputError
from reference.text.fallbacks import LineTranslator, gather
from reference.text.glossary import Entries, Glossary
from reference.text.layout import parse_line
from reference.text.normalization import sanitize_output
from reference.text.translation import LENGTH_LIMIT_WARNING, Translation

Search = Callable[[list[list[int]], SearchConfig], list[list[Hypothesis]]]

MAX_REPORTED_WARNINGS = 10


class Tokenizer(Protocol):
    """The part of a model's tokenizer that the pipeline calls."""

    def encode(self, texts: list[str]) -> list[list[int]]: ...

    def decode(self, ids: list[int]) -> str: ...


class Pipeline:
    """`search` returns the n best hypotheses of each source.

    It is called a few times for all the lines together, and never with an empty list.
    """

    def __init__(self, tokenizer: Tokenizer, langs: tuple[str, str], search: Search) -> None:
        self.tokenizer = tokenizer
        self.langs = langs
        self._search = search

    def translate(self, lines: str | Iterable[str], beam: int, glossary: Glossary | Entries | None = None) -> Any:
        """Return the best translation of a string, or a list for several. Warnings are issued as one UserWarning."""
        best = [translations[0] for translations in self.search(lines, SearchConfig(beam=beam), glossary)]
        messages = []
        for index, translation in enumerate(best):
            messages += [f"at {index}, {warning}" for warning in translation.warnings]
        if len(messages) > MAX_REPORTED_WARNINGS:
            remaining_count = len(messages) - MAX_REPORTED_WARNINGS
            messages[MAX_REPORTED_WARNINGS:] = [f"and {remaining_count:,} more, which `search` returns"]
        if messages:
            warnings.warn("; ".join(messages), stacklevel=3)
        return best[0].text if isinstance(lines, str) else [translation.text for translation in best]

    def search(
        self, lines: str | Iterable[str], search: SearchConfig, glossary: Glossary | Entries | None = None
    ) -> list[list[Translation]]:
        """Return the n best translations of each line, best first."""
        glossary = Glossary.from_entries(glossary)
        translator = LineTranslator(self.langs, search)
        tasks = []
        for line in to_lines(lines):
            layout = parse_line(line, self.langs, glossary, keep_literals=search.keep_literals)
            tasks.append(translator.translate_layout(layout))
        combined_task = gather(tasks)
        while True:
            try:
                requests = next(combined_task)
            except StopIteration as stop:
                return stop.value
            requests = [request for request in dict.fromkeys(requests) if request not in translator.hypotheses]
            if requests:
                # One search serves all the requests, because a shorter n-best list is a prefix of a longer one.
                max_n_best_search = replace(search, n_best=max(request.n_best for request in requests))
                results = self._search_texts([request.text for request in requests], max_n_best_search)
                for request, hypotheses in zip(requests, results, strict=True):
                    translator.hypotheses[request] = hypotheses[: request.n_best]

    def _search_texts(self, texts: list[str], search: SearchConfig) -> Iterator[list[Translation]]:
        sources = self.tokenizer.encode(texts)
        for source, hypotheses in zip(sources, self._search(sources, search), strict=True):
            limit = search.get_length_limit(len(source))
            translations = []
            for score, ids in hypotheses:
                translation = Translation(sanitize_output(self.tokenizer.decode(ids)), score)
                if len(ids) == limit:
                    translation = translation._replace(reached_limit=True, warnings=(LENGTH_LIMIT_WARNING,))
                translations.append(translation)
            yield translations


def to_lines(lines: str | Iterable[str]) -> list[str]:
    lines = [lines] if isinstance(lines, str) else list(lines)
    for index, line in enumerate(lines):
        if not isinstance(line, str):
            raise InputError(f"the line at {index} is {line!r}, not a string")
    return lines
