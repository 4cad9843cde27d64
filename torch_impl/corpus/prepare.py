"""Preprocessing for training: clean the pairs, hold out a dev set, train a tokenizer and write token ids to disk."""

import hashlib
import random
import tempfile
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from reference.errors import InputError
from reference.runtime.tokenizer import ModelTokenizer
from reference.text.normalization import normalize
from torch_impl.corpus.augmentation import Pair, TermDictionary, augment_pairs
from torch_impl.corpus.clean import clean_entries, exceeds_raw_length_limit
from torch_impl.corpus.entry import Entry
from torch_impl.corpus.progress_bar import ProgressBar
from torch_impl.corpus.tokenizer_selection import PretrainedTokenizers, build_tokenizer, extend_model_tokenizer
from torch_impl.corpus.tokens import write_tokens

MIN_PAIRS_FOR_DEV_SET = 200
MAX_DEV_PAIRS = 1000
DEV_FRACTION = 0.05
TOKENIZER_SAMPLE_SIZE = 50_000  # In pairs. On a corpus of 250,000, doubling it did not shorten the tokenized sentences.


class PreparedCorpus(NamedTuple):
    tokenizer: ModelTokenizer
    dev_pairs: list[Pair]
    clean_pair_count: int  # Before the dev set is held out.
    train_pair_count: int  # After the dev set is held out, and before augmentation.
    drop_counts: Counter[str]  # The number of dropped pairs, by reason.


class Fingerprint:
    """A SHA-256 hash of the text of sentence pairs, independent of file names, compression and encoding."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def add_pair(self, pair: Pair) -> None:
        source, target = pair
        self._hash.update(f"{source}\t{target}\n".encode(errors="surrogatepass"))

    def hash_stream(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        """Yield `entries` unchanged, adding the pair of each one to the hash."""
        for entry in entries:
            self.add_pair(entry.to_pair())
            yield entry

    def hexdigest(self) -> str:
        return self._hash.hexdigest()


def compute_fingerprint(pairs: Iterable[Pair]) -> str:
    """Return the hexadecimal `Fingerprint` of `pairs`."""
    fingerprint = Fingerprint()
    for pair in pairs:
        fingerprint.add_pair(pair)
    return fingerprint.hexdigest()


class _PairSpool:
    """Normalized pairs in a temporary file, so that a corpus larger than memory can be iterated several times."""

    def __init__(self, file: IO[bytes], pairs: Iterable[Pair]) -> None:
        self.file = file
        self.pair_count = 0
        for source, target in pairs:
            file.write(f"{source}\t{target}\n".encode())
            self.pair_count += 1

    def read_pairs(self, excluded_sources: Container[str], indices: Container[int] | None = None) -> Iterator[Pair]:
        """Yield the pairs at `indices` (default: all) whose source is not in `excluded_sources`."""
        self.file.seek(0)
        for index, line in enumerate(self.file):
            if indices is None or index in indices:
                source, target = line[:-1].decode().split("\t")
                if source not in excluded_sources:
                    yield source, target

    def sample_pairs(self, sample_size: int, rng: random.Random, excluded_sources: Container[str] = ()) -> list[Pair]:
        """Sample at most `sample_size` pairs, in file order, and omit those whose source is in `excluded_sources`."""
        indices = rng.sample(range(self.pair_count), min(self.pair_count, sample_size))
        return list(self.read_pairs(excluded_sources, set(indices)))


def prepare_corpus(
    entries: Iterable[Entry],
    dev_pairs: list[Pair],
    langs: tuple[str, str],
    *,
    initial_tokenizer: ModelTokenizer | None,
    pretrained_tokenizers: PretrainedTokenizers,
    get_vocab_size: Callable[[int], int],
    output_directory: Path,
    augmentation_ratio: float = 0.0,
    seed: int = 0,
) -> PreparedCorpus:
    """Clean `entries` and write their token ids to `output_directory`.

    If `dev_pairs` is empty, a dev set is held out. For fine-tuning, `initial_tokenizer` is extended with the characters
    that it lacks. If it is None, `build_tokenizer` gets `pretrained_tokenizers`, and the size that `get_vocab_size`
    returns for the number of clean pairs. `augmentation_ratio` and `seed` are passed to `augment_pairs`.
    """
    drop_counts: Counter[str] = Counter()
    rng = random.Random(0)  # Independent of `seed`, so that runs with different seeds share a dev set.
    dev_sources = {normalize(source) for source, _ in dev_pairs if not exceeds_raw_length_limit(source)}
    with tempfile.TemporaryFile(dir=output_directory) as spool_file:
        clean_pairs = clean_entries(_show_progress(entries, "cleaning"), langs, drop_counts, dev_sources=dev_sources)
        spool = _PairSpool(spool_file, clean_pairs)

        if not dev_pairs and spool.pair_count >= MIN_PAIRS_FOR_DEV_SET:
            dev_pairs = spool.sample_pairs(min(MAX_DEV_PAIRS, int(spool.pair_count * DEV_FRACTION)), rng)
            dev_sources = {source for source, _ in dev_pairs}
        train_pair_count = sum(1 for _ in spool.read_pairs(dev_sources))
        if not train_pair_count:
            raise InputError("too few different sources are left to hold out a dev set: check --columns, or pass --dev")

        if initial_tokenizer is None:
            sample = spool.sample_pairs(TOKENIZER_SAMPLE_SIZE, rng, excluded_sources=dev_sources)
            tokenizer = build_tokenizer(sample, langs, pretrained_tokenizers, get_vocab_size(spool.pair_count))
        else:
            tokenizer = extend_model_tokenizer(initial_tokenizer, spool.read_pairs(dev_sources))

        train_pairs = _show_progress(spool.read_pairs(dev_sources), "tokenizing", train_pair_count)
        if augmentation_ratio:
            dictionary = TermDictionary(spool.read_pairs(dev_sources))
            train_pairs = augment_pairs(train_pairs, dictionary, augmentation_ratio, seed)
        write_tokens(train_pairs, tokenizer, output_directory)

    drop_counts += Counter({"held out as the dev set": spool.pair_count - train_pair_count})
    return PreparedCorpus(
        tokenizer,
        dev_pairs,
        clean_pair_count=spool.pair_count,
        train_pair_count=train_pair_count,
        drop_counts=drop_counts,
    )


def _show_progress[T](pairs: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Wrap `pairs` in a progress bar that appears after 3 seconds, and only on a terminal."""
    return ProgressBar(pairs, description, total, leave=False, unit=" pairs", unit_scale=True, delay=3, disable=None)
