"""A barrier between micro-batches that any rank can request, and that has no cost until then."""

from __future__ import annotations

import threading

from dscompat.distributed.status_store import RankStatusStore, get_rendezvous_store


class OnDemandBarrier:
    """The agreement of all ranks on the micro-batch before which they synchronize.

    A rank that sees a request publishes the number of micro-batches that it has started, and starts no other until
    all ranks have published theirs. All synchronize after the highest count. The wait cannot deadlock, because the
    watchdog thread of a blocked rank publishes that rank's count.
    """

    def __init__(self, prefix: str, rank: int, world_size: int) -> None:
        self._prefix = prefix
        self._rank = rank
        self._world_size = world_size
        self._lock = threading.Lock()
        self._generation = 0
        self._started_count = 0
        self._has_published = False
        self._target_count: int | None = None

    def _build_key(self, generation: int, name: str | int) -> str:
        return f"barrier/{generation}/{name}"

    def poll_request(self, status_store: RankStatusStore) -> None:
        """Publish this rank's count if a barrier has been requested. Call it from the watchdog thread."""
        generation = self._generation
        if not self._has_published and any(status_store.read_values([self._build_key(generation, "requested")]) or ()):
            self._publish_count(generation)

    def _publish_count(self, generation: int) -> None:
        with self._lock:
            if generation == self._generation and not self._has_published:
                get_rendezvous_store().set(
                    self._prefix + self._build_key(generation, self._rank), str(self._started_count)
                )
                self._has_published = True

    def should_synchronize(self, *, is_requested: bool) -> bool:
        """Return whether to synchronize before the next micro-batch. Call it on all ranks before each micro-batch.

        After any rank has passed `is_requested=True`, it returns True on all ranks before the same micro-batch.
        """
        if is_requested and not self._has_published:
            get_rendezvous_store().set(self._prefix + self._build_key(self._generation, "requested"), "yes")
            self._publish_count(self._generation)
        with self._lock:
            if self._has_published and self._target_count is None:
                keys = [self._prefix + self._build_key(self._generation, rank) for rank in range(self._world_size)]
                self._target_count = max(int(get_rendezvous_store().get(key)) for key in keys)
            is_target_reached = self._started_count == self._target_count
            self._started_count += 1
            if is_target_reached:
                self._generation += 1
                self._has_published = False
                self._target_count = None
        return is_target_reached
