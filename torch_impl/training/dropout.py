"""Sampling all the dropout masks of a micro-batch from few random bits.

Dropout sites with the same shape and rate share one buffer of rows, and site i reads it from row offset i. A sentence
pair therefore gets a different row at every site, so its masks are independent. A row is shared only between different
pairs at different sites.
"""

import numpy as np
import torch
from torch import Tensor

from reference.batch import BatchShape
from reference.config import ModelConfig
from reference.weights import DropoutSite, get_dropout_sites
from torch_impl.training.packing import round_up

ELEMENTS_PER_WORD = 4  # a 64-bit random word gives 16 bits to each of four mask elements


class DropoutMasks:
    """Keep masks for batches of one shape. Their addresses are fixed, so a CUDA graph reads the latest sample."""

    def __init__(self, config: ModelConfig, shape: BatchShape, device: torch.device) -> None:
        names_by_site: dict[DropoutSite, list[str]] = {}
        for name, site in get_dropout_sites(config).items():
            if site.rate:
                names_by_site.setdefault(site, []).append(name)

        self.by_name: dict[str, Tensor] = {}
        self._buffers: list[tuple[float, Tensor]] = []  # with their dropout rates
        for site, names in names_by_site.items():
            row_count = shape.rows + len(names) - 1
            buffer_shape = torch.Size(site.get_mask_shape(config, row_count, shape.source_length, shape.target_length))
            buffer = torch.empty(round_up(buffer_shape.numel(), ELEMENTS_PER_WORD), dtype=torch.bool, device=device)
            self._buffers.append((site.rate, buffer))
            # Compiled code reads uint8 faster than bool.
            rows = buffer[: buffer_shape.numel()].view(buffer_shape).view(torch.uint8)
            for offset, name in enumerate(names):
                self.by_name[name] = rows[offset : offset + shape.rows]

    def sample(self, seed: list[int]) -> None:
        """Overwrite every mask. The result depends only on `seed`, so checkpoints need no RNG state."""
        bit_generator = np.random.SFC64(seed)
        for dropout_rate, buffer in self._buffers:
            threshold = min(round(dropout_rate * 2**16), 2**16 - 1) - 2**15  # for uniform int16 values
            word_count = len(buffer) // ELEMENTS_PER_WORD
            if buffer.is_cuda:
                generator = torch.Generator(buffer.device).manual_seed(int(bit_generator.random_raw()))
                words = buffer.new_empty(word_count, dtype=torch.int64).random_(-(2**63), None, generator=generator)
                torch.ge(words.view(torch.int16), threshold, out=buffer)
            else:  # on a CPU, NumPy's generator is several times as fast as PyTorch's
                np.greater_equal(bit_generator.random_raw(word_count).view(np.int16), threshold, out=buffer.numpy())
