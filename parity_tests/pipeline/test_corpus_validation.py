"""Corpus-level validation rejects swapped, garbled and misaligned files, and accepts valid ones."""

import random
import re
from itertools import count, islice, product

import pytest

from parity_tests.pipeline.command_line import assert_input_error, run_twinformer
from parity_tests.pipeline.corpus_fixtures import PAIRS, SWAPPED_PAIRS, run_corpus, run_corpus_on, to_tsv
from parity_tests.pipeline.quick_run import build_train_arguments
from reference.errors import InputError
from reference.runtime.paths import get_data_path
from torch_impl.corpus.entry import Entry
from torch_impl.corpus.options import ReadOptions
from torch_impl.corpus.read import read_pairs
from torch_impl.corpus.validation import MAX_BLOCK_SIZE, validate_entries

SAMPLE_PAIRS = [tuple(line.split("\t")) for line in get_data_path("sample-train.tsv").read_text("utf-8").splitlines()]
SENTENCES = SAMPLE_PAIRS[:600]
HEADER = "ja\tzh\n"


def replace_targets(pairs, targets):
    return list(zip([source for source, _ in pairs], targets, strict=False))


def shift_targets(pairs, line, offset):
    """Move the targets from `line` on down by `offset` rows, or up if `offset` is negative."""
    targets = [target for _, target in pairs]
    if offset > 0:
        targets[line - 1 : line - 1] = ["好。"] * offset
    else:
        del targets[line - 1 : line - 1 - offset]
    return replace_targets(pairs, targets)


def shuffle_targets(pairs):
    return replace_targets(pairs, random.Random(0).sample([target for _, target in pairs], len(pairs)))


def scramble_fraction(pairs, fraction):
    """Shuffle the targets of a random `fraction` of the rows among themselves."""
    indices = random.Random(1).sample(range(len(pairs)), int(fraction * len(pairs)))
    scrambled_pairs = list(pairs)
    for index, pair in zip(indices, shuffle_targets([pairs[index] for index in indices]), strict=True):
        scrambled_pairs[index] = pair
    return scrambled_pairs


def build_sentence_pairs(clauses, pair_count=300):
    """Return pairs that each join one to three of the translated `clauses`."""
    rng = random.Random(0)
    pairs = []
    for _ in range(pair_count):
        sources, targets = zip(*rng.sample(clauses, rng.randint(1, 3)), strict=True)
        pairs.append((", ".join(sources), ", ".join(targets)))
    return pairs


def transcode_pairs(pairs, write_encoding, read_encoding):
    return [[text.encode(write_encoding, "ignore").decode(read_encoding, "ignore") for text in pair] for pair in pairs]


def replace_unencodable(pairs, encoding):
    return [[text.encode(encoding, "replace").decode(encoding) for text in pair] for pair in pairs]


def get_reported_line(result):
    return int(re.search(r"line (\d+)", result.err)[1])


@pytest.mark.parametrize(
    ("row_count", "line", "offset", "expected_message"),
    [
        (60, 1, -1, "1 row above"),
        (600, 1, 1, "1 row below"),
        (600, 195, -1, "1 row above"),
        (600, 530, 4, "4 rows below"),
        (6000, 5000, -2, "2 rows above"),
    ],
)
def test_shift_is_rejected_with_its_first_line(tmp_path, row_count, line, offset, expected_message):
    result = run_corpus_on(tmp_path / "c.tsv", to_tsv(shift_targets(SAMPLE_PAIRS[:row_count], line, offset)))
    assert result.status == 2 and expected_message in result.err and "--trust-corpus" in result.err
    assert abs(get_reported_line(result) - line) <= 2


def test_shift_is_detected_in_line_aligned_files_of_other_languages(tmp_path):
    rng = random.Random(0)
    amounts = [(rng.randrange(100), rng.randrange(1, 5)) for _ in range(150)]
    english = [f"We waited {'a long, ' * repeat_count}{number} days.\n" for number, repeat_count in amounts]
    russian = [f"Мы ждали {'долгие, ' * repeat_count}{number} дней.\n" for number, repeat_count in amounts]
    (tmp_path / "c.en").write_text("".join(english[:-1]), "utf-8")
    (tmp_path / "c.ru").write_text("".join(russian[:49] + russian[50:]), "utf-8")
    result = run_corpus(tmp_path / "c", "--langs", "en", "ru")
    assert_input_error(result, "c.en", "c.ru", "1 row above")
    assert get_reported_line(result) == 50


@pytest.mark.parametrize(("row_count", "first_line", "last_line"), [(300, 21, 140), (6000, 4321, 4440)])
def test_shift_that_ends_inside_a_block_is_rejected(tmp_path, row_count, first_line, last_line):
    pairs = shift_targets(SAMPLE_PAIRS[: last_line + 1], first_line, -1) + SAMPLE_PAIRS[last_line:row_count]
    result = run_corpus_on(tmp_path / "c.tsv", to_tsv(pairs))
    assert result.status == 2 and "1 row above" in result.err
    assert abs(get_reported_line(result) - first_line) <= 2


