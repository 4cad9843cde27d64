"""Invariants that hold for any Transformer, whatever its design. Each check returns a finding if one is violated."""

from collections.abc import Iterator

import numpy as np
import torch

from parity_tests.checker.findings import Finding
from parity_tests.checker.inputs import Batch, BatchShape
from parity_tests.checker.model.under_test import ModelUnderTest, Recording
from parity_tests.checker.recorder import Node
from parity_tests.checker.tolerance import get_step_tolerance, is_close

_FLOAT64_TOLERANCE = 1e-9  # for a whole forward pass


def _get_model_tolerance(recording: Recording) -> float:
    precision = recording.get_precision()
    return _FLOAT64_TOLERANCE if precision == torch.float64 else 5 * get_step_tolerance(precision)


def check_determinism(model: ModelUnderTest, recording: Recording) -> Finding | None:
    logits = np.nan_to_num(model.compute_logits(recording.batch))
    if is_close(logits, np.nan_to_num(recording.get_logits()), _get_model_tolerance(recording)):
        return None
    message = "After eval(), two runs on the same ids give different logits."
    node = next((node for node in [*recording.output.get_ancestors(), *recording.nodes] if node.is_random), None)
    if node is None:
        return Finding(message)
    if node.op in ("bernoulli", "native_dropout"):
        message += " It matches dropout that stays on: pass training=self.training, or build nn.Dropout in __init__."
    else:
        message += " It matches a layer built inside forward, which gets new random weights each time."
    return Finding(message, node.location)


def check_finite_logits(recording: Recording) -> Finding | None:
    if np.isfinite(recording.get_logits()[recording.non_padding_masks["target"]]).all():
        return None
    nodes = recording.output.get_ancestors()
    node = next((node for node in nodes if "empty" not in node.op and node.tensor.isnan().any()), recording.output)
    message = "The logits are not finite, and the first NaN is computed here."
    if "softmax" in node.op:
        message += " It matches a softmax over a row in which every key is masked."
    return Finding(message, node.location)


def check_parameter_registration(recording: Recording) -> Finding | None:
    registered_ids = set(map(id, recording.model.parameters()))
    for node in recording.output.get_ancestors():
        is_weight = node.tensor.is_leaf and node.tensor.requires_grad and node.tensor._base is None
        if is_weight and id(node.tensor) not in registered_ids:
            cause = "a layer built inside forward"
            if id(node.tensor) in recording.model_tensor_ids:
                cause = "a plain list or attribute, not an nn.ModuleList or nn.Parameter"
            message = f"A weight used here is missing from parameters(), so it is never trained. It matches {cause}."
            return Finding(message, node.location)
    return None


def check_position_dtype(model: ModelUnderTest) -> Finding | None:
    """Report positions or angles that `model`, which must not be upcast, computes in 16 bits."""
    with torch.no_grad():
        recording = model.record(model.sampler.sample_batch(model.shape))
    for node in recording.output.get_ancestors():
        if node.op not in ("sin", "cos", "polar"):
            continue
        ancestors = node.inputs[-1].get_ancestors()
        if any(ancestor.op == "embedding" for ancestor in ancestors):
            continue  # a function of activations, not of positions
        for ancestor in ancestors:
            if ancestor.tensor.dtype in (torch.bfloat16, torch.float16) and _varies_with_position(
                ancestor, model.shape
            ):
                dtype = str(ancestor.tensor.dtype).removeprefix("torch.")
                limit = round(2 / torch.finfo(ancestor.tensor.dtype).eps)
                message = (
                    f"It matches positions counted in {dtype}, which cannot tell {limit} from {limit + 1}. "
                    "Compute the positions and their angles in float32."
                )
                return Finding(message, ancestor.location)
    return None


