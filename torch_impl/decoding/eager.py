"""The PyTorch decoder, which runs eagerly on a CPU and replays a CUDA graph on a GPU."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch.nn.attention import sdpa_kernel

from reference.config import ModelConfig
from reference.runtime.model_folder import Model
from reference.weights import Params
from torch_impl.decoding.batching import WorkerConfig
from torch_impl.decoding.beams import decode_step
from torch_impl.decoding.interface import Decoder
from torch_impl.decoding.search import SearchFunction, beam_search
from torch_impl.decoding.step import encode_source
from torch_impl.devices.graphs import create_graph_pool
from torch_impl.devices.selection import select_decoding_precision, select_device, to_params
from torch_impl.model.attention import SDPA_BACKENDS

MAX_EAGER_WORKERS = 8  # eager PyTorch holds the GIL between operators, so more threads would contend for it
MAX_GPU_BATCH_TOKENS = 500_000
# One lock for each process id, because a forked child would inherit a lock that a thread of its parent holds.
_THREAD_COUNT_LOCKS: dict[int, threading.Lock] = {}


class EagerBackend:
    """A model's parameters on `device`, in `precision`, and the PyTorch decoder that uses them."""

    def __init__(self, model: Model, device: str | None, precision: str) -> None:
        self.model = model
        self.device = select_device(device)
        selected_precision = select_decoding_precision(precision, self.device)
        self.params = to_params(model.config, model.weights, self.device, selected_precision)
        self._decoder = build_eager_decoder(self.params, model.config)

    def get_search_function(self) -> SearchFunction:
        banned_V = self.model.tokenizer.banned()
        return lambda sources, search: beam_search(self._decoder, sources, banned_V, search)

    def get_max_gpu_batch_tokens(self) -> int:
        """Return the number of source tokens that fill a third of the GPU's memory at a beam size of 4."""
        config = self.model.config
        bytes_per_token = 4 * config.vocab_size + 64 * config.decoder_layers * config.width
        memory_bytes = torch.cuda.get_device_properties(self.device).total_memory
        return min(MAX_GPU_BATCH_TOKENS, memory_bytes // 3 // bytes_per_token)

    @staticmethod
    @contextmanager
    def allocate_workers(batch_count: int) -> Iterator[WorkerConfig]:
        """Divide torch's intra-op threads between the workers, and restore the thread count on exit."""
        if batch_count == 1:
            yield WorkerConfig(1)
            return
        # The thread count is process-wide, so no other search may read it while the workers have reduced it.
        with _THREAD_COUNT_LOCKS.setdefault(os.getpid(), threading.Lock()):
            thread_count = torch.get_num_threads()
            worker_count = min(thread_count, batch_count, MAX_EAGER_WORKERS)
            try:
                yield WorkerConfig(worker_count, partial(torch.set_num_threads, thread_count // worker_count))
            finally:
                torch.set_num_threads(thread_count)


def build_eager_decoder(params: Params, config: ModelConfig) -> Decoder:
    device = params["output"]["weight"].device
    return Decoder(
        encode_source=partial(encode_source, params, config),
        decode_step=partial(decode_step, params, config),
        xp=torch,
        to_device=lambda array: torch.from_numpy(array).to(device),
        to_host=lambda tensor: tensor.cpu().numpy(),
        mode=partial(_inference_mode, device),
        graphs=create_graph_pool(device),
    )


@contextmanager
def _inference_mode(device: torch.device) -> Iterator[None]:
    attention_backends = sdpa_kernel(SDPA_BACKENDS) if device.type == "cuda" else nullcontext()
    with torch.inference_mode(), attention_backends:
        yield
