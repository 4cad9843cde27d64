"""Data augmentation by word substitution: replace words that are aligned between the source and the target.

The model cannot have memorized a substituted word, so it has to learn to copy or translate it from the source.
"""

import random
import re
import string
from collections import defaultdict
from collections.abc import Iterable, Iterator

from reference.text.placeholders import format_placeholder

Pair = tuple[str, str]

_SOURCE_WORD = re.compile("[0-9A-Za-z_]+|[\u4e00-\u9fff々]{2,}|[ァ-ヶー・]{3,}")
_TARGET_TERM = re.compile("[\u4e00-\u9fff·]{2,}")
MAX_SUBSTITUTIONS = 3  # Per pair.
PLACEHOLDER_PROBABILITY = 0.15  # For a word that a dictionary term could replace.


class TermDictionary:
    """The single-word pairs of a corpus, such as dictionary entries and names."""

    def __init__(self, pairs: Iterable[Pair]) -> None:
        self.translations: dict[str, list[str]] = defaultdict(list)
        self.terms_by_class: dict[tuple[bool, int], list[Pair]] = defaultdict(list)
        for source, target in pairs:
            if _TARGET_TERM.fullmatch(target) and _SOURCE_WORD.fullmatch(source) and not source.isascii():
                self.translations[source].append(target)
                self.terms_by_class[_get_word_class(source)].append((source, target))


def _get_word_class(word: str) -> tuple[bool, int]:
    """Return the script and length of `word`, which approximate its category: two kanji for a noun, four for a name."""
    is_katakana = word[0] < "\u4e00"
    return is_katakana, min(len(word), 8)


def augment_pairs(pairs: Iterable[Pair], dictionary: TermDictionary, ratio: float, seed: int) -> Iterator[Pair]:
    """Yield every pair and, if it has aligned words, `ratio` copies on average in which they are substituted."""
    rng = random.Random(seed)
    for pair in pairs:
        yield pair
        copy_count = int(ratio + rng.random())
        if copy_count and (aligned_words := list(_find_aligned_words(pair, dictionary))):
            for _ in range(copy_count):
                yield _substitute_words(pair, aligned_words, dictionary, rng)


def _find_aligned_words(pair: Pair, dictionary: TermDictionary) -> Iterator[Pair]:
    """Yield the source words that occur equally often in the target, verbatim or as a translation in `dictionary`."""
    source, target = pair
    source_words = _SOURCE_WORD.findall(source)
    aligned_characters = ""
    for word in dict.fromkeys(source_words):
        # Skip a single digit, which is often spelled out, and a word that makes up half of the source or more.
        if not 1 < len(word) < len(source) / 2:
            continue
        occurrence_count = source.count(word)
        if occurrence_count != source_words.count(word):  # It is also a substring of a longer word.
            continue
        if word.isascii() and _SOURCE_WORD.findall(target).count(word) != occurrence_count:
            continue
        for translation in [*dictionary.translations.get(word, ()), word]:
            if target.count(translation) != occurrence_count:
                continue
            if word.isascii() or set(translation).isdisjoint(aligned_characters):
                aligned_characters += translation
                yield word, translation
                break


def _substitute_words(pair: Pair, aligned_words: list[Pair], dictionary: TermDictionary, rng: random.Random) -> Pair:
    """Return `pair` with at most `MAX_SUBSTITUTIONS` of `aligned_words` replaced on both sides."""
    selected_words = rng.sample(aligned_words, min(len(aligned_words), MAX_SUBSTITUTIONS))
    placeholders = map(format_placeholder, range(MAX_SUBSTITUTIONS))
    source_replacements = {}
    target_replacements = {}
    for source_word, target_word in sorted(selected_words, key=aligned_words.index):
        replacement = _sample_replacement(source_word, dictionary, rng)
        if replacement is None:
            placeholder = next(placeholders)
            replacement = placeholder, placeholder
        source_replacements[source_word], target_replacements[target_word] = replacement
    source, target = pair
    return _replace_all(source, source_replacements), _replace_all(target, target_replacements)


def _sample_replacement(word: str, dictionary: TermDictionary, rng: random.Random) -> Pair | None:
    """Sample a word of the same class as `word`, with its translation. None means that a placeholder replaces it."""
    if word.isdigit():
        number = str(rng.randrange(10 ** (len(word) - 1), 10 ** len(word)))
        return number, number
    if word.isascii():
        letters = "".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 8)))
        name = rng.choice([letters, letters.title(), letters[:4].upper()])
        return (name, name) if rng.random() < 0.5 else None
    candidates = dictionary.terms_by_class.get(_get_word_class(word))
    if candidates and rng.random() > PLACEHOLDER_PROBABILITY:
        return rng.choice(candidates)
    return None


def _replace_all(text: str, replacements: dict[str, str]) -> str:
    """Apply `replacements` simultaneously, so that the output of one is never matched by another.

    Control characters serve as temporary markers, because normalized text contains none.
    """
    for index, word in enumerate(replacements):
        text = text.replace(word, chr(index))
    return text.translate(dict(enumerate(replacements.values())))
