"""The run report, the `explain` page and the TensorBoard log."""

import base64
import dataclasses
import io
import json
import math
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import reference
from reference.debugger.labels import format_tokens
from reference.embedding import position_angles, sinusoids
from reference.errors import InputError
from reference.primitives import softmax
from reference.recipe import Recipe
from reference.runtime.model_folder import load_model, save_model
from torch_impl import train
from torch_impl.reports.explain import MAX_SOURCE_TOKENS, write_explain_page
from torch_impl.reports.heatmap import COLOR_LEVELS, COLOR_STOPS, NAN_COLOR, NAN_COLOR_INDEX, encode_heatmap
from torch_impl.reports.report import compute_ticks
from torch_impl.runs.callback import RunCallback
from torch_impl.runs.run_directory import RunDirectory
from torch_impl.training.checkpoint import Progress

SENTENCE = "猫が好きです。"
MARKUP_INJECTION = '"><script>&lt;{{7*7}}'
QUANTIZATION_TOLERANCE = 0.51 / COLOR_LEVELS


def decode_image(data_uri):
    return Image.open(io.BytesIO(base64.b64decode(data_uri.partition(",")[2])))


class ParsedPage(HTMLParser):
    """An HTML file as a list of elements: dictionaries of the tag, the attributes and the text after the start tag."""

    def __init__(self, path):
        super().__init__()
        self.html = path.read_text(encoding="utf-8")
        self.elements = []
        self.feed(self.html)

    def handle_starttag(self, tag, attributes):
        self.elements.append({"tag": tag, "text": "", **dict(attributes)})

    def handle_data(self, text):
        if self.elements:
            self.elements[-1]["text"] += text

    def find_elements(self, query):
        return [element for element in self.elements if query.items() <= element.items()]

    def find_texts(self, query):
        return [element["text"].strip() for element in self.find_elements(query)]

    def decode_heatmap(self, alt_text):
        """Return the values of the heatmap with `alt_text`, with NaN for gray pixels."""
        [element] = self.find_elements({"alt": alt_text})
        color_indices = np.asarray(decode_image(element["src"]))
        return np.where(color_indices == NAN_COLOR_INDEX, np.nan, color_indices / COLOR_LEVELS - 1)

    def assert_no_scripts_or_external_resources(self):
        assert not self.find_elements({"tag": "script"})
        assert not self.find_elements({"tag": "link"})
        urls = [element[key] for element in self.elements for key in ("src", "href") if key in element]
        assert all(url.startswith(("#", "data:image/png;")) for url in urls)
        assert not re.search(r"://|url\(|@import", self.html)


@pytest.fixture
def run_directory(small_run, tmp_path):
    return RunDirectory(shutil.copytree(small_run, tmp_path / "run"))


@pytest.fixture(scope="module")
def model(small_run):
    return reference.load(small_run)


def build_explain_page(text, model_directory, tmp_path):
    write_explain_page(text, tmp_path / "page.html", model_directory, beam=1)
    return ParsedPage(tmp_path / "page.html")


def build_report_page(run_directory, history):
    run_directory.write_metrics(history)
    run_directory.write_report()
    return ParsedPage(run_directory.report_path)


def make_entry(step):
    """Return a metrics.jsonl record without dev metrics."""
    return {"step": step, "epoch": 1.0, "seconds": 1.0, "loss": 2.0, "tokens_per_second": 9.0, "is_best": True}


def make_dev_entry(step, chrf, **overrides):
    return make_entry(step) | {"dev_loss": 3.0, "dev_chrf": chrf, "dev_bleu": 0.0, "samples": []} | overrides


def test_report_of_finished_run_lists_every_parity_check(small_run):
    run_directory = RunDirectory(small_run)
    page = ParsedPage(run_directory.report_path)
    assert page.find_texts({"tag": "p"})[0].endswith("·\nfinished")
    checks = json.loads(run_directory.parity_path.read_bytes())["checks"]
    assert {check["name"] for check in checks} <= set(page.find_texts({"tag": "td"}))


