"""Redistribution of a step's samples to the ranks that process them, and of the results back."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import TypeVar

from dscompat.distributed.context import DistributedContext

T = TypeVar("T")


class Redistribution:
    """A plan, identical on all ranks, of which rank holds each item of a step and which ranks process it.

    Items are identified by their index in the global batch. `local_batch_sizes` has one entry per data-parallel
    rank, or one per rank if all ranks hold different items. `assignments` has one entry per rank, and may assign an
    item to several ranks.
    """

    def __init__(
        self, context: DistributedContext, local_batch_sizes: list[int], assignments: Sequence[Sequence[int]]
    ) -> None:
        self._context = context
        self._assignments = assignments
        self._starts = list(accumulate(local_batch_sizes, initial=0))
        self._ranks_per_batch = context.world_size // len(local_batch_sizes)
        batch_index = context.rank // self._ranks_per_batch
        self._local_indices = range(self._starts[batch_index], self._starts[batch_index + 1])

    def send(self, description: str, local_batch: list[T]) -> dict[int, T]:
        """Send this rank's `local_batch`, and return the items assigned to this rank by index, in assignment order."""
        context = self._context
        outgoing: list[dict[int, T]] = [{} for _ in range(context.world_size)]
        # The ranks of a sequence-parallel group hold the same items. Each sends to the ranks with its offset.
        for rank in range(context.rank % self._ranks_per_batch, context.world_size, self._ranks_per_batch):
            for index in self._assignments[rank]:
                if index in self._local_indices:
                    outgoing[rank][index] = local_batch[index - self._local_indices.start]

        received: dict[int, T] = {}
        for items in context.all_to_all(description, outgoing):
            received.update(items)
        return {index: received[index] for index in self._assignments[context.rank]}

    def send_back(self, description: str, results: dict[int, T]) -> list[T]:
        """Send the `results` that this rank computed, and return the results for its local batch."""
        context = self._context
        results_by_batch: list[dict[int, T]] = [{} for _ in self._starts[1:]]
        for index, result in results.items():
            results_by_batch[bisect_right(self._starts, index) - 1][index] = result
        outgoing = [results_by_batch[rank // self._ranks_per_batch] for rank in range(context.world_size)]

        received: dict[int, T] = {}
        for items in reversed(context.all_to_all(description, outgoing)):  # the lowest rank's result takes precedence
            received.update(items)
        return [received[index] for index in self._local_indices]
