"""The training settings: duration, batch size, optimizer, regularization, evaluation and precision."""

from dataclasses import dataclass
from typing import Literal

from reference.config import Settings, declare_option
from reference.errors import require

DURATIONS = ("epochs", "steps", "minutes")
MAX_VARIED = 16


@dataclass(frozen=True)
class Recipe(Settings):
    # The duration. Exactly one of these three settings is nonzero.
    epochs: int = 24
    steps: int = 0
    minutes: float = 0.0

    batch_tokens: int = 4096  # target positions per update, over all processes; auto-tuned unless it is set
    batch_pairs: int = 0  # if nonzero, exactly this many sentence pairs per update instead, one per row
    accumulation: int = 1  # the minimum number of micro-batches per update; activation memory falls in proportion

    optimizer: Literal["muon", "adamw"] = "muon"
    learning_rate: float = 5e-3
    beta1: float = 0.9
    beta2: float = 0.98
    epsilon: float = 1e-9
    momentum: float = 0.95  # Muon's momentum coefficient
    weight_decay: float = 0.05
    warmup_steps: int = 100
    decay_fraction: float = 0.7  # the final fraction of the run, over which the learning rate decays to zero
    clip_norm: float = 1.0  # the maximum global gradient norm; 0 disables clipping
    smoothing: float = 0.1  # label smoothing (§5.4)
    both_ways: float = 0.0  # bidirectional training: the initial fraction of the run that also trains target to source
    # Data augmentation: the number of copies of each pair to add, with other numbers, names and terms substituted.
    varied: float = declare_option(0.0, legacy_value=0.0)
    init: Literal["scaled", "xavier", "torch"] = "scaled"
    seed: int = 0

    evaluations: int = 10  # the number of dev set evaluations in the run
    patience: int = 5  # stop after this many evaluations with no better dev loss or chrF; 0 disables early stopping
    precision: Literal["auto", "bfloat16", "float16", "float32", "float64"] = "auto"
    compile: Literal["auto", "always", "never"] = "auto"
    kernels: bool = declare_option(True, legacy_value=True)  # whether Triton kernels may replace PyTorch operators
    tensorboard: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        durations = [f"{name}={getattr(self, name)}" for name in DURATIONS]
        nonzero_durations = [name for name in DURATIONS if getattr(self, name)]
        require(
            len(nonzero_durations) == 1,
            f"exactly one of epochs, steps and minutes must be more than 0, but got {', '.join(durations)}",
        )
        for name in ("batch_tokens", "accumulation", "evaluations", "learning_rate", "epsilon"):
            value = getattr(self, name)
            require(value > 0, f"{name} must be more than 0, not {value}")
        for name in ("beta1", "beta2", "momentum", "smoothing"):
            value = getattr(self, name)
            require(value < 1, f"{name} must be below 1, not {value}")
        for name in ("decay_fraction", "both_ways"):
            value = getattr(self, name)
            require(value <= 1, f"{name} must be at most 1, not {value}")
        require(self.varied <= MAX_VARIED, f"varied must be at most {MAX_VARIED}, not {self.varied}")
        require(self.seed < 2**63, f"seed must be below 2**63, not {self.seed}")
