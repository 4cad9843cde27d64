"""The `translate` and `evaluate` commands and the `Translator` API, with the bundled model."""

import dataclasses
import json
import os
import re
import subprocess
import threading
import tracemalloc
import unicodedata

import pytest
import torch
from sacrebleu import corpus_bleu, corpus_chrf

import reference
from parity_tests.pipeline.command_line import assert_input_error, run_twinformer, start_twinformer
from reference.config import Hypothesis, SearchConfig
from reference.runtime.model_folder import load_model
from reference.runtime.paths import get_data_path
from torch_impl import Translator
from torch_impl.decoding import batching, metrics

PAIRS = [line.split("\t") for line in get_data_path("sample-test.tsv").read_text(encoding="utf-8").splitlines()[:12]]
SOURCES = [source for source, _ in PAIRS]
EDGE_CASE_LINES = [
    "",
    "・" * 300,
    "😀",
    "饕餮が好きです。",
    "ｶﾒﾗが好きです。",
    "猫か\u3099好きて\u3099す。",
    "猫が\r好き\u2028です。",
    " ",
    "\x1b[2J\0",
]


@pytest.fixture(scope="module")
def translator():
    return Translator.load(precision="float64")


@pytest.fixture
def translate_stdin(tmp_path, monkeypatch):
    """A function that runs `twinformer translate` with `content` on standard input."""

    def run_translate(content, *options):
        (tmp_path / "input").write_bytes(content.encode() if isinstance(content, str) else content)
        with (tmp_path / "input").open() as file:
            monkeypatch.setattr("sys.stdin", file)
            return run_twinformer("translate", *options)

    return run_translate


def test_the_output_is_natural_chinese():
    assert run_twinformer("translate", "猫が好きです。").out == "我喜欢猫。\n"


@pytest.mark.parametrize(
    ("path", "quoted_path"), [("a.srt", "a.srt"), ("字幕 1.txt", "'字幕 1.txt'"), ("./notes", "./notes")]
)
def test_file_argument_is_rejected_with_the_command_that_translates_it(path, quoted_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / path).touch()
    assert_input_error(run_twinformer("translate", "猫", path), f"twinformer translate < {quoted_path}")


def test_text_that_resembles_a_file_name_is_translated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sentences = ["猫", "Node.js", "猫が好きです。" * 50]  # the last is too long for a file name
    expected = run_twinformer("translate", *sentences)
    assert expected.status == 0
    (tmp_path / "猫").touch()
    result = run_twinformer("translate", *sentences)
    assert result.out == expected.out
    assert "warning: 猫 is a file" in result.err


@pytest.mark.parametrize("beam", [1, 4])
def test_batched_translation_equals_single_line_and_oracle_translation(translator, beam):
    lines = [*SOURCES[:3], "雨が降った。試合は中止だ。", "", "……", "1つください。"]
    batched = translator.translate(lines, beam)
    assert batched == [translator.translate(line, beam) for line in lines]
    oracle = reference.load()
    assert batched == [oracle.translate(line, beam) for line in lines]


def test_every_sentence_of_a_line_is_translated(translator):
    sentences = ["雨が降った。", "試合は中止だ。"]
    assert translator.translate("".join(sentences)) == "".join(translator.translate(sentences))
    paragraph = SOURCES * 30
    assert len("".join(paragraph)) > 5000
    assert translator.translate("".join(paragraph)) == "".join(translator.translate(paragraph))


def test_each_input_line_gives_one_output_line_without_control_characters(translate_stdin):
    result = translate_stdin("\n".join(EDGE_CASE_LINES) + "\n猫が好きです。")
    lines = result.out.split("\n")
    assert result.status == 0
    assert len(lines) == len(EDGE_CASE_LINES) + 2
    assert lines[:3] == EDGE_CASE_LINES[:3]
    assert lines[5] == lines[-2] == "我喜欢猫。"
    assert not re.search("▁|<unk>|<0x|\ufffd", result.out)
    categories = {unicodedata.category(character) for character in "".join(lines)}
    assert not categories & {"Cc", "Zl", "Zp"}


