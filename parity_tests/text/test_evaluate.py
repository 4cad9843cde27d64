"""Saving translations, scoring another system's, and the recall of literals and amounts."""

import json

import pytest

from parity_tests.pipeline.command_line import assert_input_error, run_twinformer
from reference.text.recall import compute_amount_recall
from torch_impl.decoding.metrics import compute_literal_recall


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "test.tsv").write_text(
        "猫が好きです。\t我喜欢猫。\n賞金は9兆円です。\t奖金是九万亿日元。\n", encoding="utf-8"
    )
    return tmp_path / "test.tsv"


def test_saved_translations_score_as_the_model_did(corpus, tmp_path):
    model_scores = json.loads(run_twinformer("evaluate", corpus, "--json", "--save", tmp_path / "out.txt").out)
    assert model_scores["numbers_kept"] == 1
    assert list(model_scores["fallbacks"]) == ["beam", "stand_ins", "clauses", "pieces"]
    saved = (tmp_path / "out.txt").read_text(encoding="utf-8")
    (tmp_path / "windows.txt").write_bytes((saved + "\n").replace("\n", "\r\n").encode("utf-16"))
    for name in ("out.txt", "windows.txt"):
        file_scores = json.loads(run_twinformer("evaluate", corpus, "--json", "--hypotheses", tmp_path / name).out)
        assert file_scores == model_scores | dict.fromkeys(["loss", "reached_limit", "warnings", "fallbacks"])
    assert "100.0%  of the amounts" in run_twinformer("evaluate", corpus, "--hypotheses", tmp_path / "out.txt").out


def test_no_file_is_overwritten_and_no_misaligned_one_is_scored(corpus, tmp_path):
    existing_file = tmp_path / "existing.txt"
    existing_file.write_text("one line\n")
    assert_input_error(run_twinformer("evaluate", corpus, "--save", existing_file), "exists")
    assert_input_error(run_twinformer("evaluate", corpus, "--save", tmp_path / "none/out.txt"), "no directory")
    assert_input_error(run_twinformer("evaluate", corpus, "--hypotheses", existing_file), "1 lines", "2 rows")
    assert_input_error(
        run_twinformer("evaluate", corpus, "--hypotheses", existing_file, "--save", tmp_path / "new"), "not both"
    )
    assert existing_file.read_text() == "one line\n"


def test_recall_counts_only_what_the_reference_keeps():
    assert compute_literal_recall(["HS 8515 と 1つ"], ["HS 851 和 1个"], ["HS 8515 和一个"]) == 0.5
    assert compute_literal_recall(["1つ"], ["1个"], ["一个"]) is None
    assert compute_amount_recall(["3兆円と5人と8匹"], ["3亿日元和五人"], ["三万亿日元和5人"], ("ja", "zh")) == 0.5
    assert compute_amount_recall(["千葉"], ["千叶"], ["千叶"], ("ja", "zh")) is None


@pytest.mark.parametrize(
    ("source", "reference", "correct", "incorrect"),
    [
        ("残りは4キロだ", "还剩4公斤", "剩4kg", "剩4公里"),
        ("26日に行く", "26日去", "二十六号去", "去26天"),
        ("60ドルだ", "60港元", "60港币", "60美元"),
        ("9歳未満だ", "不满9岁", "9岁以下", "9岁"),
    ],
)
def test_amount_recall_takes_the_unit_and_the_bound_from_the_reference(source, reference, correct, incorrect):
    assert compute_amount_recall([source], [correct], [reference], ("ja", "zh")) == 1
    assert compute_amount_recall([source], [incorrect], [reference], ("ja", "zh")) == 0
