"""The entry point for reading: resolve corpus names to files, and stream their raw sentence pairs."""

import glob
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from reference.errors import InputError
from reference.runtime.console import escape_unprintable
from reference.runtime.paths import expand_user_path
from torch_impl.corpus.aligned import find_language_files, pair_files_by_language, pair_files_by_prefix, read_aligned
from torch_impl.corpus.delimited import is_single_column, read_delimited
from torch_impl.corpus.download import fetch_corpus, load_catalog
from torch_impl.corpus.entry import Entry
from torch_impl.corpus.files import CorpusFile
from torch_impl.corpus.json_formats import read_json
from torch_impl.corpus.options import ReadOptions
from torch_impl.corpus.records import read_gettext, read_parquet, read_workbook
from torch_impl.corpus.validation import validate_entries
from torch_impl.corpus.xml_formats import read_tmx, read_xliff

MAX_CORPORA_PER_ARCHIVE = 100
_READERS_BY_SUFFIX = {
    **dict.fromkeys([".tsv", ".csv", ".txt", ".tab"], read_delimited),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], read_json),
    **dict.fromkeys([".xlf", ".xliff", ".sdlxliff", ".mqxliff"], read_xliff),
    ".tmx": read_tmx,
    ".po": read_gettext,
    ".parquet": read_parquet,
    ".xlsx": read_workbook,
}
_SUPPORTED_SUFFIXES = ", ".join(_READERS_BY_SUFFIX)
_UNSUPPORTED_SUFFIX = re.compile(
    r"\.(xls[bm]?|ods|numbers|docx?|odt|pptx|rtf|pdf|epub|7z|rar|zst|arrow|feather|db|sqlite3?|pkl|mo|pot"
    r"|xml|x?html?|sgml?|tbx|resx|ts|ya?ml|toml|ini|properties|strings|srt|vtt|ass)"
)
_IGNORED_MEMBER = re.compile(r"(?i)\.|readme|(licen[cs]e|copying|citation|notice|changelog)[^.]*\.txt$")


class _Corpus(NamedTuple):
    files: Sequence[CorpusFile]  # One file, or two line-aligned files.
    options: ReadOptions


def read_entries(names: Sequence[str | Path], options: ReadOptions, limit: int | None = None) -> Iterator[Entry]:
    """Return an iterator over the first `limit` rows that have text on either side, unnormalized.

    Every name is resolved before this returns, so that an invalid last name fails immediately.
    """
    corpora = _resolve_names(names, options)
    entries = islice(chain.from_iterable(map(_read_corpus, corpora)), limit)
    return entries if options.trust_corpus else validate_entries(entries, options.langs)


def read_pairs(
    names: Sequence[str | Path], options: ReadOptions, limit: int | None = None
) -> Iterator[tuple[str, str]]:
    """Yield the source and target of each of `read_entries`. The target is empty if its status makes it unusable."""
    for entry in read_entries(names, options, limit):
        if options.legacy_text:
            entry.status = ""
        yield entry.to_pair()


def _read_corpus(corpus: _Corpus) -> Iterator[Entry]:
    """Yield the entries that have text on either side. Raise InputError if none has text on both."""
    file = corpus.files[0]
    if len(corpus.files) == 2:
        entries = read_aligned(file, corpus.files[1], corpus.options)
    else:
        read_file = _READERS_BY_SUFFIX.get(file.name.suffix.lower(), read_delimited)
        entries = read_file(file, corpus.options)
    has_complete_pair = False
    blank_row_count = 0
    for entry in entries:
        if entry.source.strip() or entry.target.strip():
            has_complete_pair = has_complete_pair or bool(entry.source.strip() and entry.target.strip())
            yield entry
        else:
            blank_row_count += 1
    if not has_complete_pair:
        raise InputError(f"{file}: holds no pair of {' and '.join(corpus.options.langs)} sentences")
    if blank_row_count:
        print(f"{file}: skipped {blank_row_count:,} of its rows, which have no text on either side", file=sys.stderr)


def _resolve_names(names: Sequence[str | Path], options: ReadOptions) -> list[_Corpus]:
    corpora = []
    remaining_names = list(names)
    while remaining_names:
        files = [CorpusFile(expand_user_path(name), options.encoding) for name in remaining_names[:2]]
        if _is_aligned_pair(files, options.langs):
            corpora.append(_Corpus(pair_files_by_language(files, options.langs) or files, options))
            del remaining_names[:2]
        else:
            corpora += _resolve_name(remaining_names.pop(0), options)
    return corpora


