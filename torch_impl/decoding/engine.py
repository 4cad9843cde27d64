"""Selecting the decoder for a model, and running beam search with it in batches."""

import sys
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING

from reference.config import Hypothesis, SearchConfig
from reference.runtime.model_folder import Model
from torch_impl.decoding.batching import make_cpu_batches, make_gpu_batches, map_batches
from torch_impl.decoding.exported.store import ExportError, has_onnx_runtime, load_export
from torch_impl.devices.host import may_have_gpu

if TYPE_CHECKING:
    from torch_impl.decoding.eager import EagerBackend
    from torch_impl.decoding.exported.backend import OnnxBackend


class Engine:
    """Runs int8 on a CPU in ONNX Runtime, and everything else in PyTorch.

    The two decoders round differently, so the choice is made once, here. It never depends on the size of a job or on
    the contents of the cache.
    """

    def __init__(self, model: Model, device: str | None, precision: str) -> None:
        self._model = model
        self._requested_device = device
        self._requested_precision = precision
        self._is_cpu = self._resolves_to_cpu(device)
        self._backend = self._select_backend()

    @cached_property
    def eager_backend(self) -> "EagerBackend":
        """The PyTorch backend. It is created on first use, because importing torch takes seconds."""
        from torch_impl.decoding.eager import EagerBackend

        return EagerBackend(self._model, self._requested_device, self._requested_precision)

    def search(self, sources: list[list[int]], search: SearchConfig) -> list[list[Hypothesis]]:
        """Return the n-best list of each source, in the order of `sources`."""
        if not sources:
            return []
        lengths = [len(source) for source in sources]
        search_function = self._backend.get_search_function()

        def search_batch(batch: list[int]) -> list[list[Hypothesis]]:
            return search_function([sources[index] for index in batch], search)

        if self._is_cpu:
            batches = make_cpu_batches(lengths, search.beam)
            with self._backend.allocate_workers(len(batches)) as workers:
                batch_results = map_batches(search_batch, batches, workers)
        else:
            batches = make_gpu_batches(lengths, search.beam, self.eager_backend.get_max_gpu_batch_tokens())
            batch_results = [search_batch(batch) for batch in batches]
        results = dict(zip(chain(*batches), chain(*batch_results), strict=True))
        return [results[index] for index in range(len(sources))]

    def _resolves_to_cpu(self, device: str | None) -> bool:
        """Return whether `device` selects the CPU, importing torch only if that is needed to decide."""
        if device == "cpu" or (not device and not may_have_gpu()):
            return True
        return self.eager_backend.device.type == "cpu"

    def _select_backend(self) -> "EagerBackend | OnnxBackend":
        if not (self._is_cpu and self._requested_precision in ("auto", "int8") and has_onnx_runtime()):
            return self.eager_backend
        from torch_impl.decoding.exported.backend import OnnxBackend

        try:
            return OnnxBackend(self._model, load_export(self._model.config))
        except ExportError as error:  # for example, the model uses an operator that has no ONNX lowering
            print(f"{error}; using the PyTorch decoder. Pass --precision float32 to skip the export", file=sys.stderr)
            return self.eager_backend
