"""Files from translation tools: placeholders are preserved, and targets with an unusable status are dropped."""

import json
import signal

import pytest

from parity_tests.pipeline.command_line import assert_input_error, run_twinformer
from parity_tests.pipeline.corpus_fixtures import run_corpus_on, to_csv, to_tsv
from parity_tests.pipeline.quick_run import build_train_arguments, read_run_record
from torch_impl.corpus.options import ReadOptions
from torch_impl.corpus.prepare import compute_fingerprint
from torch_impl.corpus.read import read_pairs
from torch_impl.training import loop

VALID_PAIR = ("窓を開けます。", "打开窗户。")
MARKED_PAIR = ("扉を閉めます。", "打开门。")


def build_tmx(*units):
    return f'<tmx version="1.4"><header srclang="ja-JP"/><body>{"".join(units)}</body></tmx>'


def build_tmx_unit(source, target, properties=""):
    return (
        f'<tu>{properties}<tuv xml:lang="ja-JP"><seg>{source}</seg></tuv>'
        f'<tuv xml:lang="zh-CN"><seg>{target}</seg></tuv></tu>\n'
    )


def build_xliff_1(*units, header=""):
    return (
        '<xliff version="1.2" xmlns="urn:oasis:names:tc:xliff:document:1.2" xmlns:mq="MQXliff" '
        'xmlns:sdl="http://sdl.com/FileTypes/SdlXliff/1.0"><file source-language="ja-JP" target-language="zh-CN">'
        f"<header>{header}</header><body>{''.join(units)}</body></file></xliff>"
    )


def build_trans_unit(source, target, *, unit_attributes="", target_attributes=""):
    return (
        f'<trans-unit id="1" {unit_attributes}><source>{source}</source>'
        f"<target {target_attributes}>{target}</target></trans-unit>\n"
    )


def build_trados_unit(*segments):
    """Return a segmented `trans-unit`. Each of `segments` is a source, a target and the attributes of its `sdl:seg`."""
    paragraph = sources = targets = definitions = ""
    for segment_id, (source, target, attributes) in enumerate(segments, 1):
        paragraph += source
        sources += f'<mrk mtype="seg" mid="{segment_id}">{source}</mrk>'
        targets += f'<mrk mtype="seg" mid="{segment_id}">{target}</mrk>'
        definitions += f'<sdl:seg id="{segment_id}" {attributes}/>'
    return (
        f'<trans-unit id="a"><source>{paragraph}</source><seg-source><g id="9">{sources}</g></seg-source>'
        f'<target><g id="9">{targets}</g></target><sdl:seg-defs>{definitions}</sdl:seg-defs></trans-unit>\n'
    )


def build_xliff_2(*segments, original_data=""):
    return (
        '<xliff version="2.0" xmlns="urn:oasis:names:tc:xliff:document:2.0" srcLang="ja" trgLang="zh">'
        f'<file id="f"><unit id="u"><originalData>{original_data}</originalData>{"".join(segments)}</unit></file>'
        "</xliff>"
    )


def build_segment(source, target, attributes=""):
    return f"<segment {attributes}><source>{source}</source><target>{target}</target></segment>\n"


def fill_template(code):
    """Return a pair that has `code` as the placeholder on both sides."""
    return f"あと{code}問です。", f"还有{code}题。"


def build_xliff_1_with(code):
    return build_xliff_1(build_trans_unit(*fill_template(code)))


TRADOS_HEADER = '<sdl:tag-defs><sdl:tag id="4"><sdl:ph name="count">$COUNT$</sdl:ph></sdl:tag></sdl:tag-defs>'
MEMOQ_CODE = '<ph id="1">&lt;mq:rxt displaytext="n" val="&amp;lt;n&amp;gt;" /&gt;</ph>'
PLACEHOLDER_FILES = {
    "native-code.tmx": (build_tmx(build_tmx_unit(*fill_template('<ph x="1">{count}</ph>'))), "{count}"),
    "trados.tmx": (build_tmx(build_tmx_unit(*fill_template('<ph x="7" type="3"/>'))), "{1}"),
    "no-id.tmx": (build_tmx(build_tmx_unit(*fill_template("<ph/>-<ph/>"))), "{1}-{2}"),
    "footnote.tmx": (build_tmx(build_tmx_unit(*fill_template("<ph>[fn <sub>注</sub>]</ph>"))), "{1}"),
    "native-code.xlf": (build_xliff_1_with('<g id="2"><ph id="1">%1$d</ph></g>'), "%1$d"),
    "angular.xlf": (build_xliff_1_with('<x id="INTERPOLATION" equiv-text="{{ left }}"/>'), "{{ left }}"),
    "no-text.xlf": (build_xliff_1_with('<x id="31"/>'), "{1}"),
    "line-break.xlf": (build_xliff_1_with('3<x id="1" ctype="lb"/>'), "3 "),
    "memoq.mqxliff": (build_xliff_1_with(MEMOQ_CODE), "<n>"),
    "trados.sdlxliff": (
        build_xliff_1(build_trados_unit((*fill_template('<x id="4"/>'), 'conf="Translated"')), header=TRADOS_HEADER),
        "$COUNT$",
    ),
    "original-data.xlf": (
        build_xliff_2(
            build_segment(*fill_template('<ph id="1" dataRef="d1"/>')), original_data='<data id="d1">%d</data>'
        ),
        "%d",
    ),
    "display-text.xlf": (build_xliff_2(build_segment(*fill_template('<ph id="0" equiv="N" disp="{n}"/>'))), "{n}"),
}


