"""`--init-from`, vocabulary extension, and data augmentation (`varied`)."""

import re
from collections import Counter
from itertools import product
from pathlib import Path

import numpy as np
from hypothesis import given

from parity_tests.pipeline.command_line import assert_input_error, run_twinformer
from parity_tests.pipeline.quick_run import SAMPLE, build_train_arguments, read_run_record
from parity_tests.strategies import seeds, texts
from reference.runtime.model_folder import load_model
from reference.runtime.paths import get_data_path
from torch_impl import train
from torch_impl.corpus import prepare
from torch_impl.corpus.augmentation import TermDictionary, augment_pairs
from torch_impl.corpus.vocabulary import extend_tokenizer


def test_fine_tuning_starts_from_the_pretrained_weights_and_tokenizer(small_run, tmp_path):
    pretrained = load_model(small_run)
    fine_tuned = load_model(train(SAMPLE, tmp_path, init_from=small_run, limit=50, steps=1))
    assert fine_tuned.tokenizer.proto == pretrained.tokenizer.proto
    changes = [np.abs(fine_tuned.weights[name] - weight).max() for name, weight in pretrained.weights.items()]
    assert 0 < max(changes) < 1e-3


def test_fine_tuning_rejects_architecture_overrides(small_run, tmp_path):
    result = run_twinformer(*build_train_arguments(tmp_path, "--init-from", small_run))
    assert_input_error(result, "--init-from fixes", "width")


def test_fine_tuning_keeps_the_languages_and_the_pretrained_weights_if_dev_scores_degrade(tmp_path):
    pretrained_directory = Path(__file__).with_name("format_1")
    options = ["--init-from", pretrained_directory, "--dev", get_data_path("toy.tsv"), "--steps=4"]
    options += ["--set=learning_rate=1", "--set=warmup_steps=0"]
    (tmp_path / "corpus.tsv").write_text("她爱你\tshe loves you\n", encoding="utf-8")
    assert run_twinformer("train", tmp_path / "corpus.tsv", "--out", tmp_path / "out", *options).status == 0
    fine_tuned = load_model(tmp_path / "out")
    assert fine_tuned.langs == ("zh", "en")
    np.testing.assert_equal(fine_tuned.weights, load_model(pretrained_directory).weights)


def test_frequent_new_characters_get_tokens_and_existing_tokens_keep_their_ids(small_run, tmp_path):
    rows = [f"饕餮が{count}匹います。\t有{count}只饕餮。\n" for count in range(5)]
    (tmp_path / "corpus.tsv").write_text("".join(rows), encoding="utf-8")
    options = ["--init-from", small_run, "--steps=20", "--set=learning_rate=1e-30"]
    result = run_twinformer("train", tmp_path / "corpus.tsv", "--out", tmp_path / "out", *options)
    assert re.search(r"^fine-tuning: ", result.err, re.MULTILINE)
    assert read_run_record(tmp_path / "out")["recipe"]["warmup_steps"] == 2

    pretrained = load_model(small_run)
    fine_tuned = load_model(tmp_path / "out")
    for token_id in range(600):
        assert fine_tuned.tokenizer.piece(token_id) == pretrained.tokenizer.piece(token_id)
    [[new_token_id, _]] = fine_tuned.tokenizer.encode(["饕"])
    [[*byte_ids, _]] = pretrained.tokenizer.encode(["饕"])
    assert len(byte_ids) == 3
    old_embeddings = pretrained.weights["encoder.embedding.table"]
    new_embeddings = fine_tuned.weights["encoder.embedding.table"]
    np.testing.assert_array_equal(new_embeddings[:600], old_embeddings)
    np.testing.assert_allclose(new_embeddings[new_token_id], old_embeddings[byte_ids].mean(axis=0))


@given(corpus_text=texts, unseen_text=texts)
def test_extended_tokenizer_is_lossless(corpus_text, unseen_text, small_run):
    character_counts = Counter(corpus_text.replace("\0", "") * 10)
    tokenizer = extend_tokenizer(load_model(small_run).tokenizer, character_counts)
    lines = [corpus_text, unseen_text]
    assert [tokenizer.decode(ids) for ids in tokenizer.encode(lines)] == lines


def test_directory_named_bundled_takes_precedence_over_the_bundled_model(small_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_model("bundled").tokenizer.sha256 == load_model().tokenizer.sha256
    (tmp_path / "bundled").symlink_to(small_run)
    assert load_model("bundled").config == load_model(small_run).config != load_model().config


@given(seeds)
def test_augmentation_makes_the_same_substitutions_in_source_and_target(seed):
    pair = "2019年にGodotを京都で3回と12回、使いました。", "2019年在京都用了三次和112次Godot。"
    [original_pair, (source, target)] = augment_pairs([pair], TermDictionary([]), ratio=1.0, seed=seed)
    assert original_pair == pair
    year, name, placeholder = re.fullmatch(r"(\d{4})年に(\w+)を(X\d)で3回と12回、使いました。", source).groups()
    assert target == f"{year}年在{placeholder}用了三次和112次{name}。"


def test_augmentation_substitutes_terms_of_the_same_script_and_length_with_their_translations():
    kanji = {"写真": "照片", "手紙": "书信"}
    katakana = {"カメラ": "相机", "ホテル": "酒店"}
    dictionary = TermDictionary([*kanji.items(), *katakana.items(), ("図書館", "图书馆"), ("写真です。", "是照片。")])
    translations = kanji | katakana | {"X1": "X1", "X2": "X2"}
    term_pairs = [*product([*katakana, "X1"], kanji), *product(katakana, ["X1"]), ("X1", "X2")]
    expected = {
        (f"この{first}で{second}を撮りました。", f"用这个{translations[first]}拍了{translations[second]}。")
        for first, second in term_pairs
    }
    pair = "このカメラで写真を撮りました。", "用这个相机拍了照片。"
    assert set(augment_pairs([pair], dictionary, ratio=500, seed=0)) == expected


def test_augmentation_substitutes_at_most_one_of_two_overlapping_translations():
    dictionary = TermDictionary([("大学", "大学"), ("生徒", "学生")])
    augmented_pairs = augment_pairs([("大学の生徒が来ました。", "大学生来了。")], dictionary, ratio=100, seed=0)
    assert {target for _, target in augmented_pairs} == {"大学生来了。", "学生生来了。", "X1生来了。"}


def test_augmentation_adds_ratio_copies_per_eligible_pair_on_average():
    pairs = [("Godotを使ってください。", "请使用Godot。"), ("ありがとう。", "谢谢。")] * 1000
    augmented_pairs = list(augment_pairs(pairs, TermDictionary([]), ratio=1.2, seed=0))
    assert 1150 < len(augmented_pairs) - len(pairs) < 1250


def test_augmentation_receives_only_training_pairs(tmp_path, monkeypatch):
    ratios = []

    def record_ratios(pairs, dictionary, ratio, seed):
        for pair in pairs:
            ratios.append(ratio)
            yield pair

    monkeypatch.setattr(prepare, "augment_pairs", record_ratios)
    run_twinformer(*build_train_arguments(tmp_path, "--set=varied=0.5", steps=1))
    assert ratios == [0.5] * read_run_record(tmp_path)["data"]["pairs"]