def test_stdin_accepts_windows_encodings_and_line_endings(translate_stdin):
    text = "猫が好きです。\r\n\r\n"
    results = [
        translate_stdin(text.encode("utf-8-sig")),
        translate_stdin(text.encode("utf-16")),
        translate_stdin(text.encode("cp932"), "--encoding=cp932"),
    ]
    assert {result.out for result in results} == {"我喜欢猫。\r\n\r\n"}
    assert json.loads(translate_stdin("猫が好きです。\r\n", "--json").out)["text"] == "我喜欢猫。"
    assert_input_error(translate_stdin(text.encode("cp932")), "line 1", "--encoding")
    assert_input_error(translate_stdin("あ" * 1_100_000), "limit")


def test_n_best_and_json_scores_match_translator_score(translator):
    options = ["猫が好きです。", "", "--n-best", 3, "--precision", "float64"]
    json_lines = run_twinformer("translate", *options, "--json").out.splitlines()
    record, blank_record = map(json.loads, json_lines)
    scores = [hypothesis["score"] for hypothesis in record["n_best"]]
    assert len(scores) == 3
    assert scores == sorted(scores, reverse=True)
    assert blank_record["text"] == ""
    assert translator.score(["猫が好きです。"], [record["text"]]) == pytest.approx([record["score"]], abs=1e-10)
    rows = [f"1\t{hypothesis['score']:.4f}\t{hypothesis['text']}" for hypothesis in record["n_best"]]
    assert run_twinformer("translate", *options).out.splitlines() == [*rows, "2\t0.0000\t"]
    with pytest.raises(ValueError, match="2 sources but 1 targets"):
        translator.score(["a", "b"], ["c"])


def test_arguments_of_the_wrong_type_raise_descriptive_errors(translator):
    with pytest.raises(ValueError, match="at 1 is nan"):
        translator.translate(["猫", float("nan")])
    with pytest.raises(ValueError, match="Translator.load"):
        Translator("runs/mine")


def test_reaching_the_length_limit_is_reported(translator, monkeypatch):
    monkeypatch.setattr(SearchConfig, "get_length_limit", lambda self, length: 2)
    result = run_twinformer("translate", "", "猫が好きです。")
    assert "line 2: the translation reached the length limit and may be incomplete\n" in result.err
    with pytest.warns(match="length limit"):
        translator.translate("猫が好きです。")


def test_output_order_is_preserved_across_batches(translator, monkeypatch):
    expected = translator.translate(SOURCES)
    monkeypatch.setattr(batching, "MAX_CPU_BATCH_TOKENS", 100)
    assert translator.translate(SOURCES) == expected


def test_dropout_is_off_when_translating():
    model = load_model()
    results = []
    for dropout_rate in (0.0, 0.5):
        config = model.config.with_overrides({"dropout": dropout_rate, "inner_dropout": dropout_rate})
        results.append(Translator(dataclasses.replace(model, config=config)).search(SOURCES[0]))
    assert results[0] == results[1]


@pytest.mark.slow
def test_translate_streams_its_output_and_exits_silently_on_a_closed_pipe():
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    ascii_environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONUNBUFFERED": ""}
    with start_twinformer("translate", env=ascii_environment, bufsize=0, **pipes) as process:
        watchdog = threading.Timer(120, process.kill)  # buffered output must fail the test instead of blocking it
        watchdog.daemon = True
        watchdog.start()
        for line, expected in [("\n", "\n"), ("猫が好きです。\n", "我喜欢猫。\n")]:
            process.stdin.write(line.encode())
            assert process.stdout.readline().decode() == expected
        watchdog.cancel()
        process.stdout.close()
        process.stdin.write("猫が好きです。\n".encode())
        process.wait(60)
        assert process.stderr.read() == b""