def _is_aligned_pair(files: list[CorpusFile], langs: tuple[str, str]) -> bool:
    """Return whether two consecutive arguments are line-aligned: each has a language suffix or a single column."""
    if len(files) < 2 or not all(file.path.is_file() and _is_plain_text(file) for file in files):
        return False
    if any(len(find_language_files(files, lang)) == 2 for lang in langs):
        return False
    return all(_has_language_suffix(file, langs) or is_single_column(file) for file in files)


def _has_language_suffix(file: CorpusFile, langs: tuple[str, str]) -> bool:
    return file.name.suffix[1:].lower() in map(str.lower, langs)


def _is_plain_text(file: CorpusFile) -> bool:
    suffix = file.name.suffix.lower()
    if _UNSUPPORTED_SUFFIX.fullmatch(suffix) or _READERS_BY_SUFFIX.get(suffix, read_delimited) is not read_delimited:
        return False
    return file.list_members() is None


def _resolve_name(name: str | Path, options: ReadOptions) -> list[_Corpus]:
    """Resolve `name` as a file, else as the prefix of two line-aligned files, else as a catalog name."""
    path = expand_user_path(name)
    if path.exists() and not path.is_dir():
        return _find_corpora(path, options)
    sibling_paths = sorted(path.parent.glob(f"{glob.escape(path.name)}.*"))
    sibling_files = [CorpusFile(sibling_path, options.encoding) for sibling_path in sibling_paths]
    if file_pair := pair_files_by_prefix(sibling_files, options.langs).get(path.name):
        return [_Corpus(file_pair, options)]
    if download := fetch_corpus(str(name), options):
        return _find_corpora(download.archive_path, download.options, download.member_name)
    if path.is_dir():
        raise InputError(f"{escape_unprintable(name)} is a directory. Pass the files in it")
    aligned_names = " and ".join(escape_unprintable(f"{path.name}.{lang}") for lang in options.langs)
    raise InputError(
        f"{escape_unprintable(name)}: no such file, no pair of files {aligned_names}, "
        f"and not in the catalog ({', '.join(load_catalog())})"
    )


def _find_corpora(path: Path, options: ReadOptions, member_name: str | None = None) -> list[_Corpus]:
    """Return the file at `path` as one corpus or, if it is an archive, the corpora among its members."""
    file = CorpusFile(path, options.encoding)
    suffix = file.name.suffix.lower()
    if _UNSUPPORTED_SUFFIX.fullmatch(suffix):
        format_name = suffix[1:].upper()
        raise InputError(f"{file}: {format_name} files are not supported. Convert it to one of {_SUPPORTED_SUFFIXES}")
    if _has_language_suffix(file, options.langs):
        prefix = escape_unprintable(path.parent / file.name.stem)
        raise InputError(f"{file}: pass two line-aligned files as consecutive arguments, or by their prefix, {prefix}")
    # A workbook is also a zip archive, and a pipe can be read only once.
    members = file.list_members() if suffix != ".xlsx" and path.is_file() else None
    if members is None:
        return [_Corpus([file], options)]
    return _find_archive_corpora(file, members, options, member_name)


def _find_archive_corpora(
    archive: CorpusFile, members: list[CorpusFile], options: ReadOptions, member_name: str | None
) -> list[_Corpus]:
    """Return the line-aligned pairs and the supported files among `members`, or only `member_name` if it is set."""
    data_files = [file for file in members if not _IGNORED_MEMBER.match(file.name.name)]
    if member_name is not None:
        data_files = [file for file in data_files if file.member == member_name]
    file_pairs = pair_files_by_prefix(data_files, options.langs).values()
    paired_names = {file.member for file in chain.from_iterable(file_pairs)}
    corpora = [_Corpus(file_pair, options) for file_pair in file_pairs]
    for file in data_files:
        if file.name.suffix.lower() in _READERS_BY_SUFFIX and file.member not in paired_names:
            corpora.append(_Corpus([file], options))
    if not corpora:
        expected = member_name or f"{_SUPPORTED_SUFFIXES} file, nor two ending in .{' and .'.join(options.langs)}"
        raise InputError(f"{archive}: holds no {expected}. Its members are {[file.member for file in members[:10]]}")
    if len(corpora) > MAX_CORPORA_PER_ARCHIVE:
        raise InputError(
            f"{archive}: exceeds the limit of {MAX_CORPORA_PER_ARCHIVE} corpora per archive. Extract it first"
        )
    if len(corpora) > 1:  # List them, because one may be a test set.
        print(f"{archive}: reading all of {[corpus.files[0].member for corpus in corpora]}", file=sys.stderr)
    return corpora
