"""Running the exported graphs in ONNX Runtime, on NumPy arrays."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnxruntime

from torch_impl.decoding.exported.initializers import add_initializers
from torch_impl.decoding.exported.store import ExportedGraphs
from torch_impl.decoding.interface import BeamState, Decoder, SearchConstraints


def build_onnx_decoder(graphs: ExportedGraphs, weights: Mapping[str, np.ndarray]) -> Decoder:
    """Return a thread-safe decoder. Each call runs on the calling thread, and releases the GIL."""
    upcast_operands = _is_int8_matmul_saturating(graphs.int8_matmul)
    encoder_session = _create_session(add_initializers(graphs.encode_source, weights), upcast_operands=upcast_operands)
    step_session = _create_session(add_initializers(graphs.decode_step, weights), upcast_operands=upcast_operands)
    input_names = [value.name for value in step_session.get_inputs()]
    output_names = [value.name for value in step_session.get_outputs()]
    beam_field_count = len(BeamState._fields)

    def encode_source(source_BS: np.ndarray) -> list[np.ndarray]:
        return encoder_session.run(None, {"source_BS": source_BS})

    def decode_step(beams: BeamState, constraints: SearchConstraints, key_values: Sequence[np.ndarray]) -> BeamState:
        binding = step_session.io_binding()
        for name, array in zip(input_names, [*beams, *constraints, *key_values], strict=True):
            binding.bind_cpu_input(name, array)
        for name in output_names[:beam_field_count]:
            binding.bind_output(name)

        # The remaining outputs are written in place: the updated caches over the input caches, and the
        # log-probabilities over the logits.
        caches = key_values[len(key_values) // 2 :]
        logits_BWV = np.empty((*beams.tokens_BW.shape, constraints.ban_bias_RC.size), np.float32)
        for name, array in zip(output_names[beam_field_count:], [*caches, logits_BWV, logits_BWV], strict=True):
            binding.bind_output(name, "cpu", element_type=array.dtype, shape=array.shape, buffer_ptr=array.ctypes.data)

        step_session.run_with_iobinding(binding)
        beam_outputs = binding.get_outputs()[:beam_field_count]
        return BeamState(*(output.numpy() for output in beam_outputs))

    return Decoder(encode_source, decode_step)


def _is_int8_matmul_saturating(int8_matmul: bytes) -> bool:
    """Detect an x86 processor without VNNI, which adds pairs of int8 products in 16 bits unless they are upcast."""
    size = 16
    inputs = {"left": np.full((size, size), 255, np.uint8), "right": np.full((size, size), 127, np.int8)}
    [product] = _create_session(int8_matmul, upcast_operands=False).run(None, inputs)
    return bool((product != size * 255 * 127).any())


def _create_session(model: bytes, *, upcast_operands: bool) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_mem_pattern = False  # it plans allocations for each input shape, and shapes rarely repeat
    options.log_severity_level = 3  # errors only
    options.add_session_config_entry("session.x64quantprecision", "1" if upcast_operands else "0")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
