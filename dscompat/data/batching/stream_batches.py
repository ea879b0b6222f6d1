"""Batches from a stream. Rank 0 reads the rows and each rank tokenizes a shard, both one step in advance."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from dscompat._support.errors import (
    CheckpointError,
    CompatError,
    DataError,
)
from dscompat.data.batching.loader import LocalBatch
from dscompat.data.batching.packing import allocate_first_fit
from dscompat.data.datasets.preprocessing import DatasetStats, SourceRow
from dscompat.data.datasets.stream import RowStream, StreamEntry
from dscompat.data.sample import Sample
from dscompat.distributed.background import run_in_background
from dscompat.distributed.context import DistributedContext, SharedError

EncodeRow = Callable[[SourceRow], tuple[list[Sample], DatasetStats]]


class _StreamPosition(NamedTuple):
    """The position after the `samples`-th sample of a row. Checkpoints store these field names."""

    epoch: int = 0
    row: int = 0
    samples: int = 0
    digest: str = ""


class _Slot(NamedTuple):
    """A queued sample's metadata, known on all ranks. Without `position`, it is the end of an epoch or an error."""

    position: _StreamPosition | None
    error: str | None = None
    length: int = 0


class _EncodedShard(NamedTuple):
    """The result of encoding one rank's shard of the rows."""

    slots: list[_Slot]
    samples: dict[_StreamPosition, Sample]
    stats: DatasetStats


@dataclass
class _LocalSamples:
    """The samples of a step that a rank holds, keyed by their index in the run."""

    samples: dict[int, Sample]
    stats: DatasetStats

    def __getitem__(self, index: int) -> Sample:
        return self.samples[index]