def test_report_escapes_markup(run_directory):
    run = run_directory.read_record()
    run["request"]["langs"] = [MARKUP_INJECTION, "zh"]
    run["data"]["dropped"] = {MARKUP_INJECTION: 1234}
    run_directory.write_record(run)
    entry = make_dev_entry(1, chrf=5.0, samples=[[MARKUP_INJECTION, "参考", MARKUP_INJECTION]])
    page = build_report_page(run_directory, [entry])
    page.assert_no_scripts_or_external_resources()
    assert page.find_texts({"lang": MARKUP_INJECTION}) == [MARKUP_INJECTION]
    assert page.find_texts({"lang": "zh"}) == [MARKUP_INJECTION, "参考"]
    assert {f"Dropped: {MARKUP_INJECTION}", "1,234"} <= set(page.find_texts({"tag": "td"}))


def test_best_marker_is_aligned_with_the_axis_ticks(run_directory):
    history = [make_dev_entry(10, 20.0), make_dev_entry(20, 40.0), make_dev_entry(30, 30.0, is_best=False)]
    page = build_report_page(run_directory, history)
    _, chrf_marker = page.find_elements({"class": "best"})
    assert page.find_texts({"tag": "text", "x": chrf_marker["cx"]})[0] == "20"
    assert "40" in page.find_texts({"tag": "text", "y": chrf_marker["cy"]})


@pytest.mark.parametrize(
    ("history", "chart_count"),
    [
        pytest.param([], 0, id="no evaluation"),
        pytest.param([make_entry(1)], 2, id="no dev set"),
        pytest.param([make_dev_entry(1, 0.0)], 3, id="one evaluation"),
        pytest.param([make_dev_entry(1, 0.0, dev_loss=math.inf), make_dev_entry(2, 0.0)], 3, id="infinite loss"),
    ],
)
def test_report_plots_only_available_metrics(run_directory, history, chart_count):
    page = build_report_page(run_directory, history)
    assert len(page.find_elements({"tag": "svg"})) == chart_count


@given(st.lists(st.integers(0, 10**10).map(lambda value: value / 1000), min_size=1))
def test_two_to_seven_ticks_cover_all_values(values):
    ticks = compute_ticks(values)
    assert 2 <= len(ticks) <= 7
    assert ticks[0] - 1e-6 <= min(values)
    assert max(values) <= ticks[-1] + 1e-6


def test_heatmap_pixels_have_the_palette_colors():
    image = decode_image(encode_heatmap(np.array([[-1.0, 0.0], [1.0, np.nan]])))
    expected = [[COLOR_STOPS[-1], COLOR_STOPS[0]], [COLOR_STOPS[1], NAN_COLOR]]
    np.testing.assert_array_equal(np.asarray(image.convert("RGB")), expected)


def test_attention_maps_match_the_traced_weights(small_run, model, tmp_path):
    page = build_explain_page(SENTENCE, small_run, tmp_path)
    tensors = model.walk(SENTENCE, beam=1).tensors
    names = [name for name in tensors if name.endswith(".weights")]
    assert len(names) == 3
    for name in names:
        for head, weights_TS in enumerate(tensors[name].value[0]):
            expected_TS = weights_TS.copy()
            if name.startswith("decoder.0.self_attention"):
                expected_TS[np.triu_indices_from(expected_TS, k=1)] = np.nan
            actual_TS = page.decode_heatmap(f"{name}, head {head}")
            np.testing.assert_allclose(actual_TS, expected_TS, atol=QUANTIZATION_TOLERANCE)


def test_token_labels_and_probabilities_match_the_translation(small_run, model, tmp_path):
    page = build_explain_page(SENTENCE, small_run, tmp_path)
    source, translation, _, tensors = model.walk(SENTENCE, beam=1)
    output_tokens = format_tokens(model.tokenizer, translation)
    assert page.find_texts({"class": "predicted", "tag": "div", "lang": "zh"})[0].split() == output_tokens
    assert page.find_texts({"class": "input muted", "lang": "zh"})[0].split() == ["<s>", *output_tokens[:-1]]
    assert page.find_texts({"class": "keys", "lang": "ja"})[0].split() == format_tokens(model.tokenizer, source)

    first_step_probabilities = softmax(tensors["output.logits"].value[0, 0])[~model.tokenizer.banned()]
    top_probabilities = sorted(first_step_probabilities, reverse=True)[:5]
    assert page.find_texts({"tag": "small"})[:5] == [f"{probability:.2%}" for probability in top_probabilities]


