"""Beam search with the ONNX Runtime decoder, over int8 weights and the model's shortlist."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from reference.runtime.model_folder import Model
from torch_impl.decoding.batching import WorkerConfig, count_workers
from torch_impl.decoding.exported.sessions import build_onnx_decoder
from torch_impl.decoding.exported.store import ExportedGraphs
from torch_impl.decoding.search import SearchFunction
from torch_impl.decoding.shortlist import Shortlist
from torch_impl.devices.int8 import quantize_weights


class OnnxBackend:
    """A model and the exported graphs of its architecture."""

    def __init__(self, model: Model, graphs: ExportedGraphs) -> None:
        self._model = model
        self._graphs = graphs
        self._search_functions: dict[int, SearchFunction] = {}  # by process id

    def get_search_function(self) -> SearchFunction:
        """Return the search function of this process, creating its inference sessions on first use.

        A forked child needs new sessions, because a thread of its parent may have held locks in the inherited ones.
        """
        process_id = os.getpid()
        if process_id not in self._search_functions:
            shortlist = Shortlist(self._model)
            decoder = build_onnx_decoder(self._graphs, quantize_weights(self._model.config, shortlist.weights))
            self._search_functions[process_id] = partial(shortlist.beam_search, decoder)
        return self._search_functions[process_id]

    @staticmethod
    @contextmanager
    def allocate_workers(batch_count: int) -> Iterator[WorkerConfig]:
        """Use one worker for each core, since the inference sessions are single-threaded."""
        yield WorkerConfig(min(batch_count, count_workers()))
