"""The parity test suite, and the checkers that apply it to your own components, models, caches and training steps."""

from parity_tests.checker.comparison.checker import compare_models
from parity_tests.checker.component.checker import check
from parity_tests.checker.decoding.checker import check_decoding
from parity_tests.checker.findings import Unexplained
from parity_tests.checker.model.checker import check_model
from parity_tests.checker.training.checker import check_training

__all__ = ["Unexplained", "check", "check_decoding", "check_model", "check_training", "compare_models"]
