"""Linear layers, softmax, dropout and dtype conversions. reference/primitives.py defines the shape suffixes."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from reference.weights import Params


class Compiler(Protocol):
    """A wrapper such as `torch.compile`. Layers differ only in their arguments, so one compilation serves a stack."""

    def __call__[Function: Callable[..., Any]](self, function: Function, /) -> Function: ...


def skip_compilation[Function: Callable[..., Any]](function: Function, /) -> Function:
    """Return `function` unchanged: the `Compiler` for eager execution."""
    return function


def linear(params: Params, inputs_BTD: Tensor) -> Tensor:
    """x Wᵀ + b, where W has the shape (outputs, inputs). An int8 weight has its per-row "scales" beside it."""
    if params["weight"].dtype == torch.int8:
        return torch.ops.twinformer.int8_linear(inputs_BTD, params["weight"], params["scales"], params.get("bias"))
    return F.linear(inputs_BTD, params["weight"], params.get("bias"))


def int8_linear(inputs_BTD: Tensor, weight_FD: Tensor, scales_F: Tensor, bias_F: Tensor | None) -> Tensor:
    """Quantize each token of `inputs_BTD`, multiply by the int8 `weight_FD`, and dequantize to float32."""
    quantized_ND, scales_N1 = quantize(inputs_BTD.flatten(0, -2))
    products_NF = torch._int_mm(quantized_ND, weight_FD.T)
    outputs_NF = products_NF.float().mul_(scales_N1).mul_(scales_F)
    if bias_F is not None:
        outputs_NF = outputs_NF + bias_F
    return outputs_NF.view(*inputs_BTD.shape[:-1], -1)


# Register it as a custom operator, so that the ONNX exporter sees it as a single node.
torch.library.define("twinformer::int8_linear", torch.library.infer_schema(int8_linear, mutates_args=()))
torch.library.impl("twinformer::int8_linear", "CompositeImplicitAutograd", int8_linear)


def quantize(values_ND: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 values and their scales. Scales are per row, so that no row depends on the rest of its batch."""
    scales_N1 = values_ND.abs().amax(dim=-1, keepdim=True).clamp_(min=1e-30).div_(127)
    return (values_ND / scales_N1).round_().to(torch.int8), scales_N1


def upcast(values_ND: Tensor) -> Tensor:
    """Convert `values_ND` to at least float32, for reductions over many terms."""
    return values_ND.to(torch.promote_types(values_ND.dtype, torch.float32))


def softmax(scores_NS: Tensor) -> Tensor:
    """Softmax over the last axis. A fully masked row, in which every score is −∞, gives zeros instead of NaN."""
    is_fully_masked_N1 = scores_NS.detach().amax(dim=-1, keepdim=True).isneginf()
    weights_NS = scores_NS.masked_fill(is_fully_masked_N1, 0.0).softmax(dim=-1)
    return weights_NS.masked_fill(is_fully_masked_N1, 0.0)


def dropout(values_ND: Tensor, keep_ND: Tensor | None, dropout_rate: float) -> Tensor:
    """Zero the values where `keep_ND` is False, and scale the rest to preserve the expected value (§5.4)."""
    if keep_ND is None:
        return values_ND
    return values_ND * keep_ND / (1.0 - dropout_rate)
