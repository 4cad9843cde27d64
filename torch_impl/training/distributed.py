"""Data-parallel training under torchrun. With a single process, every collective operation is a no-op.

Control messages use gloo, so they never wait for a GPU. Every collective operation starts with the same fixed-size
all-reduce, which carries an error flag. A rank that fails sends that flag in its next all-reduce, so the other ranks
learn of the error in whichever operation they are waiting, and none of them deadlocks.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor

from reference.errors import InputError, ParityError, require

COLLECTIVE_TIMEOUT = timedelta(hours=6)  # the other ranks wait while rank 0 prepares the corpus
MAX_REDUCED_VALUES = 2  # the number of values after the error flag
SHARED_ERRORS = (InputError, OSError, ParityError)  # the errors that a command reports without a traceback


class _PeerError(BaseException):
    """Another rank has failed. Like `KeyboardInterrupt`, it is not caught by `except Exception`."""


class ProcessGroup:
    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size
        self._tensor_group: Any = None  # NCCL on GPUs; None selects the default group, which uses gloo
        self._is_error_flag_set = False

    def all_reduce_max(self, *values: float) -> list[float]:
        """Return the maximum over all ranks of each of `values`, of which there are at most `MAX_REDUCED_VALUES`."""
        if self.size == 1:
            return list(values)
        maximums = self._all_reduce_with_flag(values, has_error=False)
        if self._is_error_flag_set:
            raise _PeerError
        return maximums

    def barrier(self) -> None:
        """Wait for every rank."""
        self.all_reduce_max()

    def all_gather[Value](self, value: Value) -> list[Value]:
        """Return every rank's `value`, in rank order."""
        if self.size == 1:
            return [value]
        self.barrier()
        return self._all_gather_objects(value)

    def all_reduce_sum(self, *tensors: Tensor) -> None:
        """Replace each of `tensors` with its sum over all ranks."""
        if self.size > 1:
            self.barrier()
            for tensor in tensors:
                distributed.all_reduce(tensor, group=self._tensor_group)

    def broadcast(self, tensor: Tensor) -> None:
        """Replace `tensor` with its value on rank 0."""
        if self.size > 1:
            self.barrier()
            distributed.broadcast(tensor, src=0, group=self._tensor_group)

    @contextmanager
    def use_device(self, device: torch.device) -> Iterator[None]:
        """Check that all ranks have the same device type. On a GPU, make this rank's the current one until exit."""
        is_gpu = device.type == "cuda"
        with torch.cuda.device(self._get_gpu_index(device)) if is_gpu else nullcontext():
            device_types = self.all_gather(device.type)
            require(
                len(set(device_types)) == 1,
                f"the ranks selected different devices ({', '.join(device_types)}): pass one --device to all of them",
            )
            if is_gpu and self.size > 1:
                self._tensor_group = distributed.new_group(backend="nccl", timeout=COLLECTIVE_TIMEOUT)
            yield

    @contextmanager
    def share_errors(self) -> Iterator[None]:
        """If any rank raises one of `SHARED_ERRORS` in the block, raise the lowest such rank's error on every rank."""
        if self.size == 1:
            yield
            return
        local_error = None
        try:
            yield
            self.barrier()
        except _PeerError:
            pass
        except SHARED_ERRORS as error:
            local_error = error
        else:
            return
        if not self._is_error_flag_set:
            self._all_reduce_with_flag((), has_error=True)
        self._is_error_flag_set = False

        errors = self._all_gather_objects(self._copy_error(local_error) if local_error else None)
        failed_rank = next(rank for rank, error in enumerate(errors) if error)
        raise local_error if local_error and failed_rank == self.rank else errors[failed_rank]

    def _copy_error(self, error: Exception) -> Exception:
        """Return a picklable copy of `error` for the other ranks. Its message names this rank, unless that is 0."""
        message = f"rank {self.rank}: {error}" if self.rank else str(error)
        return ParityError(message) if isinstance(error, ParityError) else InputError(message)

    def _get_gpu_index(self, device: torch.device) -> int:
        if self.size == 1:
            return device.index or 0
        require(device.index is None, f"--device {device} is invalid under torchrun: use --device cuda")
        gpu_index = int(os.environ["LOCAL_RANK"])
        gpu_count = torch.cuda.device_count()
        require(gpu_index < gpu_count, f"--nproc-per-node must be at most this machine's GPU count, {gpu_count}")
        return gpu_index

    def _all_reduce_with_flag(self, values: Sequence[float], *, has_error: bool) -> list[float]:
        """Return the maximums of `values`, and record whether any rank `has_error`."""
        message = torch.zeros(1 + MAX_REDUCED_VALUES, dtype=torch.float64)
        message[: 1 + len(values)] = torch.tensor([has_error, *values], dtype=torch.float64)
        distributed.all_reduce(message, distributed.ReduceOp.MAX)
        error_flag, *maximums = message.tolist()
        self._is_error_flag_set = bool(error_flag)
        return maximums[: len(values)]

    def _all_gather_objects(self, value: object) -> list[Any]:
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value)
        return values


@contextmanager
def join_process_group() -> Iterator[ProcessGroup]:
    """Join the process group that torchrun's environment variables describe, or yield a group of one process."""
    size = int(os.environ.get("WORLD_SIZE", 1))
    if size == 1:
        yield ProcessGroup()
        return
    distributed.init_process_group("gloo", timeout=COLLECTIVE_TIMEOUT)
    try:
        yield ProcessGroup(distributed.get_rank(), size)
    finally:
        distributed.destroy_process_group()
