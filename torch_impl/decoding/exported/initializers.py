"""Adding weights to a serialized ONNX model as initializers, which ONNX Runtime pre-packs for its matmul kernels.

This writes protobuf's wire format directly, because the library calls do not fit:

- `SessionOptions.add_external_initializers` and `add_initializer` only replace an initializer that the graph already
  declares, with the same shape. The output layer's shape depends on the vocabulary, which an export leaves open.
- Importing `onnx`, or even `google.protobuf` alone, and copying the weights through a message would measurably slow
  down a command that translates one sentence.

See https://protobuf.dev/programming-guides/encoding/ for the format. The field numbers are those of onnx.proto.
"""

from collections.abc import Mapping

import numpy as np

MODEL_GRAPH = 7
GRAPH_INITIALIZER = 5
NODE_INPUT = 1
TENSOR_DIMS = 1
TENSOR_DATA_TYPE = 2
TENSOR_NAME = 8
TENSOR_RAW_DATA = 9
DATA_TYPES = {"float32": 1, "int8": 3}

VARINT_WIRE_TYPE = 0
LENGTH_DELIMITED_WIRE_TYPE = 2


def add_initializers(model: bytes, weights: Mapping[str, np.ndarray]) -> bytes:
    """Return `model` with an initializer for each of the `weights` that is an input of one of its nodes.

    Each is appended as a separate `graph` field, which protobuf merges into the first. The weights are copied once.
    """
    chunks: list[bytes | memoryview] = [model]
    for name, array in weights.items():
        if _encode_field(NODE_INPUT, name.encode()) in model:
            chunks.append(_encode_initializer_header(name, array))
            chunks.append(np.ascontiguousarray(array).data)
    return b"".join(chunks)


def _encode_initializer_header(name: str, array: np.ndarray) -> bytes:
    """Encode a `graph` field that has the one initializer `array`, up to the start of its raw data."""
    tensor = _encode_field(TENSOR_DIMS, b"".join(map(_encode_varint, array.shape)))
    tensor += _encode_tag(TENSOR_DATA_TYPE, VARINT_WIRE_TYPE) + _encode_varint(DATA_TYPES[array.dtype.name])
    tensor += _encode_field(TENSOR_NAME, name.encode())
    tensor += _encode_field(TENSOR_RAW_DATA, b"", trailing_size=array.nbytes)
    graph = _encode_field(GRAPH_INITIALIZER, tensor, trailing_size=array.nbytes)
    return _encode_field(MODEL_GRAPH, graph, trailing_size=array.nbytes)


def _encode_field(field_number: int, payload: bytes, trailing_size: int = 0) -> bytes:
    """Encode a length-delimited field that holds `payload` and the `trailing_size` bytes that the caller appends."""
    length = _encode_varint(len(payload) + trailing_size)
    return _encode_tag(field_number, LENGTH_DELIMITED_WIRE_TYPE) + length + payload


def _encode_tag(field_number: int, wire_type: int) -> bytes:
    return _encode_varint(field_number << 3 | wire_type)


def _encode_varint(value: int) -> bytes:
    if value < 0x80:
        return bytes([value])
    return bytes([value & 0x7F | 0x80]) + _encode_varint(value >> 7)
