"""Save and load a model directory: config.json, model.safetensors and one or two tokenizers. Nothing is unpickled."""

import dataclasses
import json
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from reference.config import END, ModelConfig
from reference.errors import InputError, require
from reference.runtime.atomic import write_bytes, write_json
from reference.runtime.paths import expand_user_path, get_data_path
from reference.runtime.tokenizer import ModelTokenizer, Tokenizer, TokenizerPair
from reference.weights import get_weight_shapes

FORMAT_VERSION = 1
BUNDLED_MODEL_NAME = "bundled"
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
TOKENIZER_FILE = "tokenizer.model"
SOURCE_TOKENIZER_FILE = "source-tokenizer.model"
TARGET_TOKENIZER_FILE = "target-tokenizer.model"
# The key in config.json of each file's hash. A model has either the first file or the other two, so a release that
# supports only one tokenizer rejects a model that has two.
TOKENIZER_HASH_KEYS = {
    TOKENIZER_FILE: "tokenizer_sha256",
    SOURCE_TOKENIZER_FILE: "source_tokenizer_sha256",
    TARGET_TOKENIZER_FILE: "target_tokenizer_sha256",
}


@dataclasses.dataclass(frozen=True)
class Model:
    config: ModelConfig
    weights: dict[str, np.ndarray]
    tokenizer: ModelTokenizer
    langs: tuple[str, str]
    shortlist_mask_V: np.ndarray | None = None  # True for the tokens in the training targets; None if unknown


class _Metadata(NamedTuple):
    """The parsed content of config.json."""

    config: ModelConfig
    langs: tuple[str, str]
    tokenizer_hashes: dict[str, str]  # by file name
    shortlist_mask_V: np.ndarray | None


def get_tokenizer_files(tokenizer: ModelTokenizer) -> dict[str, Tokenizer]:
    """Return the SentencePiece models of `tokenizer`, by file name."""
    if isinstance(tokenizer, TokenizerPair):
        return {SOURCE_TOKENIZER_FILE: tokenizer.source, TARGET_TOKENIZER_FILE: tokenizer.target}
    return {TOKENIZER_FILE: tokenizer}


def save_model(model: Model, directory: Path) -> None:
    """Write the files of `model` into `directory`, which must exist. Each write is atomic."""
    # safetensors ignores strides, so it would corrupt a transposed array.
    weights = {name: np.ascontiguousarray(array) for name, array in model.weights.items()}
    tokenizer_hashes = {}
    for name, tokenizer in get_tokenizer_files(model.tokenizer).items():
        write_bytes(directory / name, tokenizer.proto)
        tokenizer_hashes[TOKENIZER_HASH_KEYS[name]] = tokenizer.sha256
    write_bytes(directory / WEIGHTS_FILE, safetensors.numpy.save(weights))
    metadata = {
        "format": FORMAT_VERSION,
        "langs": model.langs,
        **tokenizer_hashes,
        "model": dataclasses.asdict(model.config),
    }
    if model.shortlist_mask_V is not None:
        metadata["written"] = np.packbits(model.shortlist_mask_V).tobytes().hex()
    write_json(directory / CONFIG_FILE, metadata)


def load_model(directory: str | os.PathLike[str] | None = None) -> Model:
    """Load and validate the model in `directory`.

    None selects the bundled model. So does "bundled", unless a directory of that name exists.
    """
    path = expand_user_path(BUNDLED_MODEL_NAME if directory is None else directory)
    if directory is None or (path == Path(BUNDLED_MODEL_NAME) and not path.is_dir()):
        path = get_data_path("model")
    require(path.is_dir(), f"{path} is not a directory: pass the model directory that `train --out` wrote")
    _require_file(path, CONFIG_FILE)
    _require_file(path, WEIGHTS_FILE)

    metadata = _read_metadata(path / CONFIG_FILE)
    tokenizer = _read_tokenizer(path, metadata)
    return Model(
        config=metadata.config,
        weights=_read_weights(path / WEIGHTS_FILE, metadata.config),
        tokenizer=tokenizer,
        langs=metadata.langs,
        shortlist_mask_V=metadata.shortlist_mask_V,
    )


