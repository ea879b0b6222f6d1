"""Dataset sources: a file, a directory, a Hub name, a `datasets.Dataset`, a list or an iterable."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, permutations, repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dscompat._support.errors import CompatError, ConfigError, DataError, get_error_category
from dscompat._support.safe_text import quote_value, suggest_name
from dscompat.data.formats import column_mapping, column_names, messages, row_images
from dscompat.data.formats.records import Record
from dscompat.data.formats.typed_json import dump_fields
from dscompat.data.formats.value_parsing import is_empty
from dscompat.data.io import limits, readers, split_resolution
from dscompat.data.io.file_digests import get_file_digest

# The number of rows to read ahead at the start, to determine which columns are usually filled.
_LOOKAHEAD_ROWS = 1000
_MAX_NAMES_SHOWN = 30
MAX_SAMPLE_SIZE = 10**9
_MAX_ITERABLE_ROWS = 100_000  # for an evaluation iterable, which is read in full and may be infinite


class _RawRecord(NamedTuple):
    """A record as it is stored, before `transform` and `columns` are applied."""

    location: str
    record: object
    is_arrow: bool
    path: Path | None


@dataclass(frozen=True)
class DatasetSource:
    """One dataset as the user specified it, with the options for reading it."""

    origin: Any
    columns: Mapping[str, str | None] = field(default_factory=dict)  # dataset's name -> standard name; None drops it
    tags: Mapping[str, str] = field(default_factory=dict)  # the dialect, and its role names and message keys
    limit: int | None = None
    subset: str | None = None
    split: str = "train"
    encoding: str | None = None  # for tables and plain text without a byte-order mark
    media_dir: str | None = None  # the first directory to search for images
    peers: tuple[DatasetSource, ...] = field(default=(), compare=False, repr=False)  # all datasets of the run
    is_streamed: bool = False
    sample_size: int | None = None  # the number of rows to sample at random; rows repeat if the dataset has fewer
    seed: int = 42  # for sampling
    transform: Callable[[dict[str, Any]], dict[str, Any]] | None = None  # applied to each row before `columns`
    load_options: Mapping[str, Any] = field(default_factory=dict)  # if set, datasets.load_dataset reads it

    @property
    def _is_path_or_name(self) -> bool:
        return isinstance(self.origin, str | os.PathLike)

    @property
    def is_iterable_only(self) -> bool:
        """Whether the origin can only be iterated, like an IterableDataset of `datasets` or torch, even a sized one."""
        if self._is_path_or_name or isinstance(self.origin, Mapping) or not isinstance(self.origin, Iterable):
            return False
        is_iterable_dataset = any(cls.__name__ == "IterableDataset" for cls in type(self.origin).__mro__)
        return is_iterable_dataset or not hasattr(self.origin, "__len__")

    @property
    def name(self) -> str:
        return str(self.origin) if self._is_path_or_name else "the dataset"

    @property
    def local_path(self) -> Path | None:
        if self._is_path_or_name and os.path.exists(os.path.expanduser(self.origin)):
            return Path(self.origin).expanduser()
        return None

    @cached_property
    def _files(self) -> split_resolution.Selection | None:
        """The selected local files, or None if the rows are not in local files."""
        if not self._is_path_or_name or self.load_options:
            return None
        path = self.local_path
        if path is None:
            path = Path(os.path.expanduser(self.origin))
            if readers.get_format(path) or len(path.parts) > 2 or self.name.startswith((".", "/")):
                raise DataError(f"{path}: no such file or directory.")
            return None
        if not path.is_dir():
            return split_resolution.Selection([path], [])
        selection = split_resolution.select_files(path, self.split, self.subset)
        self._check_not_trained_on(path, selection)
        return selection

    def _check_not_trained_on(self, directory: Path, selection: split_resolution.Selection) -> None:
        if self.split == "train":
            return
        for peer in self.peers:
            is_same_directory = peer.local_path is not None and peer.local_path.samefile(directory)
            if peer.split == "train" and is_same_directory and peer._files and peer._files.paths == selection.paths:
                raise DataError(
                    f"{directory} has no split {quote_value(self.split)}: it contains "
                    f"{split_resolution.format_paths(selection.paths, directory)}, "
                    "which the run trains on. Pass another eval_dataset, or hold rows out with val_size."
                )

    @property
    def paths(self) -> list[Path]:
        """The local files that are read."""
        return self._files.paths if self._files else []

    def describe_files(self) -> str:
        """Describe the files that are read and skipped. Return "" if the rows are not in local files."""
        path = self.local_path
        if path is None or self._files is None:
            return ""
        if not path.is_dir():
            return (
                f"{path} (a file has no subset, so {quote_value(self.subset)} has no effect)"
                if self.subset
                else str(path)
            )
        description = split_resolution.format_paths(self._files.paths, path)
        if self._files.skipped_paths:
            description += f" (not read: {split_resolution.format_paths(self._files.skipped_paths, path)})"
        return description

    @cached_property
    def _dataset(self) -> Any:
        if not self._is_path_or_name:
            if hasattr(self.origin, "to_dict") and hasattr(self.origin, "iloc"):  # a pandas DataFrame
                return list(self.origin.to_dict("records"))
            if isinstance(self.origin, Iterator) and not hasattr(self.origin, "__len__"):
                raise DataError("A generator can be read only once. Use datasets.IterableDataset.from_generator.")
            if isinstance(self.origin, Mapping) or not (hasattr(self.origin, "__len__") or self.is_iterable_only):
                raise DataError("A dataset must be a path, a Hub name, a list of rows or one split of a Dataset.")
            return self.origin
        import datasets

        try:
            options = {"split": self.split, "streaming": self.is_streamed, **self.load_options}
            return datasets.load_dataset(self.name, self.subset, **options)
        except Exception as error:  # the Hub client has no common error class
            reason = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
            raise DataError(
                f"{self.origin} is not a file or directory, and failed to load from the Hub: {reason}"
            ) from None

    def _iter_raw_records(self) -> Iterator[_RawRecord]:
        if self._files is None:
            is_arrow = hasattr(self._dataset, "features")
            for row_number, record in enumerate(_iter_rows_with_encoded_images(self._dataset), 1):
                yield _RawRecord(f"{self.name}, row {row_number}", record, is_arrow, None)
            return
        for path in self._files.paths:
            is_arrow = readers.is_columnar(path)
            partition = split_resolution.read_partition(path, self.local_path)
            for location, record in readers.read_records(path, frozenset(self.columns), self.encoding):
                if partition and isinstance(record, dict):
                    record.update({name: value for name, value in partition.items() if name not in record})
                yield _RawRecord(location, record, is_arrow, path)

    def _scan_column_names(self, expected: Collection[str]) -> dict[str, object]:
        """Map normalized to actual column names. Columns may be sparse, so read until all `expected` are seen."""
        names: dict[str, object] = {}
        for _, record, *_ in islice(self._iter_raw_records(), _LOOKAHEAD_ROWS if self.is_streamed else None):
            if not isinstance(record, Mapping):
                break
            names.update((column_names.normalize_name(name), name) for name in record)
            if all(name in names for name in expected):
                break
        return names

    def _check_columns(self) -> None:
        column_mapping.check_targets(self.columns)
        # dataset_info.json often lists a default, such as "query": "input", for rows that lack the column.
        expected = {column_names.normalize_name(name): name for name, target in self.columns.items() if name != target}
        if not expected:
            return
        actual = self._scan_column_names(expected)
        for name, source_name in expected.items():
            if name in actual or not actual:
                continue
            # The setting applies to all datasets of a run, so the column need only exist in one of them.
            candidate_peers = [
                peer for peer in self.peers if source_name in peer.columns and peer.origin is not self.origin
            ]
            if any(name in peer._scan_column_names([name]) for peer in candidate_peers):
                continue
            names = [str(name) for name in actual.values()]
            listing = ", ".join(quote_value(name) for name in names[:_MAX_NAMES_SHOWN])
            hint = suggest_name(str(source_name), names)
            if column_names.normalize_name(self.columns[source_name]) in actual:
                hint = "Each key must be a column name in the data, and its value the new name."
            message = (
                f"{self.name}: 'columns' names {quote_value(source_name)}, which no row has. The rows have {listing}."
            )
            raise ConfigError(f"{message} {hint}".strip())

    def count_rows(self) -> int:
        """Return the row count before sampling and `limit`. This reads all rows unless the dataset has a length."""
        return sum(1 for _ in self._iter_raw_records()) if self._files or self.is_iterable_only else len(self._dataset)

    def _iter_sampled_records(self) -> Iterator[_RawRecord]:
        """Yield the sampled records in dataset order. No row is sampled twice unless every row is sampled."""
        if self.sample_size is None or self.is_streamed:
            yield from islice(self._iter_raw_records(), self.sample_size)
            return
        count = self.count_rows()
        rounds, remainder = divmod(self.sample_size, max(count, 1))
        repeat_counts = np.full(count, rounds)
        repeat_counts[np.random.RandomState(self.seed).permutation(count)[:remainder]] += 1
        for entry, repeat_count in zip(self._iter_raw_records(), repeat_counts, strict=False):
            yield from repeat(entry, repeat_count)

    def _iter_sized_records(self) -> Iterator[tuple[str, object, int]]:
        for location, record, is_arrow, path in islice(self._iter_sampled_records(), self.limit):
            if self.transform and isinstance(record, Mapping):
                try:
                    record = self.transform(dict(record))
                except CompatError as error:
                    raise get_error_category(error)(f"{location}: {error}") from error
            size = limits.check_record_size(record, location)
            if path is None:
                record = row_images.encode_pillow_images(record)
            if isinstance(record, list) and messages.is_conversation(record, self.tags):
                record = {"messages": record}
            if isinstance(record, Mapping):
                record = column_mapping.rename_columns(record, self.columns, location)
                record.is_from_arrow = is_arrow
                record.media_directories = tuple(Path(base) for base in (self.media_dir, path and path.parent) if base)
            yield location, record, size

    def iter_records(self) -> readers.Records:
        """Yield the location and record of each row, after sampling, `limit`, `transform` and `columns`."""
        self._check_columns()
        tracker = _CoOccurrenceTracker()
        sized_records = self._iter_sized_records()
        lookahead = []
        character_count = 0
        for location, record, size in islice(sized_records, _LOOKAHEAD_ROWS):
            tracker.add(record)
            lookahead.append((location, record))
            character_count += size
            if character_count > limits.MAX_CHARACTERS:
                break
        lookahead.reverse()
        while lookahead:
            location, record = lookahead.pop()
            yield location, tracker.annotate(record)
        for location, record, _ in sized_records:
            tracker.add(record)
            yield location, tracker.annotate(record)

    def compute_digest(self) -> str:
        """Compute a digest that changes whenever the rows change."""
        options = (
            self.name,
            self.columns,
            self.tags,
            self.limit,
            self.subset,
            self.split,
            self.encoding,
            self.media_dir,
        )
        digest = hashlib.sha256(repr((options, self.sample_size and (self.sample_size, self.seed))).encode())
        paths = self.paths
        if (
            self._is_path_or_name and self._files is None
        ):  # a Hub dataset, unmodified since it was loaded from these files
            paths = [Path(file["filename"]) for file in self._dataset.cache_files]
            digest.update(self._dataset._fingerprint.encode())
        if not paths or self.transform:
            for row_index, (_, record) in enumerate(self.iter_records()):
                if row_index == _MAX_ITERABLE_ROWS and self.is_iterable_only:
                    raise DataError(
                        f"An iterable evaluation dataset may have at most {row_index:,} rows. Limit it with .take()."
                    )
                digest.update(dump_fields(record).encode())
        for path in paths:
            if not path.is_file():
                raise DataError(f"{path} cannot be read: it is missing, or is not a regular file.")
            try:
                digest.update(os.fsencode(path) + get_file_digest(path).encode())
            except OSError as error:
                raise DataError(f"{path} cannot be read: {error.strerror}.") from None
        return digest.hexdigest()


def _iter_rows_with_encoded_images(dataset: Any) -> Iterator[object]:
    """Yield the rows of `dataset`. Images of a `datasets.Dataset` stay encoded, which by default it would decode."""
    names = [name for name, feature in (getattr(dataset, "features", None) or {}).items() if "Image(" in repr(feature)]
    if not names or getattr(dataset, "format", {}).get("type", "unknown") is not None:
        yield from dataset
        return
    stored = dataset.with_format("arrow", columns=names)
    for record, images in zip(dataset.remove_columns(names), stored, strict=True):
        yield record | images.to_pylist()[0]


class _CoOccurrenceTracker:
    """Tracks which known columns are filled in the same row, to detect rows in which one of them is missing."""

    def __init__(self) -> None:
        self._previous_columns: list[str] = []
        self._pairs: frozenset[tuple[str, str]] = frozenset()

    def add(self, record: object) -> None:
        if not isinstance(record, Record):
            return
        filled = [column_names.normalize_name(name) for name, value in record.items() if not is_empty(value)]
        known = [name for name in filled if name in column_names.KNOWN]
        if known != self._previous_columns:
            self._previous_columns = known
            self._pairs = self._pairs.union(permutations(set(known), 2))

    def annotate(self, record: object) -> object:
        if isinstance(record, Record):
            record.co_occurring_columns = self._pairs
        return record


def normalize_sources(datasets: object, split: str = "train") -> list[DatasetSource]:
    """Convert one dataset, or a list of datasets, to DatasetSource objects. A list of rows is one dataset."""
    if isinstance(datasets, list | tuple) and datasets and not isinstance(datasets[0], Mapping):
        origins = datasets
    else:
        origins = [datasets]
    return [origin if isinstance(origin, DatasetSource) else DatasetSource(origin, split=split) for origin in origins]
