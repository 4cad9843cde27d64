"""The int8 decoder, exported from PyTorch to ONNX Runtime, which runs it on a CPU without torch or a compiler."""

import os

# Unless this is set, importing ONNX Runtime starts a thread that sends telemetry.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
