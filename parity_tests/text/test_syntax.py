"""How each kind of syntax is parsed: what the model reads, and where its translation goes."""

import pytest

from parity_tests.text.fake_models import FakeTranslator, build_lookup_model, ignore_source, replace_kana


@pytest.mark.parametrize(
    ("prefix", "suffix"),
    [
        ("\u3000  ", "  "),
        ("\t- [x] ", "\t"),
        ("> ## 2. ", ""),
        ("（３）", "\\n"),
        ("１．", "♪😊"),
        ('<li class="a"><b>', "</b></li>"),
        ("{\\pos(1,2)}", "(^_^)"),
        ("\x1b[31m", "\x1b[0m"),
        ("| ", " |"),
        ("★ [", "](https://example.com)"),
        ("%s: ", "<!-- 注 -->"),
        ('    "open": "', '",'),
        ('{"窓": ["', '"], "n": 3}'),
        ("  'open' => '", "',"),
        ("- label: ", "  # v2"),
        ("menu.open = ", ""),
        ('msgstr[1] "', '\\n"'),
        ("Dialogue: 1,0:01:02.50,0:01:04.00,Main,,0,0,0,,", ""),
        ("[01:02.50]", ""),
        ("2031-02-03 04:05:06 WARN ", ""),
        ("y = f(2)  // ", ""),
        ("/* ", " */"),
        ('alert("', '");'),
        ("\\subsection*{", "}\\label{sec:窓}"),
        ("\\noindent ", "\\\\"),
        ('[voice who="みどり"]', "[l][r]"),
        ('m sad "{i}', '{/i}{w=0.5}"'),
        ("\\>\\C[4]", "\\.\\.\\|\\^"),
        ("7,true,", ",,0"),
        ("@midori ", " m(_ _)m"),
        ("<<if $x gt 1>>", "<</if>>"),
        ("\r\n", "\r\n\n"),
    ],
)
def test_syntax_around_a_sentence_is_copied_and_never_reaches_the_model(prefix, suffix):
    translator = FakeTranslator(build_lookup_model({"窓を開ける": "开窗"}))
    assert translator.translate(f"{prefix}窓を開ける{suffix}").text == f"{prefix}开窗{suffix}"
    assert translator.inputs == ["窓を開ける"]


@pytest.mark.parametrize(
    ("line", "expected_inputs"),
    [
        ("③を押す", ["X1を押す"]),
        ("楽しかった😊また会おう", ["楽しかった", "また会おう"]),
        ("log%d.txtとX1を消す", ["X2とX1を消す"]),
        ("%d個を消す", ["42個を消す"]),
        ("https://example.com/wiki/京都を見て", ["X1を見て"]),
        ("~/docs/書類/表.txtと%名前%を消す", ["X1とX2を消す"]),
        ("古い見積もり.pdfと在庫_旧を消す", ["X1とX2を消す"]),
        ("父の家計簿.csvを消す", ["父のX1を消す"]),
        ("設定ファイルapp.tomlを消す", ["設定ファイルapp.tomlを消す"]),
        ("\\rho と\\nu を図\\ref{図:a}に描く", ["X1 とX2 を図X3に描く"]),
        ("cat a | wc -l を使う", ["X1 を使う"]),
        ('"a": "PDFを開く", "b": "3回押す"', ["PDFを開く", "3回押す"]),
        ("// read_file を呼ぶ", ["read_file を呼ぶ"]),
        ("開く/閉じるを選ぶ", ["開く", "閉じる", "X1を選ぶ"]),
        ("<rp>タグは古い。使わない。", ["タグは古い。", "使わない。"]),
        ("{k, plural, =0 {空} other {#冊}}を返す", ["空", "42冊", "X1を返す"]),
        ("母は「雨だ。帰ろう。」と言った。", ["雨だ。", "帰ろう。", "母はX1と言った。"]),
    ],
)
def test_the_model_reads_only_prose_and_nothing_is_deleted(line, expected_inputs):
    translator = FakeTranslator(str)
    translation = translator.translate(line)
    assert translator.inputs == expected_inputs
    expected = line.replace("「", "“").replace("」", "”")
    assert translation.text.replace(" ", "") == expected.replace(" ", "")  # a space is added after an address
    assert translation.warnings == ()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("<ruby>薔<rp>(</rp><rt>ば</rt><rp>)</rp>薇<rt>ら</rt></ruby>が咲く", "薔薇文咲文"),
        ("｜薔薇《ばら》が咲く", "薔薇文咲文"),
        ("|詩集《ゆき》|猫|", "|詩集《ゆき》|猫|"),
        ("童話《おおきな木》と詩集《ゆき》だ", "童話《文木》文詩集《ゆき》文"),
        ("<ruby>と<rt>は対だ。</ruby>で閉じる。", "<ruby>文<rt>文対文。</ruby>文閉文。"),
    ],
)
def test_only_a_reading_that_is_marked_as_ruby_is_deleted(line, expected):
    assert FakeTranslator(replace_kana).translate(line).text == expected


