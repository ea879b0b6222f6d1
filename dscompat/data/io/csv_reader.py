"""A reader for CSV and TSV files as spreadsheets and scripts write them."""

from __future__ import annotations

import csv
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from dscompat._support.errors import DataError
from dscompat._support.literal_numbers import LiteralFloat
from dscompat._support.safe_text import quote_value
from dscompat.data.formats import column_names, messages
from dscompat.data.formats.records import Record
from dscompat.data.io import limits
from dscompat.data.io.text_reader import TextFile

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 20
_MAX_COLUMN_NAME_LENGTH = 40
_JSON_COLUMNS = (*column_names.CONVERSATIONS, "prompt", "history")


def _split_line(line: str, known: frozenset[str]) -> tuple[int, int, str]:
    """Return the number of known columns, the number of filled cells and the delimiter, for the best delimiter."""
    splits = [(0, 0, ",")]
    for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
        with suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            known_count = sum(column_names.normalize_name(cell) in known for cell in cells)
            splits.append((known_count, sum(bool(cell.strip()) for cell in cells), delimiter))
    return max(splits, key=lambda split: min(split[0], 2))


def _find_header(lines: list[str], known: frozenset[str]) -> tuple[int, str] | None:
    """Return the index and delimiter of the first line that names a known column.

    Titles are skipped: a title has one known name and fewer cells than a later line with several known names.
    """
    splits = [_split_line(line, known) for line in lines]
    for index, (known_count, width, delimiter) in enumerate(splits):
        is_title = known_count == 1 and any(
            count > 1 and other_width > width for count, other_width, _ in splits[index + 1 :]
        )
        if known_count and not is_title:
            return index, delimiter
    return None


def _is_second_header(cells: list[str], header: list[str], location: str) -> bool:
    """Return whether the row repeats the header, in any order. Raise DataError for a header with other columns."""
    if cells == header:
        return True
    names = [column_names.normalize_name(cell) for cell in cells if cell]
    header_names = {column_names.normalize_name(name) for name in header if name}
    if len(set(names)) != len(names) or len(names) < 2:
        return False
    if set(names) == header_names:
        return True
    if set(names) <= column_names.KNOWN or (len(header_names) > 1 and header_names <= set(names)):
        raise DataError(
            f"{location}: the row looks like a second header, with other columns: {quote_value(cells)}. "
            "Move this row and the following rows to a separate file, or remove this row."
        )
    return False


def is_header(line: str) -> bool:
    """Return whether `line` names at least two known columns and is not a sentence with commas."""
    for delimiter in _DELIMITERS:
        cells = [cell.strip('"') for cell in line.split(delimiter, 100)]
        is_prose = delimiter != "\t" and " " in line
        if not is_prose and sum(column_names.normalize_name(cell) in column_names.KNOWN for cell in cells) >= 2:
            return True
    return False


def _parse_cell(name: str, text: str, location: str) -> object:
    """Decode a conversation that is stored as JSON in a cell. Other JSON stays text, and an empty cell is None."""
    plain = text.replace("\r\n", "\n") or None
    if column_names.normalize_name(name) not in _JSON_COLUMNS or not text.lstrip().startswith(("[", "{")):
        return plain
    is_history = column_names.normalize_name(name) == "history"
    try:
        value = json.loads(text, parse_float=LiteralFloat)
    except json.JSONDecodeError:
        return plain
    except (ValueError, RecursionError):
        if is_history or '"role"' in text or '"from"' in text:
            raise DataError(
                f"{location}: '{name}' is nested too deeply, or has a number with too many digits."
            ) from None
        return plain
    if is_history or value == [] or messages.is_conversation(value, {}):
        return value or None
    return plain


def _strip_padding(cell: str, quoted_cells: set[str], is_header_padded: bool) -> str:
    """Strip alignment spaces. Spaces in quotes, or on one side only of a prompt or answer, are often intentional."""
    if cell == cell.strip(" "):
        return cell
    is_padded = is_header_padded or (cell.startswith(" ") and cell.endswith(" "))
    is_quoted = cell.replace('"', '""') in quoted_cells
    return cell.strip(" ") if is_padded and not is_quoted else cell


