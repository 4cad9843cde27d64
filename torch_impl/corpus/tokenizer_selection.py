"""The tokenizer of a run: trained on its corpus, pretrained, or extended from that of the model to fine-tune."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from reference.config import UNKNOWN
from reference.errors import require
from reference.runtime.tokenizer import ModelTokenizer, Tokenizer, TokenizerPair
from reference.text.languages import UNSPACED_LANGUAGES, get_base_code
from torch_impl.corpus.augmentation import Pair
from torch_impl.corpus.vocabulary import adapt_tokenizer, extend_tokenizer, train_tokenizer

MAX_UNKNOWN_FRACTION = 0.01


class PretrainedTokenizers(NamedTuple):
    """The models that --tokenizer, --source-tokenizer and --target-tokenizer name. `joint` excludes the others."""

    joint: Tokenizer | None = None
    source: Tokenizer | None = None
    target: Tokenizer | None = None


class _Side(NamedTuple):
    name: str  # "source" or "target"
    lang: str
    sentences: list[str]


def build_tokenizer(
    sample: list[Pair], langs: tuple[str, str], pretrained: PretrainedTokenizers, vocab_size: int
) -> ModelTokenizer:
    """Return the tokenizer of a new model. What `pretrained` lacks is trained on `sample`, with `vocab_size` tokens."""
    if not any(pretrained):
        return train_tokenizer(list(chain.from_iterable(sample)), vocab_size)
    source_side = _Side("source", langs[0], [source for source, _ in sample])
    target_side = _Side("target", langs[1], [target for _, target in sample])
    if pretrained.joint:
        remedy = "If it was trained on one language, pass it as --source-tokenizer or --target-tokenizer"
        return _adapt_and_validate(pretrained.joint, [source_side, target_side], option="--tokenizer", remedy=remedy)
    return TokenizerPair(
        source=_build_side_tokenizer(pretrained.source, source_side, vocab_size),
        target=_build_side_tokenizer(pretrained.target, target_side, vocab_size),
    )


def _build_side_tokenizer(pretrained: Tokenizer | None, side: _Side, vocab_size: int) -> Tokenizer:
    if pretrained is None:
        return train_tokenizer(side.sentences, vocab_size)
    remedy = f"Pass a model that was trained on {side.lang}"
    return _adapt_and_validate(pretrained, [side], option=f"--{side.name}-tokenizer", remedy=remedy)


def _adapt_and_validate(pretrained: Tokenizer, sides: Sequence[_Side], *, option: str, remedy: str) -> Tokenizer:
    """Adapt `pretrained` to `sides`. Raise `InputError`, with `option` and `remedy`, if it does not cover a side."""
    sentences = [sentence for side in sides for sentence in side.sentences]
    is_unspaced = all(get_base_code(side.lang) in UNSPACED_LANGUAGES for side in sides)
    tokenizer = adapt_tokenizer(pretrained, sentences, is_unspaced=is_unspaced)
    for side in sides:
        unknown_fraction = _compute_unknown_fraction(tokenizer, side.sentences)
        require(
            unknown_fraction <= MAX_UNKNOWN_FRACTION,
            f"{option} {tokenizer.name} leaves {unknown_fraction:.2%} of the {side.name} ({side.lang}) tokens unknown, "
            f"and the limit is {MAX_UNKNOWN_FRACTION:.0%}. {remedy}, or omit {option} to train one on this corpus",
        )
    return tokenizer


def _compute_unknown_fraction(tokenizer: Tokenizer, sentences: list[str]) -> float:
    """Return the fraction of the tokens of `sentences`, excluding END, that are UNKNOWN."""
    sequences = tokenizer.encode(sentences)
    token_count = sum(len(ids) - 1 for ids in sequences)
    return sum(ids.count(UNKNOWN) for ids in sequences) / max(1, token_count)


def extend_model_tokenizer(tokenizer: ModelTokenizer, pairs: Iterable[Pair]) -> ModelTokenizer:
    """Return `tokenizer` with tokens for the characters of `pairs` that it lacks."""
    source_counts: Counter[str] = Counter()
    target_counts: Counter[str] = Counter()
    for source, target in pairs:
        source_counts.update(source)
        target_counts.update(target)
    if isinstance(tokenizer, TokenizerPair):
        return TokenizerPair(
            source=extend_tokenizer(tokenizer.source, source_counts),
            target=extend_tokenizer(tokenizer.target, target_counts),
        )
    return extend_tokenizer(tokenizer, source_counts + target_counts)
