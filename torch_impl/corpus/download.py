"""The catalog of public corpora, and downloading them into the cache directory."""

import re
import sys
import time
import tomllib
import zipfile
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple

from reference.errors import InputError
from reference.runtime.cache_directory import get_cache_directory
from reference.runtime.console import escape_unprintable
from reference.runtime.paths import get_data_path
from reference.text.languages import get_base_code
from torch_impl.corpus.files import CorpusFile
from torch_impl.corpus.options import ReadOptions

RETRY_DELAYS = (0, 1, 5)  # Seconds before each attempt.
_RETRYABLE_CLIENT_ERRORS = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


class DownloadedCorpus(NamedTuple):
    archive_path: Path
    member_name: str | None  # None selects every corpus in the archive.
    options: ReadOptions  # With the catalog's columns, unless the user passed --columns.


def load_catalog() -> dict[str, dict[str, Any]]:
    return tomllib.loads(get_data_path("catalogue.toml").read_text(encoding="utf-8"))


def fetch_corpus(name: str, options: ReadOptions) -> DownloadedCorpus | None:
    """Download the corpus `name` unless cached, and print its license. Return None for an unknown `name`."""
    opus_match = re.fullmatch(r"opus:(\w[\w.-]*)/(\w[\w.-]*)", name, re.ASCII)
    entry = load_catalog().get("opus:NAME/VERSION" if opus_match else name)
    if entry is None:
        return None
    source_lang, target_lang = map(get_base_code, options.langs)
    if "langs" in entry and {source_lang, target_lang} != set(entry["langs"]):
        raise InputError(f"{name} holds {' and '.join(entry['langs'])}, not --langs {' '.join(options.langs)}")
    if "columns" in entry and not options.columns:
        columns = str(entry["columns"][source_lang]), str(entry["columns"][target_lang])
        options = replace(options, columns=columns)
    url = entry["url"]
    if opus_match:
        url = url.format(*opus_match.groups(), *sorted(options.langs))
    print(f"{name}: {entry['terms']}", file=sys.stderr)
    return DownloadedCorpus(_download_archive(url), entry.get("member"), options)


def _download_archive(url: str) -> Path:
    """Return the cached copy of `url`, downloading it with retries if there is none."""
    import pooch

    cache_directory = get_cache_directory()

    def download_and_verify(url: str, temporary_path: str, _: object) -> None:
        print(f"downloading {url} into {escape_unprintable(cache_directory)}", file=sys.stderr)
        downloader = pooch.HTTPDownloader(progressbar=True, chunk_size=1 << 16, timeout=30)
        downloader(url, temporary_path, None)
        _verify_archive(Path(temporary_path))

    pooch.get_logger().setLevel("WARNING")
    for delay in RETRY_DELAYS:
        time.sleep(delay)
        try:
            # pooch moves the file into the cache only after `download_and_verify` returns.
            return Path(pooch.retrieve(url, known_hash=None, path=cache_directory, downloader=download_and_verify))
        except (OSError, InputError) as error:
            cause = escape_unprintable(error)
            response = getattr(error, "response", None)
            status = getattr(response, "status_code", 0)
            if 400 <= status < 500 and status not in _RETRYABLE_CLIENT_ERRORS:
                break
    raise InputError(f"could not download {url}: {cause}. Retry, or download it manually and pass its path")


def _verify_archive(path: Path) -> None:
    """Verify the archive's internal checksums: publishers provide no hashes, and a truncated transfer can succeed."""
    members = CorpusFile(path, "utf-8").list_members()  # Listing a tar archive reads all of it.
    if not members:
        raise InputError("the server's response is not an archive")
    if zipfile.is_zipfile(path):
        for member in members:
            for _ in member.read_byte_chunks():
                pass
