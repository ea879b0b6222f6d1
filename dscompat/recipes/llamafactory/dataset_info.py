"""The reader of LLaMA-Factory's dataset_info.json, which maps dataset names to data files."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from dscompat._support import file_reading
from dscompat._support.errors import CompatError, DataError, get_error_category
from dscompat._support.safe_text import quote_value, suggest_name
from dscompat.config.compat.key_rules import split_names
from dscompat.data.io.sources import MAX_SAMPLE_SIZE, DatasetSource

MAX_CHARACTERS = 2**24  # more than for a config, since one file may list thousands of datasets
_UNCHANGED_COLUMNS = ("messages", "history", "system", "tools", "chosen", "rejected", "images", "videos", "audios")
_RENAMED_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output", "kto_tag": "label"}
_COLUMNS = _RENAMED_COLUMNS | {name: name for name in _UNCHANGED_COLUMNS}
_TAGS = split_names("role_tag content_tag user_tag assistant_tag system_tag observation_tag function_tag")
# Rows are recognised by their fields, so `formatting` and `ranking` are redundant.
_KEYS = split_names(
    "file_name hf_hub_url formatting ranking subset split num_samples columns tags file_sha1 ms_hub_url om_hub_url"
)


def _read_entries(path: Path) -> dict[str, Any]:
    try:
        text = file_reading.read_text(path, MAX_CHARACTERS)
        entries = file_reading.parse_json(text, str(path), allow_repeated_keys=True)  # as LLaMA-Factory does
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}. Set dataset_dir, or pass a file path.") from None
    except json.JSONDecodeError as error:
        raise DataError(f"{path} is not valid JSON: {error}.") from None
    except ValueError as error:
        raise DataError(f"{path} cannot be read: {error}.") from None
    if not isinstance(entries, dict):
        raise DataError(f"{path} must contain an object with an entry for each dataset.")
    return entries


def _get_name_mapping(entry: dict[str, Any], key: str) -> dict[str, Any]:
    names = entry.get(key) or {}
    if not isinstance(names, dict) or not all(isinstance(name, str | None) for name in names.values()):
        raise DataError(f"'{key}' must be an object of names.")
    return names


def _check_entry(entry: object) -> None:
    file_reading.check_limits(entry, "it")
    if not isinstance(entry, dict) or not (entry.get("file_name") or entry.get("hf_hub_url")):
        raise DataError("it needs 'file_name' or 'hf_hub_url'.")
    if unknown := entry.keys() - _KEYS:
        raise DataError(f"dscompat does not read {quote_value(min(unknown))}.")
    for key in ("file_name", "hf_hub_url", "subset", "split"):
        if not isinstance(entry.get(key), str | None):
            raise DataError(f"'{key}' must be a string, not {quote_value(entry[key])}.")
    if unknown := _get_name_mapping(entry, "columns").keys() - _COLUMNS.keys():
        raise DataError(f"'columns' has {quote_value(min(unknown))}; expected one of {', '.join(_COLUMNS)}.")
    if unknown := _get_name_mapping(entry, "tags").keys() - _TAGS:
        raise DataError(f"'tags' has {quote_value(min(unknown))}; expected one of {', '.join(sorted(_TAGS))}.")
    limit = entry.get("num_samples")
    if limit is not None and (type(limit) is not int or not 1 <= limit <= MAX_SAMPLE_SIZE):
        raise DataError(f"'num_samples' must be an integer above 0, and at most {MAX_SAMPLE_SIZE:,}.")


def _build_source(entry: Any, dataset_dir: Path, split: str) -> DatasetSource:
    _check_entry(entry)
    columns = {column: _COLUMNS[name] for name, column in _get_name_mapping(entry, "columns").items() if column}
    tags = {
        name.replace("function_tag", "function_call_tag"): tag for name, tag in _get_name_mapping(entry, "tags").items()
    }
    return DatasetSource(
        entry.get("hf_hub_url") or str(dataset_dir / os.path.expanduser(entry["file_name"])),
        columns=columns,
        tags=tags,
        sample_size=entry.get("num_samples"),
        subset=entry.get("subset"),
        split=entry.get("split") or ("train" if entry.get("hf_hub_url") else split),
    )


def resolve_source(name: str, dataset_dir: Path, split: str = "train") -> DatasetSource:
    """Resolve `name` to a data file, an entry of the dataset_info.json in `dataset_dir`, or a directory."""
    name = os.path.expanduser(name)
    path = dataset_dir / "dataset_info.json"
    exists = os.path.exists(name)
    if exists and (Path(name).suffix or not os.path.exists(path)):
        return DatasetSource(name, split=split)

    entries = _read_entries(path)
    if name not in entries:
        if exists:
            return DatasetSource(name, split=split)
        raise DataError(f"{path} has no dataset {quote_value(name)}. {suggest_name(name, entries)}".rstrip())
    try:
        return _build_source(entries[name], dataset_dir, split)
    except CompatError as error:
        raise get_error_category(error)(f"{path}, entry '{name}': {error}") from None
