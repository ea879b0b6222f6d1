"""The `columns` setting, which maps a dataset's column names to the standard names."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from typing import Any

from dscompat._support.errors import ConfigError, DataError
from dscompat._support.safe_text import quote_value
from dscompat.data.formats import column_names
from dscompat.data.formats.records import Record
from dscompat.data.formats.value_parsing import is_empty


def check_targets(columns: Mapping[str, str | None], *, has_rewards: bool = True) -> None:
    """Raise ConfigError if `columns` maps a column to a misspelled or unusable name.

    An unknown target is valid as the name of a reward argument (if `has_rewards`), or to hide a known column.
    """
    for name, target in columns.items():
        if target is None or column_names.normalize_name(target) in column_names.KNOWN:
            continue
        normalized_target = column_names.normalize_name(target)
        candidates = [known for known in sorted(column_names.KNOWN) if abs(len(known) - len(normalized_target)) <= 1]
        matches = difflib.get_close_matches(normalized_target, candidates, n=1, cutoff=0.8)
        message = (
            f"'columns' renames {quote_value(name)} to {quote_value(target)}, "
            "which is not a column that dscompat reads."
        )
        if matches:
            raise ConfigError(f"{message} Did you mean '{matches[0]}'?")
        if not has_rewards and column_names.normalize_name(name) not in column_names.KNOWN:
            raise ConfigError(
                f"{message} Use a name such as prompt, completion, chosen or messages, or null to drop the column."
            )


def rename_columns(record: Mapping[Any, Any], columns: Mapping[str, str | None], location: str) -> Record:
    """Apply the `columns` mapping to `record`. Names are case-insensitive, and a None target drops the column."""
    if not columns:
        return record if isinstance(record, Record) else Record(record)
    targets = {column_names.normalize_name(name): target for name, target in columns.items() if name not in record}
    unmapped = {}
    mapped: dict[str, object] = {}
    original_names: dict[str, str] = {}
    dropped_columns = list(record.dropped_columns) if isinstance(record, Record) else []
    for name, value in record.items():
        if name not in columns and column_names.normalize_name(name) not in targets:
            unmapped[name] = value
            continue
        target = columns[name] if name in columns else targets[column_names.normalize_name(name)]
        if target is None:
            dropped_columns.append(str(name))
        elif is_empty(mapped.get(target)):
            mapped[target] = value
            original_names[target] = str(name)
        elif not is_empty(value):
            raise DataError(
                f"{location}: 'columns' renames both {quote_value(original_names[target])} and {quote_value(name)} "
                f"to {quote_value(target)}."
            )

    target_names = {column_names.normalize_name(target) for target in mapped}
    replaced = [name for name in unmapped if column_names.normalize_name(name) in target_names]
    result = Record({name: value for name, value in unmapped.items() if name not in replaced} | mapped)
    result.original_names = original_names
    result.dropped_columns = (*dropped_columns, *map(str, replaced))
    return result