def _require_file(directory: Path, name: str) -> None:
    require((directory / name).is_file(), f"{directory} is not a complete model directory: it has no {name}")


def _read_metadata(path: Path) -> _Metadata:
    try:
        stored = json.loads(path.read_bytes())
        version = stored["format"]
        require(
            version == FORMAT_VERSION,
            f"it has format {version!r}, and this version reads format {FORMAT_VERSION}: upgrade twinformer",
        )
        source_lang, target_lang = map(str, stored["langs"])
        config = ModelConfig.from_stored(stored["model"])
        shortlist_mask_V = None
        if "written" in stored:
            shortlist_mask_V = _decode_shortlist_mask(stored["written"], config.vocab_size)
        tokenizer_files = [TOKENIZER_FILE]
        if TOKENIZER_HASH_KEYS[SOURCE_TOKENIZER_FILE] in stored:
            tokenizer_files = [SOURCE_TOKENIZER_FILE, TARGET_TOKENIZER_FILE]
        return _Metadata(
            config=config,
            langs=(source_lang, target_lang),
            tokenizer_hashes={name: stored[TOKENIZER_HASH_KEYS[name]] for name in tokenizer_files},
            shortlist_mask_V=shortlist_mask_V,
        )
    except KeyError as error:
        raise InputError(f"cannot load {path}: it has no entry {error}") from error
    except (ValueError, TypeError) as error:
        raise InputError(f"cannot load {path}: {error}") from error


def _read_tokenizer(directory: Path, metadata: _Metadata) -> ModelTokenizer:
    """Load the tokenizer files in `directory`, and validate their hashes and vocabulary size against `metadata`."""
    tokenizers = []
    for name, expected_hash in metadata.tokenizer_hashes.items():
        _require_file(directory, name)
        path = directory / name
        tokenizer = Tokenizer(path.read_bytes(), name=str(path))
        require(
            tokenizer.sha256 == expected_hash,
            f"{path} is not the tokenizer that {CONFIG_FILE} describes: restore the original file",
        )
        tokenizers.append(tokenizer)
    model_tokenizer = tokenizers[0] if len(tokenizers) == 1 else TokenizerPair(*tokenizers)
    require(
        len(model_tokenizer) == metadata.config.vocab_size,
        f"{directory / CONFIG_FILE} has vocab_size={metadata.config.vocab_size}, but the vocabulary has "
        f"{len(model_tokenizer)} tokens: restore the original file",
    )
    return model_tokenizer


def _decode_shortlist_mask(hex_digits: str, vocab_size: int) -> np.ndarray:
    """Unpack `hex_digits`, which has one bit per token, padded to a full byte. The special tokens' bits must be set."""
    bits = np.unpackbits(np.frombuffer(bytes.fromhex(hex_digits), np.uint8)).astype(bool)
    padding_bit_count = len(bits) - vocab_size
    require(
        0 <= padding_bit_count < 8 and all(bits[: END + 1]),
        f"`written` is not a valid bit mask for vocab_size={vocab_size}: restore the original file",
    )
    return bits[:vocab_size]


def _read_weights(path: Path, config: ModelConfig) -> dict[str, np.ndarray]:
    """Load the weights in `path`, and validate that they are finite and have the shapes that `config` declares."""
    try:
        weights = safetensors.numpy.load_file(path)
    except (safetensors.SafetensorError, TypeError) as error:
        raise InputError(f"{path} is truncated or corrupt ({error}): copy it again") from error
    expected_shapes = get_weight_shapes(config)
    for name in sorted(expected_shapes.keys() | weights.keys()):
        actual_shape = weights[name].shape if name in weights else None
        expected_shape = expected_shapes.get(name)
        require(
            actual_shape == expected_shape,
            f"{path} does not match {CONFIG_FILE}: {name!r} has shape {actual_shape}, expected {expected_shape}",
        )
        require(bool(np.isfinite(weights[name]).all()), f"{path} is corrupt: {name} is not finite")
    return weights
