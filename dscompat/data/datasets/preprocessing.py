"""Conversion of rows to Arrow batches of samples, in one or several processes."""

from __future__ import annotations

import hashlib
import json
from array import array
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dscompat._support.errors import CompatError, DataError
from dscompat.data.datasets.process_pool import map_in_processes
from dscompat.data.formats.column_usage import ColumnUsage
from dscompat.data.formats.rows import Row
from dscompat.data.formats.typed_json import dump_fields
from dscompat.data.formats.value_parsing import InvalidFieldError
from dscompat.data.io.sources import DatasetSource
from dscompat.data.sample import Sample
from dscompat.data.tokenization.encoder import Encoder, RowNote
from dscompat.data.tokenization.truncation import truncate_after_images, truncate_sample

if TYPE_CHECKING:
    from hashlib import _Hash

Encode = Callable[[Row, Encoder], Iterable[Sample]]
SCHEMA = pa.schema(
    [
        ("prompt", pa.list_(pa.int32())),
        ("ids", pa.list_(pa.list_(pa.int32()))),
        ("masks", pa.list_(pa.list_(pa.bool_()))),
        ("weights", pa.list_(pa.list_(pa.float32()))),  # empty for an unweighted completion
        ("fields", pa.string()),
        ("source", pa.string()),
        ("row", pa.int64()),
        ("length", pa.int32()),
        ("content", pa.uint64()),  # a hash of the tokens and images, to detect duplicates
        ("image_files", pa.list_(pa.string())),  # each image is in one of these two columns, and null in the other
        ("image_bytes", pa.list_(pa.binary())),
    ]
)
_ROWS_PER_BATCH = 256
_CHARACTERS_PER_BATCH = 100_000  # distributes a few long rows across the processes too
_COUNT_FIELDS = ("rows", "tokens", "truncated_rows", "truncated_tokens", "dropped_rows")


class AllRowsDroppedError(DataError):
    """Every row exceeds the length limit."""


@dataclass(frozen=True)
class PreprocessingSpec:
    """The function and the settings that convert a row to samples."""

    encode: Encode
    encoder: Encoder
    max_length: int | None
    truncation_mode: str
    processes: int = 1
    selected_row_ids: frozenset[int] | None = None  # 1-based row ids, across all sources
    allows_prompt_truncation: bool = True  # if False, a row whose prompt would be truncated is dropped
    drops_equal_pairs: bool = True  # pairs whose completions are equal after truncation


@dataclass
class DatasetStats:
    """Counts and digests that are collected during tokenization."""

    rows: int = 0
    tokens: int = 0
    truncated_rows: int = 0
    truncated_tokens: int = 0
    dropped_rows: int = 0
    notes: dict[str, int] = field(default_factory=dict)  # row count for each Note value
    first_note_locations: dict[str, str] = field(default_factory=dict)  # location of the first row with each
    unused_keys: dict[str, int] = field(default_factory=dict)  # row count for each key that the chat template ignores
    columns: dict[str, dict[str, int]] = field(default_factory=dict)  # a serialized ColumnUsage
    rows_digest: str = ""  # of the input rows, independent of their file paths
    samples_digest: str = ""  # of the samples' tokens, masks, fields and images
    file_digest: str = ""  # of the cache file
    image_files_digest: str = ""  # of the image files' sizes and modification times when they were read

    @property
    def has_conversations(self) -> bool:
        return self.count_rows_with_note(RowNote.CONVERSATION) > 0

    def count_rows_with_note(self, note: RowNote) -> int:
        return self.notes.get(note.value, 0)

    def add(self, other: DatasetStats) -> None:
        """Add the counts of `other`, which covers subsequent rows."""
        for name in _COUNT_FIELDS:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.notes = dict(Counter(self.notes) + Counter(other.notes))
        self.unused_keys = dict(Counter(self.unused_keys) + Counter(other.unused_keys))
        columns = ColumnUsage.from_dict(self.columns)
        columns.merge(ColumnUsage.from_dict(other.columns))
        self.columns = columns.to_dict()
        self.first_note_locations = other.first_note_locations | self.first_note_locations


class SourceRow(NamedTuple):
    """An unparsed row with its 1-based id and its location for error messages."""

    row_id: int
    location: str
    value: object
    tags: Mapping[str, str]