@pytest.mark.parametrize("positions", ["rotary", "sinusoidal"])
def test_position_heatmap_matches_the_position_encoding(run_directory, tmp_path, positions):
    stored_model = load_model(run_directory.path)
    config = stored_model.config.with_overrides({"positions": positions})
    save_model(dataclasses.replace(stored_model, config=config), run_directory.path)
    page = build_explain_page(SENTENCE, run_directory.path, tmp_path)
    if positions == "rotary":
        actual = page.decode_heatmap("cosines")
        expected = np.cos(position_angles(len(actual), config.head_width))
    else:
        actual = page.decode_heatmap("sines: the even features")
        expected = sinusoids(len(actual), config.width)[:, ::2]
    np.testing.assert_allclose(actual, expected, atol=QUANTIZATION_TOLERANCE)


def test_byte_and_space_tokens_get_printable_labels():
    tokens = ["<0xE7>", "<0x8C>", "<0xAB>", "<0x41>", "▁cat", "<0xE7>", "<0x8C>", "<0x0A>", "\u2028"]
    expected = ["猫①", "猫②", "猫③", "A", "␣cat", "<0xE7>", "<0x8C>", "<0x0A>", "\\u2028"]
    assert format_tokens(SimpleNamespace(piece=tokens.__getitem__), range(len(tokens))) == expected


def test_explain_page_escapes_markup(small_run, tmp_path):
    page = build_explain_page(MARKUP_INJECTION, small_run, tmp_path)
    page.assert_no_scripts_or_external_resources()
    assert page.find_texts({"tag": "span", "lang": "ja"}) == [MARKUP_INJECTION]


def test_page_for_maximum_length_sentence_is_under_400_kb(small_run, tmp_path):
    sentence = "鰻" * ((MAX_SOURCE_TOKENS - 1) // 3)  # three byte tokens per character, and END
    page = build_explain_page(sentence, small_run, tmp_path)
    weights_SS = page.decode_heatmap("encoder.0.self_attention.weights, head 0")
    assert weights_SS.shape == (MAX_SOURCE_TOKENS, MAX_SOURCE_TOKENS)
    assert len(page.html) < 400_000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param(" ", "no words", id="empty"),
        pytest.param(SENTENCE * 2, "has 2 sentences", id="two sentences"),
        pytest.param("鰻" * 30, "at most 64 tokens", id="too many tokens"),
        pytest.param("猫" * 10**5, "at most 200 characters", id="too many characters"),
    ],
)
def test_invalid_text_is_rejected_without_writing_a_file(small_run, tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        build_explain_page(text, small_run, tmp_path)
    assert not any(tmp_path.iterdir())


def test_explain_command_runs_without_torch_and_never_overwrites(small_run, model, tmp_path):
    code = "import sys; sys.modules['torch'] = None; from torch_impl.cli.app import main; main()"
    page_path = tmp_path / "page.html"
    command = [sys.executable, "-c", code, "explain", SENTENCE, "--model", small_run, "--beam", "1", "--out", page_path]
    result = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert result.returncode == 0
    assert result.stdout == model.translate(SENTENCE, beam=1) + "\n"

    page_path.write_text("existing content")
    result = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert result.returncode == 2
    assert "already exists" in result.stderr
    assert page_path.read_text() == "existing content"


def test_saving_logs_each_evaluation_to_tensorboard_once(run_directory, monkeypatch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    monkeypatch.setattr("torch_impl.runs.callback.save_checkpoint", lambda *_: None)
    callback = RunCallback(run_directory, load_model(run_directory.path))
    train_step = SimpleNamespace(recipe=Recipe(tensorboard=True))
    history = [make_dev_entry(10, 20.0), make_dev_entry(20, 40.0)]
    for step, evaluation_count in [(10, 1), (15, 1), (20, 2)]:
        callback.save(train_step, Progress(step=step, history=history[:evaluation_count]))
    log = events.EventAccumulator(str(run_directory.path / "tensorboard")).Reload()
    assert sorted((event.step, event.value) for event in log.Scalars("dev/chrf")) == [(10, 20.0), (20, 40.0)]
    assert "not finished" in ParsedPage(run_directory.report_path).html


def test_missing_tensorboard_is_reported_before_the_corpus_is_read(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(InputError, match=re.escape('pip install ".[tensorboard]"')):
        train(tmp_path / "absent.tsv", tmp_path / "out", tensorboard=True)