class StreamBatches:
    """A BatchSource over a stream.

    Each rank also receives the `lookback` samples before its shard, and can rewind `max_rewind_steps` steps without
    reading again. With `pack_length`, `items_per_step` counts packs, and a step takes samples by first fit until one
    fits in no pack.
    """

    def __init__(
        self,
        stream: RowStream,
        encode: EncodeRow,
        context: DistributedContext,
        report: Callable[[DatasetStats], None],
        *,
        items_per_step: int,
        pack_length: int | None,
        lookback: int,
        max_rewind_steps: int,
    ) -> None:
        self.stats = DatasetStats()  # of the rows read so far, each counted once
        self._stream = stream
        self._encode = encode
        self._context = context
        self._report = report
        self._items_per_step = items_per_step
        self._pack_length = pack_length
        self._read_size = items_per_step  # rows that are read and tokenized together
        self._lookback = lookback
        # Each batch with its start and end position.
        self._recent_batches: deque[tuple[LocalBatch, _StreamPosition, _StreamPosition]] = deque(
            maxlen=max_rewind_steps
        )
        self._reset_position(0, _StreamPosition(), stream.iter_entries(0))

    def _reset_position(self, consumed: int, position: _StreamPosition, entries: Iterator[StreamEntry]) -> None:
        self._consumed = consumed
        self._position = self._start_position = position
        self._entries = entries
        self._recent_batches.clear()
        self._slots: list[_Slot] = []
        self._samples: dict[_StreamPosition, Sample] = {}  # tokenized by this rank
        self._read_future: Future[list[StreamEntry]] | None = None
        self._encode_future: Future[_EncodedShard] | None = None

    @property
    def epoch(self) -> float:
        """The count of completed epochs. The fraction of the current epoch is unknown."""
        return float(self._position.epoch)

    def load_next_batch(self) -> LocalBatch:
        record = next((recent for recent in self._recent_batches if recent[0].window.start == self._consumed), None)
        if record is None:
            positions = self._dequeue_positions()
            record = (self._distribute_samples(positions), self._position, positions[-1])
            self._recent_batches.append(record)
            self._read_size = max(self._items_per_step, len(positions))
            if len(self._slots) < self._read_size + bool(self._pack_length) and self._encode_future is None:
                self._encode_future = self._start_encoding()
        batch, _, self._position = record
        self._consumed = batch.window.stop
        return batch

    def _dequeue_positions(self) -> list[_StreamPosition]:
        """Dequeue the positions of the next step. An epoch's last step takes the remainder, however small."""
        positions: list[_StreamPosition] = []
        free_capacities = [self._pack_length or 0] * self._items_per_step
        while self._pack_length or len(positions) < self._items_per_step:
            if len(positions) == len(self._slots):
                self._gather_encoded_shards()
                continue
            slot = self._slots[len(positions)]
            if slot.error is not None:
                raise SharedError.from_category(DataError, slot.error)
            if slot.position is not None:
                if self._pack_length and not allocate_first_fit(free_capacities, min(slot.length, self._pack_length)):
                    break
                positions.append(slot.position)
            elif positions:
                break
            else:
                del self._slots[0]
        del self._slots[: len(positions)]
        return positions

    def _distribute_samples(self, positions: list[_StreamPosition]) -> LocalBatch:
        context = self._context
        window = range(self._consumed, self._consumed + len(positions))
        encoded_samples = {position: self._samples.pop(position) for position in positions if position in self._samples}
        outgoing: list[dict[int, Sample]] = [{} for _ in range(context.world_size)]
        # The ranks of a sequence-parallel group hold the same samples, so each sends only to its counterparts.
        for rank in range(context.rank % context.sp_size, context.world_size, context.sp_size):
            shard = context.select_local_batch(range(len(positions)), dp_rank=rank // context.sp_size)
            for offset in range(shard[0] - self._lookback, shard[-1] + 1) if shard else ():
                index, position = window[offset % len(window)], positions[offset % len(window)]
                if position in encoded_samples:
                    outgoing[rank][index] = replace(encoded_samples[position], index=index)
        samples = {index: sample for part in context.all_to_all("samples", outgoing) for index, sample in part.items()}
        local_samples = [samples[index] for index in context.select_local_batch(window)]
        return LocalBatch(local_samples, _LocalSamples(samples, self.stats), window, is_streamed=True)

    def _start_encoding(self) -> Future[_EncodedShard]:
        """Scatter the rows that rank 0 has read, start the next read, and encode the local rows in the background."""
        context = self._context
        shards: list[list[StreamEntry]] = [[] for _ in range(context.world_size)]
        with context.disable_timeout():
            if context.is_main:
                self._read_future = self._read_future or self._start_reading()
                with context.signals.allow_abort():
                    self._read_future.result()
            context.check_stop_request("the end of reading")
        if self._read_future is not None:
            entries, self._read_future = self._read_future.result(), self._start_reading()
            shards = [
                context.select_local_batch(entries, dp_rank=rank // context.sp_size) for rank in range(len(shards))
            ]
        local_entries = context.all_to_all("rows", shards)[0]
        return run_in_background(partial(self._encode_entries, local_entries, self._start_position))

    def _start_reading(self) -> Future[list[StreamEntry]]:
        return run_in_background(partial(list, islice(self._entries, self._read_size)))

    def _encode_entries(self, entries: list[StreamEntry], start: _StreamPosition) -> _EncodedShard:
        encoded = _EncodedShard([], {}, DatasetStats())
        for entry in entries:
            if entry.row is None:
                encoded.slots.append(_Slot(None, entry.error))
                continue
            try:
                samples, stats = self._encode(entry.row)
            except CompatError as error:  # raised only when a step reaches this row
                encoded.slots.append(_Slot(None, str(error)))
                continue
            if entry.epoch == start.epoch:
                encoded.stats.add(stats)
            for sample_count, sample in enumerate(samples, 1):
                position = _StreamPosition(entry.epoch, entry.position, sample_count, entry.digest)
                if position[:3] > start[:3]:
                    encoded.slots.append(_Slot(position, length=sample.length))
                    encoded.samples[position] = sample
        return encoded

    def _gather_encoded_shards(self) -> None:
        encoded = (self._encode_future or self._start_encoding()).result()
        self._encode_future = None
        self._samples |= encoded.samples
        for slots, stats in self._context.gather_dp("the stream's samples", (encoded.slots, encoded.stats)):
            self._slots += slots
            self.stats.add(stats)
        self._report(self.stats)

    def state_dict(self) -> dict[str, Any]:
        return {"consumed": self._consumed, "stream": self._position._asdict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Seek to the position in `state`.

        Unless the position is recent, this reads the epoch again without tokenizing, and must be called on all ranks.
        """
        consumed, position = state["consumed"], _StreamPosition(**state["stream"])
        recent_positions = [
            (self._consumed, self._position),
            *((batch.window.start, start) for batch, start, _ in self._recent_batches),
        ]
        if (consumed, position) in recent_positions:
            self._consumed, self._position = consumed, position
            return
        for future in (self._read_future, self._encode_future):
            if future is not None:
                future.exception()  # waits for the thread
        entries = self._stream.iter_entries(position.epoch)
        with self._context.disable_timeout(), self._context.raise_on_all_ranks("Reading the stream"):
            if self._context.is_main and position.samples:
                entries = _seek_to_row(entries, position)
        self._reset_position(consumed, position, entries)


def _seek_to_row(entries: Iterator[StreamEntry], position: _StreamPosition) -> Iterator[StreamEntry]:
    last = next(entry for entry in entries if entry.row is None or entry.position == position.row)
    if last.digest != position.digest:
        if last.error:
            raise DataError(last.error)
        raise CheckpointError(
            f"The checkpoint was trained on other data: the stream's first {position.row + 1:,} rows have changed, or "
            "their order. 'shuffle_buffer_size' must not change, and the dataset must return the same rows each time."
        )
    return chain([last], entries)
