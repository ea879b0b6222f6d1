"""Raw records, and access to their columns by normalized name with usage tracking."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from dscompat._support.safe_text import quote_value
from dscompat.data.formats import column_names
from dscompat.data.formats.value_parsing import InvalidFieldError, drop_nulls, is_empty, is_null

UNUSED = "unused"
EMPTY = "empty"
FOR_REWARDS = "rewards"
_MAX_NAMES_SHOWN = 30


class Record(dict[Any, Any]):
    """A row's columns, with metadata from its dataset source."""

    original_names: Mapping[str, str] = {}  # mapped name -> name in the file
    dropped_columns: tuple[str, ...] = ()  # unnamed columns, and those that `columns` removed or replaced
    co_occurring_columns: frozenset[tuple[str, str]] = frozenset()  # pairs of known columns filled in one row
    is_from_arrow = False
    media_directories: tuple[Path, ...] = ()  # base directories for relative image paths


class RowFields:
    """A case-insensitive view of a record that tracks what each column is used for."""

    def __init__(self, record: Mapping[Any, Any]) -> None:
        self._record = record if isinstance(record, Record) else Record(record)
        self._columns: dict[str, object] = {}  # normalized name -> key in the record
        self._uses: dict[object, str] = {}
        self._mapped = {column_names.normalize_name(name) for name in self._record.original_names}
        for key, value in record.items():
            name = column_names.normalize_name(key)
            if name in column_names.KNOWN and not (is_empty(value) and name in self._columns):
                if name in self:
                    raise InvalidFieldError(f"'{name}' occurs twice, in different spellings")
                self._columns[name] = key

    def __contains__(self, name: str) -> bool:
        """Return whether the column exists and is not empty."""
        return not is_empty(self.peek(name))

    def has_column(self, name: str) -> bool:
        return name in self._columns

    def is_mapped(self, name: str) -> bool:
        """Return whether the `columns` setting maps a column to `name`."""
        return name in self._mapped

    def is_filled_in_other_rows(self, name: str, other_name: str) -> bool:
        """Return whether some row of the source has values in both `name` and `other_name`."""
        return (name, other_name) in self._record.co_occurring_columns

    def find_first(self, names: Iterable[str]) -> str | None:
        """Return the first non-empty column of `names`. Mapped columns take precedence."""
        filled = [name for name in names if name in self]
        return min(filled, key=lambda name: not self.is_mapped(name), default=None)

    def find_skipped(self, selected: str, names: Iterable[str]) -> str | None:
        """Return a column of `names` that would take precedence over `selected` if it were not empty in this row."""
        for name in sorted(names, key=lambda name: not self.is_mapped(name)):
            if name == selected:
                break
            # A null alone is no evidence: concatenating tables of different formats produces nulls.
            if not is_null(self.peek(name)) or self.is_filled_in_other_rows(name, selected):
                return name
        return None

    def peek(self, name: str) -> Any:
        """Return the value of a known column, or None if it is absent, without recording a use."""
        return self._record[self._columns[name]] if name in self._columns else None

    def consume(self, name: str, use: str) -> Any:
        """Return the value of a known column and record its `use`."""
        self._uses[self._columns[name]] = use
        value = self.peek(name)
        return drop_nulls(value) if self._record.is_from_arrow else value

    def consume_exact(self, name: str, use: str) -> object:
        """Return the value of any column by its exact name, or None if it is absent, and record its `use`."""
        self._uses[name] = use
        return self._record.get(name)

    def unmark_use(self, use: str) -> None:
        """Mark the columns that were consumed for `use` as not consumed."""
        self._uses = {key: recorded_use for key, recorded_use in self._uses.items() if recorded_use != use}

    def get_unknown_columns(self) -> dict[object, object]:
        """Return the columns whose names are not in `column_names.KNOWN`."""
        return {
            key: value
            for key, value in self._record.items()
            if column_names.normalize_name(key) not in column_names.KNOWN
        }

    def make_missing_error(self, name: str) -> InvalidFieldError:
        names = [quote_value(self._get_original_name(key))[1:-1] for key in list(self._record)[:_MAX_NAMES_SHOWN]]
        message = f"'{name}' is missing or empty; the row has {', '.join(names) or 'no fields'}"
        if self.get_unknown_columns() and not self.has_column(name):
            message += f'. To use one of these, set columns to {{"<column name>": "{name}"}}'
        return InvalidFieldError(message)

    def _get_original_name(self, key: Any) -> str:
        return str(self._record.original_names.get(key, key))

    def get_uses(self, default_use: str) -> dict[str, str]:
        """Return each column's use by its name in the file, with `default_use` for those that were not consumed."""
        uses = dict.fromkeys(self._record.dropped_columns, UNUSED)
        for key, value in self._record.items():
            uses[self._get_original_name(key)] = EMPTY if is_empty(value) else self._uses.get(key, default_use)
        return uses