def test_evaluate_scores_every_row_against_the_raw_references(tmp_path):
    pairs = [*PAIRS, PAIRS[0], ["", "空"], ["NA", "null"], ["ＡＢＣです。", "是ＡＢＣ。"]]
    (tmp_path / "test.tsv").write_text("".join(f"{source}\t{target}\n" for source, target in pairs), encoding="utf-8")
    scores = json.loads(run_twinformer("evaluate", tmp_path / "test.tsv", "--json").out)
    outputs = Translator.load().translate(source for source, _ in pairs)
    references = [[target for _, target in pairs]]
    assert scores["sentences"] == len(pairs)
    assert scores["chrf"] == corpus_chrf(outputs, references).score
    assert scores["bleu"] == corpus_bleu(outputs, references, tokenize="zh").score > 0
    assert "tok:zh" in scores["signatures"]["bleu"]
    assert 0 < scores["loss"] < 20


def test_saved_translations_have_one_line_per_row(tmp_path):
    corpus = tmp_path / "test.jsonl"
    corpus.write_text(json.dumps({"ja": "猫が好きです。\n猫が好きです。", "zh": "我喜欢猫。"}), encoding="utf-8")
    assert run_twinformer("evaluate", corpus, "--save", tmp_path / "out.txt").status == 0
    assert (tmp_path / "out.txt").read_text(encoding="utf-8") == "我喜欢猫。 我喜欢猫。\n"


def test_evaluation_scores_are_independent_of_the_chunk_sizes(translator, monkeypatch):
    expected = metrics.evaluate_translator(translator, PAIRS, beam=1)
    monkeypatch.setattr(metrics, "SCORING_CHUNK_ROWS", 5)
    monkeypatch.setattr(metrics, "TRANSLATION_CHUNK_ROWS", 7)
    monkeypatch.setattr("torch_impl.decoding.translator.ENCODING_CHUNK_LINES", 5)
    assert metrics.evaluate_translator(translator, PAIRS, beam=1) == expected


def test_evaluation_memory_grows_by_under_one_kilobyte_per_row(monkeypatch):
    """The decoder is replaced by one that copies its source, because its memory depends only on the batch size."""

    def copy_sources(engine, sources, search):
        return [[Hypothesis(-1.0, source)] for source in sources]

    monkeypatch.setattr("torch_impl.decoding.engine.Engine.search", copy_sources)
    monkeypatch.setattr("torch_impl.decoding.scoring.compute_token_losses", lambda *_, **__: torch.zeros(1, 1))
    monkeypatch.setattr(metrics, "SCORING_CHUNK_ROWS", len(PAIRS))
    monkeypatch.setattr(metrics, "TRANSLATION_CHUNK_ROWS", len(PAIRS))
    translator = Translator.load(device="cpu")

    def measure_peak_bytes(pairs):
        tracemalloc.start()
        try:
            metrics.evaluate_translator(translator, pairs, beam=1, keep_literals=False)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    metrics.evaluate_translator(translator, PAIRS, beam=1, keep_literals=False)  # completes lazy imports and caching
    added_pairs = PAIRS * 40
    added_bytes = measure_peak_bytes(PAIRS + added_pairs) - measure_peak_bytes(PAIRS)
    assert added_bytes < 1000 * len(added_pairs)


@pytest.mark.parametrize(
    ("options", "expected_substring"),
    [
        (["--beam", 0], "beam"),
        (["--n-best", 0], "n_best"),
        (["--device", "mps"], "mps"),
        (["猫".encode("cp932").decode(errors="surrogateescape")], "encoding"),
        (["--precision", "int3"], "int3"),
    ],
)
def test_invalid_options_are_rejected(options, expected_substring):
    assert_input_error(run_twinformer("translate", "猫", *options), expected_substring)