def _varies_with_position(node: Node, shape: BatchShape) -> bool:
    """Return whether `node` is computed from consecutive integers, at least as many as a sequence has tokens."""
    for ancestor in node.get_ancestors():
        if ancestor.op in ("arange", "cumsum") and ancestor.tensor.ndim:
            length = ancestor.tensor.shape[-1]
            is_sequence_length = length in (shape.source_length, shape.target_length) or length > 256
            if is_sequence_length and (np.diff(ancestor.value)[..., :2] == 1).all():
                return True
    return False


def check_input_dependence(model: ModelUnderTest, recording: Recording, is_causal: bool) -> Finding | None:
    """Change parts of the input, and report those that change the logits when they should not, or the reverse."""
    violations = list(dict.fromkeys(_iterate_violations(model, recording, is_causal)))
    if not violations:
        return None
    heading = "An invariant is violated" if len(violations) == 1 else "Invariants are violated"
    return Finding(f"{heading}: {'; '.join(violations)}.")


def _iterate_violations(model: ModelUnderTest, recording: Recording, is_causal: bool) -> Iterator[str]:
    tolerance = _get_model_tolerance(recording)
    batch = model.sampler.sample_batch(model.shape)
    logits_TV = model.compute_logits(batch)[0]
    rolled_batch = {side: np.roll(inputs, 1, axis=1) for side, inputs in batch.items()}

    def has_same_logits(changes: Batch, length: int | None = None, row: int = 0, tolerance: float = tolerance) -> bool:
        return is_close(model.compute_logits(batch | changes)[row, :length], logits_TV[:length], tolerance)

    for length in (len(logits_TV) - 1, 1) if is_causal else ():
        target_BT = np.hstack([batch["target"][:, :length], rolled_batch["target"][:, length:]])
        if not has_same_logits({"target": target_BT}, length):
            yield "later tokens change the logits of earlier ones"
    if not has_same_logits({side: np.vstack([inputs[:1], rolled_batch[side][1:]]) for side, inputs in batch.items()}):
        yield "the other rows of the batch change a sequence's logits"
    elif not has_same_logits({side: inputs[:1] for side, inputs in batch.items()}):
        yield "a sequence's logits depend on the size of its batch"
    elif not has_same_logits({side: inputs[::-1] for side, inputs in batch.items()}, row=-1):
        yield "a sequence's logits depend on its row in the batch"
    elif model.sampler.pad is not None and not _is_padding_ignored(model, recording, tolerance):
        yield f"padding changes a sequence's logits{_suggest_padding_id(recording, model.sampler.pad)}"
    if "source" in batch and has_same_logits({"source": rolled_batch["source"]}, tolerance=_FLOAT64_TOLERANCE):
        constant_source = batch["source"][:, :1].repeat(batch["source"].shape[1], axis=1)
        is_ignored = has_same_logits({"source": constant_source}, tolerance=_FLOAT64_TOLERANCE)
        yield "the source makes no difference" if is_ignored else "the order of the source makes no difference"


def _is_padding_ignored(model: ModelUnderTest, recording: Recording, tolerance: float) -> bool:
    """Return whether the last row of `recording`, which has the most padding, gives the same logits without it."""
    unpadded_batch = {side: inputs[-1:] for side, inputs in recording.batch.items()}
    for side, non_padding_BT in recording.non_padding_masks.items():
        unpadded_batch[side] = unpadded_batch[side][:, non_padding_BT[-1]]
    padded_logits_TV = recording.get_logits()[-1, recording.non_padding_masks["target"][-1]]
    return is_close(padded_logits_TV, model.compute_logits(unpadded_batch)[0], tolerance)


def _suggest_padding_id(recording: Recording, pad: int) -> str:
    compared_ids: set[int] = set()
    for node in recording.nodes:
        if node.op in ("eq", "ne") and node.input_names and node.inputs[0].tensor.dtype == torch.int64:
            compared_ids.update(map(int, node.scalars))
    if not compared_ids or pad in compared_ids:
        return ""
    other_id = min(compared_ids)
    return f" (the model looks for id {other_id}, not {pad}: if that is its padding, pass pad={other_id})"
