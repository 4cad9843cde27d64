"""The user's terms are used, whatever the model writes."""

import json

import pytest

import reference
from parity_tests.pipeline.command_line import assert_input_error, run_twinformer
from parity_tests.text.fake_models import FakeTranslator, build_lookup_model, ignore_source, replace_kana
from reference.text.translation import Translation
from torch_impl import Translator

TERMS = {
    "パス": "路径",
    "ﾊﾟｽﾜｰﾄﾞ": "口令",
    "パスワード欄": "口令栏",
    "京": "京城",
    "京都": "洛阳",
    "はし": "筷子",
    "猫だ。": "喵！",
    "C++": "丙",
    "空": " ",
}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("パスのパスワード欄とパスワードだ", "路径文口令栏文口令文"),
        ("パスタと東京の空", "文東京文空"),
        ("東京都の京都市と京都大学", "東京都文洛阳市文洛阳大学"),
        ("はしを持ってはしる", "筷子文持文"),
        ("C++で", "丙文"),
        ("  猫だ。", "  喵！"),
        ("<p>犬だ。猫だ。黒猫だ。</p>", "<p>犬文。喵！黒猫文。</p>"),
        ("`パス`と<b>パス</b>", "`パス`文<b>路径</b>"),
    ],
)
def test_the_longest_whole_term_is_used_and_a_whole_sentence_is_its_translation(line, expected):
    assert FakeTranslator(replace_kana).translate(line, TERMS).text == expected


def test_a_hypothesis_that_has_the_term_needs_no_fallback():
    translator = FakeTranslator(build_lookup_model({"パスを消す": "删除路径"}))
    assert translator.translate("パスを消す", TERMS) == Translation("删除路径", score=-1.0)


def test_no_model_can_lose_a_term():
    translation = FakeTranslator(ignore_source).translate("パスからパスへ", TERMS, keep_literals=False)
    assert translation.text.count("路径") == 2


def test_a_term_in_a_spaced_language_is_a_whole_word_and_may_start_a_sentence():
    translation = FakeTranslator(str, ("en", "fr")).translate("Cat and cat, category.", {"cat": "matou"})
    assert translation.text == "Matou and matou, category."


@pytest.mark.parametrize("glossary", [{"猫": 1}, ["猫"], 7, [("a", "b", "c")]])
def test_a_glossary_that_is_not_pairs_of_strings_is_rejected(glossary):
    with pytest.raises(ValueError, match="glossary"):
        FakeTranslator(ignore_source).translate("猫", glossary)


def test_the_command_and_both_twins_accept_a_glossary(tmp_path):
    path = tmp_path / "terms.csv"
    path.write_text("日本語,中文\n猫,喵星人\nおはよう,早\n", encoding="utf-8-sig")
    result = json.loads(run_twinformer("translate", "猫が好きです。", "--glossary", path, "--json").out)
    assert "喵星人" in result["text"]
    assert result["warnings"] == []
    torch_output = Translator.load(precision="float64").translate("猫が好きです。", glossary=path)
    assert torch_output == reference.load().translate("猫が好きです。", glossary={"猫": "喵星人"}) != "我喜欢猫。"
    assert_input_error(run_twinformer("translate", "猫", "--glossary", tmp_path / "none.tsv"), "none.tsv")
