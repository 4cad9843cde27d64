"""The invariant: syntax is copied exactly and stays in order, whether or not a recognizer knows it, with any model."""

import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parity_tests.strategies import texts
from parity_tests.text.fake_models import ADVERSARIAL_MODELS, FakeTranslator, load_bundled_translator, replace_kana
from reference.text.amounts import find_amounts

PHRASES = {
    "ja": ["猫が", "窓を", "開けて、", "見た。", "そして", "犬と", "「行く」と", "の本", "を消す", "保存"],
    "zh": ["猫", "打开窗户，", "看见了。", "的书"],
    "en": [" the cat ", " opened it, ", " and left. ", " Save "],
    "ru": [" кошка ", " открыла, ", " и ушла. "],
}
# No recognizer has any of these delimiters, so the runs that they enclose have no freedom to move.
UNKNOWN_DELIMITERS = [*"⟦⟧⟪⟫⦃⦄§¤‡¦¬^⌘☂∴￤", "@@", "^^", "<|", "|>", "=>", ";;", "##", "\\^"]
SYNTAX_CHARACTERS = "#*<=>@[\\]^_`{|}§⟦⟧★"

unknown_runs = st.builds(
    "{}{}{}".format,
    st.sampled_from(UNKNOWN_DELIMITERS),
    st.text("abＡ19 =:,.;/+!?()-", max_size=6),
    st.sampled_from(UNKNOWN_DELIMITERS),
)
arbitrary_runs = st.text(SYNTAX_CHARACTERS + "abns01 %$&+-~/.,:;!?()\"'", min_size=1, max_size=8)


@st.composite
def lines_with_runs(draw, runs, language="ja"):
    """Draw a line in which phrases of `language` alternate with `runs`. Return the line and its runs."""
    phrases = st.sampled_from(PHRASES[language])
    drawn_runs = draw(st.lists(runs, min_size=1, max_size=4))
    line = draw(st.just("") | phrases)
    for run in drawn_runs[:-1]:
        line += run + draw(phrases)
    return line + drawn_runs[-1] + draw(st.just("") | phrases), drawn_runs


def assert_runs_in_order(runs, translation):
    assert re.search(".*".join(map(re.escape, runs)), translation)


def count_syntax_characters(text):
    return Counter(character for character in text if character in SYNTAX_CHARACTERS)


@pytest.mark.parametrize("model_name", ADVERSARIAL_MODELS)
@settings(max_examples=50)
@given(case=lines_with_runs(unknown_runs), beam=st.sampled_from([1, 4]))
def test_unknown_syntax_is_copied_in_order_and_never_reaches_the_model(model_name, case, beam):
    line, runs = case
    translator = FakeTranslator(ADVERSARIAL_MODELS[model_name])
    translation = translator.translate(line, beam=beam).text
    assert_runs_in_order(runs, translation)
    assert count_syntax_characters(translation) == count_syntax_characters(line)
    assert not set("".join(UNKNOWN_DELIMITERS)) & set("".join(translator.inputs))


@settings(max_examples=25)
@given(lines_with_runs(unknown_runs))
def test_unknown_syntax_is_copied_in_order_with_the_bundled_model(case):
    line, runs = case
    assert_runs_in_order(runs, load_bundled_translator().search(line)[0][0].text)


@pytest.mark.parametrize("langs", [("zh", "en"), ("en", "fr"), ("ru", "en")])
@settings(max_examples=50)
@given(data=st.data(), model_name=st.sampled_from(list(ADVERSARIAL_MODELS)))
def test_unknown_symbols_are_copied_in_order_in_other_languages(langs, data, model_name):
    runs = unknown_runs.map(lambda run: run.replace(" ", ""))  # between spaces, a Latin word may be prose
    line, runs = data.draw(lines_with_runs(runs, langs[0]))
    assert_runs_in_order(runs, FakeTranslator(ADVERSARIAL_MODELS[model_name], langs).translate(line).text)


@settings(max_examples=200)
@given(case=lines_with_runs(arbitrary_runs), model_name=st.sampled_from(list(ADVERSARIAL_MODELS)))
def test_no_syntax_character_is_lost_or_added(case, model_name):
    line, _ = case
    translation = FakeTranslator(ADVERSARIAL_MODELS[model_name]).translate(line).text
    assert count_syntax_characters(translation) == count_syntax_characters(line)


