"""Corpus cleaning: which pairs are dropped, which are kept, and how they are counted."""

from collections import Counter
from itertools import count, islice
from pathlib import Path

import pytest

from parity_tests.pipeline.command_line import assert_input_error
from parity_tests.pipeline.corpus_fixtures import CLEAN_TSV, PAIRS, run_corpus_on, to_csv, to_tsv
from reference.errors import InputError
from torch_impl.corpus.clean import clean_entries
from torch_impl.corpus.entry import Entry
from torch_impl.corpus.options import ReadOptions
from torch_impl.corpus.read import read_pairs

LANGS = ("ja", "zh")


def clean_pairs(pairs, langs, drop_counts, **options):
    entries = (Entry("c.tsv, line", number, *pair) for number, pair in enumerate(pairs, 1))
    return clean_entries(entries, langs, drop_counts, **options)


@pytest.mark.parametrize(
    ("pair", "reason"),
    [
        (("おはよう。", "\u200b "), "empty side"),
        (("駅はどこですか？ ", "车站在哪里？"), "duplicate"),
        (("あ" * 501, "啊" * 400), "overlong"),
        (("はい。", "这句话很长，" * 8), "unbalanced"),
        (("Where is it?", "在哪里？"), "wrong language"),
        (("这是我的车。", "这是我的车。"), "wrong language"),
        (("雨が降りました。", "雨が降りました。"), "wrong language"),
        (("os.path.join() 関数 (Python 3)",) * 2, "untranslated"),
        (("旅行の予定", "旅行の予定"), "untranslated"),
        (("荷物は14日に届きます。", "包裹17日送到。"), "number mismatch"),
        (("客は三人です。", "客人有五位。"), "number mismatch"),
        (("料金は３万円です。", "费用是3,000日元。"), "number mismatch"),
        (("2025年6月に開業します。", "将于2025年8月开业。"), "number mismatch"),
        (("{user}さんが参加しました。", "{group}已加入。"), "placeholder mismatch"),
        (("あと%d回です。", "还剩%s次。"), "placeholder mismatch"),
        (("%sを%sに変更します。", "更改为%s。"), "placeholder mismatch"),
        (("{0}を保存しました。", "已保存。"), "placeholder mismatch"),
        (("保存しました。", "已保存%(name)s。"), "placeholder mismatch"),
    ],
)
def test_invalid_pair_is_dropped_and_counted(tmp_path, pair, reason):
    summary = f"kept 6 of 7 pairs; dropped 1 {reason}\n"
    assert run_corpus_on(tmp_path / "c.tsv", to_tsv([*PAIRS, pair])) == (0, to_tsv(PAIRS), summary)


@pytest.mark.parametrize(
    "pair",
    [
        ("関係者以外立入禁止", "闲人免进"),
        ("注意", "注意"),
        ("os.path.expanduser() を参照", "参见 os.path.expanduser()"),
        ("「すし」の意味は？", "“すし”是什么意思？"),
        ("駅はどこですか？", "请问车站在哪儿？"),
        ("どうもありがとうございました。", "谢谢。"),
        ("あ" * 500, "啊" * 300),
        ("料金は3万円です。", "费用是30,000日元。"),
        ("午後4時に閉まります。", "16点关门。"),
        ("椅子が12脚あります。", "有十二把椅子。"),
        ("1987年4月1日に発足した。", "成立于1987.4.1。"),
        ("全品3割引きです。", "全场七折。"),
        ("2人で行きます。", "我们一起去。"),
        ("%sに%d件あります。", "有%2$d条在%1$s。"),
        ("{a}と{b}、先に{a}です。", "{b}和{a}。"),
        ("成功率は50%です。", "成功率为百分之五十。"),
        ("集合{りんご, 梨}を考えます。", "考虑集合{苹果, 梨}。"),
        ("https://example.org/%E7%8C%AB を参照", "参见 https://example.org/cat"),
    ],
)
def test_unusual_but_valid_pair_is_kept(tmp_path, pair):
    assert run_corpus_on(tmp_path / "c.tsv", to_tsv([*PAIRS, pair])).out == to_tsv([*PAIRS, pair])


def test_length_ratio_filter_weights_han_characters(tmp_path):
    text = "塞翁失马，焉知非福。\tA setback may well turn out to be a blessing in disguise, as the saying goes.\n"
    assert run_corpus_on(tmp_path / "c.tsv", text, "--langs", "zh", "en").out == text


def test_dropping_over_half_of_the_rows_is_an_error_with_reason_and_remedy(tmp_path):
    status, _, stderr = run_corpus_on(tmp_path / "c.tsv", to_tsv(PAIRS), "--columns", "2", "1", "--trust-corpus")
    assert status == 2 and "wrong language" in stderr and "--columns" in stderr


def test_duplicates_do_not_count_toward_the_drop_limit(tmp_path):
    result = run_corpus_on(tmp_path / "c.tsv", to_tsv(PAIRS * 5))
    assert result == (0, to_tsv(PAIRS), "kept 6 of 30 pairs; dropped 24 duplicate\n")


