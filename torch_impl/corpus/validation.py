"""Corpus-level validation: detect swapped, garbled or misaligned files, which no single row can prove."""

import random
import re
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, islice
from operator import attrgetter

from reference.errors import InputError
from reference.text.languages import HAN, KANA, get_base_code
from torch_impl.corpus.entry import Entry
from torch_impl.corpus.languages import SIMPLIFIED, TRADITIONAL, get_language_filter, is_in_charset
from torch_impl.corpus.misalignment import find_misalignment

Langs = tuple[str, str]

MIN_BLOCK_SIZE = 200
MAX_BLOCK_SIZE = 2000
SAMPLE_SIZE = 50  # Rows per block.
MAX_CORRUPT_FRACTION = 0.15
MIN_MIXED_SCRIPT_FRACTION = 0.05
_CHARSETS = {"ja": ["cp932"], "zh": [SIMPLIFIED, TRADITIONAL]}
_NON_ASCII_LETTERS = re.compile(f"{HAN.pattern}+|{KANA.pattern}+|[\x80-ÿ]+")
# The replacement character U+FFFD, and the sequences that UTF-8 produces when decoded as Latin-1 or Shift JIS.
_MOJIBAKE = re.compile("\ufffd|[ÂÃÐÑ][\x80-¿]|â€|[ã-é][\x80-¿ŒœŠšŸŽžƒˆ˜–-›€™]{2}|[縺繧繝].?[縺繧繝]")
# A question mark after a sentence-final particle is punctuation, not a replaced character.
_QUESTION_MARK_IN_WORD = re.compile(r"(?<![吗嗎呢吧么麼啊呀かの?])\?+(?=[^\W_]|[。，、])")
_QUESTION_END = re.compile("[?？]|[かの吗嗎呢][。 ]")


def validate_entries(entries: Iterator[Entry], langs: Langs) -> Iterator[Entry]:
    """Yield `entries`, raising InputError at the first block that is swapped, garbled or misaligned.

    A mix of Simplified and Traditional Chinese is reported on stderr at the end.
    """
    script_counts: Counter[str] = Counter()
    for _, file_entries in groupby(entries, key=attrgetter("location")):
        window: list[Entry] = []
        row_count = 0
        for block in _split_into_blocks(file_entries):
            window = window[-MIN_BLOCK_SIZE:] + block  # The overlap covers runs that span two blocks.
            latest_entries = window[-max(len(block), MIN_BLOCK_SIZE) :]  # The last block may be a single row.
            _reject_corrupt_text(_sample_entries(latest_entries), langs)
            _reject_misalignment(window, langs, is_exhaustive=False)
            script_counts.update(_count_chinese_scripts(block, langs))
            row_count += len(block)
            yield from block
        if len(window) == row_count:  # The file is small, so it had few probes, and scoring all of it is cheap.
            _reject_misalignment(window, langs, is_exhaustive=True)
    _report_mixed_scripts(script_counts)


