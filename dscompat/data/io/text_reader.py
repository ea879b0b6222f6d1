"""Decompression and decoding of text data files."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, BinaryIO, TextIO, cast

from dscompat._support.errors import CompatError, DataError
from dscompat._support.file_reading import detect_encoding
from dscompat._support.safe_text import quote_value
from dscompat.data.io import limits

COMPRESSION_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".lz4", ".zip")
_BLOCK_SIZE = 2**20
_SIGNATURES = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<bz2>BZh\d1AY&SY)|(?P<xz>\xfd7zXZ\x00)|(?P<zstd>\x28\xb5\x2f\xfd)"
    rb"|(?P<lz4>\x04\x22\x4d\x18)|(?P<zip>PK\x03\x04)"
)
_DECOMPRESSION_ERRORS = (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, RuntimeError)


def _open_single_zip_member(compressed_file: BinaryIO, path: Path) -> IO[bytes]:
    archive = zipfile.ZipFile(compressed_file)
    names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    if "[Content_Types].xml" in names:
        raise DataError(f"{path} is an Excel workbook or another Office file. Save it as 'CSV UTF-8'.")
    if len(names) != 1:
        raise DataError(f"{path} is a ZIP archive of {len(names)} files. Extract it, and pass the directory.")
    return archive.open(names[0])


def _open_decompressor(compressed_file: BinaryIO, compression: str, path: Path) -> IO[bytes] | io.BufferedIOBase:
    # fsspec's codecs need optional packages for zstd and lz4, and silently read only the first file of a ZIP archive.
    if compression == "gzip":
        return gzip.open(compressed_file)
    if compression == "bz2":
        return bz2.open(compressed_file)
    if compression == "xz":
        return lzma.open(compressed_file)
    if compression == "zip":
        return _open_single_zip_member(compressed_file, path)
    import pyarrow

    return cast("IO[bytes]", pyarrow.CompressedInputStream(compressed_file, compression))


class _DecompressedStream(io.RawIOBase):
    """A stream of decompressed bytes that enforces the limit on the compression ratio."""

    def __init__(self, compressed_file: BinaryIO, compression: str, path: Path) -> None:
        self._path = path
        self._compression = compression
        self._compressed_file = compressed_file
        self._decompressed_size = 0
        with self._translate_errors():
            self._stream = _open_decompressor(compressed_file, compression, path)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except CompatError:
            raise
        except _DECOMPRESSION_ERRORS as error:
            raise DataError(f"{self._path} is a corrupt or truncated {self._compression} file: {error}.") from None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with self._translate_errors():
            block = self._stream.read(len(buffer))
        buffer[: len(block)] = block
        self._decompressed_size += len(block)
        limits.check_expansion(self._compressed_file.tell(), self._decompressed_size, str(self._path))
        return len(block)


class TextFile:
    """A text file that can be read repeatedly. Compression is detected from its magic bytes, not from its name."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        with path.open("rb") as file:
            signature = _SIGNATURES.match(file.read(16))
        self._compression = signature.lastgroup if signature else None
        if self._compression:
            self._check_expansion()
        with self._open_binary() as binary:
            start = binary.read(4)
        if start == b"PAR1":
            raise DataError(f"{path} is a Parquet file. Rename it to end in .parquet.")
        self._encoding = detect_encoding(start)
        if encoding and self._encoding == "utf-8":  # a byte-order mark takes precedence
            self._encoding = encoding
            if not codecs.lookup(encoding).name.startswith("utf-8") and self._has_utf8_characters():
                raise DataError(
                    f"{path} is UTF-8, but dataset_encoding is {quote_value(encoding)}, which would corrupt its text. "
                    "Unset dataset_encoding, and save the run's other files as UTF-8."
                )

    def _has_utf8_characters(self) -> bool:
        """Return whether the first block that is not ASCII is valid UTF-8, which other encodings rarely are."""
        with self._open_binary() as binary:
            blocks = iter(partial(binary.read, _BLOCK_SIZE), b"")
            block = next((block for block in blocks if not block.isascii()), b"")
            try:
                return bool(codecs.getincrementaldecoder("utf-8")().decode(block, final=len(block) < _BLOCK_SIZE))
            except UnicodeError:
                return False

    @contextmanager
    def _open_binary(self) -> Iterator[BinaryIO]:
        with self.path.open("rb") as file:
            if self._compression is None:
                yield file
            else:
                yield io.BufferedReader(_DecompressedStream(file, self._compression, self.path), _BLOCK_SIZE)

    def _check_expansion(self) -> None:
        """Detect a decompression bomb before any row is used. Decompressing is much faster than parsing rows."""
        with self._open_binary() as binary:
            for _ in range(limits.EXPANSION_CHECK_THRESHOLD_BYTES // _BLOCK_SIZE + 1):
                if not binary.read(_BLOCK_SIZE):
                    break

    @contextmanager
    def _open_text(self, errors: str) -> Iterator[TextIO]:
        with self._open_binary() as binary, io.TextIOWrapper(binary, self._encoding, errors, newline="") as text:
            yield text

    def _find_undecodable_line(self) -> int:
        line = 1
        with self._open_text("replace") as text:
            while block := text.read(_BLOCK_SIZE):
                decoded, replacement, _ = block.partition("\ufffd")
                line += decoded.count("\n")
                if replacement:
                    break
        return line

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        """Open the file as text. A decoding error raises DataError with the line number."""
        try:
            with self._open_text("strict") as text:
                yield text
        except UnicodeError:
            location = f"{self.path}, line {self._find_undecodable_line()}"
            if not self._encoding.startswith("utf-"):
                raise DataError(
                    f"{location}: the text is not {quote_value(self._encoding)}, the value of dataset_encoding."
                ) from None
            raise DataError(
                f"{location}: the text is not UTF-8 or UTF-16. Save the file as UTF-8 ('CSV UTF-8' in Excel). For a "
                "table, you can set dataset_encoding instead: Excel writes cp1252 in Western Europe and the Americas, "
                "and gbk in China."
            ) from None

    def read_first_line(self) -> str:
        """Return the first non-blank line, stripped and truncated to one character over the row size limit."""
        with self.open() as text:
            for _ in range(limits.MAX_BLANK_LINES):
                line = text.readline(limits.MAX_CHARACTERS + 1)
                if not line or line.strip():
                    return line.strip()
        return ""

    def iter_lines(self) -> Iterator[str]:
        """Yield the lines with their line terminators."""
        line_number = 0
        blank_line_count = 0
        with self.open() as text:
            while line := text.readline(limits.MAX_CHARACTERS + 1):
                line_number += 1
                if len(line) > limits.MAX_CHARACTERS:
                    raise limits.make_row_too_large_error(f"{self.path}, line {line_number}")
                blank_line_count = blank_line_count + 1 if line.isspace() else 0
                if blank_line_count > limits.MAX_BLANK_LINES:
                    raise DataError(
                        f"{self.path}, line {line_number}: more than {limits.MAX_BLANK_LINES:,} blank lines."
                    )
                yield line
