"""A run's JSON Lines logs, in which each entry has a step."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

METRICS_FILE = "metrics.jsonl"
COMPLETIONS_FILE = "completions.jsonl"
FORMAT_VERSION = 1


def _replace_non_finite(value: object) -> object:
    is_finite = not isinstance(value, float) or math.isfinite(value)
    return value if is_finite else None


def append_entries(path: Path, entries: list[dict[str, Any]]) -> None:
    """Append `entries` to `path` with the format version. Non-finite top-level values are written as null."""
    with path.open("a", encoding="utf-8") as file:
        for entry in entries:
            values = {key: _replace_non_finite(value) for key, value in entry.items()}
            file.write(json.dumps({**values, "format_version": FORMAT_VERSION}) + "\n")


def _parse_entry(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        entry = json.loads(line)
        if isinstance(entry, dict) and "format_version" in entry and isinstance(entry.get("step"), int):
            return entry
    return None


def is_run_log(path: Path) -> bool:
    """Return whether a run wrote `path`: each line is a valid entry, except that the last may be truncated."""
    if path.is_symlink() or not path.is_file():
        return False
    entry_count = 0
    with path.open("rb") as file:
        for line in file:
            if _parse_entry(line) is None:
                return entry_count > 0 and not file.read(1)
            entry_count += 1
    return entry_count > 0


def read_entries(path: Path, last_step: int) -> Iterator[dict[str, Any]]:
    """Yield the valid entries of `path` up to and including `last_step`. A missing file has no entries."""
    if path.is_file():
        with path.open("rb") as file:
            yield from (entry for entry in map(_parse_entry, file) if entry and entry["step"] <= last_step)


def truncate_after_step(path: Path, last_step: int, temporary_directory: Path) -> None:
    """Remove the entries after `last_step`, which the run writes again, and any truncated line.

    The file is replaced atomically, or deleted if no entry remains.
    """
    temporary_path = temporary_directory / path.name
    with temporary_path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(entry) + "\n" for entry in read_entries(path, last_step))
    temporary_path.replace(path)
    if not path.stat().st_size:
        path.unlink()
