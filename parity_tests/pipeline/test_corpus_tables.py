"""Reading tables: quoting, header detection and column detection."""

import pytest

from parity_tests.pipeline.corpus_fixtures import (
    CLEAN_TSV,
    EN_FR_PAIRS,
    NUMBERED_ROWS,
    PAIRS,
    run_corpus_on,
    to_csv,
    to_tsv,
)
from torch_impl.corpus.options import ReadOptions
from torch_impl.corpus.read import read_pairs


@pytest.mark.parametrize(
    ("header", "columns"), [("初稿\t終稿\tJP1", "jp1 終稿"), ("zh-TW\tzh-CN\tja", "3 2"), ("", "3 2")]
)
def test_columns_option_resolves_an_ambiguous_table(tmp_path, header, columns):
    table = f"{header}\n" + to_tsv((zh + "吧", zh, ja) for ja, zh in PAIRS)
    result = run_corpus_on(tmp_path / "c.tsv", table, "--columns", *columns.split())
    assert result == (0, CLEAN_TSV, "kept 6 of 6 pairs\n")


@pytest.mark.parametrize(
    ("langs", "rows", "expected"),
    [
        ("zh en", [("我喜欢你", "i like you")], [("我喜欢你", "i like you")]),
        ("en zh", [("我喜欢你", "i like you")], [("i like you", "我喜欢你")]),
        ("ru ko", [(7, "고마워요", "Спасибо")], [("Спасибо", "고마워요")]),
        ("ja zh", [("東京大学", "东京大学")], [("東京大学", "东京大学")]),
        ("en fr", EN_FR_PAIRS, EN_FR_PAIRS),
        ("en fr", [("French", "English"), *((fr, en) for en, fr in EN_FR_PAIRS)], EN_FR_PAIRS),
        ("en fr", [("note", "target", "source"), *(("ok", fr, en) for en, fr in EN_FR_PAIRS)], EN_FR_PAIRS),
        ("src tgt", [("1 2 3", "3 2 1")], [("1 2 3", "3 2 1")]),
    ],
)
def test_columns_are_detected_for_any_language_pair(tmp_path, langs, rows, expected):
    assert run_corpus_on(tmp_path / "c.tsv", to_tsv(rows), "--langs", *langs.split()).out == to_tsv(expected)


@pytest.mark.parametrize("row", [('"違うと言った。', "他说不对。"), ('"はい"', '"是"')])
def test_quotes_in_an_unquoted_tsv_are_preserved(tmp_path, row):
    text = to_tsv([row, *PAIRS[:4]])
    assert run_corpus_on(tmp_path / "c.tsv", text).out == text


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8"])
@pytest.mark.parametrize("preceding_row_count", [0, 2000])
@pytest.mark.parametrize(
    "row", [("はい、\nそうです。", "是的。"), ("はい。", "对，\n\n是的。"), ('はい、\n"そう"です。', "对，\n是的。")]
)
def test_line_break_in_a_quoted_cell_does_not_end_the_row(tmp_path, row, preceding_row_count, encoding):
    rows = [*((f"猫が{number}匹。", f"{number}只猫。") for number in range(preceding_row_count)), row, *PAIRS[:4]]
    expected_rows = [[" ".join(cell.split()) for cell in cells] for cells in rows]
    assert run_corpus_on(tmp_path / "c.txt", to_csv(rows, "\t").encode(encoding)).out == to_tsv(expected_rows)


def test_multiline_cells_can_be_mixed_with_other_quoted_cells(tmp_path):
    table = to_csv([*((f"猫が\n{number}匹。", f"{number}只猫。") for number in range(5)), *PAIRS], "\t")
    expected = to_tsv((f"猫が {number}匹。", f"{number}只猫。") for number in range(5)) + CLEAN_TSV
    assert run_corpus_on(tmp_path / "c.txt", table).out == expected


def test_table_of_only_multiline_rows_is_read(tmp_path):
    rows = [("ja", "zh", "note"), *((f"猫が\n{number}匹。", f"{number}只\n猫。", "ok") for number in range(5))]
    expected = to_tsv((f"猫が {number}匹。", f"{number}只 猫。") for number in range(5))
    assert run_corpus_on(tmp_path / "c.tsv", to_csv(rows, "\t")).out == expected


def test_unmatched_quotes_do_not_merge_adjacent_rows(tmp_path):
    text = to_tsv([*PAIRS[:4], ("はい。", '"是的。'), ('いいえ。"', "不是。"), ("猫です。", '"是猫。')])
    assert run_corpus_on(tmp_path / "c.tsv", text).out == text


