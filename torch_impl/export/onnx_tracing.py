"""Exporting `encode_source` and `decode_step` to ONNX without weights, so that one export serves an architecture."""

import dataclasses
from collections.abc import Callable

import numpy as np
import onnx.parser
import onnx_ir
import onnx_ir.passes.common
import onnxscript.rewriter
import torch
from torch import Tensor

from reference.config import END, ModelConfig, SearchConfig
from reference.weights import Params, get_weight_shapes, nest
from torch_impl.decoding.beams import decode_step
from torch_impl.decoding.eager import build_eager_decoder
from torch_impl.decoding.exported.store import ExportedGraphs
from torch_impl.decoding.interface import BeamState, SearchConstraints
from torch_impl.decoding.state import SearchState
from torch_impl.decoding.step import encode_source
from torch_impl.devices.int8 import quantize_weights
from torch_impl.export.onnx_lowering import FUSIONS, INT8_MATMUL_MODEL, LOWERINGS, OPSET

DYNAMIC_AXES = "BSTWRCN"  # the letters of the shape suffixes whose sizes are not fixed by the export
EXAMPLE_VOCAB_SIZE = 79 * 83  # an unusual size, by which the vocabulary axis of a weight is recognized
# The fields of `BeamState` whose W axis counts live hypotheses. In the first step, it is smaller than the beam size.
LIVE_HYPOTHESIS_FIELDS = "tokens_BW", "cumulative_log_probs_BW", "ids_BWT", "is_ancestor_BWS"

TensorDict = dict[str, Tensor]


def export_graphs(config: ModelConfig, *, quantize: bool = True) -> ExportedGraphs:
    """Export the architecture of `config`, for int8 weights if `quantize` is True and otherwise for float32 weights.

    The float32 graphs are slower. Tests use them to verify that the exported search matches the oracle's exactly.
    """
    config = dataclasses.replace(config, vocab_size=EXAMPLE_VOCAB_SIZE)
    arrays = {name: np.ones(shape, np.float32) for name, shape in get_weight_shapes(config).items()}
    if quantize:
        arrays = quantize_weights(config, arrays)
    weights = {name: torch.from_numpy(array) for name, array in arrays.items()}
    # No example input may have a dynamic axis of size 1, because torch.export would specialize on it.
    source_BS = torch.full((3, 7), END)
    return ExportedGraphs(
        encode_source=_export_encode_source(config, weights, source_BS),
        decode_step=_export_decode_step(config, weights, source_BS),
        int8_matmul=onnx.parser.parse_model(INT8_MATMUL_MODEL).SerializeToString(),
    )


def _export_encode_source(config: ModelConfig, weights: TensorDict, source_BS: Tensor) -> bytes:
    def run_encoder(params: Params, inputs: TensorDict) -> list[Tensor]:
        return encode_source(params, config, inputs["source_BS"])

    return _to_onnx(run_encoder, weights, {"source_BS": source_BS})


def _export_decode_step(config: ModelConfig, weights: TensorDict, source_BS: Tensor) -> bytes:
    """Export a graph that maps the beams, constraints, memory and caches to the new beams and caches."""
    banned_V = np.arange(EXAMPLE_VOCAB_SIZE) < 100
    state = SearchState(build_eager_decoder(nest(weights), config), source_BS.tolist(), banned_V, SearchConfig(beam=5))
    state.decode_step()
    example_beams = state.beams._asdict()
    for name in LIVE_HYPOTHESIS_FIELDS:
        example_beams[name] = example_beams[name][:, :2].clone()
    example_memory = {f"memory_{index}_BHSK": tensor for index, tensor in enumerate(state.memory)}
    example_caches = {f"cache_{index}_BHSK": tensor for index, tensor in enumerate(state.caches)}

    def run_step(params: Params, inputs: TensorDict) -> list[Tensor]:
        beams = BeamState(*(inputs[name] for name in BeamState._fields))
        constraints = SearchConstraints(*(inputs[name] for name in SearchConstraints._fields))
        memory = [inputs[name] for name in example_memory]
        caches = [inputs[name].clone() for name in example_caches]
        next_beams = decode_step(params, config, beams, constraints, [*memory, *caches])
        return [*next_beams, *caches]

    return _to_onnx(run_step, weights, example_beams | state.constraints._asdict() | example_memory | example_caches)


def _to_onnx(
    function: Callable[[Params, TensorDict], list[Tensor]], weights: TensorDict, example_inputs: TensorDict
) -> bytes:
    class Wrapper(torch.nn.Module):
        def forward(self, weights: TensorDict, inputs: TensorDict) -> list[Tensor]:
            return function(nest(weights), inputs)

    dynamic_shapes = (
        {name: _get_dynamic_weight_axes(weight) for name, weight in weights.items()},
        {name: _get_dynamic_input_axes(name) for name in example_inputs},
    )
    exported_program = torch.export.export(Wrapper(), (weights, example_inputs), dynamic_shapes=dynamic_shapes)
    onnx_program = torch.onnx.export(
        exported_program,
        input_names=[*weights, *example_inputs],
        opset_version=OPSET,
        custom_translation_table=dict(LOWERINGS),
        verbose=False,
    )
    assert onnx_program is not None
    model = onnxscript.rewriter.rewrite(onnx_program.model, FUSIONS)
    _add_logits_outputs(model.graph)
    # The weights are not inputs at run time: `add_initializers` adds them as constants when a model is loaded.
    for value in list(model.graph.inputs[: len(weights)]):
        model.graph.inputs.remove(value)
    onnx_ir.passes.common.ClearMetadataAndDocStringPass()(model)
    proto = onnx_ir.to_proto(model)
    del proto.graph.value_info[:]  # the inferred shapes would fix the vocabulary size at EXAMPLE_VOCAB_SIZE
    return proto.SerializeToString()


def _get_dynamic_weight_axes(weight: Tensor) -> dict[int, object] | None:
    return {0: torch.export.Dim.AUTO} if len(weight) == EXAMPLE_VOCAB_SIZE else None


def _get_dynamic_input_axes(name: str) -> dict[int, object]:
    shape_suffix = name.rpartition("_")[2]
    return {axis: torch.export.Dim.AUTO for axis, letter in enumerate(shape_suffix) if letter in DYNAMIC_AXES}


def _add_logits_outputs(graph: onnx_ir.Graph) -> None:
    """Append the input and output of the last LogSoftmax node, if there is one, to the outputs of `graph`.

    The logits and log-probabilities are most of a step's memory writes, and the caller can bind both to one buffer.
    """
    log_softmax_nodes = [node for node in graph if node.op_type == "LogSoftmax"]
    if not log_softmax_nodes:
        return
    for value in [*log_softmax_nodes[-1].inputs, *log_softmax_nodes[-1].outputs]:
        assert value is not None
        value.shape = None
        graph.outputs.append(value)