@pytest.mark.parametrize(
    ("line", "langs", "expected_inputs"),
    [
        ('  "done": "Saved {count} files",', ("en", "fr"), ["Saved X1 files"]),
        ('print("It works")', ("en", "fr"), ["It works"]),
        ("""She said "it's well-known" (twice).""", ("en", "fr"), ["""She said "it's well-known" (twice)."""]),
        ("Salt & Pepper left.", ("en", "fr"), ["Salt X1 Pepper left."]),
        ("Кто-то сказал: «да».", ("ru", "en"), ["Кто-то сказал: «да»."]),
        ("她喜欢《围城》,也喜欢猫。", ("zh", "ja"), ["她喜欢《围城》,也喜欢猫。"]),
        ("她 喜欢 猫 和 狗", ("zh", "ja"), ["她 喜欢 猫 和 狗"]),
        ("<p>நல்ல காலை.</p>", ("ta", "en"), ["நல்ல காலை."]),
    ],
)
def test_the_prose_of_other_languages_is_not_taken_for_syntax(line, langs, expected_inputs):
    translator = FakeTranslator(str, langs)
    assert translator.translate(line).text == line
    assert translator.inputs == expected_inputs


@pytest.mark.parametrize(
    ("line", "langs"),
    [
        ("00:00:01,000 --> 00:00:04,000", ("ja", "zh")),
        ("It rained.  We stayed in: １２", ("ja", "zh")),
        ("这个问题「很难」，有3万个答案。", ("ja", "zh")),
        ("我們今天去台北。", ("ja", "zh")),
        ("他是我的朋友。", ("ja", "zh")),
        ("これはとてもおいしい魚です。", ("zh", "en")),
        ("`rm -rf` <hr> Привет", ("en", "fr")),
    ],
)
def test_a_line_in_another_language_is_copied(line, langs):
    assert FakeTranslator(ignore_source, langs).translate(line).text == line


@pytest.mark.parametrize("line", ["東京大学", "設定完了。", "是非", "髙橋様", "自他共栄", "排他的論理和"])
def test_japanese_without_kana_is_translated(line):
    assert FakeTranslator(ignore_source).translate(line).text == ignore_source(line)


@pytest.mark.parametrize(
    ("line", "outputs", "target_language", "expected"),
    [
        ("「雨だ。帰る。」", {"雨だ。": "下雨了。", "帰る。": "回家。"}, "zh", "“下雨了。回家。”"),
        ("「雨だ。帰る。」", {"雨だ。": "Rain.", "帰る。": "I go."}, "en", "“Rain. I go.”"),
        ("「雨」と「雪」だ", {"「雨」と「雪」だ": '是"雨"和「雪”"'}, "zh", "是“雨”和“雪”"),
        ('"a": "雨と言う"', {"雨と言う": 'Say "rain".'}, "en", '"a": "Say “rain”"'),
        ("'開けない'", {"開けない": "Can't open"}, "en", "'Can’t open'"),
        ("題\r\n雨だ。Yes. 雨だ。", {"題": "标题。", "雨だ。": "下雨了。"}, "zh", "标题\r\n下雨了。Yes. 下雨了。"),
        ("<b>赤</b>を押す", {"赤": "红色。", "赤を押す": "按红色"}, "zh", "按<b>红色</b>"),
        ("<b>赤</b>を押す", {"赤": "红色", "赤を押す": "按红的", "X1を押す": "按 X1"}, "zh", "按<b>红色</b>"),
        ("\\emph{赤}を押す", {"赤": "红色", "赤を押す": "按红色"}, "zh", "按\\emph{红色}"),
        ("www.a.jp を見て", {"X1 を見て": "打开X1看看"}, "zh", "打开www.a.jp 看看"),
    ],
)
def test_the_parts_are_joined_in_the_conventions_of_the_target_language(line, outputs, target_language, expected):
    assert FakeTranslator(build_lookup_model(outputs), ("ja", target_language)).translate(line).text == expected


def test_without_keep_literals_the_model_reads_the_syntax():
    translator = FakeTranslator(ignore_source)
    assert translator.translate("  <b>3兆円</b>だ", keep_literals=False).text == "好" * 12
    assert translator.inputs == ["<b>3兆円</b>だ"]