CLAUSES = {
    "de en": [
        ("der Regen hat aufgehört", "the rain has stopped"),
        ("meine Schwester kocht heute Abend eine Suppe", "my sister is cooking soup tonight"),
        ("wir warten am Bahnhof", "we are waiting at the station"),
        ("die Kinder spielen draußen im Garten", "the children are playing outside in the yard"),
        ("niemand kennt den Weg", "nobody knows the way"),
        ("der Laden öffnet morgen etwas später", "the shop opens a little later tomorrow"),
    ],
    "sw en": [
        ("mvua imeacha kunyesha", "the rain has stopped"),
        ("dada yangu anapika supu usiku wa leo", "my sister is cooking soup tonight"),
        ("tunasubiri kituoni", "we are waiting at the station"),
        ("watoto wanacheza nje uwanjani", "the children are playing outside in the yard"),
        ("hakuna anayejua njia", "nobody knows the way"),
        ("duka litafunguliwa baadaye kidogo kesho", "the shop opens a little later tomorrow"),
    ],
}


@pytest.mark.parametrize("langs", CLAUSES)
@pytest.mark.parametrize(("fraction", "expected_status"), [(0, 0), (0.1, 0), (0.5, 2), (1, 2)])
def test_scrambling_is_detected_in_any_language(tmp_path, langs, fraction, expected_status):
    pairs = scramble_fraction(build_sentence_pairs(CLAUSES[langs]), fraction)
    result = run_corpus_on(tmp_path / "c.tsv", to_tsv(pairs), "--langs", *langs.split())
    assert result.status == expected_status
    assert ("misaligned" in result.err) == bool(expected_status)


def test_shuffled_sentences_that_differ_only_in_their_numbers_are_rejected(tmp_path):
    pairs = [(f"Das Paket wiegt {weight} Gramm.", f"The parcel weighs {weight} grams.") for weight in range(100, 400)]
    result = run_corpus_on(tmp_path / "c.tsv", to_tsv(shuffle_targets(pairs)), "--langs", "de", "en")
    assert_input_error(result, "number mismatch", "aligned")


CORRUPT_CORPORA = {
    "a random half scrambled": (scramble_fraction(SENTENCES[:300], 0.5), "misaligned"),
    "scrambled inside a block": (SENTENCES[:20] + shuffle_targets(SENTENCES[20:160]) + SENTENCES[160:], "misaligned"),
    "shuffled": (shuffle_targets(SENTENCES), "misaligned"),
    "half shuffled": (SENTENCES[:300] + shuffle_targets(SENTENCES[300:]), "misaligned"),
    "shifted far": (shift_targets(SENTENCES, 200, -40), "misaligned"),
    "swapped": (SWAPPED_PAIRS, "swapped"),
    "swapped later": (SENTENCES[:400] + [pair[::-1] for pair in SENTENCES[400:]], "swapped"),
    "Shift JIS as GBK": (transcode_pairs(PAIRS, "cp932", "gbk"), "--encoding"),
    "GBK as Shift JIS": (transcode_pairs(PAIRS, "gbk", "cp932"), "--encoding"),
    "UTF-8 as GBK": (transcode_pairs(PAIRS, "utf-8", "gbk"), "--encoding"),
    "UTF-8 as Shift JIS": (transcode_pairs(PAIRS, "utf-8", "cp932"), "--encoding"),
    "UTF-8 as Latin": (transcode_pairs(PAIRS, "utf-8", "cp1252"), "--encoding"),
    "replacement characters": ([(ja, f"\ufffd{zh}") for ja, zh in PAIRS], "garbled"),
    "saved in Shift JIS": (replace_unencodable(PAIRS, "cp932"), "replaced by ?"),
    "saved in ASCII": (replace_unencodable(PAIRS, "ascii"), "replaced by ?"),
}


@pytest.mark.parametrize("name", CORRUPT_CORPORA)
def test_corrupt_corpus_is_rejected_unless_trust_corpus_is_set(tmp_path, name):
    pairs, cause = CORRUPT_CORPORA[name]
    status, _, stderr = run_corpus_on(tmp_path / "c.tsv", HEADER + to_tsv(pairs))
    assert status == 2 and cause in stderr and "c.tsv" in stderr
    assert len(list(read_pairs([tmp_path / "c.tsv"], ReadOptions(trust_corpus=True)))) == len(pairs)


def test_files_are_validated_separately(tmp_path):
    (tmp_path / "small.tsv").write_text(HEADER + to_tsv(SWAPPED_PAIRS), "utf-8")
    status, _, stderr = run_corpus_on(tmp_path / "large.tsv", to_tsv(SENTENCES), tmp_path / "small.tsv")
    assert status == 2 and "small.tsv, line 2" in stderr


