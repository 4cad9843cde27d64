"""Model-written sentence pairs, serializers for corpus files, and helpers that run `twinformer corpus` in process."""

import csv
import io
import tarfile
import zipfile
from pathlib import Path

from parity_tests.pipeline.command_line import run_twinformer

PAIRS = [
    ("猫が窓のそばで寝ています。", "猫在窗边睡觉。"),
    ("駅はどこですか？", "车站在哪里？"),
    ("東京大学", "东京大学"),
    ("このパンは1,200円です。", "这个面包1,200日元。"),
    ('画面に"OK"と表示されます。', '屏幕上会显示"OK"。'),
    ("<b>と&は記号です。", "<b>和&是符号。"),
]
SWAPPED_PAIRS = [(zh, ja) for ja, zh in PAIRS]
JA_LINES = "".join(f"{ja}\n" for ja, _ in PAIRS)
ZH_LINES = "".join(f"{zh}\n" for _, zh in PAIRS)


def to_tsv(rows):
    return "".join("\t".join(map(str, row)) + "\n" for row in rows)


CLEAN_TSV = to_tsv(PAIRS)
NUMBERED_ROWS = [(index, zh, ja) for index, (ja, zh) in enumerate(PAIRS)]
EN_FR_PAIRS = [("Good morning, Anna.", "Bonjour, Anna."), ("Thank you, Tom.", "Merci, Tom.")]


def to_csv(rows, delimiter=",", **dialect):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **dialect).writerows(rows)
    return text.getvalue()


def to_bytes(content):
    return content.encode() if isinstance(content, str) else content


def build_zip(members, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def build_tar(members, compression="gz"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(to_bytes(content))
            archive.addfile(info, io.BytesIO(to_bytes(content)))
    return buffer.getvalue()


def run_corpus(*arguments):
    return run_twinformer("corpus", *arguments)


def run_corpus_on(path: Path, content, *options):
    """Write `content` to `path`, and run `twinformer corpus` on it."""
    path.write_bytes(to_bytes(content))
    return run_corpus(path, *options)
