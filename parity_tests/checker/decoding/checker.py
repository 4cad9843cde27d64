"""`check_decoding`: cached decoding must give the logits of the full forward pass."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from parity_tests.checker import known_bugs
from parity_tests.checker.calling import ModelError, resolve_call
from parity_tests.checker.comparison.baseline import Baseline, OutputComparison
from parity_tests.checker.dataflow import find_activations, get_weight_operand
from parity_tests.checker.decoding.decoders import Decoder, list_decoders, validate_decode
from parity_tests.checker.decoding.diagnosis import StepDivergence
from parity_tests.checker.decoding.runner import ForwardPass, Inputs, ModelRunner
from parity_tests.checker.decoding.steps import find_token_table, split_into_steps
from parity_tests.checker.findings import Finding, Unexplained, format_findings
from parity_tests.checker.inputs import InputSampler
from parity_tests.checker.isolation import copy_model, isolate_global_state
from parity_tests.checker.model.preparation import prepare_model
from parity_tests.checker.model.under_test import ModelUnderTest
from parity_tests.checker.recorder import Node
from reference.errors import ParityError, require

_DTYPES = (torch.float64, torch.float32, None)  # None keeps the model's own
_BATCH_SIZES = (2, 1)  # a preallocated cache may hold only one sequence
_SHORT_LENGTH = 8
_SHORT_PREFILL_LENGTHS = [1, 4]
_LONG_LENGTHS = (20, 40, 70, 140, 270)  # each is just past a common window size
_LONG_STEP_COUNT = 7  # after the prefill of a long input
# These bound the length times the number of parameters, and so the duration of the check.
_MAX_PREFILL_COST = 4e9
_MAX_TOKEN_BY_TOKEN_COST = 1e9
_MAX_TOKEN_BY_TOKEN_LENGTH = 70


class _CheckFailure(Exception):
    """Ends the check. `summary` completes the report's first line."""

    def __init__(self, summary: str, *findings: Finding) -> None:
        super().__init__(f"{summary}.\n\n{format_findings(findings)}")
        self.summary = summary
        self.findings = findings


def check_decoding(
    model: nn.Module,
    decode: Callable[..., Any] | None = None,
    call: Callable[..., Any] | None = None,
    pad: int | None = 0,
) -> str:
    """Raise `ParityError` unless cached decoding gives the logits of the full forward pass. Return a summary.

    `call` and `pad` are as for `check_model`. `decode` takes the arguments of `call`, feeds the target through the
    cache, and returns the logits. If it has a parameter `prefill_length`, it is called with several values. A
    `transformers` model needs neither function. Both get a copy of `model`, with random weights.
    """
    __tracebackhide__ = True
    heading = f"{type(model).__name__} fails the check"
    with isolate_global_state():
        try:
            return _start_check(model, decode, call, pad).run()
        except ModelError as error:
            raise ParityError(f"{heading}.\n\n{error.to_finding()}") from error.__cause__
        except _CheckFailure as failure:
            raise ParityError(f"{heading}: {failure}") from None


def _start_check(
    model: nn.Module, decode: Callable[..., Any] | None, call: Callable[..., Any] | None, pad: int | None
) -> "_DecodingCheck":
    """Return a check in the highest precision, and then the largest batch size, in which `decode` runs."""
    trainable_model = copy_model(model).model
    parameters = list(filter(torch.is_floating_point, trainable_model.parameters()))
    require(bool(parameters), "the model has no floating-point parameters")
    for parameter in parameters:
        parameter.requires_grad_()  # only trainable weights are randomized, and inference code often freezes them all
    model_call = resolve_call(trainable_model, call, pad)
    validate_decode(trainable_model, decode, model_call.input_names)
    sampler = InputSampler(model_call.input_names, pad)
    try:
        highest_dtype = prepare_model(trainable_model, model_call, sampler)[0].dtype
    except ModelError as error:
        message = "Decoding was not checked, because the full forward pass did not run. Pass a `call` that runs it."
        raise Unexplained(f"{message}\n\n{error.to_finding()}") from error.__cause__

    errors = []
    for dtype in _DTYPES[_DTYPES.index(highest_dtype) :]:
        runner = ModelRunner(ModelUnderTest(trainable_model, model_call, sampler, dtype))
        for batch_size in _BATCH_SIZES:
            try:
                check = _DecodingCheck(runner, decode, batch_size)
            except ModelError as error:
                errors.append(error)
                continue
            used_ids = {id(node.tensor) for node in [*check.full_pass.nodes, *check.first_pass.nodes]}
            is_original_used = any(id(parameter) in used_ids for parameter in model.parameters())
            require(not is_original_used, "`decode` and `call` must use the model that they are given, which is a copy")
            return check
    raise errors[-len(_BATCH_SIZES)]  # in the model's own precision, with the largest batch


