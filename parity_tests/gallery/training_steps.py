"""Correct training steps in several styles, for `check_training`. `SETUPS` pairs each with its model."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 16
VOCABULARY_SIZE = 40
PAD = 0


class LanguageModel(nn.Module):
    """A decoder with dropout and a tied output. Given `labels`, it shifts them and returns the loss."""

    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY_SIZE, WIDTH)
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.positions = nn.Parameter(torch.zeros(8, WIDTH))
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 24, batch_first=True)

    def forward(self, ids, labels=None):
        causal_mask = nn.Transformer.generate_square_subsequent_mask(ids.size(1))
        states = self.layer(self.tokens(ids) + self.positions[: ids.size(1)], causal_mask)
        logits = F.linear(states, self.tokens.weight)
        if labels is None:
            return logits
        return F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], ignore_index=PAD)


class Translator(nn.Module):
    """An encoder-decoder that takes ids as (length, batch)."""

    def __init__(self):
        super().__init__()
        self.source_tokens = nn.Embedding(VOCABULARY_SIZE - 10, WIDTH)
        self.target_tokens = nn.Embedding(VOCABULARY_SIZE, WIDTH)
        self.encoder = nn.TransformerEncoderLayer(WIDTH, 2, 24)
        self.decoder = nn.TransformerDecoderLayer(WIDTH, 2, 24)
        self.head = nn.Linear(WIDTH, VOCABULARY_SIZE)

    def forward(self, source, target):
        memory = self.encoder(self.source_tokens(source))
        causal_mask = nn.Transformer.generate_square_subsequent_mask(len(target))
        return self.head(self.decoder(self.target_tokens(target), memory, causal_mask))


def make_warm_up_step(model):
    """Label smoothing, gradient clipping, and a warm-up from a learning rate of 0."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step_count: min(1.0, step_count / 4000))

    def step(ids):
        logits = model(ids[:, :-1])
        loss = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), ignore_index=PAD, label_smoothing=0.1)
        optimizer.zero_grad(set_to_none=False)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()

    return step


def make_mixed_precision_step(model):
    """float16 with a loss scale that overflows at first, micro-batches, and the loss inside the model."""
    optimizer = torch.optim.Adam(model.parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19)

    def step(ids):
        for micro_batch in ids.chunk(2):
            with torch.autocast("cpu", torch.float16):
                loss = model(micro_batch, labels=micro_batch) / 2
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step


def make_accumulating_step(model):
    """Two optimizers, frozen position embeddings, and one update for every four calls."""
    model.positions.requires_grad_(False)
    optimizers = [torch.optim.SGD(model.layer.parameters(), lr=0.1), torch.optim.Adam(model.tokens.parameters())]
    call_count = 0

    def step(ids):
        nonlocal call_count
        call_count += 1
        model(ids, labels=ids).backward()
        if call_count % 4 == 0:
            for optimizer in optimizers:
                optimizer.step()
            model.zero_grad()

    return step


def make_manual_step(model):
    """The loss and the update, without `torch.nn.functional` or `torch.optim`."""

    def step(ids):
        labels = ids[:, 1:]
        logits = model(ids)[:, :-1]
        log_probs = logits - logits.exp().sum(dim=-1, keepdim=True).log()
        token_losses = -log_probs.gather(-1, labels[..., None])[..., 0]
        token_losses[labels != PAD].mean().backward()
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad.data
            parameter.grad = None

    return step


def make_translation_step(model):
    """A source and a target, transposed for a sequence-first model."""
    translation_optimizer = torch.optim.Adam(model.parameters())

    def step(source, target):
        translation_optimizer.zero_grad()
        log_probs = model(source.T, target.T[:-1]).log_softmax(dim=-1)
        F.nll_loss(log_probs.flatten(0, 1), target.T[1:].flatten(), ignore_index=PAD).backward()
        translation_optimizer.step()

    return step


SETUPS = {
    "warm-up": (LanguageModel, make_warm_up_step),
    "mixed precision": (LanguageModel, make_mixed_precision_step),
    "accumulation": (LanguageModel, make_accumulating_step),
    "manual": (LanguageModel, make_manual_step),
    "translation": (Translator, make_translation_step),
}
