"""Training a lossless SentencePiece tokenizer, and adapting an existing one to a corpus."""

import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from sentencepiece import SentencePieceProcessor, SentencePieceTrainer, sentencepiece_model_pb2

from reference.config import BEGIN, END, PAD, UNKNOWN
from reference.errors import require
from reference.runtime.tokenizer import SPACE_MARK, VOCAB_SIZE_MULTIPLE, Tokenizer

RESERVED_TOKEN_COUNT = 256 + 4  # The byte tokens and the special tokens.
MIN_VOCAB_SIZE = 300
CHARACTER_COVERAGE = 0.9995
MIN_CHARACTER_FREQUENCY = 10  # With fewer occurrences, the embedding of a new token cannot be learned.


def train_tokenizer(sentences: list[str], vocab_size: int) -> Tokenizer:
    """Train a BPE tokenizer of at most `vocab_size` tokens. Unlike unigram, BPE is independent of the thread count."""
    require(
        vocab_size >= MIN_VOCAB_SIZE,
        f"vocab_size must be at least {MIN_VOCAB_SIZE}, not {vocab_size}: "
        f"byte tokens and special tokens take {RESERVED_TOKEN_COUNT}",
    )
    # Rare characters use byte fallback. SentencePiece fails if the characters outnumber the vocabulary, and its
    # character_coverage cannot be set below 0.98, so they are removed from its input instead.
    alphabet = _select_alphabet(sentences, max_size=(vocab_size - RESERVED_TOKEN_COUNT) * 3 // 4)
    fragments = re.findall(f"[{re.escape(alphabet)}]+", "\n".join(sentences))

    proto = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter([" ", *fragments]),  # Without a token, a space would decode as U+2581.
        model_writer=proto,
        model_type="bpe",
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        byte_fallback=True,
        split_digits=True,  # The model can then copy an unseen number digit by digit.
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        pad_id=PAD,
        unk_id=UNKNOWN,
        bos_id=BEGIN,
        eos_id=END,
        minloglevel=2,
    )
    return Tokenizer(proto.getvalue())


def _select_alphabet(sentences: list[str], max_size: int) -> str:
    """Return the most frequent characters that cover `CHARACTER_COVERAGE` of `sentences`, up to `max_size` of them."""
    character_counts = Counter("".join(sentences).replace(SPACE_MARK, ""))
    characters = _sort_by_frequency(character_counts, character_counts)
    required_count = CHARACTER_COVERAGE * character_counts.total()
    cumulative_counts = accumulate(character_counts[character] for character in characters)
    alphabet_size = 1 + sum(count < required_count for count in cumulative_counts)
    return "".join(characters[: min(alphabet_size, max_size)])


def _sort_by_frequency(characters: Iterable[str], character_counts: Counter[str]) -> list[str]:
    return sorted(characters, key=lambda character: (-character_counts[character], character))


def extend_tokenizer(tokenizer: Tokenizer, character_counts: Counter[str]) -> Tokenizer:
    """Add a token for each frequent character that is not in the vocabulary. Existing tokens keep their ids.

    Without byte fallback, a rare character would be unknown, so it is added too.
    """
    model = _parse_model(tokenizer)
    rewritten_characters = _find_rewritten_characters(tokenizer, character_counts)
    _protect_symbols(model, rewritten_characters)

    vocabulary = {token.piece for token in model.pieces} | {" ", SPACE_MARK}
    missing_characters = _sort_by_frequency(
        character_counts.keys() - vocabulary - rewritten_characters, character_counts
    )
    min_frequency = MIN_CHARACTER_FREQUENCY if model.trainer_spec.byte_fallback else 1
    frequent_count = sum(character_counts[character] >= min_frequency for character in missing_characters)
    if frequent_count:
        padding_count = -(len(tokenizer) + frequent_count) % VOCAB_SIZE_MULTIPLE
        min_score = min(token.score for token in model.pieces)
        for character in missing_characters[: frequent_count + padding_count]:
            model.pieces.add(piece=character, score=min_score - 1)
    return _rebuild_if_changed(tokenizer, model)


def adapt_tokenizer(tokenizer: Tokenizer, sentences: list[str], *, is_unspaced: bool) -> Tokenizer:
    """Return a pretrained `tokenizer` that preserves the symbols and spaces of `sentences`. Tokens keep their ids.

    SentencePiece's default normalization, NFKC, converts the Chinese comma to an ASCII one and 10² to 102. Its dummy
    prefix is a space before every sentence. In a language without spaces (`is_unspaced`), the first word would then be
    a different token, which decodes with a space if the model emits it anywhere else.
    """
    model = _parse_model(tokenizer)
    _protect_symbols(model, _find_rewritten_characters(tokenizer, set("".join(sentences))))
    if is_unspaced and model.normalizer_spec.add_dummy_prefix:
        model.normalizer_spec.add_dummy_prefix = False
    return _rebuild_if_changed(tokenizer, model)


def _find_rewritten_characters(tokenizer: Tokenizer, characters: Iterable[str]) -> set[str]:
    """Return those of `characters` that the normalization rule of `tokenizer` replaces or deletes."""
    processor = SentencePieceProcessor(model_proto=tokenizer.proto)
    return {character for character in characters if processor.normalize(character).strip(SPACE_MARK) != character}


def _protect_symbols(model: Any, characters: set[str]) -> None:
    """Add the punctuation, symbols and numerals in `characters` as user-defined tokens, which are not normalized.

    Letters are not added: a rule that folds their case would otherwise split every capitalized word.
    """
    vocabulary = {token.piece for token in model.pieces} | {SPACE_MARK}
    for character in sorted(characters - vocabulary):
        if unicodedata.category(character)[0] in "PSN":
            model.pieces.add(piece=character, type=model.SentencePiece.USER_DEFINED)


def _parse_model(tokenizer: Tokenizer) -> Any:
    return sentencepiece_model_pb2.ModelProto.FromString(tokenizer.proto)  # type: ignore[attr-defined]


def _rebuild_if_changed(tokenizer: Tokenizer, model: Any) -> Tokenizer:
    """Return a tokenizer for `model`, or `tokenizer` itself if they are equal, so that its file and hash are kept."""
    if model == _parse_model(tokenizer):
        return tokenizer
    return Tokenizer(model.SerializeToString(), tokenizer.name)
