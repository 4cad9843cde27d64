"""Pretrained SentencePiece models, with the library's defaults: NFKC, a dummy prefix, no byte fallback, no pad id."""

import io
import json
import re
import shutil
import signal
from collections import Counter

import numpy as np
import pytest
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

import reference
from parity_tests.decoding.onnx_support import requires_onnx_runtime
from parity_tests.pipeline.command_line import assert_input_error, run_twinformer
from parity_tests.pipeline.quick_run import FAKE_PARITY_RESULT, SAMPLE, build_train_arguments
from parity_tests.pipeline.test_debugger import get_output as get_debugger_output
from reference.config import END, UNKNOWN
from reference.errors import InputError
from reference.runtime.model_folder import load_model
from reference.runtime.tokenizer import VOCAB_SIZE_MULTIPLE, Tokenizer, TokenizerPair
from torch_impl import Translator, train
from torch_impl.corpus.tokenizer_selection import PretrainedTokenizers, build_tokenizer
from torch_impl.corpus.vocabulary import adapt_tokenizer, extend_tokenizer
from torch_impl.runs import optimizations
from torch_impl.training import loop

SAMPLE_PAIRS = [line.split("\t") for line in SAMPLE.read_text(encoding="utf-8").splitlines()[:300]]
# The model of `memorized_run` memorizes these pairs. NFKC would convert their punctuation to ASCII.
MEMORIZED_PAIRS = {
    "病院の隣にスーパーはありますか。": "医院旁边有超市吗？",
    "私は時々テニスをします。": "我有时，打网球！",
    "山田さんは学生です。": "山田（学生）。",
}


def train_default_model(sentences, **options):
    """Return a serialized model that is trained on `sentences` with SentencePiece's defaults."""
    proto = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(sentences), model_writer=proto, hard_vocab_limit=False, minloglevel=2, **options
    )
    return proto.getvalue()


def write_corpus(path, pairs):
    path.write_text("".join(f"{source}\t{target}\n" for source, target in pairs), encoding="utf-8")
    return path