@pytest.mark.parametrize("name", PLACEHOLDER_FILES)
def test_placeholder_is_preserved_on_both_sides(tmp_path, name):
    content, expected_code = PLACEHOLDER_FILES[name]
    assert run_corpus_on(tmp_path / name, content) == (0, to_tsv([fill_template(expected_code)]), "kept 1 of 1 pairs\n")


def test_numbered_placeholders_follow_their_ids_and_must_be_on_both_sides(tmp_path):
    reordered_unit = build_trans_unit('<x id="a"/>に<x id="b"/>を送る', '把<x id="b"/>发给<x id="a"/>')
    incomplete_unit = build_trans_unit('あと<x id="a"/>問です。', "还有题。")
    result = run_corpus_on(tmp_path / "c.xlf", build_xliff_1(reordered_unit, incomplete_unit))
    assert result == (0, "{1}に{2}を送る\t把{2}发给{1}\n", "kept 1 of 2 pairs; dropped 1 placeholder mismatch\n")


def assert_status(result, expected_status):
    """Assert that `MARKED_PAIR` was dropped with `expected_status`, or was kept if that is None."""
    if expected_status is None:
        assert result == (0, to_tsv([VALID_PAIR, MARKED_PAIR]), "kept 2 of 2 pairs\n")
    else:
        assert result == (0, to_tsv([VALID_PAIR]), f"kept 1 of 2 pairs; dropped 1 marked {expected_status}\n")


@pytest.mark.parametrize(
    ("unit_attributes", "target_attributes", "expected_status"),
    [
        ("", 'state="new"', "untranslated"),
        ("", 'state="needs-translation"', "untranslated"),
        ('translate="no"', "", "untranslated"),
        ("", 'state="needs-review-translation"', "fuzzy"),
        ("", 'state-qualifier="fuzzy-match"', "fuzzy"),
        ('approved="no"', "", "fuzzy"),
        ("", 'state="translated" state-qualifier="rejected-inaccurate"', "rejected"),
        ("", 'state="x-rejected"', "rejected"),
        ('mq:status="NotStarted"', "", "untranslated"),
        ('mq:status="PreTranslated" mq:percent="85"', "", "fuzzy"),
        ('mq:status="Rejected"', "", "rejected"),
        ('mq:status="PreTranslated" mq:percent="101"', "", None),
        ('mq:status="ManuallyConfirmed" mq:percent="85"', "", None),
        ('approved="no"', 'state="translated" state-qualifier="fuzzy-match"', None),
        ('approved="yes"', 'state="needs-review-translation"', None),
        ("", 'state="signed-off"', None),
    ],
)
def test_xliff_1_status_decides_whether_a_pair_is_kept(tmp_path, unit_attributes, target_attributes, expected_status):
    unit = build_trans_unit(*MARKED_PAIR, unit_attributes=unit_attributes, target_attributes=target_attributes)
    assert_status(
        run_corpus_on(tmp_path / "c.xlf", build_xliff_1(build_trans_unit(*VALID_PAIR), unit)), expected_status
    )


@pytest.mark.parametrize(
    ("attributes", "expected_status"),
    [
        ('state="initial"', "untranslated"),
        ('state="translated" subState="tool:rejected"', "rejected"),
        ('state="translated" subState="tool:fuzzy"', "fuzzy"),
        ('state="reviewed"', None),
    ],
)
def test_xliff_2_state_decides_whether_a_pair_is_kept(tmp_path, attributes, expected_status):
    content = build_xliff_2(build_segment(*VALID_PAIR), build_segment(*MARKED_PAIR, attributes))
    assert_status(run_corpus_on(tmp_path / "c.xlf", content), expected_status)


