"""The tape, which saves the forward pass's intermediates for the backward pass. This module has no mathematics."""

from collections.abc import Iterable, Mapping
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np

from reference.config import ModelConfig
from reference.model import forward
from reference.primitives import Ints
from reference.trace import trace
from reference.weights import SHARED_TABLE, TIED_TO_SHARED_TABLE, nest

Tape = dict[str, Any]
Arrays = dict[str, np.ndarray]  # keyed by dotted name


def record_tape(weights: Arrays, masks: Arrays, config: ModelConfig, source_BS: Ints, target_BT: Ints) -> Tape:
    """Run the forward pass. Return a tape with `weights`, `masks`, the intermediates and zeroed gradients."""
    traced_tensors = trace(forward, nest(weights | masks), config, source_BS, target_BT)
    intermediates = {f"{name}_{traced.axes}": traced.value for name, traced in traced_tensors.items()}
    zeros = {name: np.zeros(weight.shape) for name, weight in weights.items()}
    tied_zeros = dict.fromkeys(TIED_TO_SHARED_TABLE, zeros[SHARED_TABLE])  # tied weights accumulate into one array
    gradients = {get_gradient_name(name): array for name, array in (tied_zeros | zeros).items()}
    return nest(weights | masks | intermediates | gradients)


def get_gradients(tape: Tape, weight_names: Iterable[str]) -> Arrays:
    """Return the gradients that `backward` accumulated on `tape`, keyed by the names of their weights."""
    return {name: get_by_path(tape, get_gradient_name(name)) for name in weight_names}


def get_gradient_name(name: str) -> str:
    """Prefix the last component of `name` with "d_": `output.logits` becomes `output.d_logits`."""
    path, dot, leaf = name.rpartition(".")
    return f"{path}{dot}d_{leaf}"


def get_by_path(tree: Mapping[str, Any], name: str) -> Any:
    """Return the entry of the nested `tree` at the dotted path `name`."""
    return reduce(getitem, name.split("."), tree)
