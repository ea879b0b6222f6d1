"""A streaming reader for JSON Lines, JSON arrays, and tables that pandas writes as one JSON object."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from dscompat._support.errors import CompatError, DataError, get_error_category
from dscompat._support.literal_numbers import LiteralFloat
from dscompat._support.safe_text import quote_value
from dscompat.data.formats import column_names, messages
from dscompat.data.io import limits
from dscompat.data.io.text_reader import TextFile

Records = Iterator[tuple[str, Any]]
_DECODER = json.JSONDecoder(parse_float=LiteralFloat)
_BLOCK = 2**20
# Concatenated files contain a byte-order mark at the start of each part.
_SPACE = re.compile(r"[\s\ufeff]*")
_MAX_TOKEN_LENGTH = 16  # such as -Infinity or an escape sequence, which a block boundary may split
_MESSAGES_START = re.compile(r'\[\s*\{\s*"(role|content|from|value)"')
_WRAPPER_KEYS = ("data", "rows", "records", "items", "examples", "instances", "train")


def _make_digit_limit_error(location: str) -> DataError:
    limit = sys.get_int_max_str_digits()
    return DataError(f"{location}: a number has more than {limit:,} digits. Put it in quotes, or remove it.")


def _read_json_lines(file: TextFile) -> Records:
    for line_number, line in enumerate(file.iter_lines(), 1):
        text = line.strip().lstrip("\ufeff")
        if not text:
            continue
        location = f"{file.path}, line {line_number}"
        try:
            record = _DECODER.decode(text)
        except json.JSONDecodeError as error:
            raise DataError(f"{location}, column {error.colno}: not valid JSON ({error.msg}).") from None
        except RecursionError:
            raise limits.make_nesting_error(location) from None
        except ValueError:
            raise _make_digit_limit_error(location) from None
        yield location, record


class _JsonStream:
    """An incremental JSON parser that buffers little more than one value."""

    def __init__(self, text: TextIO, path: Path) -> None:
        self._text = text
        self._path = path
        self._buffer = ""
        self._position = 0
        self._lines_dropped = 0
        self._columns_dropped = 0

    def _fill_buffer(self) -> bool:
        block = self._text.read(max(_BLOCK, len(self._buffer) - self._position))
        if not block:
            return False
        line, column = self._get_line_and_column(self._position)
        self._lines_dropped = line - 1
        self._columns_dropped = column - 1
        self._buffer = self._buffer[self._position :] + block
        self._position = 0
        return True

    def _get_line_and_column(self, position: int) -> tuple[int, int]:
        newlines = self._buffer.count("\n", 0, position)
        column = position - self._buffer.rfind("\n", 0, position)
        return self._lines_dropped + newlines + 1, column if newlines else column + self._columns_dropped

    def make_syntax_error(self, reason: str, position: int | None = None) -> DataError:
        line, column = self._get_line_and_column(self._position if position is None else position)
        return DataError(f"{self._path}, line {line}, column {column}: not valid JSON ({reason}).")

    def peek(self) -> str:
        """Return the next non-whitespace character, or "" at the end of the file."""
        while True:
            space = _SPACE.match(self._buffer, self._position)
            self._position = space.end() if space else self._position
            if self._position < len(self._buffer) or not self._fill_buffer():
                return self._buffer[self._position : self._position + 1]

    def skip(self, character: str) -> bool:
        is_next = self.peek() == character
        self._position += is_next
        return is_next

    def read_value(self, location: str) -> object:
        self.peek()
        while True:
            try:
                value, self._position = _DECODER.raw_decode(self._buffer, self._position)
                return value
            except json.JSONDecodeError as error:
                is_incomplete = (
                    error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - _MAX_TOKEN_LENGTH
                )
                if is_incomplete and len(self._buffer) - self._position > limits.MAX_CHARACTERS:
                    raise limits.make_row_too_large_error(location) from None
                if not is_incomplete or not self._fill_buffer():
                    raise self.make_syntax_error(error.msg, error.pos) from None
            except RecursionError:
                raise limits.make_nesting_error(location) from None
            except ValueError:
                raise _make_digit_limit_error(location) from None


def _read_json_values(file: TextFile) -> Records:
    """Yield the rows of arrays, or consecutive top-level rows, with any indentation."""
    row_number = 0
    with file.open() as text:
        stream = _JsonStream(text, file.path)
        while stream.peek():
            is_array = stream.skip("[")
            has_more = not (is_array and stream.skip("]"))
            while has_more:
                row_number += 1
                location = f"{file.path}, row {row_number}"
                yield location, stream.read_value(location)
                has_more = is_array and not stream.skip("]")
                if has_more and not stream.skip(","):
                    raise stream.make_syntax_error("Expecting ',' or ']'")
            stream.skip(",")


def _is_row_list(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def _is_keyed_by_row_index(value: object) -> bool:
    return isinstance(value, dict) and bool(value) and all(key.isdigit() for key in value)


def _is_column_of_values(name: str, value: object) -> bool:
    """Return whether `value` is a column. A list of texts is; a list of messages or tokens is one row's value."""
    if not isinstance(value, list) or not value:
        return False
    if column_names.normalize_name(name) in (*column_names.QUERIES, *column_names.CONVERSATIONS, "text"):
        return all(isinstance(item, str | list) for item in value)
    return False