@pytest.mark.parametrize(
    ("attributes", "expected_status"),
    [
        ("", "untranslated"),
        ('conf="Draft" origin="tm" percent="78"', "fuzzy"),
        ('conf="RejectedSignOff"', "rejected"),
        ('conf="ApprovedTranslation"', None),
    ],
)
def test_each_trados_segment_has_its_own_status(tmp_path, attributes, expected_status):
    unit = build_trados_unit((*VALID_PAIR, 'conf="Translated"'), (*MARKED_PAIR, attributes))
    assert_status(run_corpus_on(tmp_path / "c.sdlxliff", build_xliff_1(unit)), expected_status)


@pytest.mark.parametrize(
    ("level", "expected_status"), [("RejectedTranslation", "rejected"), ("Draft", "fuzzy"), ("Unspecified", None)]
)
def test_tmx_confirmation_level_decides_whether_a_pair_is_kept(tmp_path, level, expected_status):
    unit = build_tmx_unit(*MARKED_PAIR, properties=f'<prop type="x-ConfirmationLevel">{level}</prop>')
    assert_status(run_corpus_on(tmp_path / "c.tmx", build_tmx(build_tmx_unit(*VALID_PAIR), unit)), expected_status)


@pytest.mark.parametrize(
    ("label", "cell", "expected_status"),
    [("fuzzy", "True", "fuzzy"), ("fuzzy", "False", None), ("Status", "Rejected", "rejected"), ("state", "new", None)],
)
def test_status_column_decides_whether_a_pair_is_kept(tmp_path, label, cell, expected_status):
    rows = [("source", "target", label), (*VALID_PAIR, ""), (*MARKED_PAIR, cell)]
    assert_status(run_corpus_on(tmp_path / "c.csv", to_csv(rows)), expected_status)


def test_trados_tracked_deletions_and_embedded_document_are_skipped(tmp_path):
    target = '<mrk mtype="x-sdl-deleted">关上</mrk><mrk mtype="x-sdl-added">打开</mrk>窗户。'
    header = f'<reference><internal-file form="base64">{"A" * 1_200_000}</internal-file></reference>'
    content = build_xliff_1(build_trados_unit((VALID_PAIR[0], target, 'conf="Translated"')), header=header)
    assert run_corpus_on(tmp_path / "c.sdlxliff", content).out == to_tsv([VALID_PAIR])


def test_mostly_untranslated_file_is_accepted_and_read_pairs_yields_every_row(tmp_path):
    marked_unit = build_trans_unit(*MARKED_PAIR, target_attributes='state="new"')
    result = run_corpus_on(tmp_path / "c.xlf", build_xliff_1(build_trans_unit(*VALID_PAIR), marked_unit, marked_unit))
    assert result == (0, to_tsv([VALID_PAIR]), "kept 1 of 3 pairs; dropped 2 marked untranslated\n")
    source_only = (MARKED_PAIR[0], "")
    assert list(read_pairs([tmp_path / "c.xlf"], ReadOptions())) == [VALID_PAIR, source_only, source_only]


def test_run_on_an_xliff_file_resumes_with_the_current_or_the_legacy_fingerprint(tmp_path, monkeypatch):
    corpus_path = tmp_path / "c.sdlxliff"
    unit = build_trados_unit((*fill_template('<x id="4"/>'), 'conf="Translated"'), (*MARKED_PAIR, 'conf="Draft"'))
    corpus_path.write_text(build_xliff_1(unit), "utf-8")
    run_directory = tmp_path / "run"
    arguments = build_train_arguments(run_directory, "--device=cpu")
    arguments[1] = corpus_path
    original_train_step = loop.train_step

    def train_step_and_interrupt(*step_arguments, **step_keywords):
        original_train_step(*step_arguments, **step_keywords)
        signal.raise_signal(signal.SIGINT)

    def resume_with_fingerprint_of(pair):
        record = read_run_record(run_directory)
        record["request"]["corpus"] = compute_fingerprint([pair])
        (run_directory / "run.json").write_text(json.dumps(record), "utf-8")
        return run_twinformer(*arguments)

    monkeypatch.setattr(loop, "train_step", train_step_and_interrupt)
    assert "dropped 1 marked fuzzy" in run_twinformer(*arguments).err
    assert "resuming after step 1" in run_twinformer(*arguments).err
    legacy_pair = ("あと問です。扉を閉めます。", "还有题。打开门。")
    assert "resuming after step 2" in resume_with_fingerprint_of(legacy_pair).err
    assert_input_error(resume_with_fingerprint_of(VALID_PAIR), "differs in: corpus")
