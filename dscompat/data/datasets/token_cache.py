"""A cache file of tokenized samples, which all ranks of a node memory-map.

The file name is a digest of all inputs that determine the content, and the file can be deleted at any time.
"""

from __future__ import annotations

import hashlib
import json
import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from filelock import FileLock
from numpy.typing import NDArray

from dscompat._support.errors import ConfigError, DataError
from dscompat._support.file_reading import compute_file_digest
from dscompat._support.managed_directory import fsync_path
from dscompat.data.datasets.preprocessing import (
    SCHEMA,
    DatasetStats,
    PreprocessingSpec,
    SourceRow,
    encode_batch,
    iter_encoded_batches,
    iter_source_rows,
)
from dscompat.data.formats.typed_json import load_fields
from dscompat.data.io.file_digests import get_cache_directory, get_file_digest
from dscompat.data.io.sources import DatasetSource
from dscompat.data.sample import Completion, Sample

if TYPE_CHECKING:
    from hashlib import _Hash


def _hash_image_files(batches: Iterable[pa.RecordBatch], digest: _Hash) -> Iterator[pa.RecordBatch]:
    """Yield `batches`, and add the size and modification time of their image files to `digest`.

    The cache file name cannot depend on these files, because only the rows name them.
    """
    for batch in batches:
        for file in batch["image_files"].flatten().drop_null().to_pylist():
            file_stat = os.stat(file)
            digest.update(f"{file_stat.st_size} {file_stat.st_mtime_ns} ".encode())
        yield batch


