"""The user's translations of terms and sentences."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from reference.errors import require
from reference.text.languages import HAN, get_base_code
from reference.text.normalization import normalize
from reference.text.patterns import compile_lazily

Entries = Mapping[str, str] | Iterable[tuple[str, str]]

# There is no word boundary between these two characters: パス is not in パスワード, nor cat in category.
_NO_WORD_BOUNDARY = compile_lazily("[0-9A-Za-z_À-ɏ\u0370-\u06ff]{2}|[ァ-ヺー]{2}")
_HIRAGANA_PAIR = compile_lazily("[ぁ-ゖ]{2}")
_KANJI_BEFORE_HIRAGANA = compile_lazily(r"[^\W\0-ー][ぁ-ゖ]")
_HIRAGANA_BEFORE_WORD = "がはをにへのとでもやらてたなるいお"
_HIRAGANA_AFTER_WORD = "がはをにへのとでもやかだなさまよねた"
# Kanji that attach to a whole word: 各, in 各部署, and 市, in 京都市.
_PREFIXES = "各新旧全約同元前当非未再超第御"
_SUFFIXES = "都府県市区町村駅様氏君達等的用側内外中製産版化型式性名数別時後前上下間率者"
_MAX_COMPOUND_LENGTH = 12


class Glossary:
    """A later entry replaces an earlier one with the same source. An entry with an empty side is ignored."""

    def __init__(self, entries: Entries = ()) -> None:
        is_iterable = isinstance(entries, Iterable) and not isinstance(entries, str)
        require(is_iterable, f"glossary must be a dict of strings or a list of string pairs, not {entries!r}")
        self.targets: dict[str, str] = {}
        for entry in entries.items() if isinstance(entries, Mapping) else entries:
            is_pair = isinstance(entry, tuple | list) and len(entry) == 2
            is_valid = is_pair and all(isinstance(side, str) for side in entry)
            require(is_valid, f"the glossary entry {entry!r} is not a pair of strings")
            source = normalize(entry[0])
            target = entry[1].strip()
            if source and target:
                self.targets[source] = target if target.isprintable() else normalize(target)
        for source, target in list(self.targets.items()):  # capitalized, for the start of a sentence
            self.targets.setdefault(source[0].upper() + source[1:], target[:1].upper() + target[1:])
        self._lengths_by_initial: dict[str, set[int]] = defaultdict(set)
        for source in self.targets:
            if source[-1] not in "。！？.!?":  # a sentence is not a term: 猫が好き。 is not in 黒猫が好き。
                self._lengths_by_initial[source[0]].add(len(source))

    @classmethod
    def from_entries(cls, entries: "Glossary | Entries | None") -> "Glossary":
        return entries if isinstance(entries, Glossary) else cls(entries or ())

    def find_terms(self, text: str, language: str) -> Iterator[tuple[int, int]]:
        """Yield the start and end index of each whole term in `text`: the leftmost first, and of those the longest."""
        if not self._lengths_by_initial:
            return
        previous_end = 0
        for start, character in enumerate(text):
            if start < previous_end or character not in self._lengths_by_initial:
                continue
            for length in sorted(self._lengths_by_initial[character], reverse=True):
                end = start + length
                if end <= len(text) and text[start:end] in self.targets and _is_whole_word(text, start, end, language):
                    yield start, end
                    previous_end = end
                    break


def _is_whole_word(text: str, start: int, end: int, language: str) -> bool:
    """Return whether there is a word boundary at both `start` and `end`."""
    left_pair = text[start - 1 : start + 1] if start else ""
    right_pair = text[end - 1 : end + 1]
    if _NO_WORD_BOUNDARY.match(left_pair) or _NO_WORD_BOUNDARY.match(right_pair):
        return False
    kanji_before = _take_kanji(text[max(0, start - _MAX_COMPOUND_LENGTH) : start + 1][::-1])[1:]
    kanji_after = _take_kanji(text[end - 1 : end + _MAX_COMPOUND_LENGTH])[1:]
    if end - start == 1 and (kanji_before or kanji_after):
        return False
    if get_base_code(language) != "ja":
        return True
    if _HIRAGANA_PAIR.match(left_pair) and left_pair[0] not in _HIRAGANA_BEFORE_WORD:
        return False
    may_be_inflected = _HIRAGANA_PAIR.match(right_pair) or (
        end - start == 1 and _KANJI_BEFORE_HIRAGANA.match(right_pair)
    )
    if may_be_inflected and right_pair[1] not in _HIRAGANA_AFTER_WORD:
        return False
    return _is_word_sequence(kanji_before, _PREFIXES) and _is_word_sequence(kanji_after, _SUFFIXES)


def _take_kanji(text: str) -> str:
    """Return the kanji at the start of `text`."""
    for index, character in enumerate(text):
        if not HAN.match(character):
            return text[:index]
    return text


def _is_word_sequence(kanji: str, affixes: str) -> bool:
    """Return whether `kanji`, the rest of a compound on one side of a term, can consist of whole words.

    Compounds consist of two-kanji words and one-kanji affixes. So 京都 is a word in 京都大学 and in 京都市, but not in
    東京都, where it would leave 東 alone.
    """
    return len(kanji) % 2 == 0 or kanji[0] in affixes or (len(kanji) > 1 and kanji[-1] in affixes)