def _extract_table_rows(table: dict[str, Any], path: Path) -> list[Any] | None:
    """Return the rows of a table in any `orient` of pandas, or None if the object is a single row."""
    columns = list(table.values())
    if columns and all(map(_is_keyed_by_row_index, columns)):
        row_indices = dict.fromkeys(chain.from_iterable(columns))
        return [{name: column.get(row_index) for name, column in table.items()} for row_index in row_indices]
    if _is_keyed_by_row_index(table):
        return columns
    lengths = {len(column) if isinstance(column, list) else None for column in columns}
    if len(lengths) == 1 and any(_is_column_of_values(name, column) for name, column in table.items()):
        return [dict(zip(table, cells, strict=True)) for cells in zip(*columns, strict=True)]
    if any(column_names.normalize_name(name) in column_names.KNOWN for name in table):
        return None

    names = table.get("columns")
    data = table.get("data")
    if isinstance(names, list) and isinstance(data, list):
        is_split = all(isinstance(cells, list) and len(cells) == len(names) for cells in data)
        if is_split:
            return [dict(zip(map(str, names), cells, strict=True)) for cells in data]
    list_keys = [name for name, value in table.items() if _is_row_list(value)]
    if not any(name in _WRAPPER_KEYS for name in list_keys):
        return None
    if len(list_keys) > 1:
        raise DataError(
            f"{path} contains several lists of rows: {quote_value(list_keys)}. Save each in a separate file."
        )
    return list(table[list_keys[0]])


def _add_table_hint(records: Records, first_line: str) -> Records:
    """Add a remedy to the row size error for a file that is one object, which may be an entire table."""
    try:
        yield from records
    except CompatError as error:
        is_one_object = first_line.startswith("{") and re.search(r"(line|row) 1: the row has more than", str(error))
        if is_one_object:
            raise get_error_category(error)(
                f'{error} If it is an entire table, save it as JSON Lines: to_json(orient="records", lines=True).'
            ) from None
        raise


def _is_conversation(line: str) -> bool:
    """Return whether `line` is one row's list of messages, as opposed to a list of rows."""
    if not _MESSAGES_START.match(line):
        return False
    try:
        return messages.is_conversation(json.loads(line), {})
    except (ValueError, RecursionError):
        return False


def read_records(file: TextFile) -> Records:
    """Return an iterator over the location and record of each row."""
    first_line = file.read_first_line()
    is_json_lines = first_line.startswith("{") and (first_line.endswith("}") or len(first_line) > limits.MAX_CHARACTERS)
    is_json_lines = is_json_lines or _is_conversation(first_line)
    records = _add_table_hint(_read_json_lines(file) if is_json_lines else _read_json_values(file), first_line[:1])

    head = list(islice(records, 2))
    is_one_object = len(head) == 1 and first_line.startswith("{") and isinstance(head[0][1], dict)
    rows = _extract_table_rows(head[0][1], file.path) if is_one_object else None
    if rows is None:
        return chain(head, records)
    return ((f"{file.path}, row {row_number}", row) for row_number, row in enumerate(rows, 1))
