"""A test case whose weights, token ids and dropout masks derive from a seed, so that a command line can replay it."""

import dataclasses
import functools
import json
import math
import shlex
from typing import Self

import numpy as np

from reference.batch import Batch, make_batch
from reference.config import END, ModelConfig
from reference.runtime.model_folder import load_model
from reference.weights import get_dropout_sites, get_weight_specs

NamedArrays = dict[str, np.ndarray]

VECTOR_STD = 0.3  # the standard deviation of biases and norm gains


@dataclasses.dataclass(frozen=True)
class Case:
    config: ModelConfig
    lengths: tuple[tuple[int, int], ...]  # (source length, target length) of each sentence pair, including END
    seed: int = 0
    extra_padding: int = 0
    weight_scale: float = 1.0  # multiplies the embeddings and the output weights, and therefore the logits
    model: str | None = None  # a model directory whose weights replace the random ones

    @functools.cached_property
    def weights(self) -> NamedArrays:
        """The float64 weights. Matrices have std 1/√fan_in: at std 0.02, a wrong attention scale is barely visible."""
        if self.model is not None:
            return {name: array.astype(np.float64) for name, array in load_model(self.model).weights.items()}
        rng = np.random.default_rng([self.seed, 0])
        weights = {}
        for name, spec in get_weight_specs(self.config).items():
            mean = 1.0 if spec.role == "gain" else 0.0
            std = 1 / math.sqrt(spec.shape[1]) if len(spec.shape) == 2 else VECTOR_STD
            scale = self.weight_scale if spec.role in ("table", "output") else 1.0
            weight = rng.standard_normal(spec.shape, dtype=np.float32) * std * scale + mean
            weights[name] = weight.astype(np.float64)
        return weights

    @functools.cached_property
    def sequences(self) -> list[list[int]]:
        """Random token ids, interleaved as source 0, target 0, source 1, and so on. Each sequence ends with END."""
        rng = np.random.default_rng([self.seed, 1])
        sequences = []
        for pair_lengths in self.lengths:
            for length in pair_lengths:
                ids = rng.integers(END + 1, self.config.vocab_size, length - 1).tolist()
                sequences.append([*ids, END])
        return sequences

    @property
    def sources(self) -> list[list[int]]:
        return self.sequences[::2]

    @property
    def targets(self) -> list[list[int]]:
        return self.sequences[1::2]

    @functools.cached_property
    def batch(self) -> Batch:
        """The unpacked batch, with one sentence pair in each row."""
        return make_batch(self.sources, self.targets, self.extra_padding)

    def sample_masks(self, *, all_sites: bool = False) -> NamedArrays:
        """Return a dropout mask for each site with a nonzero dropout rate, or for every site if `all_sites` is true.

        A mask on the attention weights, even an all-True one, makes the twin use unfused attention instead of SDPA.
        """
        rng = np.random.default_rng([self.seed, 2])
        masks = {}
        for name, site in get_dropout_sites(self.config).items():
            # Sample for every site, so that `all_sites` does not change the other masks.
            mask = rng.random(site.get_mask_shape(self.config, *self.batch.shape)) >= site.rate
            if all_sites or site.rate:
                masks[name] = mask
        return masks

    def format_replay_command(self, trace_name: str) -> str:
        """Return the shell command that replays this case and stops before `trace_name` is computed."""
        case_json = json.dumps(dataclasses.asdict(self), separators=(",", ":"))
        return f"python -m torch_impl.parity {shlex.quote(case_json)} {trace_name}"

    @classmethod
    def from_json(cls, case_json: str) -> Self:
        fields = json.loads(case_json)
        fields["config"] = ModelConfig(**fields["config"])
        fields["lengths"] = tuple(tuple(pair_lengths) for pair_lengths in fields["lengths"])
        return cls(**fields)
