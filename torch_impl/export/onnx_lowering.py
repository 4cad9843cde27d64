"""ONNX lowerings of the operators that torch's exporter lacks, or that it exports in a form that is much slower."""

import math
from collections.abc import Callable
from typing import Any

import onnx_ir
import torch
from onnx_ir import DataType
from onnxscript.onnx_opset import opset24
from onnxscript.rewriter.pattern import RewriteRule

import torch_impl.model.primitives  # noqa: F401  (registers the operator twinformer::int8_linear)

OPSET = 24
# `ExportedGraphs.int8_matmul`, in ONNX's text format.
INT8_MATMUL_MODEL = """
<ir_version: 10, opset_import: ["" : 24]>
int8_matmul (uint8[N, D] left, int8[D, F] right) => (int32[N, F] product) { product = MatMulInteger(left, right) }
"""
op: Any = opset24
Value = Any  # a tensor in the ONNX graph


def int8_linear(inputs_BTD: Value, weight_FD: Value, scales_F: Value, bias_F: Value = None) -> Value:
    """Quantize each input row to uint8 with zero point 128, because x86 kernels multiply uint8 by int8.

    ONNX Runtime fuses the matmul with the cast and the scaling.
    """
    zero_point = op.Constant(value=onnx_ir.tensor(128, dtype=DataType.UINT8))
    max_magnitudes_BT1 = op.ReduceMax(op.Abs(inputs_BTD), [-1])
    scales_BT1 = op.Div(op.Max(max_magnitudes_BT1, 1e-30), 127.0)
    zero_points_BT1 = op.Expand(zero_point, op.Shape(scales_BT1))
    quantized_BTD = op.QuantizeLinear(inputs_BTD, scales_BT1, zero_points_BT1, axis=-1, block_size=inputs_BTD.shape[-1])
    accumulators_BTF = op.MatMulInteger(quantized_BTD, op.Transpose(weight_FD), zero_point)
    outputs_BTF = op.Mul(op.Cast(accumulators_BTF, to=DataType.FLOAT), op.Mul(scales_BT1, scales_F))
    if bias_F is None:
        return outputs_BTF
    # ONNX Runtime would also fuse an Add, and incorrectly apply it before the per-row scales.
    return op.Sub(outputs_BTF, op.Neg(bias_F))


def attention(queries_BHTK: Value, keys_BHSK: Value, values_BHSK: Value, may_attend_B1TS: Value) -> Value:
    """Lower scaled dot-product attention without handling fully masked rows, which never occur in decoding."""
    dot_products_BHTS = op.MatMul(queries_BHTK, op.Transpose(keys_BHSK, perm=[0, 1, 3, 2]))
    scores_BHTS = op.Div(dot_products_BHTS, math.sqrt(queries_BHTK.shape[-1]))
    mask_bias_B1TS = op.Where(may_attend_B1TS, 0.0, -math.inf)
    weights_BHTS = op.Softmax(op.Add(scores_BHTS, mask_bias_B1TS))
    return op.MatMul(weights_BHTS, values_BHSK)


def index_copy(cache_BHSK: Value, dim: int, write_indices_W: Value, updates_BHWK: Value) -> Value:
    """Lower the key-value cache's update to TensorScatter, which runs in place. The indices must be consecutive."""
    rank = len(cache_BHSK.shape)
    if dim != 2 or rank != 4:
        raise NotImplementedError(f"index_copy is exported only for dim=2 and rank 4, not dim={dim} and rank {rank}")
    first_index_1 = op.Slice(write_indices_W, [0], [1])
    offsets_B = op.Expand(first_index_1, op.Shape(cache_BHSK, end=1))
    return op.TensorScatter(cache_BHSK, updates_BHWK, offsets_B, axis=dim)


def stable_sort(values_BN: Value, stable: bool = True, dim: int = -1, descending: bool = False) -> tuple[Value, Value]:
    length_1 = op.Gather(op.Shape(values_BN), [dim])
    return op.TopK(values_BN, length_1, axis=dim, largest=descending)


def cummax(values_BT: Value, dim: int) -> tuple[Value, Value]:
    """Lower `cummax` along axis 1 to a masked maximum. The intermediate has the size of an attention mask."""
    length = op.Squeeze(op.Shape(values_BT, start=1))
    positions_T = op.Range(0, length, 1)
    causal_mask_TT = op.LessOrEqual(positions_T, op.Unsqueeze(positions_T, [1]))
    prefixes_BTT = op.Where(causal_mask_TT, op.Unsqueeze(values_BT, [1]), op.Unsqueeze(values_BT, [2]))
    return op.ReduceMax(prefixes_BTT, [2], keepdims=0), op.ArgMax(prefixes_BTT, axis=2, keepdims=0)


def divide(dividends: Value, divisor: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode != "trunc" or dividends.dtype != DataType.INT64:
        raise NotImplementedError(
            f"div is exported only for rounding_mode='trunc' and int64, not {rounding_mode!r} and {dividends.dtype}"
        )
    return op.Div(dividends, divisor)


def _match_rope(graph: Any, pairs_BHT2P: Value, cosines_B1T1P: Value, signed_sines_B1T2P: Value) -> Value:
    """Build the pattern of nodes that the exporter emits for `model.embedding.rotate`."""
    flipped_BHT2P = graph.Slice(pairs_BHT2P, _allow_other_inputs=True)
    return graph.Mul(pairs_BHT2P, cosines_B1T1P) + graph.Mul(flipped_BHT2P, signed_sines_B1T2P)


def _fuse_rope(graph: Any, pairs_BHT2P: Value, cosines_B1T1P: Value, signed_sines_B1T2P: Value) -> Value:
    """Build the replacement for the pattern of `_match_rope`, which uses one RotaryEmbedding node."""

    def make_constant(*values: int) -> Value:
        return graph.Constant(value_ints=values)

    table_shape = graph.Gather(graph.Shape(pairs_BHT2P), make_constant(0, 2, 4))

    def extract_table(table_B1TNP: Value) -> Value:
        """Select the last entry on axis 3, which for the sines is the positive one, and broadcast it to (B, T, P)."""
        table_B1T1P = graph.Gather(table_B1TNP, make_constant(-1), axis=3)
        return graph.Expand(graph.Squeeze(table_B1T1P, make_constant(1, 3)), table_shape)

    cosines_BTP = extract_table(cosines_B1T1P)
    sines_BTP = extract_table(signed_sines_B1T2P)
    heads_BHTK = graph.Reshape(pairs_BHT2P, make_constant(0, 0, 0, -1))
    rotated_BHTK = graph.RotaryEmbedding(heads_BHTK, cosines_BTP, sines_BTP)
    return graph.Reshape(rotated_BHTK, graph.Shape(pairs_BHT2P))


LOWERINGS: dict[Any, Callable[..., Any]] = {
    torch.ops.twinformer.int8_linear.default: int8_linear,
    torch.ops.aten.scaled_dot_product_attention.default: attention,
    torch.ops.aten.index_copy.default: index_copy,
    torch.ops.aten.sort.stable: stable_sort,
    torch.ops.aten.cummax.default: cummax,
    torch.ops.aten.div.Tensor_mode: divide,
}
FUSIONS = [RewriteRule(_match_rope, _fuse_rope)]