def test_dev_sources_are_excluded_from_training():
    drop_counts = Counter()
    dev_source = PAIRS[0][0]
    pairs = [(f" {dev_source}", "猫睡着了。"), *PAIRS]
    assert list(clean_pairs(pairs, LANGS, drop_counts, dev_sources={dev_source})) == PAIRS[1:]
    assert drop_counts == {"in the dev set": 2}
    with pytest.raises(InputError, match="left nothing.*dev set"):
        list(clean_pairs(PAIRS, LANGS, Counter(), dev_sources=dict(PAIRS)))


def test_oversized_row_is_dropped_before_normalization(monkeypatch):
    lengths = []
    drop_counts = Counter()
    monkeypatch.setattr("torch_impl.corpus.clean.normalize", lambda text: lengths.append(len(text)) or text)
    assert list(clean_pairs([("あ" + "\u0301\u0323" * 100_000, "啊"), *PAIRS], LANGS, drop_counts)) == PAIRS
    assert drop_counts == {"overlong": 1} and max(lengths) < 100


def test_whitespace_does_not_count_toward_the_length_limit():
    assert list(clean_pairs([("はい" + " " * 5000, "是")], LANGS, Counter())) == [("はい", "是")]


def test_cleaning_consumes_its_input_lazily():
    infinite_pairs = ((f"{number}個です", f"{number}个") for number in count())
    assert list(islice(clean_pairs(infinite_pairs, LANGS, Counter()), 2)) == [("0個です", "0个"), ("1個です", "1个")]


def test_numbers_are_compared_by_value_in_other_languages(tmp_path):
    valid_pairs = [("Der Turm wiegt 1.250,5 Tonnen.", "The tower weighs 1,250.5 tons.")]
    pairs = [*valid_pairs, ("Der Zug hat 12 Wagen.", "The train has 21 cars.")]
    result = run_corpus_on(tmp_path / "c.tsv", to_tsv(pairs), "--langs", "de", "en")
    assert result == (0, to_tsv(valid_pairs), "kept 1 of 2 pairs; dropped 1 number mismatch\n")


def test_numbers_may_differ_if_the_task_is_not_translation(tmp_path):
    text = to_tsv([("2 + 3", "5"), ("{x} + 4", "9")])
    assert run_corpus_on(tmp_path / "c.tsv", text, "--langs", "src", "tgt").out == text


def test_read_pairs_keeps_the_rows_that_cleaning_drops(tmp_path):
    pairs = [*PAIRS, ("荷物は14日に届きます。", "包裹17日送到。"), ("{0}を保存しました。", "已保存。")]
    (tmp_path / "c.tsv").write_text(to_tsv(pairs), "utf-8")
    assert list(read_pairs([tmp_path / "c.tsv"], ReadOptions())) == pairs


def test_rejected_file_lists_each_dropped_row_with_its_location_and_reason(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [("ja", "zh"), *PAIRS, ("荷物は\n14日に\t届く。\x1b", "包裹17日送到。"), PAIRS[0]]
    result = run_corpus_on(Path("c.csv"), to_csv(rows), "--rejected", "dropped.tsv")
    assert result == (0, to_tsv(PAIRS), "kept 6 of 8 pairs; dropped 1 number mismatch, 1 duplicate\n")
    expected_rows = [
        ("c.csv, line 8", "number mismatch", r"荷物は\n14日に\t届く。\x1b", "包裹17日送到。"),
        ("c.csv, line 10", "duplicate", *PAIRS[0]),
    ]
    assert Path("dropped.tsv").read_text("utf-8") == to_tsv(expected_rows)


@pytest.mark.parametrize("name", ["c.tsv", "notes.txt"])
def test_rejected_file_never_overwrites_an_existing_file(tmp_path, name):
    (tmp_path / name).write_bytes(CLEAN_TSV.encode())
    assert_input_error(run_corpus_on(tmp_path / "c.tsv", CLEAN_TSV, "--rejected", tmp_path / name), "--rejected", name)
    assert (tmp_path / name).read_bytes() == CLEAN_TSV.encode()


def test_rejected_file_in_a_missing_directory_is_an_input_error(tmp_path):
    result = run_corpus_on(tmp_path / "c.tsv", CLEAN_TSV, "--rejected", tmp_path / "missing" / "dropped.tsv")
    assert_input_error(result, "--rejected", "missing")


def test_rejected_file_survives_an_error_only_if_it_has_rows(tmp_path):
    rejected_path = tmp_path / "dropped.tsv"
    assert_input_error(run_corpus_on(tmp_path / "c.tsv", "", "--rejected", rejected_path), "holds no pair")
    assert not rejected_path.exists()
    result = run_corpus_on(tmp_path / "c.tsv", "卵が6個\t8个鸡蛋\n", "--rejected", rejected_path)
    assert_input_error(result, "left nothing", "aligned")
    assert "number mismatch" in rejected_path.read_text("utf-8")
