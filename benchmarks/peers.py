"""The translation baselines: CTranslate2, and Marian in Hugging Face `transformers`."""

import tempfile
from collections.abc import Callable
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import torch

from reference.batch import pad_sequences
from reference.config import BEGIN, END, PAD, Hypothesis, ModelConfig, SearchConfig
from reference.runtime.model_folder import Model
from reference.text.pipeline import Pipeline
from torch_impl.decoding.batching import batch_by_length
from torch_impl.decoding.translator import Translator
from torch_impl.devices.selection import PRECISIONS, select_precision

CTRANSLATE2_BATCH_SIZE = 64
MARIAN_BATCH_TOKENS = (32_768, 131_072)  # both are timed, and the faster one is the baseline

Search = Callable[[list[list[int]]], list[list[int]]]  # from each source's ids to its best translation's ids

# A typical user's script for an exported model. Its arguments are the model directory, thread count and beam size.
CTRANSLATE2_SCRIPT = """
import sys, ctranslate2, sentencepiece
tokenizer = sentencepiece.SentencePieceProcessor(sys.argv[1] + "/tokenizer.model")
translator = ctranslate2.Translator(sys.argv[1], compute_type="int8", inter_threads=int(sys.argv[2]), intra_threads=1)
tokens = tokenizer.encode([line.rstrip("\\n") for line in sys.stdin], out_type=str)
for result in translator.translate_batch(tokens, max_batch_size=32, beam_size=int(sys.argv[3])):
    print(tokenizer.decode(result.hypotheses[0]).replace("\\n", " "))
"""


def translate_with_search(search: Search, model: Model, lines: list[str]) -> list[str]:
    """Run `search` inside twinformer's text pipeline, so that a baseline decodes the same token ids."""

    def search_hypotheses(sources: list[list[int]], _: SearchConfig) -> list[list[Hypothesis]]:
        return [[Hypothesis(0.0, ids)] for ids in search(sources)]

    pipeline = Pipeline(model.tokenizer, model.langs, search_hypotheses)
    return [n_best[0].text for n_best in pipeline.search(lines, SearchConfig(keep_literals=False))]


def build_ctranslate2_search(model: Model, beam: int) -> Search:
    """Load `model` in int8, with one batch per core, which is faster than intra-op parallelism."""
    import ctranslate2

    from torch_impl.export.ctranslate import to_token_strings
    from torch_impl.parity.ctranslate import export_ctranslate2

    token_ids = {model.tokenizer.piece(index): index for index in range(model.config.vocab_size)}
    thread_count = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as temporary_directory:
        export_directory = Path(temporary_directory, "model")
        export_ctranslate2(model, export_directory)
        translator = ctranslate2.Translator(
            str(export_directory), compute_type="int8", inter_threads=thread_count, intra_threads=1
        )
    torch.set_num_threads(thread_count)  # CTranslate2 changed OpenMP's thread count, which torch shares

    def search(sources: list[list[int]]) -> list[list[int]]:
        order = sorted(range(len(sources)), key=lambda index: len(sources[index]))
        futures: dict[int, Any] = {}
        for indices in batched(order, CTRANSLATE2_BATCH_SIZE):
            tokens = [to_token_strings(model, sources[index]) for index in indices]
            max_length = SearchConfig().get_length_limit(len(sources[indices[-1]]))
            batch_futures = translator.translate_batch(
                tokens, beam_size=beam, max_decoding_length=max_length, asynchronous=True
            )
            futures.update(zip(indices, batch_futures, strict=True))
        translations = [futures[index].result().hypotheses[0] for index in range(len(sources))]
        return [[token_ids[token] for token in tokens] for tokens in translations]

    return search


def build_marian_searches(model: Model, translator: Translator, lines: list[str], *, beam: int) -> dict[str, Search]:
    """Build `generate` on a Marian model of the same size, once for each of `MARIAN_BATCH_TOKENS`.

    Its weights are random, so each batch is forced to the mean length of twinformer's translations of that batch.
    This favors the baseline: a trained model would decode until the longest translation ends.
    """
    device = translator.device
    marian = _build_marian(model.config).to(device, PRECISIONS[select_precision("auto", device)]).eval()
    target_lengths = _measure_target_lengths(model, translator, lines, beam=beam)

    def search(batch_tokens: int, sources: list[list[int]]) -> list[list[int]]:
        translations: dict[int, list[int]] = {}
        for indices in batch_by_length(list(map(len, sources)), batch_tokens):
            batch_sources = [sources[index] for index in indices]
            source_BS = torch.from_numpy(pad_sequences(batch_sources)).to(device)
            length = sum(target_lengths[tuple(source)] for source in batch_sources) // len(indices)
            outputs_BT = marian.generate(
                source_BS, attention_mask=source_BS != PAD, num_beams=beam, min_new_tokens=length, max_new_tokens=length
            )
            translations.update(zip(indices, outputs_BT.tolist(), strict=True))
        return [translations[index] for index in range(len(sources))]

    return {f"Marian, batches of {size:,} tokens": partial(search, size) for size in MARIAN_BATCH_TOKENS}


def _build_marian(config: ModelConfig) -> Any:
    from transformers import MarianConfig, MarianMTModel

    marian_config = MarianConfig(
        vocab_size=config.vocab_size,
        d_model=config.width,
        activation_function="relu",
        encoder_layers=config.encoder_layers,
        decoder_layers=config.decoder_layers,
        encoder_attention_heads=config.heads,
        decoder_attention_heads=config.heads,
        encoder_ffn_dim=config.ffn_width,
        decoder_ffn_dim=config.ffn_width,
        pad_token_id=PAD,
        eos_token_id=END,
        forced_eos_token_id=END,
        decoder_start_token_id=BEGIN,
    )
    return MarianMTModel(marian_config)


def _measure_target_lengths(
    model: Model, translator: Translator, lines: list[str], *, beam: int
) -> dict[tuple[int, ...], int]:
    """Return the token count of twinformer's translation of each sentence in `lines`, keyed by its source ids."""
    target_lengths: dict[tuple[int, ...], int] = {}

    def record_lengths(sources: list[list[int]]) -> list[list[int]]:
        results = translator.search(map(model.tokenizer.decode, sources), SearchConfig(beam=beam, keep_literals=False))
        targets = model.tokenizer.encode_target([n_best[0].text for n_best in results])
        for source, target in zip(sources, targets, strict=True):
            target_lengths[tuple(source)] = len(target)
        return targets

    translate_with_search(record_lengths, model, lines)
    return target_lengths
