"""Building a model's shortlist, and decoding over it."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from parity_tests.decoding.onnx_support import requires_onnx_runtime
from parity_tests.decoding.test_search import assert_same_hypotheses, search_cases
from parity_tests.pipeline.command_line import run_twinformer
from parity_tests.strategies import searches
from reference import search as oracle
from reference.config import END
from reference.runtime.model_folder import Model, load_model, save_model
from reference.runtime.paths import get_data_path
from reference.weights import nest
from torch_impl import Translator
from torch_impl.corpus import tokens
from torch_impl.decoding.eager import build_eager_decoder
from torch_impl.decoding.shortlist import SIZE_MULTIPLE, Shortlist
from torch_impl.devices.selection import to_params
from torch_impl.parity.decoding import sample_banned_tokens

token_id_lists = st.lists(st.integers(0, 29), min_size=1, max_size=3)


def load_shortlist_tokens(directory):
    model = load_model(directory)
    return {model.tokenizer.piece(token_id) for token_id in np.flatnonzero(model.shortlist_mask_V)}


@given(search_cases(vocab_sizes=(SIZE_MULTIPLE + 1, 140)), searches())
def test_shortlist_search_equals_the_oracles_when_other_tokens_have_zero_probability(case, search):
    vocab_size = case.config.vocab_size
    banned_V = sample_banned_tokens(case)
    special_ids = np.arange(END + 1)
    shuffled_ids = np.random.default_rng(case.seed).permutation(np.arange(END + 1, vocab_size))
    shortlist_mask_V = np.isin(np.arange(vocab_size), [*special_ids, *shuffled_ids][:SIZE_MULTIPLE])
    tokenizer = SimpleNamespace(banned=lambda: banned_V)
    shortlist = Shortlist(Model(case.config, case.weights, tokenizer, langs=(), shortlist_mask_V=shortlist_mask_V))
    twin_params = to_params(case.config, shortlist.weights, torch.device("cpu"), "float64")
    results = shortlist.beam_search(build_eager_decoder(twin_params, case.config), case.sequences, search)

    params = nest(case.weights)
    params["output"]["bias"] = params["output"].get("bias", 0) + np.where(shortlist_mask_V, 0, -1e4)
    for source, actual in zip(case.sequences, results, strict=True):
        assert_same_hypotheses(actual, oracle.beam_search(params, case.config, source, banned_V, search))


@given(st.lists(st.tuples(token_id_lists, token_id_lists), min_size=1))
def test_target_token_mask_excludes_tokens_that_occur_only_in_sources(pairs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokens, "CHUNK_SIZE", 2)
        data = tokens.TokenPairs.from_sequences([sequence for pair in pairs for sequence in pair])
        mask_V = data.build_target_token_mask(30)
    assert set(np.flatnonzero(mask_V)) == {token_id for _, target in pairs for token_id in target}


def test_fine_tuning_extends_a_shortlist_and_never_creates_one(small_run, tmp_path):
    corpus = tmp_path / "new.tsv"
    rows = [f"鬱蒼が{count}つあります。\t有{count}个饕餮。\n" for count in range(12)]
    corpus.write_text("".join(rows), encoding="utf-8")

    run_twinformer("train", corpus, "--out", tmp_path / "extended", "--init-from", small_run, "--steps=1")
    extended_tokens = load_shortlist_tokens(tmp_path / "extended")
    assert extended_tokens >= load_shortlist_tokens(small_run) | {"饕", "餮", "<0xFF>"}
    assert not extended_tokens & {"鬱", "の"}

    initial_directory = tmp_path / "no_shortlist"
    initial_directory.mkdir()
    save_model(dataclasses.replace(load_model(small_run), shortlist_mask_V=None), initial_directory)
    run_twinformer("train", corpus, "--out", tmp_path / "tuned", "--init-from", initial_directory, "--steps=1")
    assert load_model(tmp_path / "tuned").shortlist_mask_V is None


@requires_onnx_runtime
def test_bundled_shortlist_barely_changes_translations_and_scores():
    rows = get_data_path("sample-test.tsv").read_text(encoding="utf-8").splitlines()[:40]
    sources = [row.split("\t")[0] for row in rows]
    model = load_model()
    shortlist_results = Translator(model, "cpu").search(sources)
    full_results = Translator(dataclasses.replace(model, shortlist_mask_V=None), "cpu").search(sources)
    score_differences = []
    for [with_shortlist], [without_shortlist] in zip(shortlist_results, full_results, strict=True):
        if with_shortlist.text == without_shortlist.text:
            score_differences.append(with_shortlist.score - without_shortlist.score)
    assert len(score_differences) >= 38
    assert 0 < np.mean(score_differences) < 0.05