@pytest.fixture(scope="module", autouse=True)
def stub_parity_check():
    """The parity check does not use the tokenizer, and would take most of these tests' time."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(optimizations, "check_parity", lambda *_, **__: FAKE_PARITY_RESULT)
        yield


@pytest.fixture(scope="module")
def model_paths(tmp_path_factory):
    """The path of a SentencePiece model for each language."""
    directory = tmp_path_factory.mktemp("sentencepiece")
    pairs = [*SAMPLE_PAIRS, *MEMORIZED_PAIRS.items()]
    paths = {"ja": directory / "ja.model", "zh": directory / "zh.model"}
    paths["ja"].write_bytes(train_default_model([source for source, _ in pairs], character_coverage=1.0))
    paths["zh"].write_bytes(train_default_model([target for _, target in pairs], character_coverage=1.0))
    return paths


@pytest.fixture(scope="module")
def memorized_run(model_paths, tmp_path_factory):
    """A run with two tokenizers and the architecture of `tiny`, whose ONNX export is shipped."""
    directory = tmp_path_factory.mktemp("memorized")
    return train(
        write_corpus(directory / "corpus.tsv", MEMORIZED_PAIRS.items()),
        directory / "run",
        source_tokenizer=model_paths["ja"],
        target_tokenizer=model_paths["zh"],
        steps=30,
        settings={"batch_pairs": 3, "warmup_steps": 2, "both_ways": 0.2, "evaluations": 1, "dropout": 0.0},
        optimizer="adamw",  # a Muon step takes several times as long at this batch size
        learning_rate=3e-3,
    )


def test_pair_gives_each_token_one_id_and_bans_the_source_only_tokens(model_paths):
    source_processor = SentencePieceProcessor(str(model_paths["ja"]))
    target_processor = SentencePieceProcessor(str(model_paths["zh"]))
    pair = TokenizerPair(Tokenizer(model_paths["ja"].read_bytes()), Tokenizer(model_paths["zh"].read_bytes()))
    for source, target in SAMPLE_PAIRS[:20]:
        [[*source_ids, _]] = pair.encode([source])
        [[*target_ids, _]] = pair.encode_target([target])
        assert list(map(pair.piece, source_ids)) == source_processor.encode(source, out_type=str)
        assert list(map(pair.piece, target_ids)) == target_processor.encode(target, out_type=str)

    tokens = [pair.piece(token_id) for token_id in range(len(pair))]
    assert len(set(tokens)) == len(tokens)
    assert len(tokens) % VOCAB_SIZE_MULTIPLE == 0
    allowed_tokens = {tokens[token_id] for token_id in np.flatnonzero(~pair.banned())}
    assert allowed_tokens == set(map(target_processor.id_to_piece, range(len(target_processor)))) - {"<unk>", "<s>"}


@pytest.mark.parametrize("model_type", ["unigram", "bpe"])
def test_adapted_tokenizer_preserves_symbols_and_token_ids(model_type):
    pretrained = Tokenizer(train_default_model(["我，（学生）有1吗？"] * 10, model_type=model_type))
    sentences = ["我，（学生）：有1²吗？！；…℃", "我,(学生) 有吗?"]
    adapted = adapt_tokenizer(pretrained, sentences, is_unspaced=True)
    assert [adapted.decode(ids) for ids in adapted.encode(sentences)] == sentences
    assert adapted.get_regular_tokens()[: len(pretrained) - END - 1] == pretrained.get_regular_tokens()
    [ids] = adapted.encode(["我"])
    assert adapted.decode(ids + ids) == "我我"


def test_adapted_tokenizer_keeps_the_segmentation_of_a_spaced_language():
    sentences = ["The cat sat on the mat.", "A cat is on the table."] * 10
    pretrained = Tokenizer(train_default_model(sentences, normalization_rule_name="nmt_nfkc_cf"))
    assert adapt_tokenizer(pretrained, sentences, is_unspaced=False) is pretrained


def test_extended_tokenizer_without_byte_fallback_covers_rare_and_normalized_characters(model_paths):
    text = "饕：餮"
    extended = extend_tokenizer(Tokenizer(model_paths["zh"].read_bytes()), Counter(text))
    assert extended.decode(extended.encode([text])[0]) == text


def test_unknown_fraction_above_one_percent_is_rejected():
    pretrained = PretrainedTokenizers(target=Tokenizer(train_default_model(["我你"], model_type="char")))
    build_tokenizer([("猫", "我" * 99 + "饕")], ("ja", "zh"), pretrained, vocab_size=300)
    with pytest.raises(InputError, match=re.escape("1.01% of the target (zh) tokens unknown")):
        build_tokenizer([("猫", "我" * 98 + "饕")], ("ja", "zh"), pretrained, vocab_size=300)


@pytest.mark.parametrize("precision", ["float32", pytest.param("int8", marks=requires_onnx_runtime)])
def test_translations_have_chinese_punctuation_and_no_spaces(memorized_run, precision):
    translator = Translator.load(memorized_run, device="cpu", precision=precision)
    assert translator.translate(MEMORIZED_PAIRS.keys()) == list(MEMORIZED_PAIRS.values())


def test_oracle_and_scoring_use_each_sides_tokenizer(memorized_run):
    assert reference.load(memorized_run).translate("私は時々テニスをします。") == "我有时，打网球！"
    scores = Translator.load(memorized_run).score(MEMORIZED_PAIRS.keys(), MEMORIZED_PAIRS.values())
    assert min(scores) > -0.2


def test_literals_survive_a_vocabulary_that_cannot_spell_them_or_their_placeholders(memorized_run):
    translator = Translator.load(memorized_run, precision="float32")
    assert UNKNOWN in translator.tokenizer.encode_target(["X1"])[0]
    [[translation]] = translator.search("%sは時々https://example.org/aをします。")
    assert translation.text.count("%s") == 1
    assert "https://example.org/a" in translation.text
    assert not set(translation.text) & {"▁", "⁇"}
    assert translation.warnings


def test_shortlist_excludes_source_only_tokens(memorized_run):
    model = load_model(memorized_run)
    assert model.shortlist_mask_V[model.tokenizer.encode_target(["我有时，打网球！"])[0]].all()
    assert not model.shortlist_mask_V[model.tokenizer.target_vocab_size :].any()


def test_debugger_and_explain_label_both_languages(memorized_run, tmp_path):
    source = "病院の隣にスーパーはありますか。"
    output = get_debugger_output(source, "--model", memorized_run, "--beam", "1", "--target", "我打网球！")
    source_line, target_line, *_ = output.splitlines()
    assert "".join(source_line.split()) == f"source:{source}</s>"
    assert "".join(target_line.split()) == "target:我打网球！</s>"
    result = run_twinformer("explain", source, "--model", memorized_run, "--out", tmp_path / "page.html")
    assert result.status == 0
    assert MEMORIZED_PAIRS[source] in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_ctranslate2_export_translates_with_its_two_tokenizer_files(memorized_run, tmp_path):
    ctranslate2 = pytest.importorskip("ctranslate2")
    assert run_twinformer("export", "--model", memorized_run, "--out", tmp_path).status == 0
    source_processor = SentencePieceProcessor(str(tmp_path / "source-tokenizer.model"))
    target_processor = SentencePieceProcessor(str(tmp_path / "target-tokenizer.model"))
    translator = ctranslate2.Translator(str(tmp_path), intra_threads=1)
    results = translator.translate_batch(source_processor.encode(list(MEMORIZED_PAIRS), out_type=str))
    assert [target_processor.decode(result.hypotheses[0]) for result in results] == list(MEMORIZED_PAIRS.values())


def test_directory_has_no_joint_tokenizer_and_both_files_are_validated(memorized_run, tmp_path):
    assert not (memorized_run / "tokenizer.model").exists()
    assert "tokenizer_sha256" not in json.loads((memorized_run / "config.json").read_bytes())
    directory = shutil.copytree(memorized_run, tmp_path / "model")
    shutil.copy(directory / "source-tokenizer.model", directory / "target-tokenizer.model")
    with pytest.raises(InputError, match=re.escape("target-tokenizer.model is not the tokenizer")):
        load_model(directory)
    (directory / "source-tokenizer.model").unlink()
    with pytest.raises(InputError, match=re.escape("has no source-tokenizer.model")):
        load_model(directory)


def test_fine_tuning_extends_both_tokenizers_and_keeps_every_tokens_weights(memorized_run, tmp_path):
    corpus = write_corpus(tmp_path / "corpus.tsv", [("鬱です。", "饕餮：我。")])
    tuned = load_model(train(corpus, tmp_path / "run", init_from=memorized_run, steps=1, learning_rate=1e-30))
    assert UNKNOWN not in tuned.tokenizer.encode(["鬱"])[0]
    assert tuned.tokenizer.decode(tuned.tokenizer.encode_target(["饕餮：我。"])[0]) == "饕餮：我。"

    initial = load_model(memorized_run)
    initial_ids = initial.tokenizer.encode(["私は時々テニスをします。"])[0]
    tuned_ids = tuned.tokenizer.encode(["私は時々テニスをします。"])[0]
    assert tuned_ids != initial_ids  # the new target tokens precede the source-only ones
    table = "encoder.embedding.table"
    np.testing.assert_array_equal(tuned.weights[table][tuned_ids], initial.weights[table][initial_ids])
    assert tuned.shortlist_mask_V[tuned.tokenizer.encode_target(["饕餮打网球！"])[0]].all()


def test_fine_tuning_in_the_reverse_direction_swaps_the_tokenizers(memorized_run, tmp_path):
    corpus = write_corpus(tmp_path / "corpus.tsv", [("我打网球。", "私はテニスをします。")])
    tuned = load_model(train(corpus, tmp_path / "run", init_from=memorized_run, langs=("zh", "ja"), steps=1))
    assert tuned.tokenizer.source.proto == load_model(memorized_run).tokenizer.target.proto


@pytest.mark.parametrize(
    ("pretrained_side", "lang", "trained_side"), [("source", "ja", "target"), ("target", "zh", "source")]
)
def test_side_without_a_pretrained_tokenizer_gets_a_trained_one(
    model_paths, tmp_path, pretrained_side, lang, trained_side
):
    options = [f"--{pretrained_side}-tokenizer", model_paths[lang], "--set=vocab_size=400"]
    assert run_twinformer(*build_train_arguments(tmp_path, *options, "--limit=100", steps=1)).status == 0
    pair = load_model(tmp_path).tokenizer
    expected_tokens = Tokenizer(model_paths[lang].read_bytes()).get_regular_tokens()
    assert getattr(pair, pretrained_side).get_regular_tokens()[: len(expected_tokens)] == expected_tokens
    assert len(getattr(pair, trained_side)) == 400
    assert ("の" in getattr(pair, trained_side).get_regular_tokens()) == (trained_side == "source")


def test_run_resumes_only_with_the_same_tokenizers(model_paths, tmp_path, monkeypatch):
    original_train_step = loop.train_step

    def train_step_and_interrupt(*arguments, **keywords):
        original_train_step(*arguments, **keywords)
        signal.raise_signal(signal.SIGINT)

    arguments = build_train_arguments(tmp_path, "--limit=100", "--source-tokenizer", model_paths["ja"], steps=4)
    with monkeypatch.context() as patch:
        patch.setattr(loop, "train_step", train_step_and_interrupt)
        assert run_twinformer(*arguments, "--target-tokenizer", model_paths["zh"]).status == 130
    assert_input_error(run_twinformer(*arguments), "differs in: target tokenizer")
    result = run_twinformer(*arguments, "--target-tokenizer", model_paths["zh"])
    assert result.status == 0
    assert "resuming after step 1" in result.err


@pytest.mark.parametrize(
    ("options", "expected_messages"),
    [
        ("--tokenizer ja", ["% of the target (zh) tokens unknown", "--source-tokenizer"]),
        ("--source-tokenizer zh --target-tokenizer ja", ["% of the source (ja) tokens unknown", "trained on ja"]),
        ("--tokenizer ja --tokenizer zh", ["takes one file, not 2", "--target-tokenizer"]),
        ("--source-tokenizer ja --source-tokenizer zh", ["takes one file, not 2"]),
        ("--tokenizer ja --target-tokenizer zh", ["--tokenizer and --target-tokenizer conflict"]),
        ("--target-tokenizer zh --init-from bundled", ["remove --target-tokenizer"]),
        ("--source-tokenizer ja --target-tokenizer zh --set vocab_size=500", ["vocab_size has no effect"]),
    ],
)
def test_invalid_tokenizer_options_are_rejected_and_create_no_files(model_paths, tmp_path, options, expected_messages):
    arguments = [model_paths.get(word, word) for word in options.split()]
    assert_input_error(run_twinformer(*build_train_arguments(tmp_path / "out", *arguments)), *expected_messages)
    assert not list(tmp_path.iterdir())
