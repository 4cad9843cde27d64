"""Streaming access to plain, compressed and archived files, with size limits. Nothing is extracted to disk."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile

import webencodings

from reference.errors import InputError
from reference.runtime.console import escape_unprintable

MAX_LINE_LENGTH = 1_000_000
MAX_COMPRESSION_RATIO = 100  # Text has a ratio of 3 to 10.
EXEMPT_BYTES = 4 << 20  # MAX_COMPRESSION_RATIO does not apply to this much output, so small files always pass.
_CHUNK_BYTES = 1 << 16
_ZIP_MAGIC = b"PK\3\4"
_DECOMPRESSORS_BY_MAGIC: dict[bytes, Any] = {rb"\x1f\x8b": gzip, rb"BZh\d1AY": bz2, rb"\xfd7zXZ": lzma}
# zipfile raises RuntimeError for an encrypted member, and ValueError for an invalid member name.
_READ_ERRORS = (OSError, EOFError, RuntimeError, ValueError, zlib.error, lzma.LZMAError, tarfile.TarError, BadZipFile)


@dataclass
class CorpusFile:
    """A file on disk, or one member of an archive."""

    path: Path
    encoding: str
    member: str | None = None

    def __str__(self) -> str:
        return escape_unprintable(f"{self.path} ({self.member})" if self.member else self.path)

    @property
    def name(self) -> Path:
        """The file name or member name, without its compression suffix."""
        return Path(re.sub(r"(?i)\.(gz|bz2|xz)$", "", self.member or self.path.name))

    def list_members(self) -> list["CorpusFile"] | None:
        """Return the files in this zip or tar archive, sorted by name, or None if it is not an archive."""
        with self._open() as stream:
            first_bytes = stream.peek(512)
            if first_bytes.startswith(_ZIP_MAGIC):
                with open_zip(self.path, self.path.stat().st_size) as zip_archive:
                    names = [info.filename for info in zip_archive.infolist() if not info.is_dir()]
            elif first_bytes[257:263] in (b"ustar\0", b"ustar "):
                with tarfile.open(fileobj=stream, mode="r|") as tar_archive:
                    names = [info.name for info in tar_archive if info.isfile()]
                while stream.read(_CHUNK_BYTES):  # Read to the end, where the decompressor verifies its checksum.
                    pass
            else:
                return None
        return [CorpusFile(self.path, self.encoding, name) for name in sorted(set(names))]

    def read_byte_chunks(self) -> Iterator[bytes]:
        """Yield the decompressed content."""
        with self._open() as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                yield chunk

    def read_text_chunks(self) -> Iterator[str]:
        """Yield the decoded content. A byte-order mark overwrites `self.encoding` before the first chunk is yielded."""
        line_number = 1
        try:
            fallback_encoding = webencodings.Encoding(self.encoding, codecs.lookup(self.encoding))
            chunks, encoding = webencodings.iter_decode(self.read_byte_chunks(), fallback_encoding, errors="strict")
            self.encoding = encoding.name
            for chunk in chunks:
                yield chunk
                line_number += chunk.count("\n")
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line_number += error.object[: error.start].count(b"\n")
            raise InputError(
                f"{self}, line {line_number}: not {self.encoding} text. Save it as UTF-8, or pass --encoding "
                "(Excel uses gbk in China, cp932 in Japan and big5 in Taiwan)"
            ) from None

    def read_lines(self) -> Iterator[str]:
        """Yield lines split only at LF (or CR if there is no LF), so that a CR or U+2028 cannot misalign files."""
        lines = chain.from_iterable(self.split_lines(self.read_text_chunks()))
        return (line.rstrip("\r") for line in lines)

    def split_lines(self, chunks: Iterator[str], terminator: str | None = None) -> Iterator[list[str]]:
        """Yield the list of lines that each of `chunks` completes. The first chunk sets the default `terminator`."""
        partial_line = ""
        line_count = 0
        for chunk in chunks:
            if terminator is None:
                terminator = "\r" if "\n" not in chunk and "\r" in chunk[:-1] else "\n"
            lines = (partial_line + chunk).split(terminator)
            if len(lines[0]) > MAX_LINE_LENGTH:
                raise InputError(
                    f"{self}, line {line_count + 1}: exceeds the limit of {MAX_LINE_LENGTH:,} characters per line"
                )
            partial_line = lines.pop()
            line_count += len(lines)
            yield lines
        if partial_line:
            yield [partial_line]

    @contextmanager
    def _open(self) -> Iterator[io.BufferedReader]:
        """Open the decompressed content, and convert read errors to an InputError that names the file."""
        try:
            with ExitStack() as stack:
                disk_file = stack.enter_context(self.path.open("rb"))
                stream: Any = _open_decompressor(disk_file, disk_file)
                if self.member is not None:
                    if stream.peek(4).startswith(_ZIP_MAGIC):
                        stream = stack.enter_context(ZipFile(disk_file).open(self.member))
                    else:
                        archive = stack.enter_context(tarfile.open(fileobj=stream, mode="r|"))
                        member_info = next(info for info in archive if info.name == self.member and info.isfile())
                        stream = archive.extractfile(member_info)
                    stream = _open_decompressor(io.BufferedReader(_RatioLimitedReader(stream, disk_file)), disk_file)
                yield stream
        except InputError as error:
            raise InputError(f"{self}: {error}") from None
        except _READ_ERRORS as error:
            cause = getattr(error, "strerror", None) or f"damaged or encrypted ({error}). Download or create it again"
            raise InputError(f"{self}: {escape_unprintable(cause)}") from None


def open_zip(file: Path | io.BytesIO, compressed_size: int) -> ZipFile:
    """Open a zip archive of `compressed_size` bytes. Raise InputError if it exceeds `MAX_COMPRESSION_RATIO`."""
    archive = ZipFile(file)
    # zipfile enforces a member's declared size only for these two compression methods.
    if any(info.compress_type not in (ZIP_STORED, ZIP_DEFLATED) for info in archive.infolist()):
        raise InputError("its compression method is not deflate. Extract it first")
    _validate_compression_ratio(sum(info.file_size for info in archive.infolist()), compressed_size)
    return archive


def _validate_compression_ratio(decompressed_size: int, compressed_size: int) -> None:
    if decompressed_size > EXEMPT_BYTES + MAX_COMPRESSION_RATIO * compressed_size:
        raise InputError(
            f"its compression ratio exceeds the limit of {MAX_COMPRESSION_RATIO}. If you trust it, extract it first"
        )


def _open_decompressor(stream: io.BufferedReader, disk_file: io.BufferedReader) -> io.BufferedReader:
    """Wrap `stream` in the decompressor that its magic number selects, or return it unchanged."""
    for magic, module in _DECOMPRESSORS_BY_MAGIC.items():
        if re.match(magic, stream.peek(8)):
            return io.BufferedReader(_RatioLimitedReader(module.open(stream), disk_file))
    return stream


class _RatioLimitedReader(io.RawIOBase):
    """Rejects a decompression bomb early, by comparing the output of `stream` with the bytes read from `disk_file`."""

    def __init__(self, stream: io.BufferedIOBase, disk_file: io.BufferedReader) -> None:
        self.stream = stream
        self.disk_file = disk_file
        self.decompressed_size = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        byte_count = self.stream.readinto(buffer)
        self.decompressed_size += byte_count
        _validate_compression_ratio(self.decompressed_size, self.disk_file.tell())
        return byte_count