def _split_into_blocks(entries: Iterator[Entry]) -> Iterator[list[Entry]]:
    """Yield blocks of increasing size, so that a small corpus is sampled densely and a large one sparsely."""
    row_count = 0
    while True:
        block_size = min(max(row_count // 10, MIN_BLOCK_SIZE), MAX_BLOCK_SIZE)
        block = list(islice(entries, block_size))
        if not block:
            return
        yield block
        row_count += len(block)


def _sample_entries(block: list[Entry]) -> list[Entry]:
    """Sample at random, because rows may be periodic, and with a fixed seed, so that the result is reproducible."""
    rng = random.Random(block[0].number)
    sample = sorted(rng.sample(block, min(len(block), SAMPLE_SIZE)), key=attrgetter("number"))
    return [Entry(entry.location, entry.number, entry.source[:200], entry.target[:200]) for entry in sample]


def _build_error(entry: Entry, reason: str) -> InputError:
    return InputError(
        f"{entry.location} {entry.number} ({entry.source[:20]!r}, {entry.target[:20]!r}): {reason}. "
        "If the corpus is correct, pass --trust-corpus"
    )


def _reject_misalignment(entries: list[Entry], langs: Langs, *, is_exhaustive: bool) -> None:
    if misalignment := find_misalignment(entries, langs, is_exhaustive=is_exhaustive):
        raise _build_error(misalignment.first_entry, f"the sides are misaligned: {misalignment.description}")


def _reject_corrupt_text(sample: list[Entry], langs: Langs) -> None:
    """Raise InputError if more than `MAX_CORRUPT_FRACTION` of `sample` has the same kind of corruption."""
    detectors = {
        "the sides are swapped. Check the header, --columns and --langs": _is_swapped,
        "the text is garbled, as if decoded with the wrong encoding. Check --encoding": _is_mojibake,
        "characters were replaced by ? when the file was saved. Save the original as UTF-8": _has_replaced_characters,
    }
    matches_by_message = {}
    for message, is_corrupt in detectors.items():
        matches_by_message[message] = [entry for entry in sample if is_corrupt(entry, langs)]
    # One kind of corruption can also trigger another detector, so report the most frequent.
    message, matches = max(matches_by_message.items(), key=lambda item: len(item[1]))
    if len(matches) >= min(len(sample), 1 + MAX_CORRUPT_FRACTION * len(sample)):
        raise _build_error(matches[0], f"in many rows {message}")


def _is_swapped(entry: Entry, langs: Langs) -> bool:
    is_source_language, is_target_language = map(get_language_filter, langs)
    if is_source_language(entry.source) and is_target_language(entry.target):
        return False
    return bool(is_source_language(entry.target) and is_target_language(entry.source))


def _is_mojibake(entry: Entry, langs: Langs) -> bool:
    """Detect mojibake. Wrongly decoded CJK text is still Han characters, but many are outside its charset."""
    for text, lang in zip((entry.source, entry.target), langs, strict=True):
        if _MOJIBAKE.search(text):
            return True
        if charsets := _CHARSETS.get(get_base_code(lang)):
            letters = "".join(_NON_ASCII_LETTERS.findall(text))
            unencodable_count = min(letters.encode(charset, "replace").count(b"?") for charset in charsets)
            if unencodable_count >= 3 and 4 * unencodable_count > len(letters):
                return True
    return False


def _has_replaced_characters(entry: Entry, langs: Langs) -> bool:
    """Return whether a side has more ? inside words than the other side has questions, or has ? for all its letters."""
    sides = [(entry.source, entry.target, langs[0]), (entry.target, entry.source, langs[1])]
    for text, other_text, lang in sides:
        if "?" not in text:
            continue
        if len(_QUESTION_MARK_IN_WORD.findall(text)) > len(_QUESTION_END.findall(other_text)):
            return True
        if "??" in text and not get_language_filter(lang)(text):
            return True
    return False


def _count_chinese_scripts(block: list[Entry], langs: Langs) -> Counter[str]:
    """Estimate how many rows of `block` can only be Simplified Chinese, and how many only Traditional."""
    script_counts: Counter[str] = Counter()
    codes = [get_base_code(lang) for lang in langs]
    if codes.count("zh") != 1:
        return script_counts
    sample = _sample_entries(block)
    for entry in sample:
        text = entry.source if codes[0] == "zh" else entry.target
        is_simplified = is_in_charset(text, SIMPLIFIED)
        if is_simplified != is_in_charset(text, TRADITIONAL):
            script_counts["Simplified" if is_simplified else "Traditional"] += len(block) // len(sample)
    return script_counts


def _report_mixed_scripts(script_counts: Counter[str]) -> None:
    row_count = script_counts.total()
    if len(script_counts) == 2 and min(script_counts.values()) >= max(2, MIN_MIXED_SCRIPT_FRACTION * row_count):
        mix = " and ".join(f"{count / row_count:.0%} {script}" for script, count in script_counts.most_common())
        print(f"the Chinese is about {mix}. Convert it to one script, or the model will mix them", file=sys.stderr)
