"""The entry point: runs the invariants and the step-by-step comparison, and returns or raises the result."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from parity_tests.checker.calling import ModelError, is_transformers_model, resolve_call
from parity_tests.checker.findings import Finding, Unexplained, format_findings
from parity_tests.checker.inputs import BatchShape, InputSampler, PaddingSide
from parity_tests.checker.isolation import isolate_global_state
from parity_tests.checker.model import invariants
from parity_tests.checker.model.architecture import verify_architecture, verify_embedding_only
from parity_tests.checker.model.embeddings import TRUNCATION_BUG
from parity_tests.checker.model.gradients import GradientsUnavailable, check_gradients
from parity_tests.checker.model.preparation import prepare_model
from parity_tests.checker.model.report import Report
from parity_tests.checker.model.under_test import ModelUnderTest, Recording
from reference.errors import ParityError, require

_LONG_LENGTHS = (300, 140, 70, 40, 20, 10)  # bfloat16 first miscounts at 257
_MAX_TABLE_LENGTH = 5000  # the usual max_len. A mask for a longer input takes gigabytes


def check_model(
    model: nn.Module,
    call: Callable[..., Any] | None = None,
    pad: int | None = 0,
    causal: bool = True,
    padding_side: PaddingSide = "right",
    allow: Collection[str] = (),
) -> str:
    """Check a whole Transformer against the invariants and the oracle, and return a description of its design.

    `call(model, source, target)`, or `call(model, ids)` for a single stack, takes ids as (batch, length) and returns
    logits as (batch, target length, vocabulary). Without it, the model itself is called in that way, and a
    `transformers` model in its own way. `pad` is the id that pads rows on `padding_side`, or None if the model is
    never given padding. Pass `causal=False` for an encoder. `allow` lists the findings that are deliberate choices.
    Neither the model nor the random state is changed.

    Raises ParityError, an AssertionError, with each bug and its source line. Raises its subclass Unexplained if no
    bug was found but a step could not be verified.
    """
    __tracebackhide__ = True
    require(isinstance(model, nn.Module), f"the model must be an instance of nn.Module, not {model!r}")
    require(any(weight.requires_grad for weight in model.parameters()), "the model has no trainable parameters")
    require(padding_side in ("left", "right"), f'padding_side must be "left" or "right", not {padding_side!r}')
    allow = [allow] if isinstance(allow, str) else list(allow)
    require(all(isinstance(entry, str) and entry for entry in allow), f"allow must list names, not {allow!r}")
    model = getattr(model, "_orig_mod", model)  # the module inside a `torch.compile` wrapper
    if is_transformers_model(model):
        causal = causal and not _is_masked_language_model(model)
        if call is None and pad == 0:
            pad = _get_padding_id(model)
    model_call = resolve_call(model, call, pad)
    check = _ModelCheck(Report(allow, any(map(is_transformers_model, model.modules()))), is_causal=causal)
    with isolate_global_state():
        try:
            sampler = InputSampler(model_call.input_names, pad, padding_side)
            check.run(*prepare_model(model, model_call, sampler))
        except ModelError as error:
            check.violations.append(error.to_finding())
    if pad is None:
        check.notes.append("without padding")
    elif padding_side == "left":
        check.notes.append("with left padding")
    return check.conclude(type(model).__name__)


def _is_masked_language_model(model: Any) -> bool:
    """Return whether the `transformers` model `model` is a bidirectional encoder, such as BERT."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    config = model.config
    has_decoder = config.is_encoder_decoder or getattr(config, "is_decoder", False) or model.can_generate()
    return config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not has_decoder


def _get_padding_id(model: Any) -> int:
    """Return the padding id in the config of a `transformers` model, from which some models count positions."""
    pad = getattr(model.config, "pad_token_id", None)
    return pad if isinstance(pad, int) and 0 <= pad < getattr(model.config, "vocab_size", 0) else 0