def _write_cache(path: Path, sources: list[DatasetSource], preprocessing: PreprocessingSpec) -> None:
    stats = DatasetStats()
    batches = iter_encoded_batches(iter_source_rows(sources), preprocessing, stats)
    temporary_path = path.with_suffix(".partial")
    digest = hashlib.sha256()
    try:
        with closing(batches), pa.OSFile(str(temporary_path), "wb") as sink, pa.ipc.new_file(sink, SCHEMA) as writer:
            for batch in _hash_image_files(batches, digest):
                writer.write_batch(batch)
        stats.image_files_digest = digest.hexdigest()
        fsync_path(temporary_path)
        stats.file_digest = compute_file_digest(temporary_path)
        path.with_suffix(".json").write_text(json.dumps(asdict(stats)))
        temporary_path.rename(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def describe_encoding(value: Any) -> Any:
    """Describe a function by its name and the digest of its source file, and a partial also by its arguments."""
    if isinstance(value, partial):
        return [describe_encoding(value.func), *map(describe_encoding, value.args), value.keywords]
    if not callable(value):
        return value
    file = Path(value.__code__.co_filename)
    return value.__qualname__, file.is_file() and hashlib.sha256(file.read_bytes()).hexdigest()


def _compute_cache_path(sources: list[DatasetSource], preprocessing: PreprocessingSpec) -> Path:
    inputs = [
        describe_encoding(preprocessing.encode),
        preprocessing.encoder.compute_digest(),
        preprocessing.max_length,
        preprocessing.truncation_mode,
        preprocessing.allows_prompt_truncation,
        preprocessing.drops_equal_pairs,
        preprocessing.selected_row_ids and sorted(preprocessing.selected_row_ids),
        *(source.compute_digest() for source in sources),
    ]
    digest = hashlib.sha256(repr(inputs).encode())
    for code_file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(code_file.read_bytes())
    return get_cache_directory() / f"{digest.hexdigest()[:32]}.arrow"


def _decode_sample(row: dict[str, Any], index: int = -1) -> Sample:
    columns = zip(row["ids"], row["masks"], row["weights"], strict=True)
    completions = tuple(Completion(ids, mask, weights=weights or None) for ids, mask, weights in columns)
    images = tuple(file or content for file, content in zip(row["image_files"], row["image_bytes"], strict=True))
    return Sample(row["prompt"], completions, load_fields(row["fields"]), row["source"], index, images=images)


def encode_source_row(row: SourceRow, preprocessing: PreprocessingSpec) -> tuple[list[Sample], DatasetStats]:
    """Encode one row to the same samples that the cache file would return."""
    encoded = encode_batch(preprocessing, [row])
    return list(map(_decode_sample, encoded.samples.to_pylist())), encoded.stats


class TokenizedDataset:
    """A dataset's samples, or a subset of them."""

    def __init__(
        self, batches: list[pa.RecordBatch], stats: DatasetStats, selection: NDArray[np.int64] | None = None
    ) -> None:
        self.stats = stats
        self._batches = batches
        self._batch_starts = np.cumsum([0, *map(len, batches)]).tolist()
        self._selection = np.arange(self._batch_starts[-1]) if selection is None else selection
        self.lengths = self._read_column("length")
        self.max_sample_length = int(self.lengths.max())

    @classmethod
    def build(cls, sources: list[DatasetSource], preprocessing: PreprocessingSpec) -> TokenizedDataset:
        """Open the cache file for these inputs, and write it first if it is missing or invalid."""
        path = _compute_cache_path(sources, preprocessing)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                try:
                    return cls._open(path)
                except (FileNotFoundError, ValueError, TypeError):  # missing, corrupt or outdated
                    _write_cache(path, sources, preprocessing)
                    return cls._open(path)
        except OSError as error:
            raise DataError(
                f"The token cache {path.parent} failed: {error}. Set DSCOMPAT_CACHE to another directory."
            ) from None

    @classmethod
    def build_in_memory(cls, rows: list[SourceRow], preprocessing: PreprocessingSpec) -> TokenizedDataset:
        """Encode `rows` in this process, without a cache file."""
        stats = DatasetStats()
        return cls(list(iter_encoded_batches(rows, replace(preprocessing, processes=1), stats)), stats)

    @classmethod
    def _open(cls, path: Path) -> TokenizedDataset:
        stats = DatasetStats(**json.loads(path.with_suffix(".json").read_text()))
        if stats.file_digest != get_file_digest(path):
            raise ValueError("the cache file does not match its digest")
        reader = pa.ipc.open_file(pa.memory_map(str(path)))
        digest = hashlib.sha256()
        batches = list(_hash_image_files(map(reader.get_batch, range(reader.num_record_batches)), digest))
        if stats.image_files_digest != digest.hexdigest():
            raise ValueError("an image has changed")
        return cls(batches, stats)

    def __len__(self) -> int:
        return len(self._selection)

    def __getitem__(self, index: int) -> Sample:
        position = int(self._selection[index])
        batch_index = bisect_right(self._batch_starts, position) - 1
        (row,) = self._batches[batch_index].slice(position - self._batch_starts[batch_index], 1).to_pylist()
        return _decode_sample(row, int(index))

    def get_row_ids(self) -> frozenset[int]:
        """Return the ids of the rows that the samples come from."""
        return frozenset(self._read_column("row").tolist())

    def compute_digest(self) -> str:
        """Return a digest that is equal for two datasets only if they have the same samples in the same order."""
        selection = self._selection.astype("<i8").tobytes()
        return hashlib.sha256(self.stats.samples_digest.encode() + selection).hexdigest()

    def hash_rows(self) -> NDArray[np.uint64]:
        """Return a hash for each row, in order, that is equal for rows with the same tokens and images."""
        _, starts = np.unique(self._read_column("row"), return_index=True)
        return np.add.reduceat(self._read_column("content"), starts)

    def _compute_grouping_keys(self) -> NDArray[Any]:
        """Return `hash_rows()`, or each row's fields if all rows have the same prompt, as an environment's may."""
        hashes = self.hash_rows()
        if len(hashes) > 1 and (hashes == hashes[0]).all():
            _, starts = np.unique(self._read_column("row"), return_index=True)
            return self._read_column("fields")[starts]
        return hashes

    def split(self, size: float, seed: int, *, groups_equal_rows: bool = True) -> tuple[TokenizedDataset, ...]:
        """Return the training subset and a held-out subset of at least `size` rows, or that fraction if `size` < 1.

        The samples of one row are never separated.
        """
        row_of_sample = self._read_column("row")
        rows = np.unique(row_of_sample)
        held_out_count = int(size) if size >= 1 else max(1, round(size * len(rows)))
        keys = self._compute_grouping_keys() if groups_equal_rows else rows
        _, group_of_row, group_sizes = np.unique(keys, return_inverse=True, return_counts=True)
        shuffled = group_of_row[np.random.RandomState(seed).permutation(len(rows))]
        groups = shuffled[np.sort(np.unique(shuffled, return_index=True)[1])]
        group_count = min(int(np.searchsorted(group_sizes[groups].cumsum(), held_out_count)) + 1, len(groups) - 1)
        if held_out_count >= len(rows) or group_count == 0:
            reason = "" if held_out_count >= len(rows) else ", because they are all equal"
            raise ConfigError(f"val_size ({size:g}) leaves none of the {len(rows)} rows to train on{reason}.")
        is_held_out = np.isin(row_of_sample, rows[np.isin(group_of_row, groups[:group_count])])
        training_subset = TokenizedDataset(self._batches, self.stats, self._selection[~is_held_out])
        held_out = TokenizedDataset(self._batches, self.stats, self._selection[is_held_out])
        return training_subset, held_out

    def _read_column(self, name: str) -> NDArray[Any]:
        return np.concatenate([batch[name].to_numpy(zero_copy_only=False) for batch in self._batches])[self._selection]
