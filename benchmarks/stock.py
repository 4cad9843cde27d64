"""The training baseline: `torch.nn`'s Transformer layers, tuned as far as their options allow."""

import math
from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reference.batch import make_batch
from reference.config import PAD, ModelConfig
from reference.embedding import sinusoids
from reference.recipe import Recipe
from torch_impl.corpus.tokens import TokenPairs
from torch_impl.devices.selection import PRECISIONS

MAX_POSITIONS = 4096


class StockModel(nn.Module):
    """The benchmarked model: pre-norm, tied embeddings, no biases, and dropout on embeddings and sublayer outputs."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.embedding = nn.Embedding(config.vocab_size, config.width)
        nn.init.normal_(self.embedding.weight, std=config.width**-0.5)
        self.positions = nn.Buffer(torch.tensor(sinusoids(MAX_POSITIONS, config.width), dtype=torch.float32))
        self.dropout = nn.Dropout(config.dropout)
        self.encoder = _build_stack(nn.TransformerEncoderLayer, config.encoder_layers, config)
        self.decoder = _build_stack(nn.TransformerDecoderLayer, config.decoder_layers, config)
        self.encoder_norm = nn.LayerNorm(config.width, bias=False)
        self.decoder_norm = nn.LayerNorm(config.width, bias=False)

    def embed(self, ids_BT: Tensor) -> Tensor:
        scaled_BTD = self.embedding(ids_BT) * math.sqrt(self.embedding.embedding_dim)
        return self.dropout(scaled_BTD + self.positions[: ids_BT.shape[1]])

    def forward(self, source_BS: Tensor, target_BT: Tensor, labels_BT: Tensor, smoothing: float) -> Tensor:
        is_padding_BS = source_BS == PAD
        memory_BSD = self.embed(source_BS)
        states_BTD = self.embed(target_BT)
        for layer in self.encoder:
            memory_BSD = layer(memory_BSD, src_key_padding_mask=is_padding_BS)
        memory_BSD = self.encoder_norm(memory_BSD)
        causal_mask_TT = nn.Transformer.generate_square_subsequent_mask(target_BT.shape[1], device=target_BT.device)
        for layer in self.decoder:
            states_BTD = layer(
                states_BTD, memory_BSD, causal_mask_TT, memory_key_padding_mask=is_padding_BS, tgt_is_causal=True
            )
        logits_NV = F.linear(self.decoder_norm(states_BTD), self.embedding.weight).flatten(0, 1)
        return F.cross_entropy(logits_NV, labels_BT.flatten(), ignore_index=PAD, label_smoothing=smoothing)


def _build_stack(layer_class: type[nn.Module], layer_count: int, config: ModelConfig) -> nn.ModuleList:
    """Build `layer_count` layers without dropout on the attention weights or inside the feed-forward network."""
    layers = nn.ModuleList()
    for _ in range(layer_count):
        layer = layer_class(
            d_model=config.width,
            nhead=config.heads,
            dim_feedforward=config.ffn_width,
            dropout=config.dropout,
            batch_first=True,
            norm_first=True,
            bias=False,
        )
        layer.dropout = nn.Identity()
        for module in layer.modules():
            if isinstance(module, nn.MultiheadAttention):
                module.dropout = 0.0
        layers.append(layer)
    return layers


def make_sorted_batches(
    data: TokenPairs, *, batch_tokens: float, batch_count: int, device: torch.device
) -> list[list[Tensor]]:
    """Sort `data` by length, split it into batches, and return `batch_count` of them, evenly spaced, on `device`.

    Each batch has about `batch_tokens` non-padding target tokens.
    """
    lengths_N2 = data.lengths_N2
    order_N = np.lexsort((lengths_N2[:, 1], lengths_N2[:, 0], lengths_N2.max(axis=1)))
    batch_indices_N = (lengths_N2[order_N, 1].cumsum() // batch_tokens).astype(int)
    sequences = np.split(data.ids, lengths_N2.cumsum()[:-1])  # source 0, target 0, source 1, ...
    quantiles = (np.arange(batch_count) + 0.5) / batch_count
    batches = []
    for batch_index in (quantiles * max(1, batch_indices_N[-1])).astype(int):
        pair_indices = order_N[batch_indices_N == batch_index]
        sources = [sequences[2 * index].tolist() for index in pair_indices]
        targets = [sequences[2 * index + 1].tolist() for index in pair_indices]
        batches.append([torch.from_numpy(ids).to(device) for ids in make_batch(sources, targets)])
    return batches


class StockTrainer:
    def __init__(self, config: ModelConfig, recipe: Recipe, device: torch.device, *, is_compiled: bool) -> None:
        self.model = StockModel(config).to(device)
        self.recipe = recipe
        self.device = device
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(),
            lr=recipe.learning_rate,
            betas=(recipe.beta1, recipe.beta2),
            eps=recipe.epsilon,
            fused=True,
        )
        if is_compiled:
            self.model.compile(dynamic=True)

    def train_on_batches(self, batches: Iterable[list[Tensor]]) -> None:
        """Run one update for each batch. In float16 there is no loss scaling, which favors the baseline."""
        dtype = PRECISIONS[self.recipe.precision]
        for batch in batches:
            with torch.autocast(self.device.type, dtype, enabled=dtype in (torch.bfloat16, torch.float16)):
                loss = self.model(*batch, self.recipe.smoothing)
            loss.backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), self.recipe.clip_norm, foreach=True)
            self.optimizer.step()
            self.optimizer.zero_grad()
