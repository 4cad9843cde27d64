"""A training request: the arguments of `train`, and the files that they name."""

import dataclasses
import hashlib
import tomllib
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from reference.errors import InputError
from reference.runtime.model_folder import Model, load_model
from reference.runtime.paths import expand_user_path
from reference.runtime.tokenizer import ModelTokenizer, Tokenizer, TokenizerPair
from torch_impl.corpus.options import ReadOptions
from torch_impl.corpus.prepare import Pair, compute_fingerprint
from torch_impl.corpus.read import read_pairs
from torch_impl.corpus.tokenizer_selection import PretrainedTokenizers
from torch_impl.training.presets import apply_overrides

MACHINE_SETTINGS = ("accumulation", "compile", "kernels")  # the settings that may change when a run resumes


@dataclasses.dataclass(frozen=True)
class Request:
    """The fields are the arguments of `torch_impl.train`. Each property loads its file on first use."""

    corpora: Sequence[str | Path]
    out: str | Path
    dev: str | Path | None = None
    preset: str | None = None
    config: str | Path | None = None
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    limit: int | None = None
    device: str | None = None
    init_from: str | Path | None = None
    tokenizer: str | Path | None = None
    source_tokenizer: str | Path | None = None
    target_tokenizer: str | Path | None = None
    langs: tuple[str, str] | None = None
    columns: tuple[str, str] | None = ReadOptions.columns
    encoding: str = ReadOptions.encoding
    trust_corpus: bool = ReadOptions.trust_corpus

    @cached_property
    def overrides(self) -> dict[str, Any]:
        """Every setting that the user specified, in `config` or in `settings`."""
        return merge_overrides(self.config, self.settings)

    @cached_property
    def pretrained_model(self) -> Model | None:
        return load_model(self.init_from) if self.init_from else None

    @cached_property
    def pretrained_tokenizers(self) -> PretrainedTokenizers:
        return PretrainedTokenizers(
            joint=_load_tokenizer(self.tokenizer),
            source=_load_tokenizer(self.source_tokenizer),
            target=_load_tokenizer(self.target_tokenizer),
        )

    @cached_property
    def initial_tokenizer(self) -> ModelTokenizer | None:
        """The tokenizer of `init_from`. A pair is swapped if `langs` reverses the direction of that model."""
        model = self.pretrained_model
        if model is None:
            return None
        is_reversed = tuple(reversed(self.read_options.langs)) == model.langs
        if is_reversed and isinstance(model.tokenizer, TokenizerPair):
            return TokenizerPair(source=model.tokenizer.target, target=model.tokenizer.source)
        return model.tokenizer

    @cached_property
    def read_options(self) -> ReadOptions:
        default_langs = self.pretrained_model.langs if self.pretrained_model else ReadOptions.langs
        return ReadOptions(
            langs=self.langs or default_langs,
            columns=self.columns,
            encoding=self.encoding,
            trust_corpus=self.trust_corpus,
        )

    def read_dev_pairs(self, options: ReadOptions) -> list[Pair]:
        return list(read_pairs([self.dev], options)) if self.dev else []

    def compute_identity(self, corpus_fingerprint: str, dev_pairs: list[Pair]) -> dict[str, Any]:
        """Return the values that must be equal for a request to resume a run. run.json stores them as "request"."""
        tokenizers = self.pretrained_tokenizers
        identity = {
            "corpus": corpus_fingerprint,
            "dev set": compute_fingerprint(dev_pairs),
            "langs": list(self.read_options.langs),
            "preset": self.preset,
            "init-from model": _hash_weights(self.pretrained_model) if self.pretrained_model else None,
            "tokenizer": tokenizers.joint.sha256 if tokenizers.joint else None,
        }
        if tokenizers.source:
            identity["source tokenizer"] = tokenizers.source.sha256
        if tokenizers.target:
            identity["target tokenizer"] = tokenizers.target.sha256
        return identity | {name: value for name, value in self.overrides.items() if name not in MACHINE_SETTINGS}


def merge_overrides(config_path: str | Path | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings in the TOML file `config_path`, updated with `overrides`. NumPy scalars are converted."""
    file_settings = read_config(expand_user_path(config_path)) if config_path else {}
    converted = {name: value.item() if isinstance(value, np.generic) else value for name, value in overrides.items()}
    return apply_overrides(file_settings, converted)


def read_config(path: Path) -> dict[str, Any]:
    """Read a TOML file whose keys are at the top level or, as in run.json, in the tables [model] and [recipe]."""
    try:
        settings = tomllib.loads(path.read_bytes().decode("utf-8-sig"))
    except ValueError as error:
        raise InputError(f"--config {path} is not valid TOML in UTF-8: {error}") from error
    for table_name in ("model", "recipe"):
        if isinstance(settings.get(table_name), dict):
            settings |= settings.pop(table_name)
    return settings


def _load_tokenizer(path: str | Path | None) -> Tokenizer | None:
    return Tokenizer(expand_user_path(path).read_bytes(), name=str(path)) if path else None


def _hash_weights(model: Model) -> str:
    digest = hashlib.sha256()
    for name in sorted(model.weights):
        digest.update(model.weights[name].tobytes())
    return digest.hexdigest()