class _ArrowSample(NamedTuple):
    """A sample in the columns of `SCHEMA`. Arrays use much less memory than lists."""

    prompt: NDArray[np.int32]
    ids: list[NDArray[np.int32]]
    masks: list[NDArray[np.bool_]]
    weights: list[NDArray[np.float32]]
    fields: str
    source: str
    row: int
    length: int
    content: int
    image_files: list[str | None]
    image_bytes: list[bytes | None]

    @classmethod
    def from_sample(cls, sample: Sample, record: SourceRow) -> _ArrowSample:
        completions = sample.completions
        stored = cls(
            prompt=_convert_to_int32(sample.prompt),
            ids=[_convert_to_int32(completion.ids) for completion in completions],
            masks=[np.frombuffer(bytes(completion.mask), dtype=bool) for completion in completions],
            weights=[np.array(completion.weights or [], dtype=np.float32) for completion in completions],
            fields=dump_fields(sample.fields),
            source=record.location.encode(errors="replace").decode(),
            row=record.row_id,
            length=sample.length,
            content=0,
            image_files=[image if isinstance(image, str) else None for image in sample.images],
            image_bytes=[image if isinstance(image, bytes) else None for image in sample.images],
        )
        return stored._replace(content=stored._hash_content())

    def _hash_content(self) -> int:
        arrays = [self.prompt, *self.ids]
        images = [Path(file).read_bytes() for file in self.image_files if file] + list(filter(None, self.image_bytes))
        content = b"".join([repr(list(map(len, arrays))).encode(), *(values.tobytes() for values in arrays), *images])
        return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")

    def compute_digest(self) -> bytes:
        arrays = [self.prompt, *self.ids, *self.masks, *self.weights]
        digest = hashlib.sha256(repr(([len(values) for values in arrays], self.fields)).encode())
        for values in arrays:
            digest.update(values.data)
        for file, content in zip(self.image_files, self.image_bytes, strict=True):
            digest.update(Path(file).read_bytes() if file else content or b"")
        return digest.digest()


class EncodedBatch(NamedTuple):
    """The result of encoding a batch of rows."""

    samples: pa.RecordBatch
    digests: bytes  # one per sample, so that the dataset's digest does not depend on the batch boundaries
    stats: DatasetStats


def iter_encoded_batches(
    rows: Iterable[SourceRow], preprocessing: PreprocessingSpec, stats: DatasetStats
) -> Generator[pa.RecordBatch]:
    """Yield Arrow batches of all samples in row order, and update `stats` while iterating."""
    rows_digest = hashlib.sha256()
    samples_digest = hashlib.sha256()
    batches = _batch_rows(rows, preprocessing.selected_row_ids, rows_digest)
    results = map_in_processes(partial(encode_batch, preprocessing), batches, preprocessing.processes)
    with closing(results):
        for result in results:
            stats.add(result.stats)
            samples_digest.update(result.digests)
            if len(result.samples):
                yield result.samples

    if stats.rows == stats.dropped_rows:
        limit = preprocessing.max_length
        raise AllRowsDroppedError(f"Every row is longer than max_length ({limit}) and was dropped. Raise max_length.")
    stats.rows_digest = rows_digest.hexdigest()
    stats.samples_digest = samples_digest.hexdigest()


def iter_source_rows(sources: list[DatasetSource]) -> Iterator[SourceRow]:
    """Yield the rows of `sources` with ids that are consecutive across sources."""
    row_id = 0
    for source in sources:
        previous_row_id = row_id
        previous_location = None
        for location, value in source.iter_records():
            # Copies of a resampled row have one id, so that the validation split cannot separate them.
            row_id += not source.sample_size or location != previous_location
            previous_location = location
            yield SourceRow(row_id, location, value, source.tags)
        if row_id == previous_row_id:
            raise DataError(f"{source.name} has no rows.")


def _batch_rows(
    rows: Iterable[SourceRow], selected_row_ids: frozenset[int] | None, digest: _Hash
) -> Iterator[list[SourceRow]]:
    batch: list[SourceRow] = []
    character_count = 0
    try:
        for record in rows:
            if selected_row_ids is not None and record.row_id not in selected_row_ids:
                continue
            character_count += add_to_digest(record, digest)
            batch.append(record)
            if len(batch) == _ROWS_PER_BATCH or character_count >= _CHARACTERS_PER_BATCH:
                yield batch
                batch = []
                character_count = 0
    except CompatError:
        yield batch  # an invalid row in this batch must be reported first
        raise
    if batch:
        yield batch