def test_read_pairs_yields_every_non_blank_row_unmodified(tmp_path):
    rows = [("おはよう。", ""), ("", "晚安。"), ("NA", "null"), (" ｶﾅ ", "假名"), *PAIRS, *PAIRS]
    (tmp_path / "c.tsv").write_bytes((to_tsv(rows) + "\t\nさようなら").encode())
    assert list(read_pairs([tmp_path / "c.tsv"], ReadOptions())) == [*rows, ("さようなら", "")]


@pytest.mark.parametrize(
    ("title_lines", "expected_message"),
    [
        ("対訳リスト\n\n", "line 1: skipped as a title: '対訳リスト'"),
        ("原文\t訳文\nja\tzh\n", "line 1: skipped as a title: '原文 訳文'"),
        ("\nExported\t2026\nja\tzh\n", "line 2: skipped as a title: 'Exported 2026'"),
    ],
)
def test_title_row_is_skipped_and_reported(tmp_path, title_lines, expected_message):
    _, stdout, stderr = run_corpus_on(tmp_path / "c.tsv", title_lines + CLEAN_TSV)
    assert stdout == CLEAN_TSV and expected_message in stderr


def test_rows_with_text_only_in_other_columns_are_counted(tmp_path):
    _, stdout, stderr = run_corpus_on(
        tmp_path / "c.tsv", to_tsv([("id", "zh", "ja"), *NUMBERED_ROWS, (7, "", ""), (8, "", "")])
    )
    assert stdout == CLEAN_TSV and "skipped 2 of its rows" in stderr


@pytest.mark.parametrize("header", ["", "ja\tzh\n", "原文\t訳文\n"])
@pytest.mark.parametrize("row", [("原文", "译文"), ("入力", "输出")])
@pytest.mark.parametrize("row_index", [1, 3])
def test_row_below_a_sentence_pair_is_not_a_header(tmp_path, header, row, row_index):
    glossary = [("手紙", "信"), ("切符", "车票"), ("パン", "面包"), ("新聞", "报纸")]
    glossary.insert(row_index, row)
    assert run_corpus_on(tmp_path / "c.tsv", header + to_tsv(glossary)) == (0, to_tsv(glossary), "kept 5 of 5 pairs\n")


@pytest.mark.parametrize(
    "header",
    [
        "翻訳前 翻訳後",
        "翻訳元 翻訳先",
        "源文本 目标文本",
        "日文原文 中文翻译",
        "原文（日本語） 訳文（中国語）",
        "用語 訳語",
    ],
)
def test_common_header_labels_are_recognized(tmp_path, header):
    assert run_corpus_on(tmp_path / "c.tsv", to_tsv([header.split(), *PAIRS])) == (0, CLEAN_TSV, "kept 6 of 6 pairs\n")


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("last_pair", [("新聞", "报纸"), ("駅", "車站")])
def test_column_order_of_a_kanji_glossary_is_detected(tmp_path, step, last_pair):
    glossary = [("手紙", "信"), ("汽車", "火車"), last_pair]
    assert run_corpus_on(tmp_path / "c.tsv", to_tsv(pair[::step] for pair in glossary)).out == to_tsv(glossary)


@pytest.mark.parametrize("preceding_row_count", [0, 1500])
@pytest.mark.parametrize("unmatched_quote_row", ["", '"はい\t是\n'])
@pytest.mark.parametrize(
    ("ja", "quoted_cell"), [('"猫"です', '"""猫""です"'), ("1,200円", '"1,200円"'), ("猫\tだ", '"猫\tだ"')]
)
def test_cell_that_requires_quoting_is_unquoted_at_any_row(
    tmp_path, preceding_row_count, unmatched_quote_row, ja, quoted_cell
):
    unquoted_rows = to_tsv((f"猫が{number}匹。", f"{number}只猫。") for number in range(preceding_row_count + 2))
    (tmp_path / "c.tsv").write_bytes(f"{unmatched_quote_row}{unquoted_rows}{quoted_cell}\t是猫\n".encode())
    assert list(read_pairs([tmp_path / "c.tsv"], ReadOptions()))[-1] == (ja, "是猫")


def test_doubled_quotes_are_preserved_in_a_tsv_with_unescaped_quotes(tmp_path):
    text = to_tsv(
        [*((f'"{number}"と書く。', f'写"{number}"。') for number in range(3)), ("「誰？」「僕だ」", '"谁？""是我"')]
    )
    assert run_corpus_on(tmp_path / "c.tsv", text).out == text
