"""Corpus cleaning: drop the pairs that would harm training, and count them by reason."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator

from reference.errors import InputError
from reference.text.languages import KANA, get_base_code, get_script_pattern
from reference.text.normalization import normalize
from torch_impl.corpus.contradictions import has_contradictory_numbers, has_contradictory_placeholders
from torch_impl.corpus.entry import UNUSABLE_STATUSES, Entry
from torch_impl.corpus.languages import compute_weighted_length, get_language_filter, is_translation_task

MAX_CHARACTERS = 500
_MAX_RAW_CHARACTERS = 4 * MAX_CHARACTERS  # Longer text is dropped without the cost of normalizing it.
MAX_LENGTH_RATIO = 4
LENGTH_TOLERANCE = 20  # Added to the length that MAX_LENGTH_RATIO allows, because the ratio of short texts is noisy.
MAX_IDENTICAL_CHARACTERS = 20  # Names and short all-kanji phrases can be identical in two languages.

_STATUS_REASONS = [f"marked {status}" for status in UNUSABLE_STATUSES]
_BENIGN_REASONS = ["duplicate", "in the dev set", *_STATUS_REASONS]  # These do not suggest that a file was misread.
_REMEDIES = {
    "empty side": "Check --columns, and remove the rows that have no translation",
    "overlong": f"Split the text into sentences of at most {MAX_CHARACTERS} characters",
    "wrong language": "Check --langs, --columns and --encoding",
    "unbalanced": "Check --columns, and that the two sides are aligned",
    "untranslated": "Check --columns: both sides hold the same text",
    "number mismatch": "Check that the two sides are aligned",
    "placeholder mismatch": "Check that the two sides are aligned, and have the same placeholders",
    "in the dev set": "Pass a --dev set that is not part of the training corpus",
    **dict.fromkeys(_STATUS_REASONS, "Confirm the translations in the translation tool, and export the file again"),
}


def clean_entries(
    entries: Iterable[Entry],
    langs: tuple[str, str],
    drop_counts: Counter[str],
    *,
    dev_sources: Container[str] = frozenset(),
    on_drop: Callable[[Entry, str], None] | None = None,
) -> Iterator[tuple[str, str]]:
    """Yield the normalized pair of each entry that passes every filter.

    Every other entry is counted in `drop_counts`, by reason, and is passed to `on_drop` with that reason.
    """
    pair_filter = _PairFilter(langs, dev_sources)
    initial_counts = drop_counts.copy()
    kept_count = 0
    for entry in entries:
        if entry.status:
            reason: str | None = f"marked {entry.status}"
        elif len(entry.source) + len(entry.target) > _MAX_RAW_CHARACTERS and any(
            map(exceeds_raw_length_limit, entry.to_pair())
        ):
            reason = "overlong"
        else:
            source = normalize(entry.source)
            target = normalize(entry.target)
            reason = pair_filter.find_drop_reason(source, target)
        if reason is None:
            kept_count += 1
            yield source, target
        else:
            drop_counts[reason] += 1
            if on_drop:
                on_drop(entry, reason)
    _validate_kept_fraction(kept_count, drop_counts - initial_counts)


def exceeds_raw_length_limit(text: str) -> bool:
    """Return whether `text` exceeds `MAX_CHARACTERS` by more than normalization could shorten it."""
    return len("".join(text.split())) > _MAX_RAW_CHARACTERS


def format_cleaning_summary(kept_count: int, drop_counts: Counter[str]) -> str:
    """Return one line with the number of pairs kept and the number dropped for each reason."""
    summary = f"kept {kept_count:,} of {kept_count + drop_counts.total():,} pairs"
    if drop_counts:
        summary += "; dropped " + ", ".join(f"{count:,} {reason}" for reason, count in drop_counts.most_common())
    return summary


class _PairFilter:
    """The filters that apply to normalized pairs. It remembers the pairs that passed, to detect duplicates."""

    def __init__(self, langs: tuple[str, str], dev_sources: Container[str]) -> None:
        self.langs = langs
        self.dev_sources = dev_sources
        self.seen_hashes: set[int] = set()
        self.is_translation_task = is_translation_task(langs)
        self.is_source_language = get_language_filter(langs[0])
        self.is_target_language = get_language_filter(langs[1])
        has_known_scripts = all(map(get_script_pattern, langs))
        self.sides_must_differ = has_known_scripts and get_base_code(langs[0]) != get_base_code(langs[1])

    def find_drop_reason(self, source: str, target: str) -> str | None:
        """Return the reason to drop the pair, or None to keep it."""
        min_length, max_length = len(source), len(target)
        if min_length > max_length:
            min_length, max_length = max_length, min_length
        if not min_length:
            return "empty side"
        if max_length > MAX_CHARACTERS:
            return "overlong"
        if not self.is_source_language(source) or not self.is_target_language(target):
            return "wrong language"
        is_copy = self.sides_must_differ and source == target
        if is_copy and (max_length > MAX_IDENTICAL_CHARACTERS or KANA.search(source)):
            return "untranslated"
        # The weighted length is slow to compute, and pairs of similar length cannot exceed the ratio.
        if max_length > 2 * min_length and _exceeds_length_ratio(source, target):
            return "unbalanced"
        if self.is_translation_task:
            if has_contradictory_placeholders(source, target):
                return "placeholder mismatch"
            if has_contradictory_numbers(source, target, self.langs):
                return "number mismatch"
        if source in self.dev_sources:
            return "in the dev set"
        # Storing only hashes saves memory. With 64 bits, a million pairs have a collision with probability 3e-8.
        pair_hash = hash((source, target))
        if pair_hash in self.seen_hashes:
            return "duplicate"
        self.seen_hashes.add(pair_hash)
        return None


def _exceeds_length_ratio(source: str, target: str) -> bool:
    lengths = [compute_weighted_length(source), compute_weighted_length(target)]
    return max(lengths) > MAX_LENGTH_RATIO * min(lengths) + LENGTH_TOLERANCE


def _validate_kept_fraction(kept_count: int, drop_counts: Counter[str]) -> None:
    """Raise InputError if no pair was kept or most rows were invalid, which suggests that the file was misread."""
    valid_count = kept_count + sum(drop_counts[reason] for reason in _BENIGN_REASONS)
    if kept_count and 2 * valid_count >= kept_count + drop_counts.total():
        return
    remedies = (_REMEDIES[reason] for reason, _ in drop_counts.most_common() if reason in _REMEDIES)
    remedy = next(remedies, "Pass a corpus file")
    remainder = "too little" if kept_count else "nothing"
    raise InputError(f"cleaning left {remainder}: {format_cleaning_summary(kept_count, drop_counts)}. {remedy}")