def add_to_digest(record: SourceRow, digest: _Hash) -> int:
    """Update `digest` with `record`, and return the record's serialized size in characters."""
    if not isinstance(record.value, Mapping):  # `Row` rejects it
        return 0
    columns = sorted(record.value.items(), key=lambda column: str(column[0]))
    text = json.dumps([columns, dict(record.tags)], default=str, skipkeys=True)
    digest.update(text.encode())
    return len(text)


def encode_batch(preprocessing: PreprocessingSpec, records: list[SourceRow]) -> EncodedBatch:
    """Encode and truncate `records`. An invalid row raises DataError with its location."""
    stats = DatasetStats()
    columns = ColumnUsage()
    samples: list[_ArrowSample] = []
    for record in records:
        try:
            row = Row(record.value, record.tags)
            samples += _encode_row(row, record, preprocessing, stats)
        except InvalidFieldError as error:
            raise DataError(f"{record.location}: {error}.") from None
        columns.add(row)
    digests = b"".join(sample.compute_digest() for sample in samples)
    stats.columns = columns.to_dict()
    return EncodedBatch(_build_record_batch(samples), digests, stats)


def _encode_row(
    row: Row, record: SourceRow, preprocessing: PreprocessingSpec, stats: DatasetStats
) -> list[_ArrowSample]:
    encoder = preprocessing.encoder
    encoder.reset_row_state()
    drops_long_rows = preprocessing.truncation_mode == "drop"
    max_length = preprocessing.max_length
    stats.rows += 1

    stored = []
    kept_tokens = 0
    removed_tokens = 0
    is_dropped = False
    for original in preprocessing.encode(row, encoder):
        if drops_long_rows and max_length is not None and original.length > max_length:
            is_dropped = True
            break
        truncated = _truncate_encoded_sample(original, preprocessing)
        if truncated is not original and _has_lost_required_tokens(original, truncated, preprocessing):
            is_dropped = True
            break
        kept_tokens += truncated.token_count
        removed_tokens += original.token_count - truncated.token_count
        stored.append(_ArrowSample.from_sample(truncated, record))

    for note in encoder.notes:
        stats.notes[note.value] = stats.count_rows_with_note(note) + 1
        stats.first_note_locations.setdefault(note.value, record.location)
    stats.unused_keys.update({name: stats.unused_keys.get(name, 0) + 1 for name in sorted(encoder.unused_keys)})
    if is_dropped:
        stats.dropped_rows += 1
        return []
    removed_tokens += encoder.skipped_tokens
    stats.tokens += kept_tokens
    stats.truncated_rows += removed_tokens > 0
    stats.truncated_tokens += removed_tokens
    return stored


def _has_lost_required_tokens(original: Sample, truncated: Sample, preprocessing: PreprocessingSpec) -> bool:
    """Return whether truncating `original` to `truncated` removed tokens that the loss depends on."""
    if len(truncated.prompt) < len(original.prompt) and not preprocessing.allows_prompt_truncation:
        return True
    is_equal_pair = len(truncated.completions) == 2 and truncated.completions[0].ids == truncated.completions[1].ids
    return is_equal_pair and preprocessing.drops_equal_pairs


def _truncate_encoded_sample(sample: Sample, preprocessing: PreprocessingSpec) -> Sample:
    encoder = preprocessing.encoder
    image_ids = encoder.images.reserved_ids if encoder.images else frozenset()
    if sample.images:
        encoder.notes.add(RowNote.IMAGES)
        return truncate_after_images(sample, preprocessing.max_length, image_ids)
    sequences = (sample.prompt, *(completion.ids for completion in sample.completions))
    if image_ids and not all(map(image_ids.isdisjoint, sequences)):
        encoder.notes.add(RowNote.IMAGE_TOKEN_IN_TEXT)
    return truncate_sample(sample, preprocessing.max_length, preprocessing.truncation_mode)


def _convert_to_int32(ids: list[int]) -> NDArray[np.int32]:
    return np.frombuffer(array("i", ids), dtype=np.int32)


def _build_record_batch(samples: list[_ArrowSample]) -> pa.RecordBatch:
    columns = {name: [getattr(sample, name) for sample in samples] for name in SCHEMA.names}
    return pa.RecordBatch.from_pydict(columns, SCHEMA)