GLOSSARY = [
    ("パン", "面包"),
    ("テレビ", "电视"),
    ("手紙", "信"),
    ("切符", "车票"),
    ("アイスクリーム", "冰淇淋"),
    ("机", "桌子"),
]
VALID_CORPORA = {
    "sorted": ("ja zh", sorted(SENTENCES)),
    "sorted by length": ("ja zh", sorted(SENTENCES, key=lambda pair: len(pair[1]))),
    "reversed direction": ("zh ja", [pair[::-1] for pair in SENTENCES]),
    "a tenth mismatched": (
        "ja zh",
        [(ja, SAMPLE_PAIRS[-index][1] if index % 10 == 3 else zh) for index, (ja, zh) in enumerate(SENTENCES)],
    ),
    "no characters in common": (
        "ja zh",
        [map("".join, zip(*terms, strict=True)) for terms in product(GLOSSARY, repeat=3)],
    ),
    "rare characters": (
        "ja zh",
        [("魑魅魍魎", "魑魅魍魉"), ("ピロリドン", "吡咯烷酮"), ("躊躇", "踌躇"), ("薔薇", "玫瑰")],
    ),
    "half-width kana": ("ja zh", [("ｱｲｽｸﾘｰﾑ", "冰淇淋"), ("ﾃﾚﾋﾞ", "电视"), ("ｶﾒﾗ", "相机")]),
    "ASCII questions": (
        "ja zh",
        [("元気？僕は元気。", "还好?我很好。"), ("行きますか。僕も。", "去不去?我也去。"), ("本当? 嘘", "真的吗?骗人")],
    ),
    "accents": ("fr pt", [("Où est l'été ?", "Onde está o verão?"), ("À côté.", "SÃO três."), ("Déjà ?", "Já?")]),
    "not translations": ("question answer", shuffle_targets(SENTENCES)),
    "another script": ("ko th", [("고마워요" * (1 + number % 5), "ขอบคุณ" * (1 + number % 5)) for number in range(300)]),
}


@pytest.mark.parametrize("name", VALID_CORPORA)
def test_valid_corpus_passes_without_warnings(tmp_path, name):
    langs, pairs = VALID_CORPORA[name]
    status, _, stderr = run_corpus_on(tmp_path / "c.tsv", to_tsv(pairs), "--langs", *langs.split())
    assert status == 0 and stderr.startswith("kept")


def test_mixed_chinese_scripts_are_reported_across_files(tmp_path):
    traditional = [("電話です。", "是電話。"), ("車が来た。", "車來了。"), ("本を読む。", "讀書。")]
    assert run_corpus_on(tmp_path / "a.tsv", to_tsv(traditional)).err == "kept 3 of 3 pairs\n"
    status, _, stderr = run_corpus_on(tmp_path / "b.tsv", to_tsv(PAIRS), tmp_path / "a.tsv")
    assert status == 0 and "67% Simplified and 33% Traditional" in stderr


def test_validation_buffers_at_most_one_block():
    numbers = count()
    infinite_entries = (Entry("c", number, f"{number}個です", f"{number}个") for number in numbers)
    assert len(list(islice(validate_entries(infinite_entries, ("ja", "zh")), 30_000))) == 30_000
    assert next(numbers) <= 30_000 + MAX_BLOCK_SIZE


def test_only_rows_within_the_limit_are_validated(tmp_path):
    (tmp_path / "c.tsv").write_text(to_tsv(shift_targets(SENTENCES, 101, -1)), "utf-8")
    assert list(read_pairs([tmp_path / "c.tsv"], ReadOptions(), 100)) == SENTENCES[:100]
    with pytest.raises(InputError, match="misaligned"):
        list(read_pairs([tmp_path / "c.tsv"], ReadOptions(), 170))


def test_train_and_evaluate_validate_every_corpus(tmp_path):
    corpus_path = tmp_path / "shifted.tsv"
    run_directory = tmp_path / "run"
    corpus_path.write_text(to_tsv(shift_targets(SENTENCES[:60], 1, -1)), "utf-8")
    assert_input_error(run_twinformer("train", corpus_path, "--out", run_directory), "shifted.tsv", "misaligned")

    train_arguments = build_train_arguments(run_directory, "--dev", corpus_path, "--set=evaluations=1", steps=1)
    assert_input_error(run_twinformer(*train_arguments), "shifted.tsv", "misaligned")
    assert run_twinformer(*train_arguments, "--trust-corpus").status == 0

    evaluate_arguments = ["evaluate", corpus_path, "--model", run_directory, "--beam=1", "--precision=float32"]
    assert_input_error(run_twinformer(*evaluate_arguments), "shifted.tsv", "misaligned")
    assert run_twinformer(*evaluate_arguments, "--trust-corpus").status == 0
