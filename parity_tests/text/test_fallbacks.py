"""The order of the fallbacks, the omissions that trigger them, and the warnings."""

import pytest

from parity_tests.text.fake_models import FakeTranslator, build_lookup_model, load_bundled_translator, replace_kana


def translate_with_outputs(line, outputs):
    return FakeTranslator(build_lookup_model(outputs)).translate(line)


@pytest.mark.parametrize(
    ("line", "outputs", "expected", "fallbacks"),
    [
        ("5枚ある", {"5枚ある": "有五张"}, "有五张", ()),
        ("5枚ある", {"5枚ある": ["有6张", "有5张"]}, "有5张", ("beam",)),
        ("「Let It Be」だ", {"「Let It Be」だ": "是“Let Be”", "「X1」だ": "是“X1”"}, "是“Let It Be”", ("stand_ins",)),
        ("%sを消す", {"X1を消す": ["X1。", "删除%d的X1", "删除X1"]}, "删除%s", ("beam",)),
        ("3兆円だ", {"3兆円だ": "是3亿日元", "$42だ": "是42美元"}, "是3万亿日元", ("stand_ins",)),
        ("3兆円だ", {"3兆円だ": "是3亿日元", "X1だ": "是X1"}, "是3万亿日元", ("stand_ins",)),
        ("雨で、5人休む", {"雨で": "因为下雨。", "5人休む": "5人请假"}, "因为下雨，5人请假", ("clauses",)),
        (
            "雨で、休む。",
            {"雨で、休む。": "，休息。", "雨で": "下雨", "休む。": "休息。"},
            "下雨，休息。",
            ("clauses",),
        ),
        (
            "%sに%d個移す",
            {"X1に42個移す": "把42个移到X1", "X1に": "向X1", "42個移す": "移动42个"},
            "向%s移动%d个",
            ("pieces",),
        ),
    ],
)
def test_a_fallback_is_used_only_if_the_earlier_ones_fail(line, outputs, expected, fallbacks):
    translation = translate_with_outputs(line, outputs)
    assert translation.text == expected
    assert translation.fallbacks == fallbacks
    assert bool(translation.warnings) == (fallbacks == ("pieces",))


@pytest.mark.parametrize(
    ("output", "expected", "warning"),
    [("有猫%s", "有猫", "'%s', which is left out"), ("有25只猫", "有25只猫", "has 25"), ("。", "猫がいる", "copied")],
)
def test_an_error_that_no_fallback_corrects_gets_a_warning(output, expected, warning):
    with pytest.warns(match=warning):
        assert FakeTranslator(lambda sentence: output).pipeline.translate("猫がいる", 4) == expected


def test_all_lines_share_one_search_if_none_needs_a_fallback():
    translator = FakeTranslator(replace_kana)
    translator.pipeline.translate(["猫だ。犬だ。", "", "猫だ。", "5個の%sだ"] * 50, 4)
    assert translator.search_count == 1
    assert translator.inputs == ["猫だ。", "犬だ。", "5個のX1だ"]


@pytest.mark.parametrize(
    ("line", "expected_inputs"),
    [
        ("【告知】［再送］店を閉める。【済】", ["告知", "再送", "店を閉める。", "済"]),
        ("【設定】を開く。", ["設定", "設定を開く。"]),
        ("（店員）少々お待ちを", ["店員", "少々お待ちを"]),
        ("追伸：傘を返す。", ["追伸", "傘を返す。"]),
        ("店員「いらっしゃい」", ["店員", "いらっしゃい"]),
        ("ねえ　聞いて　すごいよ", ["ねえ", "聞いて", "すごいよ"]),
        ("ごめんね すぐ戻る", ["ごめんね", "すぐ戻る"]),
        ("ぼくは　やまへ　いく", ["ぼくは やまへ いく"]),
        ("ブラウザー タブを Firefox で開く。", ["ブラウザー タブを Firefox で開く。"]),
    ],
)
def test_labels_and_phrases_are_translated_separately_so_that_none_is_omitted(line, expected_inputs):
    translator = FakeTranslator(replace_kana)
    translator.translate(line)
    assert translator.inputs == expected_inputs


@pytest.mark.parametrize("items", ["鉄、すず、じゃがいも、金", "鉄と錫と芋と金", "鉄・錫・芋・金"])
def test_a_list_that_loses_an_item_is_translated_item_by_item(items):
    line = f"{items}を売る"
    assert translate_with_outputs(line, {line: "卖铁、锡、土豆和金"}).fallbacks == ()
    outputs = {line: "卖铁、锡、金、等等", "X1を売る": "卖X1", "鉄": "铁", "金": "金"}
    outputs |= {"すず": "锡", "錫": "锡", "じゃがいも": "土豆", "芋": "土豆"}
    translation = translate_with_outputs(line, outputs)
    assert translation.text == "卖铁、锡、土豆、金"
    assert "every item of its list" in translation.warnings[0]


def test_an_omitted_parenthesis_is_translated_separately():
    line = "会場（雨天中止）に集合してください"
    outputs = {line: "集合", "雨天中止": "下雨取消", "会場X1に集合してください": "请在会场X1集合"}
    assert translate_with_outputs(line, outputs).text == "请在会场（下雨取消）集合"


@pytest.mark.parametrize(
    ("word", "output", "is_accepted"),
    [
        ("VR", "我研究了VR", True),
        ("VR", "我研究了虚R", False),
        ("VR", "我研究了电视", False),
        ("EU", "我研究了欧盟", True),
        ("ETC", "我研究了ETCR", False),
        ("h265", "我研究了h264", False),
        ("Python", "我研究了python", True),
        ("Python", "我研究了Pythn", False),
        ("Amazon", "我研究了亚马逊", True),
        ("Amazon", "研究", False),
    ],
)
def test_a_latin_word_is_not_corrupted_or_omitted(word, output, is_accepted):
    outputs = {f"私は{word}を研究した": output, "私はX1を研究した": "研究过X1"}
    expected = output if is_accepted else f"研究过{word}"
    assert translate_with_outputs(f"私は{word}を研究した", outputs).text == expected


@pytest.mark.parametrize(
    ("line", "expected_parts"),
    [
        ("【注意】窓を閉めてください。", ["【注意】", "窗"]),
        ("近所のEVが故障した。", ["EV"]),
        ("展示会は27日に始まります。", ["27日"]),
        ("6月2日（火）に届きます。", ["6月2日", "星期二"]),
        ("体重が64キロになった。", ["64", "千克"]),
        ("75シンガポールドルを借りた。", ["75", "新加坡元"]),
        ('  "sent": "{count}通を送信しました",', ['  "sent": "', "{count}", '",']),
    ],
)
def test_the_bundled_model_keeps_each_kind_without_a_warning(line, expected_parts):
    [[translation]] = load_bundled_translator().search(line)
    text = translation.text.replace("公斤", "千克").replace("周二", "星期二")
    assert [part for part in expected_parts if part not in text] == []
    assert translation.warnings == ()
