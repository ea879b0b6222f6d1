"""The rows of a streamed dataset in training order, which depends only on the seed."""

from __future__ import annotations

import hashlib
from collections import deque
from collections.abc import Iterator
from itertools import chain, count, islice
from typing import NamedTuple

import numpy as np

from dscompat._support.errors import CompatError, ConfigError, DataError, get_error_category
from dscompat._support.safe_text import get_first_line
from dscompat.data.datasets.preprocessing import SourceRow, add_to_digest, iter_source_rows
from dscompat.data.io.sources import DatasetSource

# These rows are validated before any model is loaded, and represent the stream in all data-dependent decisions.
_PREVIEW_ROW_COUNT = 100


class StreamEntry(NamedTuple):
    """A row of the stream or, if `row` is None, the end of an epoch or the error that ends the stream."""

    epoch: int
    position: int  # within the epoch
    digest: str  # of the epoch's rows up to this one
    row: SourceRow | None = None
    error: str | None = None


def _interleave_rows(iterators: list[Iterator[SourceRow]]) -> Iterator[SourceRow]:
    queue = deque(iterators)
    while queue:
        iterator = queue.popleft()
        if (row := next(iterator, None)) is not None:
            queue.append(iterator)
            yield row


def _shuffle_rows(rows: Iterator[SourceRow], size: int, random_state: np.random.RandomState) -> Iterator[SourceRow]:
    buffer = list(islice(rows, size))
    for row in rows:
        index = random_state.randint(len(buffer))
        yield buffer[index]
        buffer[index] = row
    yield from (buffer[index] for index in random_state.permutation(len(buffer)))


def _digest_row(row: SourceRow) -> bytes:
    digest = hashlib.sha256()
    add_to_digest(row, digest)
    return digest.digest()


def _iter_epoch_rows(source: DatasetSource, epoch: int) -> Iterator[SourceRow]:
    has_rows = False
    try:
        for row in iter_source_rows([source]):
            has_rows = True
            yield row
    except CompatError as error:
        if epoch and not has_rows:
            raise get_error_category(error)(
                f"{error} It has ended, and cannot be read again. Lower 'max_steps'."
            ) from None
        raise
    except Exception as error:  # raised by user code or by the network
        raise DataError(f"Reading {source.name} failed: {type(error).__name__}: {get_first_line(error)}") from None


class RowStream:
    """Reads a stream on one rank, with shuffling if `buffer_size` is set.

    The first `held_out_count` rows are excluded from training. With `skip_duplicates`, so are subsequent rows that
    equal one of them.
    """

    def __init__(
        self,
        sources: list[DatasetSource],
        *,
        seed: int,
        buffer_size: int | None,
        held_out_count: int,
        skip_duplicates: bool,
    ) -> None:
        self._sources = sources
        self._seed = seed
        self._buffer_size = buffer_size
        self._held_out_count = held_out_count
        self._skip_duplicates = skip_duplicates
        self._held_out_digests: set[bytes] = set()
        self._started_iterator: Iterator[SourceRow] | None = None

    def read_first_rows(self) -> list[SourceRow]:
        """Read the held-out rows and the preview rows.

        The first epoch reuses them and continues with the same iterator, because a source may be readable only once.
        """
        rows = self._iter_unshuffled_rows(0)
        preview_rows = list(islice(rows, self._held_out_count + _PREVIEW_ROW_COUNT))
        if self._skip_duplicates:
            self._held_out_digests = set(map(_digest_row, preview_rows[: self._held_out_count]))
        if not any(map(self._is_training_row, preview_rows[self._held_out_count :])):
            raise ConfigError(
                f"val_size ({self._held_out_count}) leaves none of the {len(preview_rows)} rows to train on."
            )
        self._started_iterator = chain(preview_rows, rows)
        return preview_rows

    def _is_training_row(self, row: SourceRow) -> bool:
        return not self._held_out_digests or _digest_row(row) not in self._held_out_digests

    def _iter_unshuffled_rows(self, epoch: int) -> Iterator[SourceRow]:
        started_iterator, self._started_iterator = self._started_iterator, None
        if started_iterator is not None and epoch == 0:
            return started_iterator
        for source in self._sources:
            # `set_epoch` reshuffles the source, which would change the held-out rows.
            if hasattr(source.origin, "set_epoch") and not self._held_out_count:
                source.origin.set_epoch(epoch)
        iterators = [_iter_epoch_rows(source, epoch) for source in self._sources]
        return _interleave_rows(iterators) if self._buffer_size else chain(*iterators)

    def iter_entries(self, first_epoch: int) -> Iterator[StreamEntry]:
        """Yield the entries of all epochs from `first_epoch` on, until a read fails."""
        for epoch in count(first_epoch):
            rows: Iterator[SourceRow] = islice(self._iter_unshuffled_rows(epoch), self._held_out_count, None)
            rows = filter(self._is_training_row, rows)
            if self._buffer_size:
                rows = _shuffle_rows(rows, self._buffer_size, np.random.RandomState([self._seed, epoch]))
            digest = hashlib.sha256()
            try:
                for position, row in enumerate(rows):
                    add_to_digest(row, digest)
                    yield StreamEntry(epoch, position, digest.hexdigest()[:16], row)
            except CompatError as error:
                yield StreamEntry(epoch, -1, "", error=str(error))
                return
            yield StreamEntry(epoch, -1, "")
