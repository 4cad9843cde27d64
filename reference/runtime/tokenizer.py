"""Conversion between text and token ids, with one SentencePiece model for both languages or one for each."""

import hashlib

import numpy as np
from numpy.typing import NDArray
from sentencepiece import SentencePieceProcessor

from reference.config import BEGIN, END, PAD, UNKNOWN
from reference.errors import InputError, require

SPACE_MARK = "\u2581"  # SentencePiece's symbol for a space
SPECIAL_TOKENS = ("<pad>", "<unk>", "<s>", "</s>")  # indexed by PAD, UNKNOWN, BEGIN and END
CONTROL_BYTES = (*range(0x20), 0x7F)
MIN_MULTITHREADED_TEXTS = 64
VOCAB_SIZE_MULTIPLE = 64  # matrix multiplication is faster when its dimensions are multiples of this


class Tokenizer:
    """Wraps any SentencePiece model. Ids are remapped if its special ids are not PAD, UNKNOWN, BEGIN and END."""

    def __init__(self, proto: bytes, name: str = "the tokenizer") -> None:
        """Load the serialized model `proto`. Error messages refer to it as `name`."""
        self.proto = proto
        self.name = name
        self.sha256 = hashlib.sha256(proto).hexdigest()
        self._processor = processor = SentencePieceProcessor()
        try:
            processor.LoadFromSerializedProto(proto)
        except RuntimeError as error:
            raise InputError(f"{name} is not a SentencePiece model, or is corrupt") from error
        piece_count = processor.get_piece_size()
        require(piece_count > len(SPECIAL_TOKENS), f"{name} has only {piece_count} tokens: use a trained model")

        special_ids = [processor.pad_id(), processor.unk_id(), processor.bos_id(), processor.eos_id()]
        regular_ids = [piece_id for piece_id in range(piece_count) if piece_id not in special_ids]
        self._sentencepiece_ids = special_ids + regular_ids
        self._internal_ids = {piece_id: token_id for token_id, piece_id in enumerate(self._sentencepiece_ids)}
        self._is_remapped = special_ids != [PAD, UNKNOWN, BEGIN, END]
        self._space_mark_byte_ids = [self._get_byte_piece_id(byte) for byte in SPACE_MARK.encode()]

    def __len__(self) -> int:
        return len(self._sentencepiece_ids)

    @property
    def target_vocab_size(self) -> int:
        """The number of token ids, counted from 0, that a target may contain."""
        return len(self)

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Return the token ids of each of `texts`, with END appended."""
        thread_count = 1 if len(texts) < MIN_MULTITHREADED_TEXTS else -1  # -1 uses every core
        encoded = self._processor.encode(texts, num_threads=thread_count)
        for text, ids in zip(texts, encoded, strict=True):
            if SPACE_MARK in text:
                ids[:] = self._encode_with_literal_space_marks(text)
            if self._is_remapped:
                ids[:] = [self._internal_ids[piece_id] for piece_id in ids]
            ids.append(END)
        return encoded

    def encode_target(self, texts: list[str]) -> list[list[int]]:
        """Encode target-language `texts`. The result equals that of `encode`, except in a `TokenizerPair`."""
        return self.encode(texts)

    def decode(self, ids: list[int]) -> str:
        """Return the text of `ids`, without special tokens. A byte that is not valid UTF-8 becomes U+FFFD."""
        return self._processor.decode([self._sentencepiece_ids[token_id] for token_id in ids if token_id > END])

    def piece(self, token_id: int) -> str:
        """Return the vocabulary entry of `token_id`, such as "猫", "<0xE7>" or "</s>"."""
        if token_id <= END:
            return SPECIAL_TOKENS[token_id]
        return self._processor.id_to_piece(self._sentencepiece_ids[token_id])

    def get_regular_tokens(self) -> list[str]:
        """Return the vocabulary entries of the ids above END, in order."""
        return self._processor.id_to_piece(self._sentencepiece_ids[END + 1 :])

    def banned(self) -> NDArray[np.bool_]:
        """Return a mask that is True for the tokens that search must not emit: PAD, UNKNOWN, BEGIN, control bytes."""
        control_ids = [self._internal_ids[self._get_byte_piece_id(byte)] for byte in CONTROL_BYTES]
        banned_V = np.zeros(len(self), dtype=bool)
        banned_V[[PAD, UNKNOWN, BEGIN, *control_ids]] = True
        return banned_V

    def _get_byte_piece_id(self, byte: int) -> int:
        return self._processor.piece_to_id(f"<0x{byte:02X}>")

    def _encode_with_literal_space_marks(self, text: str) -> list[int]:
        """Return SentencePiece ids with each SPACE_MARK in `text` as bytes. Otherwise it would decode to a space."""
        piece_ids, *later_segments = self._processor.encode(text.split(SPACE_MARK))
        for segment_ids in later_segments:
            piece_ids += self._space_mark_byte_ids + segment_ids
        return piece_ids


class TokenizerPair:
    """A tokenizer for each language, with one id space that is the union of their vocabularies.

    The target's tokens come first and keep their ids. Then come the tokens that only the source has, and unused tokens
    up to a multiple of VOCAB_SIZE_MULTIPLE. A token that both have gets one id. An id therefore has the same meaning in
    the encoder and in the decoder, as tied embeddings and bidirectional training require.
    """

    def __init__(self, source: Tokenizer, target: Tokenizer) -> None:
        self.source = source
        self.target = target
        self.target_vocab_size = len(target)

        source_tokens = source.get_regular_tokens()
        regular_tokens = list(dict.fromkeys(target.get_regular_tokens() + source_tokens))
        unused_count = -(len(SPECIAL_TOKENS) + len(regular_tokens)) % VOCAB_SIZE_MULTIPLE
        regular_tokens += [f"<unused {index}>" for index in range(unused_count)]
        self._tokens = [*SPECIAL_TOKENS, *regular_tokens]

        ids_by_token = {token: token_id for token_id, token in enumerate(regular_tokens, END + 1)}
        self._ids_by_source_id = [PAD, UNKNOWN, BEGIN, END] + [ids_by_token[token] for token in source_tokens]

    def __len__(self) -> int:
        return len(self._tokens)

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Return the token ids of each of the source-language `texts`, with END appended."""
        return [[self._ids_by_source_id[source_id] for source_id in ids] for ids in self.source.encode(texts)]

    def encode_target(self, texts: list[str]) -> list[list[int]]:
        """Return the token ids of each of the target-language `texts`, with END appended."""
        return self.target.encode(texts)

    def decode(self, ids: list[int]) -> str:
        """Return the target-language text of `ids`, which must be below `target_vocab_size`."""
        return self.target.decode(ids)

    def piece(self, token_id: int) -> str:
        """Return the vocabulary entry of `token_id`, in either language."""
        return self._tokens[token_id]

    def get_regular_tokens(self) -> list[str]:
        """Return the vocabulary entries of the ids above END, in order."""
        return self._tokens[END + 1 :]

    def banned(self) -> NDArray[np.bool_]:
        """Return a mask that is True for the target tokenizer's banned tokens, and for the tokens that it lacks."""
        banned_V = np.ones(len(self), dtype=bool)
        banned_V[: self.target_vocab_size] = self.target.banned()
        return banned_V


type ModelTokenizer = Tokenizer | TokenizerPair


def map_token_ids(tokenizer: ModelTokenizer, initial_tokenizer: ModelTokenizer) -> NDArray[np.int_]:
    """Return the id in `initial_tokenizer` of each token of `tokenizer`, or −1 for a token that it lacks."""
    initial_ids = {token: token_id for token_id, token in enumerate(initial_tokenizer.get_regular_tokens(), END + 1)}
    regular_ids = [initial_ids.get(token, -1) for token in tokenizer.get_regular_tokens()]
    return np.array([PAD, UNKNOWN, BEGIN, END, *regular_ids])
