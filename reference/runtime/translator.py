"""Translate text with the NumPy twin."""

import math
import os
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from reference.batch import make_batch
from reference.config import Hypothesis, ModelConfig, SearchConfig
from reference.errors import require
from reference.model import forward
from reference.primitives import Ints
from reference.runtime.model_folder import Model, load_model
from reference.search import beam_search, greedy_search
from reference.text.normalization import normalize
from reference.text.sentences import MAX_SENTENCE_CHARACTERS, split_sentences
from reference.trace import TracedTensor, trace
from reference.weights import Params, nest


class TracedTranslation(NamedTuple):
    source: list[int]
    translation: list[int]
    arguments: tuple[Params, ModelConfig, Ints, Ints]  # `forward(*arguments)` repeats the traced pass
    tensors: dict[str, TracedTensor]  # by trace name


class ReferenceTranslator:
    def __init__(self, model: Model) -> None:
        self.config = model.config
        self.tokenizer = model.tokenizer
        self.langs = model.langs
        self.params = nest({name: array.astype(np.float64) for name, array in model.weights.items()})

    def translate(self, text: str, beam: int = SearchConfig.beam, glossary: Mapping[str, str] | None = None) -> str:
        """Translate the line `text`, sentence by sentence. Emit a `UserWarning` if the result fails a quality check."""
        # Imported here because compiling its regular expressions would slow the start of `python -m reference`.
        from reference.text.pipeline import Pipeline

        return Pipeline(self.tokenizer, self.langs, self._search_batch).translate(text, beam, glossary)

    def search(self, source: list[int], beam: int = SearchConfig.beam) -> list[int]:
        """Return the token ids of the best hypothesis for `source`."""
        [hypotheses] = self._search_batch([source], SearchConfig(beam=beam))
        return hypotheses[0].ids

    def _search_batch(self, sources: list[list[int]], search: SearchConfig) -> list[list[Hypothesis]]:
        banned_V = self.tokenizer.banned()
        if search.beam == 1:
            return [[greedy_search(self.params, self.config, source, banned_V, search)] for source in sources]
        return [beam_search(self.params, self.config, source, banned_V, search) for source in sources]

    def walk(self, text: str, beam: int = SearchConfig.beam, max_tokens: float = math.inf) -> TracedTranslation:
        """Translate the sentence `text`, and trace a teacher-forced forward pass over its translation."""
        source = self._encode_sentence(text)
        require(len(source) <= max_tokens, f"the text has {len(source)} tokens: pass at most {max_tokens} tokens")
        translation = self.search(source, beam)
        # Because of the causal mask, one pass over the full translation computes the values of every search step.
        batch = make_batch([source], [translation])
        arguments = (self.params, self.config, batch.source_BS, batch.target_BT)
        return TracedTranslation(source, translation, arguments=arguments, tensors=trace(forward, *arguments))

    def _encode_sentence(self, text: str) -> list[int]:
        """Normalize and tokenize `text`. Raise `InputError` unless it is exactly one sentence."""
        sentence = normalize(text)
        require(any(map(str.isalnum, sentence)), "the text has no words: pass one sentence")
        require(
            len(sentence) <= MAX_SENTENCE_CHARACTERS,
            f"the text has {len(sentence):,} characters: pass at most {MAX_SENTENCE_CHARACTERS} characters",
        )
        sentence_count = len(split_sentences(sentence, self.langs[0]))
        require(
            sentence_count == 1,
            f"the text has {sentence_count} sentences: pass one sentence, or use `twinformer translate`",
        )
        [source] = self.tokenizer.encode([sentence])
        return source


def load(folder: str | os.PathLike[str] | None = None) -> ReferenceTranslator:
    """Load the model directory `folder` into the NumPy twin. None selects the bundled model."""
    return ReferenceTranslator(load_model(folder))
