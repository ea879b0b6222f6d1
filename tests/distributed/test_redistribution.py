"""Redistribution among more ranks than there are cores. Threads simulate the ranks, as only objects are sent."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from dscompat.distributed.redistribution import Redistribution


def run_on_threads(world_size, sp_size, rank_function):
    barrier = threading.Barrier(world_size, timeout=10)
    messages = {}

    def run_rank(rank):
        def all_to_all(description, outgoing):
            messages[description, rank] = outgoing
            barrier.wait()
            return [messages[description, sender][rank] for sender in range(world_size)]

        rank_attributes = {"rank": rank, "dp_rank": rank // sp_size}
        sizes = {"world_size": world_size, "sp_size": sp_size, "dp_size": world_size // sp_size}
        return rank_function(SimpleNamespace(**rank_attributes, **sizes, all_to_all=all_to_all))

    with ThreadPoolExecutor(world_size) as pool:
        return list(pool.map(run_rank, range(world_size))), messages


@pytest.mark.parametrize("sp_size", [1, 2, 3])
@pytest.mark.parametrize("local_batch_sizes", [[4], [3, 3], [0, 1], [2, 0, 5], [1, 0, 0]], ids=str)
def test_items_are_sent_once_and_results_return_to_every_owner(local_batch_sizes, sp_size):
    world_size = sp_size * len(local_batch_sizes)
    item_count = sum(local_batch_sizes)
    rng = random.Random(0)
    assignments = [[] for _ in range(world_size)]
    for index in rng.sample(range(item_count), item_count):
        for rank in rng.sample(range(world_size), rng.randint(1, min(2, world_size))):
            assignments[rank].append(index)

    def get_local_indices(rank):
        start = sum(local_batch_sizes[: rank // sp_size])
        return range(start, start + local_batch_sizes[rank // sp_size])

    def exchange_items(context):
        plan = Redistribution(context, local_batch_sizes, assignments)
        received = plan.send("items", [f"item {index}" for index in get_local_indices(context.rank)])
        return received, plan.send_back("results", {index: (index, context.rank) for index in received})

    outcomes, messages = run_on_threads(world_size, sp_size, exchange_items)
    lowest_worker = [
        min(rank for rank in range(world_size) if index in assignments[rank]) for index in range(item_count)
    ]
    for rank, (received, results) in enumerate(outcomes):
        assert list(received.items()) == [(index, f"item {index}") for index in assignments[rank]]
        assert results == [(index, lowest_worker[index]) for index in get_local_indices(rank)]
    sent_count = sum(len(items) for rank in range(world_size) for items in messages["items", rank])
    assert sent_count == sum(map(len, assignments))
