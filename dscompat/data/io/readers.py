"""Format detection and record reading for a single data file."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from dscompat._support.errors import DataError
from dscompat.data.io import csv_reader, json_reader, limits
from dscompat.data.io.json_reader import Records
from dscompat.data.io.text_reader import COMPRESSION_SUFFIXES, TextFile

if TYPE_CHECKING:
    from pyarrow.parquet import FileMetaData

__all__ = ["SUFFIXES", "Records", "get_format", "is_columnar", "read_records"]

_COLUMNAR_SUFFIXES = (".parquet", ".arrow")
SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt", *_COLUMNAR_SUFFIXES)
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_ARROW_FILE_MAGIC = b"ARROW1"
_JSON_ROW = re.compile(r'(\[\s*)?\{\s*"[^"]+"\s*:')
# Parquet stores repeated values once, so the size of a batch is unknown until it is read.
_PARQUET_BATCH_ROWS = 16
_MAX_BYTES_PER_CHARACTER = 4


def get_format(path: Path) -> str | None:
    """Return the format as one of SUFFIXES, ignoring a compression suffix, or None if `path` is not a data file."""
    suffix = path.suffix.lower()
    if suffix in COMPRESSION_SUFFIXES:
        suffix = Path(path.stem).suffix.lower()
        if suffix in _COLUMNAR_SUFFIXES:
            return None
    return suffix if suffix in SUFFIXES else None


def is_columnar(path: Path) -> bool:
    return get_format(path) in _COLUMNAR_SUFFIXES


def is_encoding_configurable(path: Path) -> bool:
    """Return whether `dataset_encoding` applies to `path`: to tables and plain text, but JSON is always Unicode."""
    return get_format(path) in (".csv", ".tsv", ".txt")


def _check_row_groups(metadata: FileMetaData, path: Path) -> None:
    """Raise DataError if the sizes in the Parquet footer exceed the limits, before any row is loaded."""
    first_row = 1
    for index in range(metadata.num_row_groups):
        group = metadata.row_group(index)
        columns = [group.column(column_index) for column_index in range(group.num_columns)]
        location = f"{path}, row {first_row}" + (" or a later one" if group.num_rows > 1 else "")
        value_count = sum(column.num_values for column in columns)
        min_characters = max(value_count, group.total_byte_size // _MAX_BYTES_PER_CHARACTER)
        if min_characters > limits.MAX_CHARACTERS * max(group.num_rows, 1):
            raise limits.make_row_too_large_error(location)
        compressed_size = sum(column.total_compressed_size for column in columns)
        limits.check_expansion(compressed_size, group.total_byte_size, str(path))
        first_row += group.num_rows


def _read_parquet_rows(path: Path) -> Iterator[object]:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        _check_row_groups(file.metadata, path)
        for batch in file.iter_batches(_PARQUET_BATCH_ROWS, use_threads=False):
            yield from batch.to_pylist()


def _read_arrow_rows(path: Path) -> Iterator[object]:
    import datasets
    import pyarrow

    file = pyarrow.memory_map(str(path))
    if (
        file.read(len(_ARROW_FILE_MAGIC)) == _ARROW_FILE_MAGIC
    ):  # pandas writes the IPC file format, `datasets` the stream format
        return iter(datasets.Dataset(pyarrow.ipc.open_file(file).read_all(), fingerprint="unused"))
    return iter(datasets.Dataset.from_file(str(path)))


def _read_columnar(path: Path) -> Records:
    import pyarrow

    try:
        rows = _read_arrow_rows(path) if get_format(path) == ".arrow" else _read_parquet_rows(path)
        for row_number, row in enumerate(rows, 1):
            yield f"{path}, row {row_number}", row
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise DataError(f"{path} cannot be read: {error}") from None


def _read_plain_text(file: TextFile, mapped_columns: frozenset[str]) -> Records:
    """Yield one row per line, as `datasets` does, unless the .txt file contains a table or JSON."""
    first_line = file.read_first_line()
    if csv_reader.is_header(first_line):
        yield from csv_reader.read_records(file, mapped_columns)
    elif _JSON_ROW.match(first_line) or first_line == "[":
        yield from json_reader.read_records(file)
    else:
        for line_number, line in enumerate(file.iter_lines(), 1):
            if text := line.lstrip("\ufeff").rstrip():
                yield f"{file.path}, line {line_number}", {"text": text}


def _check_data_file(path: Path) -> None:
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise DataError(f"{path} is a spreadsheet, which dscompat does not read. Save it as 'CSV UTF-8'.")
    if get_format(path) is None:
        raise DataError(
            f"{path} is not a data file that dscompat reads: {', '.join(SUFFIXES)}. "
            "A compressed file needs both suffixes, as in rows.jsonl.gz."
        )
    if not path.is_file():
        raise DataError(f"{path} cannot be read: it is not a regular file.")
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise DataError(f"{path} is only a Git LFS pointer. Run `git lfs pull` to get the data.")


def read_records(path: Path, mapped_columns: frozenset[str] = frozenset(), encoding: str | None = None) -> Records:
    """Yield the location and record of each row in the file at `path`.

    `mapped_columns` are the keys of the `columns` setting; they identify a table's header, as the known columns do.
    `encoding` applies to tables and plain text without a byte-order mark.
    """
    try:
        _check_data_file(path)
        if is_columnar(path):
            yield from _read_columnar(path)
        elif get_format(path) in (".csv", ".tsv"):
            yield from csv_reader.read_records(TextFile(path, encoding), mapped_columns)
        elif get_format(path) == ".txt":
            yield from _read_plain_text(TextFile(path, encoding), mapped_columns)
        else:
            yield from json_reader.read_records(TextFile(path))
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror or error}.") from None
