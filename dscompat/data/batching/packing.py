"""Packing of rows into groups of at most `max_length` tokens. With `packing`, batch sizes count these packs."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from dscompat.config.common import Settings


def pack_rows(lengths: NDArray[np.int32], capacity: int) -> list[list[int]]:
    """Return the row indices of each pack, by best-fit decreasing. A row longer than `capacity` is packed alone."""
    packs: list[list[int]] = []
    packs_by_free_capacity: dict[int, list[list[int]]] = defaultdict(list)
    free_capacities: list[int] = []  # the sorted keys that have at least one pack
    for index in np.argsort(-lengths, kind="stable").tolist():
        length = int(lengths[index])
        position = bisect_left(free_capacities, length)
        if position == len(free_capacities):
            free_capacity = capacity
            target_pack: list[int] = []
            packs.append(target_pack)
        else:
            free_capacity = free_capacities[position]
            target_pack = packs_by_free_capacity[free_capacity].pop()
            if not packs_by_free_capacity[free_capacity]:
                del free_capacities[position]
        target_pack.append(index)
        if not packs_by_free_capacity[free_capacity - length]:
            insort(free_capacities, free_capacity - length)
        packs_by_free_capacity[free_capacity - length].append(target_pack)
    return packs


def allocate_first_fit(free_capacities: list[int], length: int) -> bool:
    """Subtract `length` from the first sufficient entry of `free_capacities`, and return whether there is one."""
    index = next((index for index, free_capacity in enumerate(free_capacities) if free_capacity >= length), None)
    if index is not None:
        free_capacities[index] -= length
    return index is not None


def select_largest_batch(lengths: NDArray[np.int32], args: Settings) -> list[int]:
    """Return the indices of the longest rows that fill one micro-batch."""
    order = np.argsort(-lengths, kind="stable")
    count = args.per_device_train_batch_size
    if args._pack_length:
        count = max(count, int(np.searchsorted(lengths[order].cumsum(), count * args._pack_length)) + 1)
    indices: list[int] = order[:count].tolist()
    return indices
