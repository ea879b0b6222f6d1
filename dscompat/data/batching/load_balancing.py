"""Partitioning of one update's samples into micro-batches of similar cost, using only their sizes."""

from __future__ import annotations

import heapq
import math
from itertools import groupby
from typing import NamedTuple

from dscompat.data.sample import Sample


class SampleSize(NamedTuple):
    """The size of a sample, which is gathered on all ranks."""

    tokens: int
    supervised_tokens: int
    prompt_tokens: int
    prompt_hash: int

    @classmethod
    def from_sample(cls, sample: Sample) -> SampleSize:
        return cls(sample.token_count, sample.supervised_token_count, len(sample.prompt), hash(tuple(sample.prompt)))


def balance_micro_batches(sizes: list[SampleSize], count: int, capacity: int, logits_cost: float) -> list[list[int]]:
    """Return `count` lists of at most `capacity` indices, by descending cost, so that concurrent ones cost the same.

    Adjacent samples with the same prompt stay together if they fit, because a shared prompt is computed once. A token
    costs 1, plus `logits_cost` if it is supervised.
    """

    def compute_cost(indices: list[int]) -> float:
        unshared_cost = sum(sizes[index].tokens + logits_cost * sizes[index].supervised_tokens for index in indices)
        shared_prompt_cost = (len(indices) - 1) * sizes[indices[0]].prompt_tokens
        return unshared_cost - shared_prompt_cost

    max_group_size = min(capacity, math.ceil(len(sizes) / count))
    groups = []
    for _, adjacent_indices in groupby(range(len(sizes)), key=lambda index: sizes[index].prompt_hash):
        indices = list(adjacent_indices)
        groups += [indices[start : start + max_group_size] for start in range(0, len(indices), max_group_size)]

    batches: list[list[int]] = [[] for _ in range(count)]
    loads = [0.0] * count
    open_batches = [(0.0, batch_index) for batch_index in range(count)]  # a min-heap by load
    for group in sorted(groups, key=compute_cost, reverse=True):
        while group:
            _, batch_index = heapq.heappop(open_batches)
            free_slots = capacity - len(batches[batch_index])
            batches[batch_index] += group[:free_slots]
            loads[batch_index] += compute_cost(group[:free_slots])
            group = group[free_slots:]
            if len(batches[batch_index]) < capacity:
                heapq.heappush(open_batches, (loads[batch_index], batch_index))

    order = sorted(range(count), key=lambda batch_index: -loads[batch_index])
    return [sorted(batches[batch_index]) for batch_index in order]
