"""Detection of which ranks see the same directory."""

from __future__ import annotations

import time
import uuid
from contextlib import ExitStack
from pathlib import Path

from dscompat._support.errors import CheckpointError
from dscompat._support.managed_directory import PRIVATE_DIRECTORY
from dscompat.distributed.context import DistributedContext

_VISIBILITY_DELAY_SECONDS = 2  # the time that a network file system may take to show a new file on all nodes


def find_replica_writers(context: DistributedContext, directory: Path) -> list[int]:
    """Return the lowest rank that sees each separate replica of `directory`. Call it on all ranks."""
    if context.world_size == 1:
        return [0]
    name = context.broadcast("the probe file name", f"probe-{uuid.uuid4().hex}")
    probes = [directory / PRIVATE_DIRECTORY / f"{name}-{rank}" for rank in range(context.rank + 1)]

    def gather_lowest_ranks() -> list[int]:
        lowest_rank = next((rank for rank, probe in enumerate(probes) if probe.exists()), context.rank)
        return sorted(set(context.all_gather("the directory replicas", lowest_rank)))

    with ExitStack() as stack:
        with context.raise_on_all_ranks(f"Writing to {directory}", CheckpointError):
            probes[-1].parent.mkdir(parents=True, exist_ok=True)
            probes[-1].touch()
            stack.callback(probes[-1].unlink, missing_ok=True)
        if (ranks := gather_lowest_ranks()) == [0]:
            return ranks
        time.sleep(_VISIBILITY_DELAY_SECONDS)
        return gather_lowest_ranks()
