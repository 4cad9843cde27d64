"""The Python API for translating and scoring lines of text."""

import os
from array import array
from collections.abc import Callable, Iterable, Sequence
from itertools import batched
from typing import TYPE_CHECKING, NamedTuple, Self, overload

from reference.config import SearchConfig
from reference.errors import require
from reference.runtime.model_folder import Model, load_model
from reference.text.glossary import Entries, Glossary
from reference.text.normalization import normalize
from reference.text.pipeline import Pipeline, to_lines
from reference.text.translation import Translation
from reference.weights import Params
from torch_impl.decoding.engine import Engine

if TYPE_CHECKING:
    import torch

GlossaryLike = Glossary | Entries | str | os.PathLike[str] | None  # a string or a path names a corpus
ENCODING_CHUNK_LINES = 1000


class PairLogProb(NamedTuple):
    log_prob: float  # log P(target | source)
    source_length: int  # in tokens, including END
    target_length: int


class Translator:
    """A model with its text pipeline and its decoder."""

    def __init__(self, model: Model, device: str | None = None, precision: str = "auto") -> None:
        require(
            isinstance(model, Model),
            f"model must be a Model, not a {type(model).__name__}: to open a directory, call Translator.load(path)",
        )
        self.config = model.config
        self.tokenizer = model.tokenizer
        self.langs = model.langs
        self._engine = Engine(model, device, precision)
        self._pipeline = Pipeline(self.tokenizer, self.langs, self._engine.search)

    @classmethod
    def load(
        cls, folder: str | os.PathLike[str] | None = None, device: str | None = None, precision: str = "auto"
    ) -> Self:
        """Load the model directory `folder`, or the bundled model if `folder` is None."""
        return cls(load_model(folder), device, precision)

    @property
    def device(self) -> "torch.device":
        return self._engine.eager_backend.device

    @property
    def params(self) -> Params:
        return self._engine.eager_backend.params

    @overload
    def translate(self, lines: str, beam: int = ..., glossary: GlossaryLike = ...) -> str: ...  # type: ignore[overload-overlap]
    @overload
    def translate(self, lines: Iterable[str], beam: int = ..., glossary: GlossaryLike = ...) -> list[str]: ...
    def translate(
        self, lines: str | Iterable[str], beam: int = SearchConfig.beam, glossary: GlossaryLike = None
    ) -> str | list[str]:
        """Return the best translation of each of `lines`, in order. The pipeline's warnings go to `warnings.warn`."""
        return self._pipeline.translate(lines, beam, self.glossary(glossary))

    def search(
        self, lines: str | Iterable[str], search: SearchConfig | None = None, glossary: GlossaryLike = None
    ) -> list[list[Translation]]:
        """Return the `search.n_best` best translations of each of `lines`, in descending order of score."""
        return self._pipeline.search(lines, search or SearchConfig(), self.glossary(glossary))

    def glossary(self, terms: GlossaryLike, encoding: str = "utf-8", trust_corpus: bool = False) -> Glossary:
        """Build a `Glossary` from `terms`, for reuse in many calls. The other arguments apply if it names a corpus."""
        if isinstance(terms, str | os.PathLike):
            from torch_impl.corpus.options import ReadOptions
            from torch_impl.corpus.read import read_pairs

            options = ReadOptions(self.langs, encoding=encoding, trust_corpus=trust_corpus)
            return Glossary(read_pairs([os.fspath(terms)], options))
        return Glossary.from_entries(terms)

    def score(self, sources: str | Iterable[str], targets: str | Iterable[str]) -> list[float]:
        """Return log P(target | source) of each pair, divided by beam search's default length penalty."""
        search = SearchConfig()
        pairs = self.compute_log_probs(sources, targets)
        return [pair.log_prob / search.penalty(pair.target_length, pair.source_length) for pair in pairs]

    def compute_log_probs(self, sources: str | Iterable[str], targets: str | Iterable[str]) -> list[PairLogProb]:
        """Return log P(target | source) and the lengths in tokens of each pair."""
        from torch_impl.decoding.scoring import compute_log_probs  # imports torch, which translating may not need

        source_ids = self._encode_lines(sources, self.tokenizer.encode)
        target_ids = self._encode_lines(targets, self.tokenizer.encode_target)
        require(
            len(source_ids) == len(target_ids),
            f"got {len(source_ids)} sources but {len(target_ids)} targets: pass one target for each source",
        )
        log_probs = compute_log_probs(self.params, self.config, source_ids, target_ids).tolist()
        return [
            PairLogProb(log_prob, len(source), len(target))
            for log_prob, source, target in zip(log_probs, source_ids, target_ids, strict=True)
        ]

    def _encode_lines(
        self, lines: str | Iterable[str], encode: Callable[[list[str]], list[list[int]]]
    ) -> list[Sequence[int]]:
        """Apply `encode` to `lines`. The arrays take 4 bytes per token where a list of ints takes 40."""
        sequences: list[Sequence[int]] = []
        for chunk in batched(to_lines(lines), ENCODING_CHUNK_LINES):
            normalized_lines = [normalize(line) for line in chunk]
            sequences += [array("i", ids) for ids in encode(normalized_lines)]
        return sequences
