"""Reading corpus files: every supported format yields the same pairs, and an invalid file is an input error."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import subprocess
import sys
import unicodedata
import zipfile
from xml.sax.saxutils import escape

import pytest

from parity_tests.pipeline.command_line import assert_input_error
from parity_tests.pipeline.corpus_fixtures import (
    CLEAN_TSV,
    EN_FR_PAIRS,
    JA_LINES,
    NUMBERED_ROWS,
    PAIRS,
    SWAPPED_PAIRS,
    ZH_LINES,
    build_tar,
    build_zip,
    run_corpus,
    run_corpus_on,
    to_csv,
    to_tsv,
)
from torch_impl.corpus.options import ReadOptions
from torch_impl.corpus.read import read_pairs


def to_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def build_tmx(units, prolog=""):
    tuv = '<tuv xml:lang="{}"><note>x</note><seg>{}</seg></tuv>'
    body = ""
    for unit in units:
        variants = "".join(tuv.format(lang, text) for lang, text in unit.items())
        body += f"<tu>{variants}</tu>"
    return f'{prolog}<tmx version="1.4"><header/><body>{body}</body></tmx>'


def build_xliff_1(pairs, languages):
    unit = (
        '<trans-unit id="1"><source><bpt id="1">&lt;i&gt;</bpt>{}</source><target><g id="1">{}</g></target>'
        "<alt-trans><source>前</source><target>前</target></alt-trans><note>注</note></trans-unit>\n"
    )
    body = "".join(unit.format(*map(escape, pair)) for pair in pairs)
    namespace = 'xmlns="urn:oasis:names:tc:xliff:document:1.2"'
    return f"<xliff {namespace}><file {languages}><body><group>{body}</group></body></file></xliff>"


def build_xliff_2(pairs):
    segment = '<segment><source><pc id="1">{}</pc><!-- c --></source><target>{}</target></segment>'
    body = "".join(segment.format(*map(escape, pair)) for pair in pairs)
    root = 'xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" srcLang="ja" trgLang="zh-CN"'
    return f'<{root}><file id="f"><unit id="u">{body}</unit></file></xliff>'


TMX_UNITS = [{"zh-CN": escape(zh), "en": "x", "JA-JP": f"<ut>{{1}}</ut><hi>{escape(ja)}</hi>"} for ja, zh in PAIRS]
RECORDS = [{"ja": ja, "zh": zh} for ja, zh in PAIRS]
VALID_FILES = {
    "plain.tsv": CLEAN_TSV,
    "swapped": to_tsv(SWAPPED_PAIRS),
    "jparacrawl.txt": to_tsv((f"site{index}.example", 0.5, zh, ja) for index, zh, ja in NUMBERED_ROWS),
    "tatoeba.tsv": "\ufeff"
    + to_tsv((index, ja, index + 90, zh) for index, zh, ja in NUMBERED_ROWS).replace("\n", "\r\n"),
    "codes-in-every-row.tsv": to_tsv(("jpn", ja, "cmn", zh) for ja, zh in PAIRS),
    "chinese-labels.tsv": to_tsv(("日常", ja, zh) for ja, zh in PAIRS),
    "old-mac.tsv": CLEAN_TSV.replace("\n", "\r"),
    "blanks.tsv": "\n" + CLEAN_TSV.replace("\n", "\n \n\t\n"),
    "decomposed.tsv": unicodedata.normalize("NFD", CLEAN_TSV),
    "fast-align.txt": CLEAN_TSV.replace("\t", " ||| "),
    "numbered.CSV": "\ufeff" + to_csv([[], ["No", "中文", "日本語"], *NUMBERED_ROWS, ["", "", ""]]),
    "semicolons.csv": to_csv([("JA ", "zh_CN"), *PAIRS], ";"),
    "pipes.csv": to_csv([("Japanese text", "中文（简体）"), *PAIRS], "|"),
    "roles-reversed.csv": to_csv([("source", "target"), *SWAPPED_PAIRS]),
    "text-and-translation.csv": to_csv([("text", "translation"), *PAIRS]),
    "numbered-sides.tsv": to_tsv([("id", "sentence1", "sentence2"), *NUMBERED_ROWS]),
    "excel-table.csv": to_csv([("列1", "列2"), *PAIRS]),
    "unicode-text.txt": to_csv([("ja", "zh"), *PAIRS], "\t").encode("utf-16"),
    "notepad-unicode.txt": CLEAN_TSV.encode("utf-16"),
    "spreadsheet.tsv": to_csv(PAIRS, "\t"),
    "all-quoted.tsv": to_csv(PAIRS, "\t", quoting=csv.QUOTE_ALL),
    "hub.jsonl": to_json_lines({"id": index, "translation": {"zh": zh, "ja": ja}} for index, zh, ja in NUMBERED_ROWS),
    "unknown-keys.jsonl": to_json_lines({"b": zh, "tags": ["x"], "a": ja} for ja, zh in PAIRS),
    "array.json": json.dumps([{"zh": zh, "ja": ja} for ja, zh in PAIRS], indent=2),
    "one-line.json": json.dumps([{"translation": {"ja": ja, "zh": zh}} for ja, zh in PAIRS]),
    "arrays.json": json.dumps(SWAPPED_PAIRS),
    "arrays.jsonl": to_json_lines(PAIRS),
    "lines.json": to_json_lines({"src": ja, "tgt": zh} for ja, zh in PAIRS),
    "mapping.json": json.dumps(dict(PAIRS), indent=2),
    "minified-mapping.json": json.dumps(dict(SWAPPED_PAIRS)),
    "namespaced-mapping.json": json.dumps({"translation": {"menu": dict(PAIRS[:2]), "help": dict(PAIRS[2:])}}),
    "wrapped.json": json.dumps({"meta": {"version": 2}, "tags": ["a"], "data": RECORDS}, indent=2),
    "wrapped-with-languages.json": json.dumps({"source": "ja", "target": "zh", "result": {"items": RECORDS}}),
    "mapping-with-languages.json": json.dumps({"source": "ja", "target": "zh", "entries": dict(PAIRS)}),
    "records-by-id.json": json.dumps({f"line{index}": record for index, record in enumerate(RECORDS)}, indent=2),
    "parallel-arrays.json": json.dumps({"name": "demo", "zh": ZH_LINES.split(), "ja": JA_LINES.split()}),
    "i18next-resources.json": json.dumps(
        {
            "ja": {"translation": {f"key{index}": ja for index, _, ja in NUMBERED_ROWS}},
            "zh-CN": {"translation": {f"key{index}": zh for index, zh, _ in reversed(NUMBERED_ROWS)}},
        }
    ),
    "version-1.xlf": build_xliff_1(PAIRS, 'source-language="ja-JP" target-language="zh-CN"'),
    "from-chinese.xliff": build_xliff_1(SWAPPED_PAIRS, 'source-language="zh-Hans" target-language="ja"'),
    "no-target-language.xlf": build_xliff_1(PAIRS, 'source-language="ja"'),
    "version-2.xlf": build_xliff_2(PAIRS),
    "quoted-text-cells.tsv": to_csv([("id", "zh", "ja"), *NUMBERED_ROWS], "\t", quoting=csv.QUOTE_NONNUMERIC),
    "unquoted-header.tsv": "id\tzh\tja\n" + to_csv(NUMBERED_ROWS, "\t", quoting=csv.QUOTE_NONNUMERIC),
    "pages.tsv": to_tsv((f"https://ja.example.org/wiki/ねこ{index}", zh, ja) for index, zh, ja in NUMBERED_ROWS),
    "files.tsv": to_tsv(
        (ja, zh, f"資料/はじめに{index}.md", f"zh.example.org/猫{index}") for index, zh, ja in NUMBERED_ROWS
    ),
    "memory.tmx": build_tmx(TMX_UNITS, '<!DOCTYPE tmx SYSTEM "tmx14.dtd">'),
    "utf-16.tmx": build_tmx(TMX_UNITS, '<?xml version="1.0" encoding="UTF-16"?>').encode("utf-16"),
    "対訳 (copy [2]).tsv.gz": gzip.compress(CLEAN_TSV.encode()),
    "c.csv.bz2": bz2.compress(to_csv(PAIRS).encode()),
    "c.tmx.XZ": lzma.compress(build_tmx(TMX_UNITS).encode()),
    "c.tar.gz": build_tar({"c/LICENSE.txt": "terms", "c/._c.txt": b"\xff", "c/c.txt": CLEAN_TSV}),
    "moses.tar": build_tar(
        {"c.zh.gz": gzip.compress(ZH_LINES.encode()), "c.ja.gz": gzip.compress(JA_LINES.encode())}, ""
    ),
    "opus.txt.zip": build_zip({"README": "terms", "D.ja-zh.ja": JA_LINES, "D.ja-zh.zh": ZH_LINES, "D.ja-zh.ids": "1"}),
}


@pytest.mark.parametrize("name", VALID_FILES)
def test_every_supported_format_yields_the_same_pairs(tmp_path, name):
    assert run_corpus_on(tmp_path / name, VALID_FILES[name]) == (0, CLEAN_TSV, "kept 6 of 6 pairs\n")


NEWLINES = b"\n" * 6_000_000
ENTITIES = '<!DOCTYPE tmx [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;&a;&a;">]>'
INVALID_FILES = {
    "empty.tsv": ("", "holds no pair"),
    "header-only.csv": ("ja,zh\n", "holds no pair"),
    "one-column.tsv": (JA_LINES, "no second column"),
    "train.ja": (JA_LINES, "by their prefix"),
    "two-translations.tsv": (to_tsv((ja, zh, zh + "吧") for ja, zh in PAIRS), "--columns"),
    "two-scripts.csv": (to_csv([("ja", "zh-CN", "zh-TW"), *((ja, zh, zh) for ja, zh in PAIRS)]), "--columns"),
    "other-languages.tsv": (to_tsv(EN_FR_PAIRS), "--langs"),
    "tab-in-sentence.tsv": (CLEAN_TSV + "はい\tそうです\t是的\n", "line 7: 3 cells"),
    "unclosed-quote.csv": (to_csv(PAIRS) + '"はい,是\nいいえ,不\n', "line 7: bad quoting"),
    "late-bad-byte.tsv": (CLEAN_TSV.encode() * 500 + b"\xff", "line 3001: not utf-8"),
    "truncated.json": ('[\n{"ja": "はい", "zh": "是"},\n{"ja"', "line 3: bad JSON"),
    "strings.json": ('[{"ja": "はい", "zh": "是"}, "いいえ"]', "record 2: not a JSON object"),
    "sentences.json": (json.dumps(JA_LINES.split(), indent=2), "array of single values"),
    "number.json": ("42", "a single value"),
    "splits.json": (json.dumps({"train": RECORDS, "test": RECORDS}, indent=2), "['train', 'test']"),
    "unequal-arrays.json": (json.dumps({"ja": JA_LINES.split(), "zh": ZH_LINES.split()[1:]}), "different lengths"),
    "i18next.json": (json.dumps({"menu": {"open": "打开", "close": "关闭"}}, indent=2), "'menu.open', are message ids"),
    "deep.jsonl": ("[" * 100_000, "line 1: bad JSON"),
    "other-keys.jsonl": (to_json_lines([{"ja": "はい", "zh": "是"}] * 1000 + [{"a": "猫", "b": "猫"}]), "line 1001"),
    "page.xml": ("<seg>はい&amp;是</seg>\n" * 3, "XML"),
    "xml.txt": ('<?xml version="1.0"?>\n' + "<seg>はい&amp;是</seg>\n" * 3, "XML"),
    "no-declaration.txt": ("<pairs>\n" + "<seg>はい&amp;是</seg>\n" * 3 + "</pairs>", "XML"),
    "page.tsv": ("<!DOCTYPE html>\n" + "<p>はい,是</p>\n" * 3, "HTML"),
    "json.txt": (to_json_lines({"ja": ja, "zh": zh} for ja, zh in PAIRS), "JSON"),
    "strings.yaml": ("- [はい, 是]\n", "YAML"),
    "film.txt": ("1\n00:00:01,000 --> 00:00:02,000\nはい,是\n", "subtitles"),
    "ambiguous.tsv": ("信\t手紙\n先生\t教師\n", "--columns"),
    "truncated.tmx": (build_tmx(TMX_UNITS)[:-20], "not well-formed"),
    "no-chinese.tmx": (build_tmx([{"ja": "はい", "en": "yes"}]), "holds no pair"),
    "two-regions.tmx": (build_tmx([{"ja": "車", "zh-CN": "车", "zh-TW": "車"}]), "--langs"),
    "entities.tmx": (build_tmx([{"ja": "&b;", "zh": "是"}], ENTITIES), "entity"),
    "overlong.tmx": (build_tmx([{"ja": "a" * 1_200_000}]), "limit of 1,000,000"),
    "overlong.tsv": ("a" * 1_200_000, "limit of 1,000,000"),
    "bomb.tsv.gz": (gzip.compress(NEWLINES), "compression ratio"),
    "bomb.zip": (build_zip({"c.tsv": NEWLINES}), "compression ratio"),
    "nested-bomb.zip": (build_zip({"c.tsv.gz": gzip.compress(NEWLINES)}), "compression ratio"),
    "bomb-in-ignored-member.tar.gz": (build_tar({"padding": NEWLINES, "c.tsv": CLEAN_TSV}), "compression ratio"),
    "bzip2.zip": (build_zip({"c.tsv": CLEAN_TSV}, zipfile.ZIP_BZIP2), "Extract it"),
    "too-many-members.zip": (build_zip({f"{index}.tsv": CLEAN_TSV for index in range(101)}), "limit of 100"),
    "no-corpus.zip": (build_zip({"photo\x1b[2J.jpg": "x"}), "photo\\x1b[2J.jpg"),
    "escape-in-name.zip": (build_zip({"\x1b[2J.tsv": ""}), "\\x1b[2J.tsv"),
    "escape-in-cell.tsv": ("\x1b[2Ja\tb\n", "\\x1b[2Ja"),
    "truncated.tsv.gz": (gzip.compress(CLEAN_TSV.encode())[:-10], "damaged"),
    "truncated.tar.gz": (build_tar({"c.tsv": CLEAN_TSV})[:-4], "damaged"),
    "truncated.zip": (build_zip({"c.tsv": CLEAN_TSV})[:-30], "damaged"),
    "old.xls": (b"\xd0\xcf\x11\xe0", "not supported"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_file_is_rejected_with_its_name_and_the_cause(tmp_path, name):
    content, cause = INVALID_FILES[name]
    status, _, stderr = run_corpus_on(tmp_path / name, content)
    assert status == 2
    assert name in stderr and cause in stderr and "\x1b" not in stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--encoding rot13", "unknown --encoding"),
        ("--langs ja JA", "two different"),
        ("--langs ../ja zh", "language codes"),
        ("--columns 0 1", "counted from 1"),
        ("--columns 1 3", "'3'"),
        ("--columns ja 1", "both column 1"),
        ("--columns ja en", "['ja', 'zh']"),
    ],
)
def test_invalid_option_is_rejected(tmp_path, options, cause):
    status, _, stderr = run_corpus_on(tmp_path / "c.tsv", "ja\tzh\n" + CLEAN_TSV, *options.split())
    assert status == 2 and cause in stderr


def test_non_utf8_file_requires_the_encoding_option(tmp_path):
    status, _, stderr = run_corpus_on(tmp_path / "c.csv", to_csv(PAIRS).encode("gbk"))
    assert status == 2 and "--encoding" in stderr
    assert run_corpus(tmp_path / "c.csv", "--encoding", "gbk").out == CLEAN_TSV


def test_file_name_may_start_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "~draft.tsv").write_bytes(CLEAN_TSV.encode())
    assert list(read_pairs(["~draft.tsv"], ReadOptions())) == list(PAIRS)


def test_several_corpora_are_read_in_order_and_nothing_is_extracted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_bytes(to_csv(SWAPPED_PAIRS[:2]).encode())
    (tmp_path / "b.tgz").write_bytes(build_tar({"x/../one.tsv": to_tsv(PAIRS[2:4]), "x/two.tsv": to_tsv(PAIRS[4:])}))
    _, stdout, stderr = run_corpus("a.csv", "b.tgz")
    assert stdout == CLEAN_TSV and "x/two.tsv" in stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.csv", "b.tgz"]


def test_missing_file_is_reported_before_any_file_is_read(tmp_path):
    status, stdout, stderr = run_corpus_on(tmp_path / "c.tsv", CLEAN_TSV, tmp_path / "missing")
    assert (status, stdout) == (2, "") and "missing.ja" in stderr and "jparacrawl" in stderr
    assert "is a directory" in run_corpus(tmp_path).err


def test_every_visible_sheet_with_a_corpus_is_read(tmp_path):
    workbook = pytest.importorskip("openpyxl").Workbook()
    sheets = {
        "notes": [["Read this first"]],
        "a": [["対訳"], ["No", "中文", "日本語"], *NUMBERED_ROWS[:3]],
        "b": PAIRS[3:],
    }
    for title, rows in {**sheets, "old": [("はい", "是")]}.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook["old"].sheet_state = "hidden"
    workbook.save(content := io.BytesIO())
    _, stdout, stderr = run_corpus_on(tmp_path / "c.xlsx", content.getvalue())
    assert stdout == CLEAN_TSV and "sheet 'notes'" in stderr
    assert "not a readable workbook" in run_corpus_on(tmp_path / "c.xlsx", CLEAN_TSV).err


@pytest.mark.parametrize(
    ("name", "library", "extra"),
    [("c.xlsx", "openpyxl", "xlsx"), ("c.po", "polib", "gettext"), ("c.parquet", "arro3", "parquet")],
)
def test_missing_optional_dependency_names_its_extra(tmp_path, monkeypatch, name, library, extra):
    monkeypatch.setitem(sys.modules, library, None)
    assert_input_error(run_corpus_on(tmp_path / name, ""), f".[{extra}]")


@pytest.mark.skipif(os.name != "posix", reason="needs /dev/stdin")
def test_a_pipe_is_read_in_an_ascii_locale_without_slow_imports():
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-X", "importtime", "-m", "torch_impl", "corpus", "/dev/stdin"]
    result = subprocess.run(command, input=CLEAN_TSV.encode(), capture_output=True, env=ascii_locale, check=True)
    assert result.stdout.decode() == CLEAN_TSV
    assert {b"torch", b"numpy", b"pooch", b"openpyxl", b"lxml"}.isdisjoint(result.stderr.split())


def build_po_catalog(pairs, language):
    catalog = f'msgid ""\nmsgstr "Language: {language}\\n"\n\n'
    for source, target in pairs:
        catalog += f"msgid {json.dumps(source, ensure_ascii=False)}\n"
        catalog += f"msgstr {json.dumps(target, ensure_ascii=False)}\n\n"
    return catalog


def test_gettext_catalog_yields_only_translated_messages(tmp_path):
    pytest.importorskip("polib")
    special_messages = (
        'msgctxt "menu"\nmsgid "本を"\n"%d冊"\nmsgid_plural "本を%d冊"\nmsgstr[0] "%d本书"\n\n'
        '#, fuzzy\nmsgid "開く"\nmsgstr "关闭"\n\nmsgid "閉じる"\nmsgstr ""\n\n#~ msgid "古い"\n#~ msgstr "旧"\n'
    )
    result = run_corpus_on(tmp_path / "c.po", build_po_catalog(PAIRS, "zh_CN") + special_messages)
    assert result == (
        0,
        CLEAN_TSV + "本を%d冊\t%d本书\n",
        "kept 7 of 9 pairs; dropped 1 marked fuzzy, 1 marked untranslated\n",
    )
    reversed_result = run_corpus_on(tmp_path / "c.po", build_po_catalog(EN_FR_PAIRS, "fr"), "--langs", "fr", "en")
    assert reversed_result.out == to_tsv(pair[::-1] for pair in EN_FR_PAIRS)
    assert_input_error(run_corpus_on(tmp_path / "c.po", CLEAN_TSV), "not a readable gettext")


@pytest.mark.parametrize("is_nested", [False, True])
def test_flat_and_nested_parquet_files_are_read(tmp_path, is_nested):
    parquet = pytest.importorskip("arro3.io")
    arrow = pytest.importorskip("arro3.core")
    string_type = arrow.DataType.string()
    columns = {"zh": arrow.Array(ZH_LINES.split(), string_type), "ja": arrow.Array(JA_LINES.split(), string_type)}
    if is_nested:
        fields = [arrow.Field(name, string_type) for name in columns]
        columns = {"translation": arrow.struct_array(list(columns.values()), fields=fields)}
    parquet.write_parquet(arrow.Table.from_pydict(columns), str(tmp_path / "c.parquet"))
    assert run_corpus(tmp_path / "c.parquet") == (0, CLEAN_TSV, "kept 6 of 6 pairs\n")
    content = (tmp_path / "c.parquet").read_bytes()
    for damaged_content in (content[:-9], content[:-50] + content[-8:]):
        assert_input_error(run_corpus_on(tmp_path / "c.parquet", damaged_content), "not a readable Parquet")


@pytest.mark.parametrize("record", [{"ja": "猫です", "zh": "是猫"}, {"b": "是猫", "a": "猫です"}, ["猫です", "是猫"]])
def test_json_lines_file_may_have_a_single_record(tmp_path, record):
    assert run_corpus_on(tmp_path / "c.jsonl", to_json_lines([record])).out == "猫です\t是猫\n"


def test_json_message_ids_are_not_read_as_english(tmp_path):
    sentences = {"Save": "Speichern", "Open a file.": "Datei öffnen."}
    assert run_corpus_on(tmp_path / "de.json", json.dumps(sentences), "--langs", "en", "de").out == to_tsv(
        sentences.items()
    )
    messages = {"saveButton": "Speichern", "file.open": "Datei öffnen."}
    assert_input_error(run_corpus_on(tmp_path / "de.json", json.dumps(messages), "--langs", "en", "de"), "message ids")


def test_json_mapping_may_translate_words_that_are_also_column_labels(tmp_path):
    mapping = {"入力": "输入", "出力": "输出", "やり直す": "重做", "元に戻す": "撤销"}
    assert run_corpus_on(tmp_path / "c.json", json.dumps(mapping)).out == to_tsv(mapping.items())
