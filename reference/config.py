"""The model and search settings, and the special token ids, that both twins share."""

import dataclasses
import math
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from reference.errors import require, validate_choices

PAD, UNKNOWN, BEGIN, END = range(4)
NORM_EPSILON = 1e-5
POSITION_BASE = 10_000.0
MAX_LAYERS = 100  # in each stack
MAX_BEAM = 256


def declare_option(default: Any, *, legacy_value: Any) -> Any:
    """Declare a setting that older stored models lack. `legacy_value` is the value that they had, and load with."""
    return dataclasses.field(default=default, metadata={"legacy_value": legacy_value})


def _validate_field(name: str, value: Any, annotation: Any) -> None:
    """Raise `InputError` unless `value` has the type `annotation`. Numbers must be finite and non-negative."""
    if choices := typing.get_args(annotation):
        require(value in choices, f"{name} must be one of {', '.join(choices)}, not {value!r}")
    elif annotation is bool:
        require(isinstance(value, bool), f"{name} must be true or false, not {value!r}")
    elif annotation is int:
        require(type(value) is int and value >= 0, f"{name} must be a non-negative integer, not {value!r}")
    else:
        is_valid = type(value) in (int, float) and 0 <= value < math.inf
        require(is_valid, f"{name} must be a finite, non-negative number, not {value!r}")


@dataclass(frozen=True)
class Settings:
    """A base class for settings that reject unknown keys, values of the wrong type, and negative numbers."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            _validate_field(field.name, getattr(self, field.name), field.type)

    @classmethod
    def get_field_names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def get_legacy_values(cls) -> dict[str, Any]:
        """Return the `legacy_value` of every setting that was declared with `declare_option`."""
        return {field.name: field.metadata["legacy_value"] for field in dataclasses.fields(cls) if field.metadata}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        """Build the settings from a stored file's values. A missing setting gets its legacy value, not its default."""
        values = {**cls.get_legacy_values(), **stored}
        for name in cls.get_field_names():
            require(name in values, f"the stored settings have no entry {name!r}: add it, or restore the original file")
        return cls().with_overrides(values)

    def with_overrides(self, overrides: Mapping[str, Any]) -> Self:
        """Return a copy with `overrides` applied, or raise `InputError` for an unknown key or an invalid value."""
        validate_choices(overrides, self.get_field_names(), "setting")
        return dataclasses.replace(self, **overrides)


@dataclass(frozen=True)
class ModelConfig(Settings):
    """The model's architecture. Comments give the symbols and sections of the paper."""

    vocab_size: int = 8000
    width: int = 256  # d_model
    heads: int = 4  # h
    ffn_width: int = 1024  # d_ff
    activation: Literal["relu", "gelu", "swiglu"] = declare_option("relu", legacy_value="relu")
    encoder_layers: int = 4
    decoder_layers: int = 2
    norm: Literal["layer", "rms"] = "rms"
    norm_placement: Literal["pre", "post"] = "pre"
    final_norm: bool = True  # whether each stack ends with a norm
    positions: Literal["sinusoidal", "rotary"] = "rotary"
    biases: bool = False  # whether linear layers and LayerNorm have biases
    tied_embeddings: bool = True  # whether both embeddings and the output projection share one matrix (§3.4)
    scale_embeddings: bool = True  # whether embeddings are multiplied by √d_model (§3.4)
    dropout: float = 0.1  # P_drop: the dropout rate of embeddings and sublayer outputs (§5.4)
    inner_dropout: float = 0.0  # the dropout rate of attention weights and feed-forward activations

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("width", "heads", "ffn_width"):
            value = getattr(self, name)
            require(value >= 1, f"{name} must be at least 1, not {value}")
        for name in ("encoder_layers", "decoder_layers"):
            value = getattr(self, name)
            require(1 <= value <= MAX_LAYERS, f"{name} must be between 1 and {MAX_LAYERS}, not {value}")
        for name in ("dropout", "inner_dropout"):
            value = getattr(self, name)
            require(value < 1, f"{name} must be below 1, not {value}")
        require(self.vocab_size > END + 1, f"vocab_size must be more than {END + 1}, not {self.vocab_size}")
        require(self.width % self.heads == 0, f"width ({self.width}) must be a multiple of heads ({self.heads})")
        if self.positions == "rotary":
            message = f"positions=rotary encodes pairs of features, so width / heads ({self.head_width}) must be even"
            require(self.head_width % 2 == 0, message)
        else:
            message = f"positions={self.positions} encodes pairs of features, so width ({self.width}) must be even"
            require(self.width % 2 == 0, message)

    @property
    def head_width(self) -> int:
        """The width of each head's queries, keys and values: d_k = d_v = d_model / h (§3.2.2)."""
        return self.width // self.heads


class SupportedOptions(typing.NamedTuple):
    """The model options that one consumer of a `ModelConfig`, such as an exporter, implements.

    An option that is in neither field was added after the consumer was written. It is supported only at its legacy
    value, where the model computes what it did without the option.
    """

    any_value: tuple[str, ...]  # options that are implemented for every value
    choices: dict[str, list[Any]]  # options that are implemented for the listed values

    def get_values(self, config_class: type[ModelConfig] = ModelConfig) -> dict[str, list[Any]]:
        """Return the supported values of every option that is not in `any_value`."""
        legacy_choices = {name: [value] for name, value in config_class.get_legacy_values().items()}
        choices = legacy_choices | self.choices
        return {name: choices.get(name, []) for name in config_class.get_field_names() if name not in self.any_value}

    def find_unsupported(self, config: ModelConfig) -> list[str]:
        """Return "name=value" for every option of `config` whose value is not supported."""
        unsupported = []
        for name, supported_values in self.get_values(type(config)).items():
            value = getattr(config, name)
            if value not in supported_values:
                unsupported.append(f"{name}={value}")
        return unsupported


@dataclass(frozen=True)
class SearchConfig(Settings):
    """The search settings of both twins. Every length is in tokens, including END."""

    beam: int = 4  # the beam width
    n_best: int = 1  # the number of hypotheses to return
    length_penalty: float = 1.5  # the exponent in `penalty`
    penalty_ratio: float = 1.2  # the penalty is constant beyond this multiple of the source length
    limit_ratio: float = 2.0  # the length limit is limit_ratio × the source length + limit_extra
    limit_extra: int = 10
    keep_literals: bool = True  # whether the text pipeline preserves literals, such as markup, URLs and numbers

    def __post_init__(self) -> None:
        super().__post_init__()
        require(1 <= self.beam <= MAX_BEAM, f"beam must be between 1 and {MAX_BEAM}, not {self.beam}")
        require(
            1 <= self.n_best <= self.beam, f"n_best must be between 1 and the beam ({self.beam}), not {self.n_best}"
        )
        require(self.limit_extra >= 1, f"limit_extra must be at least 1, not {self.limit_extra}")

    def penalty(self, length: int, source_length: int) -> float:
        """Return the length penalty. A score is a log-probability divided by it, to offset the bias to short outputs.

        The penalty is constant beyond `penalty_ratio` × `source_length`. Further tokens then only lower the score,
        which keeps repetition from scoring best, and lets beam search stop early.
        """
        max_penalized_length = max(1.0, self.penalty_ratio * source_length)
        return min(length, max_penalized_length) ** self.length_penalty

    def get_length_limit(self, source_length: int) -> int:
        """Return the maximum number of tokens in a translation. Its last token is always END."""
        return int(self.limit_ratio * source_length) + self.limit_extra


class Hypothesis(typing.NamedTuple):
    score: float  # the cumulative log-probability divided by the length penalty
    ids: list[int]  # without BEGIN, with END
