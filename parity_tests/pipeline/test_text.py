"""The text handling and the tokenizer that both twins share."""

import io
import unicodedata

import pytest
from hypothesis import given
from sentencepiece import SentencePieceTrainer

from parity_tests.strategies import texts
from reference.config import END, UNKNOWN
from reference.runtime.model_folder import load_model
from reference.runtime.paths import get_data_path
from reference.runtime.tokenizer import Tokenizer
from reference.text.languages import has_words
from reference.text.normalization import normalize
from reference.text.sentences import MAX_SENTENCE_CHARACTERS, split_sentences
from torch_impl.corpus.vocabulary import train_tokenizer

SENTENCES = get_data_path("sample-dev.tsv").read_text(encoding="utf-8").split()


@pytest.fixture(scope="module", params=["bundled", "trained"])
def tokenizer(request):
    return load_model().tokenizer if request.param == "bundled" else train_tokenizer([*SENTENCES, "a b\u2581"], 300)


@given(text=texts)
def test_the_tokenizer_round_trips_any_text(tokenizer, text):
    for variant in (text, f" {text}\u2581 \u2581{text} "):
        [ids] = tokenizer.encode([variant])
        assert ids[-1] == END < min(ids[:-1], default=END + 1)
        assert tokenizer.decode(ids) == variant


def test_no_allowed_token_decodes_to_a_control_character(tokenizer):
    allowed = "".join(tokenizer.decode([index]) for index, is_banned in enumerate(tokenizer.banned()) if not is_banned)
    assert "の" in allowed
    assert not [character for character in allowed if unicodedata.category(character) == "Cc"]


def test_a_default_sentencepiece_model_is_renumbered():
    proto = io.BytesIO()
    SentencePieceTrainer.train(sentence_iterator=iter(SENTENCES), model_writer=proto, vocab_size=900, minloglevel=2)
    tokenizer = Tokenizer(proto.getvalue())
    known, unknown = tokenizer.encode([SENTENCES[0], "饕"])
    assert len(tokenizer) == 901
    assert tokenizer.decode(known) == SENTENCES[0]
    assert unknown[-2:] == [UNKNOWN, END]


@given(texts)
def test_normalization_is_idempotent_and_removes_control_characters(text):
    normalized = normalize(text)
    assert normalize(normalized) == normalized
    assert not [character for character in normalized if unicodedata.category(character) in ("Cc", "Zl", "Zp")]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ｶﾞｲﾄﾞ", "ガイド"),
        ("か\u3099", "が"),
        ("ト゛アのヘ゜ンキ、あ゛", "ドアのペンキ、あ゛"),
        ("ＡＢ１２", "AB12"),
        ("約３．１４と１，９８０円、ｈｔｔｐ：／／ａ．ｊｐ", "約3.14と1,980円、http://a.jp"),
        ("　１．５錠と0．25g", "1.5錠と0.25g"),
        ("⾞で神⼾の⻄へ", "車で神戸の西へ"),
        ("⽤⼾和⻓城", "用户和长城"),
        ("辻\U000e0100さんの神\ufe00社", "辻さんの神社"),
        ("パス\xadワ\u200dー\u2060ド", "パスワード"),
        ("❤\ufe0f👩\u200d💻", "❤\ufe0f👩\u200d💻"),
        ("５㎞、２０㎡、３㌔、㈱", "5km、20m²、3キロ、(株)"),
        ("か\u3099" * 300 + "。" + "か\u3099" * 300, "が" * 300 + "。" + "が" * 300),
        ("１０．ＵＳＢは１２．５％", "10．USBは12.5％"),
        ("１．はじめに：Ａ，Ｂ和2019，2020", "1．はじめに：A，B和2019，2020"),
        ("好，是！（？）", "好，是！（？）"),
        (" a\r\u2028b\t", "a b"),
    ],
)
def test_equivalent_characters_are_normalized(text, expected):
    assert normalize(text) == expected


@given(texts)
def test_splitting_loses_nothing_but_spaces(text):
    sentences = split_sentences(normalize(text * 30), "ja")
    unify_periods = str.maketrans(".．", "。。", " ")
    assert "".join(sentences).translate(unify_periods) == normalize(text * 30).translate(unify_periods)
    assert all(sentences)
    assert all(len(sentence) <= MAX_SENTENCE_CHARACTERS for sentence in sentences if has_words(sentence, "ja"))


@pytest.mark.parametrize(
    "sentences",
    [
        ["雨が降った。", "試合は中止だ。"],
        ["彼は「行く。すぐ行く。」と言った。", "本当？！", "うん"],
        ["「行く。」", "「待って。」", "彼は止まった。"],
        ["残念だ:(雨が降った。", "試合は中止だ。"],
        ["何ですか？と彼は聞いた。", "本当?", "とても驚いた。"],
        ["Yahoo!ニュースとwww．example．comを見た。"],
        ["値は3.14で、os.pathのa?.bを使う。"],
        ["「閉じない。", *["長い文が続く。"] * 40],
        ['彼は"行こう。すぐに。"と言った。', "雨だ。"],
        ["Acme Inc. の社長だ。"],
        ['13"を買った。', "軽い。", '15"は重い。'],
        ["【注意】", "窓を閉める。", "【設定】を開く。"],
        ["「雨だ。帰ろう」", "彼は立った。", "「雨だ。帰ろう」と言った。"],
        ["あ" * 150 + "、", "い" * 150],
    ],
)
def test_a_line_is_split_at_sentence_ends(sentences):
    assert split_sentences("".join(sentences), "ja") == sentences


@pytest.mark.parametrize(
    "sentences",
    [
        ["Thank you!", "ありがとう。", "I like cats.", "犬も。"],
        ['She left."', "He sat down.", 'He asked "why?"'],
        ["Шёл дождь.", "Матч отменили."],
        ["It rained.", "I'm sad!", "NASA left."],
        ["Mr. Smith met Dr. J. Jones.", 'He said "no."', "Why?"],
    ],
)
def test_a_line_is_split_at_ascii_sentence_ends(sentences):
    assert split_sentences(" ".join(sentences), "ja") == sentences


def test_a_period_after_japanese_ends_a_sentence_in_any_width():
    assert split_sentences("風が強い.窓を閉めた．設定.jsonを.NETで読む...", "ja") == [
        "風が強い。",
        "窓を閉めた。",
        "設定.jsonを.NETで読む...",
    ]