class _ModelCheck:
    """The state of one `check_model` call. `notes` say what was and was not checked."""

    def __init__(self, report: Report, is_causal: bool) -> None:
        self.report = report
        self.is_causal = is_causal
        self.violations: list[Finding] = []
        self.notes: list[str] = []
        self.max_length = 0

    def run(self, model: ModelUnderTest, shape_error: ModelError | None) -> None:
        recording = model.record(model.sampler.add_padding(model.sampler.sample_batch(model.shape)))
        self._add_violation(invariants.check_parameter_registration(recording))
        if self._add_violation(invariants.check_determinism(model, recording)):
            return
        self.report = self._compare_with_oracle(recording)
        if shape_error:
            raise shape_error
        if self._add_violation(invariants.check_finite_logits(recording)):
            self.report.unexplained.clear()  # a NaN makes every later step unexplained
            return
        self._add_violation(invariants.check_input_dependence(model, recording, is_causal=self.is_causal))
        if recording.get_precision() != torch.float64:
            self.notes.append(f"in {str(recording.get_precision()).removeprefix('torch.')}")
        try:
            self._add_violation(check_gradients(model, recording))
        except GradientsUnavailable as reason:
            self.notes.append(f"without gradients, because {reason}")
        model.model.zero_grad()  # frees memory for the long input
        if any(node.op in ("sin", "cos", "polar") for node in recording.nodes):
            self._check_position_dtype(model)
        if not self.violations and not self.report.bugs:
            self._check_long_input(model)

    def conclude(self, model_name: str) -> str:
        """Return the description of a model that passes, and otherwise raise."""
        __tracebackhide__ = True
        report = self.report
        if report.bugs or self.violations:
            findings = [*report.bugs, *report.unexplained, *self.violations]
            raise ParityError(f"{model_name} fails the check.\n\n{format_findings(findings)}")
        if report.unexplained:
            verified = "only the invariants"
            if report.verified_scopes:
                verified = (
                    f"the invariants, {', '.join(filter(None, report.verified_scopes))} ({report.format_design()})"
                )
            raise Unexplained(
                f"{model_name} has no known bug, but part of it could not be verified. That may be by design.\n\n"
                f"{format_findings(report.unexplained)}\n\nVerified: {verified}."
            )
        parts = [report.format_design()]
        if report.accepted_choices:
            parts.append(f"accepted as deliberate: {'; '.join(report.accepted_choices)}")
        parts.append(", ".join([f"checked on up to {self.max_length} tokens", *self.notes]))
        return "; ".join(parts)

    def _add_violation(self, finding: Finding | None) -> bool:
        if finding:
            self.violations.append(finding)
        return finding is not None

    def _compare_with_oracle(self, recording: Recording) -> Report:
        report = Report(self.report.allow, self.report.is_transformers_model)
        try:
            verify_architecture(recording, report, is_causal=self.is_causal)
        except Exception as error:
            # From tensor shapes that no known design has. A limit of the checker is not a bug in the model.
            report.unexplained.append(Finding(f"The comparison with the oracle stopped at {error!r}."))
        self.max_length = max(mask_BT.shape[1] for mask_BT in recording.non_padding_masks.values())
        return report

    def _check_position_dtype(self, model: ModelUnderTest) -> None:
        """Run a copy in the model's own precision, because float64 hides a cast to 16 bits."""
        unconverted_model = ModelUnderTest(model.original, model.call, model.sampler, dtype=None)
        unconverted_model.shape = model.shape
        with contextlib.suppress(ModelError):  # the model may need autocast, or another device, for that precision
            self._add_violation(invariants.check_position_dtype(unconverted_model))

    def _check_long_input(self, model: ModelUnderTest) -> None:
        """Compare again on the longest input that the model accepts. It may reject one, but not compute it wrongly."""
        for length in _LONG_LENGTHS:
            try:
                with torch.no_grad():
                    recording = model.record(model.sampler.sample_batch(BatchShape(1, length - 1, length)))
            except ModelError as error:
                if error.location:
                    continue
                self.violations.append(Finding(f"{error} It matches {TRUNCATION_BUG}."))
                return
            self._merge_long_report(self._compare_with_oracle(recording), length)
            if not self.report.bugs:
                self._check_end_of_tables(model, length)
            return

    def _merge_long_report(self, long_report: Report, length: int) -> None:
        """Take the description from `long_report`, which can detect a window. Keep the short input's findings."""
        unexplained = self.report.unexplained
        if not unexplained:
            suffix = f" Short inputs agree, but {length} tokens do not."
            unexplained = [finding._replace(message=finding.message + suffix) for finding in long_report.unexplained]
        verified_scopes = [scope for scope in long_report.verified_scopes if scope in self.report.verified_scopes]
        self.report = dataclasses.replace(long_report, unexplained=unexplained, verified_scopes=verified_scopes)

    def _check_end_of_tables(self, model: ModelUnderTest, checked_length: int) -> None:
        """Embed an input that is just longer than each position table. The model must raise, or extend the table."""
        for side, table_length in list(self.report.position_table_lengths.items()):
            is_feature_source = side == "source" and model.sampler.feature_format
            if is_feature_source or not checked_length <= table_length <= _MAX_TABLE_LENGTH:
                continue
            long_batch = model.sampler.sample_batch(BatchShape(1, table_length + 2, table_length + 2))
            batch = model.sampler.sample_batch(BatchShape(1, 4, 3)) | {side: long_batch[side]}
            table_report = Report(self.report.allow, self.report.is_transformers_model)
            with contextlib.suppress(ModelError):
                verify_embedding_only(model.record_embedding(batch, side), side, table_report)
            self.report.bugs.extend(table_report.bugs)