class _DecodingCheck:
    def __init__(self, runner: ModelRunner, decode: Callable[..., Any] | None, batch_size: int) -> None:
        """Run the full pass and the first decoder on a short input. Raise `ModelError` if either raises."""
        self.runner = runner
        self.decode = decode
        self.batch_size = batch_size
        self.pad = runner.template.sampler.pad
        self.short_decoders = list_decoders(runner.model, decode, self.pad, _SHORT_PREFILL_LENGTHS)
        self.inputs = runner.sample_inputs(batch_size, _SHORT_LENGTH)
        self.full_pass = runner.run_full_pass(self.inputs)
        self.used_copy = runner.create_copy()
        self.first_pass = runner.run_decoder(self.short_decoders[0], self.inputs, self.used_copy, record=True)

    def run(self) -> str:
        self._check_first_and_second_call()
        for decoder in self.short_decoders[1:]:
            self._check_decoder(decoder, self.inputs, self.full_pass)
        self._verify_cache_is_used()
        max_length, note = self._check_long_inputs()
        descriptions = ", ".join(decoder.description for decoder in self.short_decoders)
        precision = Baseline(self.full_pass.nodes, self.first_pass.nodes, _SHORT_LENGTH).precision
        return (
            f"Cached decoding equals the full forward pass in {precision}: {descriptions}, and in a second call. "
            f"Checked with a batch size of {self.batch_size}, and up to {max_length} tokens.{note}"
        )

    def _check_first_and_second_call(self) -> None:
        """Decode twice with one copy of the model, which must not keep its cache from one call to the next."""
        if self._compare(self.first_pass.logits_BTV, self.full_pass).comparison.passed:
            inputs = self.runner.sample_inputs(self.batch_size, _SHORT_LENGTH)
            if findings := self._check_cache_reset(inputs, self.runner.run_full_pass(inputs)):
                raise _CheckFailure("a second call of `decode` depends on the first", *findings)
            return
        for node in self.full_pass.nodes:
            if node.op in ("bernoulli", "native_dropout"):
                raise _CheckFailure("its logits are random", Finding(known_bugs.DROPOUT_IN_EVALUATION, node.location))
        # If the user's model has decoded before, a kept cache makes even the first call wrong.
        is_finite = self.first_pass.logits_BTV.isfinite().all()
        kept_cache_findings = self._check_cache_reset(self.inputs, self.first_pass) if is_finite else []
        failure = self._build_failure(self.short_decoders[0], self.inputs, self.full_pass, self.first_pass.logits_BTV)
        raise _CheckFailure(failure.summary, *failure.findings, *kept_cache_findings)

    def _check_cache_reset(self, inputs: Inputs, reference: ForwardPass) -> list[Finding]:
        """Decode `inputs` with the copy that has already decoded, and return findings unless it gives `reference`."""
        try:
            second_pass = self.runner.run_decoder(self.short_decoders[0], inputs, self.used_copy, record=True)
        except ModelError as error:
            return [Finding(known_bugs.CACHE_NOT_RESET), error.to_finding()]
        if self._compare(second_pass.logits_BTV, reference).comparison.passed:
            return []
        return [_describe_stale_cache(second_pass)]

    def _list_long_lengths(self) -> list[int]:
        parameter_count = sum(parameter.numel() for parameter in self.runner.model.parameters())
        length_limit = _MAX_PREFILL_COST / parameter_count
        if self.short_decoders[0].function is self.decode:  # it has no parameter `prefill_length`
            length_limit = min(_MAX_TOKEN_BY_TOKEN_COST / parameter_count, _MAX_TOKEN_BY_TOKEN_LENGTH)
        return [length for length in _LONG_LENGTHS if length <= max(length_limit, _LONG_LENGTHS[0])]

    def _check_long_inputs(self) -> tuple[int, str]:
        """Return the greatest length that was checked, and a note if `decode` rejected the next one."""
        max_length = _SHORT_LENGTH
        for length in self._list_long_lengths():
            decoders = list_decoders(self.runner.model, self.decode, self.pad, [length - _LONG_STEP_COUNT])
            inputs = self.runner.sample_inputs(self.batch_size, length)
            try:
                full_pass = self.runner.run_full_pass(inputs)
            except ModelError:
                break  # the model has a maximum length
            try:
                self._check_decoder(decoders[0], inputs, full_pass)
            except ModelError as error:
                if self.decode is None:
                    raise
                return max_length, f" {error}"  # the cache may have a smaller capacity than the model
            max_length = length
        return max_length, ""

    def _check_decoder(self, decoder: Decoder, inputs: Inputs, full_pass: ForwardPass) -> None:
        logits_BTV = self.runner.run_decoder(decoder, inputs, self.runner.create_copy()).logits_BTV
        if not self._compare(logits_BTV, full_pass).comparison.passed:
            raise self._build_failure(decoder, inputs, full_pass, logits_BTV)

    def _build_failure(
        self, decoder: Decoder, inputs: Inputs, full_pass: ForwardPass, logits_BTV: Tensor
    ) -> _CheckFailure:
        """Describe how `logits_BTV`, which `decoder` gave for `inputs`, differ from `full_pass`."""
        result = self._compare(logits_BTV, full_pass)
        if not np.isfinite(result.expected).all():
            return _CheckFailure("the full pass gives NaN", Finding("Run check_model to find where it starts."))
        errors_T = np.sqrt(np.square(result.actual - result.expected).mean(axis=(0, 2)))
        position = inputs["target"].shape[1] - len(errors_T) + int(np.argmin(errors_T <= result.tolerance))
        summary = f"decoding {decoder.description} differs from the full forward pass from position {position} on"
        return _CheckFailure(f"{summary} ({result})", self._diagnose(decoder, inputs, full_pass, position))

    def _compare(self, logits_BTV: Tensor, reference: ForwardPass) -> OutputComparison:
        """Compare `logits_BTV` with the same number of last positions of `reference`."""
        batch_size, length, vocabulary_size = reference.logits_BTV.shape
        is_valid = logits_BTV.ndim == 3 and logits_BTV.shape[::2] == (batch_size, vocabulary_size)
        require(
            is_valid and 0 < logits_BTV.shape[1] <= length,
            f"decode returned the shape {tuple(logits_BTV.shape)}: it must return the logits of every position, as "
            f"(batch, length, vocabulary) = {tuple(reference.logits_BTV.shape)}",
        )
        assert reference.output is not None
        baseline = Baseline(reference.nodes, self.first_pass.nodes, length)
        return baseline.compare_output(reference.output, logits_BTV, lambda logits: logits[:, -logits_BTV.shape[1] :])

    def _diagnose(self, decoder: Decoder, inputs: Inputs, full_pass: ForwardPass, position: int) -> Finding:
        """Return the finding for the first step, up to the one that feeds `position`, whose results differ."""
        target_BT = inputs["target"]
        changed_target_BT = torch.cat([target_BT[:, :-1], target_BT[:, -2:-1]], dim=1)
        changed_logits_BTV = self.runner.run_full_pass(inputs | {"target": changed_target_BT}).logits_BTV
        changed_logits_BTV = torch.cat([changed_logits_BTV[:, :-1], full_pass.logits_BTV[:, -1:]], dim=1)
        if not self._compare(changed_logits_BTV, full_pass).comparison.passed:
            return Finding(known_bugs.NON_CAUSAL_FULL_PASS)

        decoding_nodes = self.runner.run_decoder(decoder, inputs, self.runner.create_copy(), record=True).nodes
        table = find_token_table(full_pass.nodes, target_BT)
        steps = split_into_steps(decoding_nodes, table, target_BT)
        failing_steps = [step for step in steps if step.end > position][:1]
        # If `decode` returns only the last logits, the step that first differs may be an earlier one.
        is_first_returned = position == target_BT.shape[1] - self.first_pass.logits_BTV.shape[1]
        for step in steps if is_first_returned else failing_steps:
            if not step.is_fed_from(target_BT):
                break
            prefix_pass = self.runner.run_full_pass(inputs | {"target": target_BT[:, : step.end]})
            baseline = Baseline(prefix_pass.nodes, decoding_nodes, step.end)
            assert table is not None
            if finding := StepDivergence(step, decoding_nodes, baseline, table).build_finding():
                return finding
        return Finding(known_bugs.WRONG_DECODING_LOOP)

    def _verify_cache_is_used(self) -> None:
        """Raise `Unexplained` if `decode` runs the layers on the whole target, as it does if it has no cache."""
        full_sizes = _get_max_projection_sizes(self.full_pass.nodes)
        decoding_sizes = _get_max_projection_sizes(self.first_pass.nodes)
        incremental_count = sum(size < full_sizes.get(weight_id, 0) for weight_id, size in decoding_sizes.items())
        if incremental_count <= 1:  # even without a cache, the output projection may get the last position alone
            raise Unexplained(
                "Decoding gives the right logits, but it recomputes the whole prefix, so no cache was checked. "
                "`decode` must feed each token once, and keep the cache between its calls of the model."
            )


def _get_max_projection_sizes(nodes: list[Node]) -> dict[int, int]:
    """Return the number of elements in the largest result of each weight matrix, by the `id` of that matrix."""
    activations = find_activations(nodes)
    sizes: dict[int, int] = {}
    for node in nodes:
        if weight := get_weight_operand(node, activations):
            weight_id = id(weight.get_stored_tensors()[0])
            sizes[weight_id] = max(sizes.get(weight_id, 0), node.tensor.numel())
    return sizes


def _describe_stale_cache(second_pass: ForwardPass) -> Finding:
    """Return the finding for a kept cache, at the first line of `second_pass` that reads an earlier tensor."""
    activations = find_activations(second_pass.nodes)
    for node in second_pass.nodes:
        is_kept = node.op == "stored" and not isinstance(node.tensor, nn.Parameter) and node.tensor.ndim >= 3
        if is_kept and node.tensor.is_floating_point() and any(user in activations for user in node.users):
            return Finding(known_bugs.CACHE_NOT_RESET, node.location)
    return Finding(known_bugs.CACHE_NOT_RESET)
