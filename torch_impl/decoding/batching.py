"""Grouping sentences of similar length into padded batches, and running the batches on a thread pool."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from torch_impl.devices.host import count_cores

# The bounds on the padded source tokens of a CPU batch. The maximum is for a beam size of 4.
MAX_CPU_BATCH_TOKENS = 4800
MIN_CPU_BATCH_TOKENS = 300
# The fixed cost of a sentence, in source tokens. On a CPU, its logits occupy about this much of the processor's cache.
CPU_OVERHEAD_TOKENS = 32
GPU_OVERHEAD_TOKENS = 16
MAX_WORKERS = 16  # more threads would contend for the GIL


class WorkerConfig(NamedTuple):
    worker_count: int
    initializer: Callable[[], object] | None = None  # called at the start of each worker thread


def count_workers() -> int:
    """Return the number of CPU batches that can usefully run at the same time."""
    return min(count_cores(), MAX_WORKERS)


def batch_by_length(lengths: Sequence[int], max_tokens: int) -> Iterator[list[int]]:
    """Yield batches of indices, longest first. A batch has at most `max_tokens` padded tokens, or one sentence."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    start = 0
    while start < len(order):
        batch_size = max(1, max_tokens // lengths[order[start]])
        yield order[start : start + batch_size]
        start += batch_size


def make_cpu_batches(lengths: Sequence[int], beam: int) -> list[list[int]]:
    """Make batches as large as the processor's cache allows, unless that would leave a core idle."""
    costs = [length + CPU_OVERHEAD_TOKENS for length in lengths]
    tokens_per_core = max(MIN_CPU_BATCH_TOKENS, sum(costs) // count_workers())
    max_tokens = min(_scale_to_beam(MAX_CPU_BATCH_TOKENS, beam), tokens_per_core)
    return list(batch_by_length(costs, max_tokens))


def make_gpu_batches(lengths: Sequence[int], beam: int, max_tokens: int) -> list[list[int]]:
    """Make batches that fit in GPU memory, where `max_tokens` is the limit for a beam size of 4."""
    costs = [length + GPU_OVERHEAD_TOKENS for length in lengths]
    return list(batch_by_length(costs, _scale_to_beam(max_tokens, beam)))


def _scale_to_beam(max_tokens: int, beam: int) -> int:
    """Convert a token limit for a beam size of 4 to the limit for `beam`."""
    return max_tokens * 4 // max(2, beam)


def map_batches[Result](
    function: Callable[[list[int]], Result], batches: list[list[int]], workers: WorkerConfig
) -> list[Result]:
    """Apply `function` to `batches` in parallel, and return the results in order.

    A search step is too small to split between cores, so each worker takes whole batches. Even a single batch runs on a
    new thread: in a forked child process, OpenMP would wait forever for the calling thread's former thread team.
    """
    with ThreadPoolExecutor(workers.worker_count, initializer=workers.initializer) as pool:
        return list(pool.map(function, batches))
