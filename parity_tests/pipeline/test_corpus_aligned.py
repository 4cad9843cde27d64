"""Reading a corpus from two line-aligned files."""

import pytest

from parity_tests.pipeline.command_line import assert_input_error
from parity_tests.pipeline.corpus_fixtures import CLEAN_TSV, EN_FR_PAIRS, JA_LINES, ZH_LINES, run_corpus, to_csv, to_tsv
from reference.errors import InputError
from torch_impl.corpus.options import ReadOptions
from torch_impl.corpus.read import read_pairs


@pytest.mark.parametrize(("ja_suffix", "zh_suffix"), [("ja", "zh"), ("JA.txt", "zh_CN.txt")])
def test_unicode_line_separators_do_not_misalign_files(tmp_path, ja_suffix, zh_suffix):
    (tmp_path / f"c[1].{ja_suffix}").write_bytes(("赤い\r花と\u2028空\x85だ。\n" + JA_LINES + "\n\n").encode())
    (tmp_path / f"c[1].{zh_suffix}").write_bytes(("红花和天空。\n" + ZH_LINES.rstrip()).encode())
    assert run_corpus(tmp_path / "c[1]").out == "赤い 花と 空 だ。\t红花和天空。\n" + CLEAN_TSV


def test_unequal_line_counts_raise_before_the_first_pair(tmp_path):
    (tmp_path / "c.ja").write_bytes(("はい\n" + JA_LINES).encode())
    (tmp_path / "c.zh").write_bytes(ZH_LINES.encode())
    with pytest.raises(InputError, match=r"c\.ja has 7 lines and .*c\.zh has 6"):
        next(read_pairs([tmp_path / "c"], ReadOptions()))


def test_trailing_blank_line_does_not_hide_unequal_line_counts(tmp_path):
    (tmp_path / "c.ja").write_bytes(("はい\n" + JA_LINES).encode())
    (tmp_path / "c.zh").write_bytes((ZH_LINES + " \n").encode())
    assert_input_error(run_corpus(tmp_path / "c"), "has 7 lines", "has 6")


@pytest.mark.parametrize(
    "files",
    [
        {"source.txt": JA_LINES, "reference.txt": ZH_LINES},
        {"reference": ZH_LINES, "source": JA_LINES},
        {"b.zh": ZH_LINES, "a.ja": JA_LINES},
        {"a.csv": to_csv(zip(["日本語", *JA_LINES.split()])), "b.csv": to_csv(zip(["中文", *ZH_LINES.split()]))},
    ],
)
def test_two_single_column_files_are_read_as_line_aligned(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content.encode())
    assert run_corpus(*(tmp_path / name for name in files)) == (0, CLEAN_TSV, "kept 6 of 6 pairs\n")


def test_file_suffixes_determine_source_and_target(tmp_path):
    for side, name in enumerate(["a.en", "b.fr"]):
        (tmp_path / name).write_bytes(to_tsv([pair[side]] for pair in EN_FR_PAIRS).encode())
    assert run_corpus(tmp_path / "b.fr", tmp_path / "a.en", "--langs", "en", "fr").out == to_tsv(EN_FR_PAIRS)


def test_sentences_with_commas_are_not_parsed_as_csv(tmp_path):
    pairs = [*EN_FR_PAIRS, ("Yes.", "Oui.")]
    for side, name in enumerate(["source.txt", "reference.txt"]):
        (tmp_path / name).write_bytes(to_tsv([pair[side]] for pair in pairs).encode())
    assert run_corpus(tmp_path / "source.txt", tmp_path / "reference.txt", "--langs", "en", "fr").out == to_tsv(pairs)
