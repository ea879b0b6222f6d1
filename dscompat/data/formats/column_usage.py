"""Statistics on how each column of a dataset was used."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import TYPE_CHECKING

from dscompat._support.safe_text import quote_value
from dscompat.data.formats.records import EMPTY, FOR_REWARDS, UNUSED

if TYPE_CHECKING:
    from dscompat.data.formats.rows import Row


_MAX_COLUMNS_SHOWN = 50


class ColumnUsage:
    """Row counts by column and by use."""

    def __init__(self) -> None:
        self._counts: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def add(self, row: Row) -> None:
        """Count the column uses of `row`. Call this after encoding the row, which records the uses."""
        for column, use in row.get_column_uses().items():
            self._counts[column][use] += 1

    def merge(self, other: ColumnUsage) -> None:
        for column, counts in other._counts.items():
            self._counts[column].update(counts)

    def to_dict(self) -> dict[str, dict[str, int]]:
        return {column: dict(counts) for column, counts in self._counts.items()}

    @classmethod
    def from_dict(cls, counts: dict[str, dict[str, int]]) -> ColumnUsage:
        usage = cls()
        for column, uses in counts.items():
            usage._counts[column].update(uses)
        return usage

    def format_lines(self) -> list[str]:
        """Return log lines without a final period. A column with several uses shows the row count of each."""
        used = []
        for_rewards = []
        unused = []
        for column, counts in self._counts.items():
            name = quote_value(column)
            uses = {use: row_count for use, row_count in counts.items() if use != EMPTY}
            if not uses:
                unused.append(f"{name} (empty)")
            for use, row_count in uses.items():
                suffix = f" ({row_count:,} of {counts.total():,} rows)" if len(uses) > 1 else ""
                if use == UNUSED:
                    unused.append(name + suffix)
                elif use == FOR_REWARDS:
                    for_rewards.append(name + suffix)
                else:
                    used.append(f"{name} as {use}{suffix}")
        groups = {"columns used": used, "columns only passed to the rewards": for_rewards, "columns not used": unused}
        return [f"{title}: {_join_names(names)}" for title, names in groups.items() if names]


def describe_counts(row_counts: dict[str, int]) -> str:
    """Format names with the number of rows in which each occurs."""
    return _join_names(
        [f"{quote_value(name)} (in {row_count:,} of the rows)" for name, row_count in row_counts.items()]
    )


def _join_names(names: list[str]) -> str:
    shown = ", ".join(names[:_MAX_COLUMNS_SHOWN])
    omitted_count = len(names) - _MAX_COLUMNS_SHOWN
    return f"{shown} and {omitted_count:,} more" if omitted_count > 0 else shown
