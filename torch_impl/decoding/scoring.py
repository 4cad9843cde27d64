"""Forced decoding: the log-probability of known translations."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.attention import sdpa_kernel

from reference.batch import make_batch
from reference.config import ModelConfig
from reference.errors import require
from reference.weights import Params
from torch_impl.decoding.batching import batch_by_length
from torch_impl.model.attention import SDPA_BACKENDS
from torch_impl.model.model import compute_token_losses

MAX_TOKENS = 8192  # in a source or a target
CPU_BATCH_TOKENS = 1024
GPU_BATCH_TOKENS = 8192


@torch.inference_mode()
@sdpa_kernel(SDPA_BACKENDS)
def compute_log_probs(
    params: Params, config: ModelConfig, sources: Sequence[Sequence[int]], targets: Sequence[Sequence[int]]
) -> np.ndarray:
    """Return log P(target | source) for each pair. Every source and target must end with END."""
    device = params["output"]["weight"].device
    lengths = [max(len(source), len(target)) for source, target in zip(sources, targets, strict=True)]
    for number, length in enumerate(lengths, 1):
        require(length <= MAX_TOKENS, f"pair {number} has {length:,} tokens and the limit is {MAX_TOKENS:,}: split it")
    batch_tokens = GPU_BATCH_TOKENS if device.type == "cuda" else CPU_BATCH_TOKENS
    log_probs_N = np.zeros(len(sources))
    for indices in batch_by_length(lengths, batch_tokens):
        batch = make_batch([sources[index] for index in indices], [targets[index] for index in indices])
        losses_BT = compute_token_losses(
            params,
            config,
            source_BS=torch.from_numpy(batch.source_BS).to(device),
            target_BT=torch.from_numpy(batch.target_BT).to(device),
            labels_BT=torch.from_numpy(batch.labels_BT).to(device),
            smoothing=0.0,
        )
        log_probs_N[indices] = -losses_BT.sum(dim=1).cpu().numpy()
    return log_probs_N
