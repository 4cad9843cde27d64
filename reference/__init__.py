"""The NumPy twin: the Transformer's specification. Read primitives, embedding, attention, layers, model, in order."""

from typing import Any

__all__ = ["load"]


def __getattr__(name: str) -> Any:
    # Import `load` lazily, so that commands that need only the settings or the text pipeline do not import NumPy.
    if name != "load":
        raise AttributeError(name)
    from reference.runtime.translator import load

    return load
