"""Line-aligned file pairs, in which line i of one file translates line i of the other."""

import re
from collections import defaultdict
from collections.abc import Iterator

from reference.errors import InputError
from torch_impl.corpus.columns import read_table
from torch_impl.corpus.delimited import parse_csv_rows
from torch_impl.corpus.entry import Entry
from torch_impl.corpus.files import CorpusFile
from torch_impl.corpus.languages import find_language_labels
from torch_impl.corpus.options import ReadOptions

FilePair = tuple[CorpusFile, CorpusFile]


def split_file_name(file: CorpusFile) -> tuple[str, str]:
    """Return the prefix and the language code: `train` and `ja` for train.ja, train.ja.txt or train.ja.gz."""
    prefix, _, code = re.sub(r"(?i)\.txt$", "", str(file.name)).rpartition(".")
    return prefix, code


def find_language_files(files: list[CorpusFile], lang: str) -> list[CorpusFile]:
    """Return the `files` whose name ends in a code for `lang`."""
    codes = tuple(split_file_name(file)[1] for file in files)
    return [files[index] for index in find_language_labels(codes, lang)]


def pair_files_by_language(files: list[CorpusFile], langs: tuple[str, str]) -> FilePair | None:
    """Return the source file and the target file, or None if the names of `files` do not identify both."""
    source_files = find_language_files(files, langs[0])
    target_files = find_language_files(files, langs[1])
    if not source_files or not target_files:
        return None
    # train.ja and train.ja.gz hold the same text, but train.zh_CN and train.zh_TW are ambiguous.
    candidates = source_files + target_files
    if len({file.name for file in candidates}) != 2:
        names = ", ".join(map(str, candidates))
        raise InputError(f"--langs {' '.join(langs)} is ambiguous for the files {names}. Pass the exact codes")
    return source_files[0], target_files[0]


def pair_files_by_prefix(files: list[CorpusFile], langs: tuple[str, str]) -> dict[str, FilePair]:
    """Map each prefix, such as `train`, to its pair of files, such as train.ja and train.zh."""
    files_by_prefix = defaultdict(list)
    for file in files:
        prefix, _ = split_file_name(file)
        files_by_prefix[prefix].append(file)
    file_pairs = {}
    for prefix, prefix_files in files_by_prefix.items():
        if file_pair := pair_files_by_language(prefix_files, langs):
            file_pairs[prefix] = file_pair
    return file_pairs


def read_aligned(first_file: CorpusFile, second_file: CorpusFile, options: ReadOptions) -> Iterator[Entry]:
    """Pair the lines of two files. Unless their names identify the languages, they are read as two table columns."""
    # Compare the line counts before yielding anything: a caller that stops early would never reach the mismatch.
    first_count = _count_lines(first_file)
    second_count = _count_lines(second_file)
    if first_count != second_count:
        raise InputError(
            f"{first_file} has {first_count:,} lines and {second_file} has {second_count:,}, "
            "excluding trailing blank lines. Line-aligned files must have the same number of lines"
        )
    table_name = f"{first_file} and {second_file}"
    line_pairs = zip(_read_sentences(first_file), _read_sentences(second_file), strict=False)
    rows = ((number, list(line_pair)) for number, line_pair in enumerate(line_pairs, 1))
    if not pair_files_by_language([first_file, second_file], options.langs):
        return read_table(rows, table_name, options)
    location = f"{table_name}, line"
    return (Entry(location, number, source, target) for number, (source, target) in rows if (source + target).strip())


def _read_sentences(file: CorpusFile) -> Iterator[str]:
    if file.name.suffix.lower() == ".csv":
        return (",".join(cells) for _, cells in parse_csv_rows(file.read_lines(), ",", file))
    return file.read_lines()


def _count_lines(file: CorpusFile) -> int:
    """Return the number of lines in `file`, excluding trailing blank lines."""
    return max((number for number, line in enumerate(_read_sentences(file), 1) if line.strip()), default=0)