POSITIONAL_ARGUMENTS = ["%s", "%d", "%5.2f", "{}"]
KNOWN_SYNTAX = [
    *POSITIONAL_ARGUMENTS,
    *["%1$s", "%(name)s", "{{count}}", "{ユーザー名}", "${HOME}", "&amp;", "&#x3042;", "\\V[12]", "<%= user %>", "$2"],
    *["<Enter>", "<img src='a.png'/>", "<br>", "\\n", "\t", "\r\n", "{\\an8}", "<!-- 注 -->"],
    *["`ls  -ｌ`", "``a`b``", "<code>x < 1。</code>"],
    *["https://example.com/a_(b)?q=1", "a.b@example.jp", "C:\\new\\山田\\t.txt"],
    *["read_file", "3.11.7", "03-1234-5678", "안녕 하세요", "Привет", "👩\u200d💻", "②", "‡"],
]
TAG_PAIRS = [("<b>", "</b>"), ('<a href="/x">', "</a>"), ("[", "](/docs)"), ("**", "**"), ("\\C[2]", "\\C[0]")]
TAGS = [tag for pair in TAG_PAIRS for tag in pair]
AMOUNTS = {"３．５ｍｇ": 3.5, "7兆円": 7e12, "二千十九年": 2019, "1万4千人": 14_000, "1,250円": 1250, "38度": 38}


@st.composite
def marked_up_parts(draw, depth=2):
    """Draw a list of phrases, amounts, known syntax and balanced tags."""
    phrases = st.sampled_from(PHRASES["ja"][:7])
    parts = []
    for _ in range(draw(st.integers(1, 3))):
        if depth > 0 and draw(st.booleans()):
            opening, closing = draw(st.sampled_from(TAG_PAIRS))
            content = draw(marked_up_parts(depth - 1)) if opening.startswith("<") else []
            parts += [opening, draw(phrases), *content, closing, "を"]
        else:
            parts += [draw(st.sampled_from([*KNOWN_SYNTAX, *AMOUNTS])), draw(phrases)]
    return parts


def are_tags_balanced(text):
    tags = "".join(re.findall("</?[ab](?=[ >])", text))
    while (reduced := re.sub(r"<(.)</\1", "", tags)) != tags:
        tags = reduced
    return tags == ""


@pytest.mark.parametrize("model_name", ADVERSARIAL_MODELS)
@settings(max_examples=40)
@given(parts=marked_up_parts(), beam=st.sampled_from([1, 2, 4]))
def test_known_syntax_and_amounts_are_kept_with_any_model(model_name, parts, beam):
    line = "".join(parts)
    translation = FakeTranslator(ADVERSARIAL_MODELS[model_name]).translate(line, beam=beam).text
    for syntax in set(parts) & {*KNOWN_SYNTAX, *TAGS}:
        assert translation.count(syntax) == line.count(syntax)
    positional_argument = re.compile("|".join(map(re.escape, POSITIONAL_ARGUMENTS)))
    assert positional_argument.findall(translation) == positional_argument.findall(line)
    assert are_tags_balanced(translation)
    assert not re.search("X[0-9]", translation)
    values = {float(amount.value) for language in ("ja", "zh") for amount in find_amounts(translation, language)}
    assert {AMOUNTS[part] for part in parts if part in AMOUNTS} <= values


@pytest.mark.parametrize("langs", [("ja", "zh"), ("zh", "en"), ("en", "fr"), ("xx", "yy")])
@settings(max_examples=50)
@given(
    parts=st.lists(
        texts | st.sampled_from([*KNOWN_SYNTAX, *PHRASES["ja"], *AMOUNTS, *TAGS, *"「」（）。"]), max_size=8
    ),
    output=texts,
)
def test_any_line_and_output_keep_the_line_breaks_and_have_no_other_control_character(langs, parts, output):
    line = "".join(parts)
    translation = FakeTranslator(lambda sentence: output, langs).translate(line).text
    assert re.findall("\r?\n", translation) == re.findall("\r?\n", line)
    assert not re.search("[\0-\x08\x0b\x0c\x0e-\x1a\x1c-\x1f\x7f-\x9f\u2028\ud800-\udfff]", translation)


@pytest.mark.parametrize(
    "unit",
    [
        "<b>あ",
        "「あ",
        "あ」",
        "`あ",
        "{あ",
        "[あ](",
        "1,",
        "一",
        "a.",
        "a@",
        "😊あ",
        "\u0301\u0316",
        " ",
        "я ",
        "【あ",
        "猫/",
    ],
)
def test_a_long_repetition_is_translated(unit):
    assert FakeTranslator(replace_kana).translate(unit * 1000 + "。猫だ。").text.endswith("猫文。")
