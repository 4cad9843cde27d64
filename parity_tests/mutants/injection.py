"""Injecting modified source code into a loaded module, and the seeded parity checks that should detect it."""

import inspect
from contextlib import contextmanager
from types import CodeType

import torch

from reference.batch import BatchShape
from reference.config import ModelConfig
from reference.recipe import Recipe
from torch_impl.parity.check import check_parity

_DEFAULT_CONFIG = ModelConfig(vocab_size=130, width=12, heads=2, ffn_width=10, encoder_layers=1, decoder_layers=1)
_POST_NORM_OVERRIDES = {
    "norm": "layer",
    "norm_placement": "post",
    "positions": "sinusoidal",
    "biases": True,
    "tied_embeddings": False,
    "inner_dropout": 0.2,
    "activation": "gelu",
}
# Pairs of model overrides and a recipe, which together cover both architectures, both optimizers and every precision.
CHECKED_SETTINGS = [
    ({}, Recipe(precision="float64", compile="never")),
    (
        _POST_NORM_OVERRIDES,
        Recipe(precision="float64", compile="never", optimizer="adamw", warmup_steps=2, epsilon=1e-4),
    ),
    ({"width": 64, "activation": "swiglu"}, Recipe(precision="float32", compile="never")),
    ({"width": 64, "ffn_width": 128}, Recipe(precision="bfloat16", compile="never")),
    ({"width": 64}, Recipe(precision="float16", compile="never")),
]


def find_first_failure() -> str | None:
    """Run the parity check on each of `CHECKED_SETTINGS`, and return the first error message, or None if all pass."""
    for overrides, recipe in CHECKED_SETTINGS:
        config = _DEFAULT_CONFIG.with_overrides(overrides)
        result = check_parity(config, recipe, torch.device("cpu"), BatchShape(2, 16, 24))
        if not result["passed"]:
            return result["checks"][-1]["message"]
    return None


@contextmanager
def inject_source(module, source):
    """Temporarily replace the functions and methods of `module` with their definitions in `source`.

    Each function's `__code__` is replaced in place, so the change also reaches `from module import function`.
    """
    module_code = compile(source, module.__file__, "exec")
    new_code = {code.co_qualname: code for code in _iterate_code_objects(module_code)}
    original_code = {function: function.__code__ for function in _iterate_functions(module)}
    try:
        for function in original_code:
            function.__code__ = new_code[function.__qualname__]
        yield
    finally:
        for function, code in original_code.items():
            function.__code__ = code


def _iterate_functions(module):
    """Yield the functions, methods and property getters that `module` defines, with their decorators removed."""
    classes = [member for member in vars(module).values() if inspect.isclass(member)]
    for namespace in (module, *classes):
        for member in vars(namespace).values():
            if isinstance(member, property):
                member = member.fget
            if not callable(member):
                continue
            function = inspect.unwrap(getattr(member, "__func__", member))
            if inspect.isfunction(function) and function.__code__.co_filename == module.__file__:
                yield function


def _iterate_code_objects(code):
    """Yield every code object nested in `code`, at any depth."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _iterate_code_objects(constant)
