"""The distributed context of a run: its ranks, its process groups and its checked collectives on Python objects."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from functools import cache, partial
from typing import TypeVar, cast

import torch
import torch.distributed as dist

from dscompat import init_distributed
from dscompat._support import collectives
from dscompat._support.errors import CompatError, DistributedError, get_error_category
from dscompat.distributed.signals import SignalCatcher
from dscompat.distributed.stopwatch import Stopwatch
from dscompat.distributed.watchdog import Watchdog, format_ranks

T = TypeVar("T")
_LABEL_BYTES = 160
_DIVERGENCE_REMEDY = "Every rank must run the same passes."
_MAX_TIMEOUT = timedelta(seconds=10**7)  # gloo's clock overflows above that
DIVERGENCE_TIMEOUT_SECONDS = 30  # how long a rank that deviates from the expected passes waits for the others


class SharedError(CompatError):
    """An error that all ranks raise at the same point, so that they can still save a checkpoint together."""

    @staticmethod
    def from_category(category: type[CompatError], message: str) -> SharedError:
        """Create a SharedError that is also an instance of `category`, a class of `dscompat._support.errors`."""
        return _get_shared_error_class(cast(type, category))(message)

    def __reduce__(self) -> tuple[object, ...]:
        # pickle cannot look up the classes that `from_category` creates by name.
        return SharedError.from_category, (get_error_category(self), str(self))


@cache
def _get_shared_error_class(category: type[CompatError]) -> type[SharedError]:
    if category is CompatError:
        return SharedError
    return type(f"Shared{category.__name__}", (SharedError, category), {})


class StopRequestedError(Exception):
    """Raised on all ranks at the same point, to abort the current work after a stop signal."""


@cache
def _get_cpu_group(world: dist.ProcessGroup | None, timeout: timedelta) -> dist.ProcessGroup:
    """Return a gloo group that is separate from the weights' traffic, so that it never waits for a device.

    Here and below, `world` is only a cache key: a new default group needs new subgroups.
    """
    return cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=timeout))


@cache
def _get_checkpoint_group(world: dist.ProcessGroup | None, ranks: tuple[int, ...] | None) -> dist.ProcessGroup:
    return cast(dist.ProcessGroup, dist.new_group(ranks and list(ranks), backend="gloo", timeout=_MAX_TIMEOUT))


@cache
def _get_sequence_parallel_group(world: dist.ProcessGroup | None, size: int, timeout: timedelta) -> dist.ProcessGroup:
    local_group, _ = dist.new_subgroups(size, timeout=timeout)
    return local_group


class DistributedContext:
    """This process's rank and groups. All ranks must call its collectives in the same order, which it verifies.

    `sp_size` consecutive ranks split each sequence, and count as one data-parallel rank with one local batch. The
    local batches, in the order of `dp_rank`, form the global batch of a step.

    Each collective takes a `description` of its data or operation. It must be equal on all ranks, and appears in the
    error if they diverge.
    """

    def __init__(self, watchdog: Watchdog, sp_size: int, timeout_seconds: int) -> None:
        self.watchdog = watchdog
        self.signals = SignalCatcher()
        self.stopwatch = Stopwatch()
        self.stop_signal = 0  # the signal number that all ranks agreed on at the last barrier, or 0
        self.should_check_forwards = True
        self._is_grace_period_expired = False
        self._expected_passes: dict[str, list[str]] = {}  # by micro-batch type, as verified on all ranks
        self._micro_batch: tuple[str, list[str]] | None = None  # the current type, and its passes so far
        self._timeout = timedelta(seconds=min(timeout_seconds, _MAX_TIMEOUT.total_seconds()))

        watchdog.begin_activity("start", "waiting for the other ranks")
        self.device = init_distributed(timeout=self._timeout)
        self.rank = dist.get_rank()
        self.world_size = dist.get_world_size()
        self.sp_size = sp_size
        self.dp_rank = self.rank // sp_size
        self.dp_size = max(1, self.world_size // sp_size)

        self._group: dist.ProcessGroup | None = None
        self._untimed_group: dist.ProcessGroup | None = None
        if self.world_size > 1:
            self._group = _get_cpu_group(dist.group.WORLD, self._timeout)
            self._untimed_group = _get_cpu_group(dist.group.WORLD, _MAX_TIMEOUT)
        watchdog.join_run(self.broadcast("the run id", watchdog.proposed_run_id), self.rank, self.world_size)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def sp_group(self) -> dist.ProcessGroup | None:
        """This rank's sequence-parallel group, or None if `sp_size` is 1."""
        if self.sp_size == 1:
            return None
        return _get_sequence_parallel_group(dist.group.WORLD, self.sp_size, self._timeout)

    def get_checkpoint_group(self, ranks: tuple[int, ...] | None = None) -> dist.ProcessGroup | None:
        """Return a gloo group of `ranks`, by default all, or None if that is a single rank. Call it on all ranks.

        The group has no timeout, and a background thread can use it during training.
        """
        if self.world_size == 1 or (ranks and len(ranks) == 1):
            return None
        return _get_checkpoint_group(dist.group.WORLD, ranks)

    def checked_barrier(self, description: str, *, timeout_seconds: float = 0) -> None:
        """Wait for all ranks, and synchronize their stop signals.

        If `description` or the watchdog's location differs between ranks, all raise DistributedError, because their
        next collectives would hang or mix up tensors. A nonzero `timeout_seconds` replaces the group's timeout.
        """
        self.watchdog.record_progress()
        label = f"{description} ({self.watchdog.location})".encode(errors="replace")
        message = bytearray([self.signals.signal_number, self.signals.is_grace_period_expired])
        message += label[:_LABEL_BYTES].ljust(_LABEL_BYTES)
        received = [torch.frombuffer(message, dtype=torch.uint8)]
        if self._group is not None:
            (local_message,) = received
            received = [torch.empty_like(local_message) for _ in range(self.world_size)]
            work = dist.all_gather(received, local_message, group=self._group, async_op=True)
            work.wait(timedelta(seconds=timeout_seconds))
        messages = [tensor.numpy().tobytes() for tensor in received]

        self.stop_signal = max(message[0] for message in messages)
        self._is_grace_period_expired = any(message[1] for message in messages)
        labels = [message[2:] for message in messages]
        if len(set(labels)) > 1:
            raise _build_divergence_error(labels)

    def check_stop_request(self, description: str) -> None:
        """Raise StopRequestedError on all ranks if a stop signal's grace period has expired on any of them."""
        self.checked_barrier(description)
        if self._is_grace_period_expired:
            raise StopRequestedError

    def iter_micro_batches(self, batch_type: str, batches: Iterable[T]) -> Iterator[T]:
        """Yield `batches`, tracking the passes of each. Call it on all ranks, with equal numbers of batches.

        The ranks do not synchronize between batches, unless one of them has to stop.
        """
        self.check_stop_request("the micro-batches")
        barrier = self.watchdog.barrier
        for batch in batches:
            must_stop = self.signals.is_grace_period_expired
            if barrier.should_synchronize(is_requested=must_stop) if barrier else must_stop:
                self.check_stop_request("a micro-batch")
            passes: list[str] = []
            self._micro_batch = batch_type, passes
            try:
                yield batch
                self.verify_pass("the end of a micro-batch")
            finally:
                self._micro_batch = None
            self._expected_passes.setdefault(batch_type, passes)

    def verify_pass(self, description: str) -> None:
        """Verify that all ranks run the pass `description`, as `checked_barrier` does.

        No barrier is needed while a micro-batch runs the same passes as the first micro-batch of its type.
        """
        if self._micro_batch is None:
            return self.checked_barrier(description)
        batch_type, passes = self._micro_batch
        passes.append(description)
        expected_passes = self._expected_passes.get(batch_type)
        if expected_passes is None:
            return self.checked_barrier(description)
        if passes == expected_passes[: len(passes)]:
            return self.watchdog.record_progress()
        try:
            return self.checked_barrier(description, timeout_seconds=DIVERGENCE_TIMEOUT_SECONDS)
        except RuntimeError:  # the other ranks have continued, and wait for this rank's weights or gradients
            raise DistributedError(
                f"The ranks have diverged: rank {self.rank} is at {description} ({self.watchdog.location}), "
                "and the other ranks are not. "
                f"The expected passes of a micro-batch are {', then '.join(dict.fromkeys(expected_passes[:-1]))}. "
                f"{_DIVERGENCE_REMEDY}"
            ) from None

    def all_gather(self, description: str, value: T) -> list[T]:
        """Return the `value` of every rank, in rank order."""
        self.checked_barrier(f"sharing {description}")
        values = [value] * self.world_size
        if self._group is not None:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def gather_on_main(self, description: str, local_batch: list[T]) -> list[T]:
        """Return the global batch on rank 0, and an empty list on the other ranks.

        Use it instead of `gather_local_batches` for more than a few numbers per sample.
        """
        self.checked_barrier(f"sending {description}")
        with collectives.use_group(self._group):
            local_batches = collectives.gather_on_rank_zero(local_batch)
        return [value for values in local_batches[:: self.sp_size] for value in values]

    def broadcast(self, description: str, value: T) -> T:
        """Return rank 0's `value` on every rank."""
        self.checked_barrier(f"sharing {description}")
        values = [value]
        if self._group is not None:
            dist.broadcast_object_list(values, src=0, group=self._group)
        return values[0]

    def all_to_all(self, description: str, outgoing: list[T]) -> list[T]:
        """Send `outgoing[rank]` to each rank, and return the value that each rank sent to this one."""
        self.checked_barrier(f"exchanging {description}")
        if self._group is None:
            return outgoing
        payloads = [pickle.dumps(value) for value in outgoing]
        sent_sizes = torch.tensor([len(payload) for payload in payloads])
        received_sizes = torch.empty_like(sent_sizes)
        dist.all_to_all_single(received_sizes, sent_sizes, group=self._group)

        sent = torch.frombuffer(bytearray().join(payloads), dtype=torch.uint8)
        received = torch.empty(int(received_sizes.sum()), dtype=torch.uint8)
        dist.all_to_all_single(received, sent, received_sizes.tolist(), sent_sizes.tolist(), group=self._group)
        return [pickle.loads(part.numpy().tobytes()) for part in received.split(received_sizes.tolist())]

    def gather_dp(self, description: str, value: T) -> list[T]:
        """Return the `value` of every data-parallel rank, in the order of `dp_rank`."""
        return self.all_gather(description, value)[:: self.sp_size]

    def gather_local_batches(self, description: str, local_batch: list[T]) -> list[T]:
        """Concatenate the local batches into the global batch, on every rank. Use it for a few numbers per sample."""
        return [value for values in self.gather_dp(description, local_batch) for value in values]

    def compute_local_range(self, description: str, local_size: int) -> tuple[range, int]:
        """Return the indices of this rank's local batch in the global batch, and the size of the global batch."""
        sizes = self.gather_dp(f"the number of {description}", local_size)
        start = sum(sizes[: self.dp_rank])
        return range(start, start + local_size), sum(sizes)

    def select_local_batch(self, items: Sequence[T], *, dp_rank: int | None = None) -> list[T]:
        """Return the slice of the global batch `items` that belongs to `dp_rank`, by default to this rank."""
        dp_rank = self.dp_rank if dp_rank is None else dp_rank
        start = len(items) * dp_rank // self.dp_size
        stop = len(items) * (dp_rank + 1) // self.dp_size
        return list(items[start:stop])

    def raise_on_all_ranks(
        self, operation: str, os_error_category: type[CompatError] = CompatError
    ) -> AbstractContextManager[None]:
        """Raise a SharedError on all ranks if the block raises a CompatError or an OSError on any.

        The block must not contain a collective. The error is also an instance of the original's category, or of
        `os_error_category` for an OSError, whose message is prefixed with `operation`.
        """
        return collectives.raise_on_all_ranks(
            operation,
            os_error_category,
            gather_failures=partial(self.all_gather, "an outcome"),
            build_error=SharedError.from_category,
        )

    @contextmanager
    def disable_timeout(self) -> Iterator[None]:
        """Disable the timeout of collectives inside the block, for waiting on a disk or a service.

        A rank that dies is still detected, because its connections close.
        """
        previous_group = self._group
        self._group = self._untimed_group
        try:
            with collectives.use_group(self._untimed_group):
                yield
        finally:
            self._group = previous_group

    @contextmanager
    def allow_independent_forwards(self) -> Iterator[None]:
        """Let each rank run any number of forward passes inside the block. The weights must be gathered."""
        self.should_check_forwards = False
        try:
            yield
        finally:
            self.should_check_forwards = True


def _build_divergence_error(labels: list[bytes]) -> DistributedError:
    ranks_by_label: dict[bytes, list[int]] = {}
    for rank, label in enumerate(labels):
        ranks_by_label.setdefault(label, []).append(rank)
    descriptions = []
    for label, ranks in sorted(ranks_by_label.items(), key=lambda item: len(item[1])):  # the smallest group first
        descriptions.append(f"{format_ranks(ranks)} is at {label.decode(errors='ignore').strip()}")
    return DistributedError(f"The ranks have diverged: {'; '.join(descriptions)}. {_DIVERGENCE_REMEDY}")
