"""Preparing the run directory for a new run, or validating that a request can resume the run in it."""

import dataclasses
import sys
from functools import partial
from typing import Any

import torch

from reference.errors import require
from reference.runtime.atomic import write_json
from reference.runtime.model_folder import Model, save_model
from torch_impl.corpus.clean import format_cleaning_summary
from torch_impl.corpus.options import ReadOptions
from torch_impl.corpus.prepare import Fingerprint, Pair, PreparedCorpus, compute_fingerprint, prepare_corpus
from torch_impl.corpus.read import read_entries, read_pairs
from torch_impl.corpus.tokens import TokenPairs
from torch_impl.decoding.scoring import MAX_TOKENS
from torch_impl.decoding.shortlist import build_shortlist_mask
from torch_impl.runs.request import Request
from torch_impl.runs.run_directory import RunDirectory
from torch_impl.runs.settings import get_requested_settings, resolve_config, resolve_vocab_size
from torch_impl.training.initialization import extend_embeddings, initialize_weights


def prepare_new_run(request: Request, directory: RunDirectory, device: torch.device, process_count: int) -> float:
    """Write the token ids, the dev set, the initial model and run.json. Return the measured tokens per minute, or 0."""
    pretrained_model = request.pretrained_model
    directory.resume_path.mkdir()
    requested_dev_pairs = request.read_dev_pairs(request.read_options)
    corpus, corpus_fingerprint = _tokenize_corpus(request, requested_dev_pairs, directory)
    _validate_dev_lengths(request, corpus)
    write_json(directory.dev_path, corpus.dev_pairs)

    with TokenPairs.open_memmap(directory.resume_path) as data:
        resolved = resolve_config(request, corpus, data, device=device, process_count=process_count)
        shortlist_mask_V = build_shortlist_mask(data, corpus.tokenizer, pretrained_model)

    config, recipe = resolved.settings
    if pretrained_model:
        weights = extend_embeddings(pretrained_model, corpus.tokenizer)
    else:
        weights = initialize_weights(config, recipe)
    initial_model = Model(config, weights, corpus.tokenizer, request.read_options.langs, shortlist_mask_V)
    save_model(initial_model, directory.resume_path)

    directory.write_record(
        {
            "state": "prepared",
            "request": request.compute_identity(corpus_fingerprint, requested_dev_pairs),
            "preset": request.preset if pretrained_model else resolved.preset_name,
            "model": dataclasses.asdict(config),
            "recipe": dataclasses.asdict(recipe),
            "data": {
                "pairs": corpus.train_pair_count,
                "dev_pairs": len(corpus.dev_pairs),
                "dropped": corpus.drop_counts,
            },
        }
    )
    return resolved.tokens_per_minute


def validate_resume(request: Request, directory: RunDirectory) -> None:
    """Raise `InputError` unless `directory` holds an unfinished run with the same data and settings as `request`."""
    record = directory.read_record()
    remedy = f"To train it further, use --init-from {directory.path} with a new --out"
    require(record["state"] != "finished", f"{directory.path} holds a finished run. {remedy}")
    require(
        directory.checkpoint_path.exists(),
        f"{directory.checkpoint_path} is missing, so the run cannot resume. {remedy}",
    )

    # The corpus was accepted when the run started, so its quality checks are not repeated.
    options = dataclasses.replace(request.read_options, trust_corpus=True)
    changed_keys = _find_changed_keys(request, options, record["request"])
    if "corpus" in changed_keys or "dev set" in changed_keys:
        legacy_options = dataclasses.replace(options, legacy_text=True)
        changed_keys = min(changed_keys, _find_changed_keys(request, legacy_options, record["request"]), key=len)
    require(
        not changed_keys,
        f"{directory.path} holds a run that differs in: {', '.join(changed_keys)}. "
        f"To resume it, repeat its original command. {remedy}",
    )


def _find_changed_keys(request: Request, options: ReadOptions, expected: dict[str, Any]) -> list[str]:
    """Return the keys in which the identity of `request`, with its corpora read by `options`, is not `expected`."""
    corpus_fingerprint = compute_fingerprint(read_pairs(request.corpora, options, request.limit))
    actual = request.compute_identity(corpus_fingerprint, request.read_dev_pairs(options))
    return sorted(key for key in expected.keys() | actual.keys() if expected.get(key) != actual.get(key))


def _tokenize_corpus(request: Request, dev_pairs: list[Pair], directory: RunDirectory) -> tuple[PreparedCorpus, str]:
    """Clean the corpus, write its token ids and print a summary. Return the result and the raw pairs' fingerprint."""
    pretrained_model = request.pretrained_model
    recipe = get_requested_settings(request).recipe
    fingerprint = Fingerprint()
    corpus = prepare_corpus(
        fingerprint.hash_stream(read_entries(request.corpora, request.read_options, request.limit)),
        dev_pairs,
        request.read_options.langs,
        initial_tokenizer=request.initial_tokenizer,
        pretrained_tokenizers=request.pretrained_tokenizers,
        get_vocab_size=partial(resolve_vocab_size, request),
        output_directory=directory.resume_path,
        augmentation_ratio=recipe.varied,
        seed=recipe.seed,
    )
    if pretrained_model and len(corpus.tokenizer) > len(pretrained_model.tokenizer):
        added_count = len(corpus.tokenizer) - len(pretrained_model.tokenizer)
        print(f"added {added_count:,} tokens for characters that were not in the vocabulary", file=sys.stderr)
    print(format_cleaning_summary(corpus.train_pair_count, corpus.drop_counts), file=sys.stderr)
    return corpus, fingerprint.hexdigest()


def _validate_dev_lengths(request: Request, corpus: PreparedCorpus) -> None:
    max_length = TokenPairs.encode(corpus.dev_pairs, corpus.tokenizer).lengths_N2.max(initial=0)
    require(
        max_length <= MAX_TOKENS,
        f"--dev {request.dev} has a row of {max_length:,} tokens, and the limit is {MAX_TOKENS:,}: remove that row",
    )
