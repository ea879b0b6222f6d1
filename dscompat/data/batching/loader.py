"""Selection of each step's samples. The order depends only on the seed, not on the ranks."""

from __future__ import annotations

import math
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from dscompat.data.batching.step import SampleLookup
from dscompat.data.datasets.token_cache import TokenizedDataset
from dscompat.data.sample import Sample
from dscompat.distributed.background import run_in_background
from dscompat.distributed.context import DistributedContext


class LocalBatch(NamedTuple):
    """This rank's shard of a step, which may be empty, and the `Step` fields that describe its origin."""

    samples: list[Sample]
    dataset: SampleLookup
    window: range
    is_streamed: bool = False


class BatchSource(Protocol):
    """The source of a run's training samples."""

    @property
    def epoch(self) -> float: ...

    def load_next_batch(self) -> LocalBatch:
        """Return this rank's shard of the next step. Call on all ranks."""

    def state_dict(self) -> dict[str, Any]:
        """Return the position in the data, which is the same on all ranks."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Sampler:
    """Generates the indices of each step from a new permutation per epoch."""

    def __init__(self, size: int, items_per_step: int, seed: int, *, shuffle: bool, multiple: int = 1) -> None:
        """Use a multiple of `multiple` indices in each epoch, and count the remainder as consumed."""
        self.size = size
        self._usable_size = size - size % multiple
        self.items_per_step = items_per_step
        self.consumed = 0
        self._seed = seed
        self._shuffle = shuffle
        self._order = np.arange(size)
        self._order_epoch: int | None = None

    def count_steps_per_epoch(self, items_per_step: int | None = None) -> int:
        return math.ceil(self._usable_size / (items_per_step or self.items_per_step))

    def count_steps_done(self) -> int:
        """Return the step count at which an uninterrupted run has as many steps left in its epoch as this one."""
        epoch, start = divmod(self.consumed, self.size)
        return (epoch + 1) * self.count_steps_per_epoch() - math.ceil(
            max(self._usable_size - start, 0) / self.items_per_step
        )

    def locate_step(self, items_per_step: int) -> int:
        """Return the index of the step that takes the next row, in an uninterrupted run with `items_per_step`."""
        epoch, start = divmod(self.consumed, self.size)
        return epoch * self.count_steps_per_epoch(items_per_step) + start // items_per_step

    def draw_indices(self) -> list[int]:
        """Return the indices of the next step. An epoch's last step takes the remainder, however small."""
        self._skip_unused()  # a resumed run may use fewer
        epoch, start = divmod(self.consumed, self.size)
        if self._shuffle and epoch != self._order_epoch:
            # NumPy guarantees that RandomState's output never changes, which a resumed run relies on.
            self._order = np.random.RandomState([self._seed, epoch]).permutation(self.size)
            self._order_epoch = epoch
        indices: list[int] = self._order[start : min(start + self.items_per_step, self._usable_size)].tolist()
        self.consumed += len(indices)
        self._skip_unused()
        return indices

    def _skip_unused(self) -> None:
        epoch, start = divmod(self.consumed, self.size)
        if start >= self._usable_size:
            self.consumed = (epoch + 1) * self.size


class DatasetBatches:
    """A BatchSource over a tokenized dataset. Each rank reads only its shard, and prefetches one step."""

    def __init__(
        self, dataset: TokenizedDataset, sampler: Sampler, context: DistributedContext, packs: list[list[int]] | None
    ) -> None:
        """If `packs` is set, `sampler` generates pack indices instead of sample indices."""
        self._dataset = dataset
        self._packs = packs
        self._sampler = sampler
        self._context = context
        self._prefetch: tuple[int, Future[list[Sample]]] | None = None  # with its start position

    @property
    def epoch(self) -> float:
        return self._sampler.consumed / self._sampler.size

    def load_next_batch(self) -> LocalBatch:
        consumed = self._sampler.consumed
        indices = self._draw_local_indices()
        samples = (
            self._prefetch[1].result()
            if self._prefetch and self._prefetch[0] == consumed
            else self._read_samples(indices)
        )

        consumed = self._sampler.consumed
        self._prefetch = (consumed, run_in_background(partial(self._read_samples, self._draw_local_indices())))
        self._sampler.consumed = consumed
        return LocalBatch(samples, self._dataset, range(len(self._dataset)))

    def _draw_local_indices(self) -> list[int]:
        indices = self._sampler.draw_indices()
        if self._packs is not None:
            indices = [index for pack_index in indices for index in self._packs[pack_index]]
        return self._context.select_local_batch(indices)

    def _read_samples(self, indices: list[int]) -> list[Sample]:
        return [self._dataset[index] for index in indices]

    def state_dict(self) -> dict[str, Any]:
        return {"consumed": self._sampler.consumed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sampler.consumed = state["consumed"]
