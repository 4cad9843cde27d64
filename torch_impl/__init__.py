"""The PyTorch twin, and the trainer and translator built on it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch_impl.decoding.translator import Translator
    from torch_impl.runs.train import train

__all__ = ["Translator", "train"]
_LAZY_IMPORTS = {"Translator": "torch_impl.decoding.translator", "train": "torch_impl.runs.train"}


def __getattr__(name: str) -> Any:
    """Import the public name `name` on first access, so that `--help` and `corpus` never import torch."""
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY_IMPORTS[name]), name)