class _Table:
    """The lines of a file, starting at its header."""

    def __init__(self, file: TextFile, header_index: int, delimiter: str, header_line: str) -> None:
        self._file = file
        self._header_index = header_index
        self._delimiter = delimiter
        self._column_count = header_line.count(delimiter) + 1
        self._quoted_cell = re.compile(rf'(?:\A|{re.escape(delimiter)}) *"([^"]*(?:""[^"]*)*)"')
        # Spaces around the header's delimiters indicate that all rows are formatted that way.
        self._is_spaced = f"{delimiter} " in header_line
        self._is_padded = self._is_spaced and f" {delimiter}" in header_line

    def _iter_lines(self) -> Iterator[str]:
        return islice(self._file.iter_lines(), self._header_index, None)

    def _format_location(self, lines_read: int) -> str:
        return f"{self._file.path}, line {self._header_index + lines_read + 1}"

    def _is_complete_row(self, line: str) -> bool:
        return line.count("\t") + 1 == self._column_count and not line[0].isspace()

    def _has_no_quoting(self) -> bool:
        """Return whether the file is TSV written by joining cells with tabs, in which a leading quote is literal."""
        if self._delimiter != "\t" or self._column_count < 2:
            return False
        has_stray_quote = False
        for line in self._iter_lines():
            if line.isspace():
                continue
            if not self._is_complete_row(line):
                return False
            if '"' in line and not has_stray_quote:
                try:
                    next(csv.reader([line], delimiter="\t", strict=True))
                except csv.Error:
                    has_stray_quote = True
        return has_stray_quote

    def _check_cell_spans_no_rows(self, raw_lines: list[str], location: str) -> None:
        non_blank_lines = [line for line in raw_lines if not line.isspace()]
        if (
            self._delimiter == "\t"
            and self._column_count > 1
            and len(non_blank_lines) > 1
            and all(map(self._is_complete_row, non_blank_lines))
        ):
            raise DataError(
                f'{location}: a cell opens with " and spans {len(non_blank_lines) - 1} more lines that look like rows. '
                'Put that cell in quotes and double each " in it, or save the file as CSV.'
            )

    def iter_rows(self) -> Iterator[tuple[str, list[str]]]:
        raw_lines: list[str] = []

        def capture_lines() -> Iterator[str]:
            size = 0
            for line in self._iter_lines():
                size = size + len(line) if raw_lines else len(line)
                if size > limits.MAX_CHARACTERS:
                    raise limits.make_row_too_large_error(location)
                raw_lines.append(line)
                yield line

        reader = csv.reader(
            capture_lines(),
            delimiter=self._delimiter,
            skipinitialspace=self._is_spaced,
            quoting=csv.QUOTE_NONE if self._has_no_quoting() else csv.QUOTE_MINIMAL,
            strict=True,
        )
        location = self._format_location(0)
        try:
            for cells in reader:
                self._check_cell_spans_no_rows(raw_lines, location)
                raw_row = "".join(raw_lines)
                quoted_cells = set(self._quoted_cell.findall(raw_row)) if '"' in raw_row else set()
                yield location, [_strip_padding(cell, quoted_cells, self._is_padded) for cell in cells]
                raw_lines.clear()
                location = self._format_location(reader.line_num)
        except csv.Error as error:
            raise DataError(f'{location}: {error}. A " inside a quoted cell must be doubled.') from None


def read_records(file: TextFile, mapped_columns: frozenset[str]) -> Iterator[tuple[str, Record]]:
    """Yield the location and record of each row. `mapped_columns` identify the header, as the known columns do."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_CHARACTERS))
    head = list(islice(file.iter_lines(), _HEADER_SEARCH_LINES))
    header_match = _find_header(
        head, column_names.KNOWN | {column_names.normalize_name(name) for name in mapped_columns}
    )
    if header_match is None:
        raise DataError(
            f"{file.path} has no header line with known columns, such as prompt, chosen and rejected. "
            "Set 'columns' to map other names."
        )
    header_index, delimiter = header_match
    rows = _Table(file, header_index, delimiter, head[header_index]).iter_rows()

    location, cells = next(rows)
    header = [name.strip() for name in cells]
    counts = Counter(column_names.normalize_name(name) for name in header if name)
    if duplicate := next((name for name, count in counts.items() if count > 1), None):
        raise DataError(f"{location}: the header has '{duplicate}' twice.")

    max_name_length = max(_MAX_COLUMN_NAME_LENGTH, *map(len, header))
    for location, cells in rows:
        stripped = [cell.strip().lstrip("\ufeff") for cell in cells]
        if not any(stripped):
            continue
        if max(map(len, stripped)) <= max_name_length and _is_second_header(stripped, header, location):
            header = stripped
            continue
        if any(stripped[len(header) :]):
            raise DataError(
                f"{location}: the row has {len(cells)} cells, but the header has {len(header)}. "
                f"Quote text that contains {delimiter!r}."
            )
        named = list(zip(header, cells, strict=False))
        record = Record({name: _parse_cell(name, text, location) for name, text in named if name})
        unnamed = [column_number for column_number, (name, text) in enumerate(named, 1) if text.strip() and not name]
        record.dropped_columns = tuple(f"unnamed column {column_number}" for column_number in unnamed)
        yield location, record
