"""Detection of stalled and failed ranks, through a status store that works even when collectives are blocked."""

from __future__ import annotations

import faulthandler
import fcntl
import json
import os
import statistics
import sys
import threading
import time
import uuid
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from dscompat._support.safe_text import escape_control_characters
from dscompat.distributed.background import start_thread
from dscompat.distributed.on_demand_barrier import OnDemandBarrier
from dscompat.distributed.status_store import RankStatusStore

HEARTBEAT_SECONDS = 1.0
_STALL_FACTOR = 10  # an activity is reported once it takes this multiple of its median duration
_MIN_STALL_TIMEOUT_SECONDS = 30
_FAILURE_GRACE_SECONDS = 10  # the time that a rank gets to reach the error that another rank has raised
_MAX_FRAMES = 4
_MAX_LISTED_RANKS = 8
_PIPE_BYTES = 2**20


def _dump_stacks() -> str:
    """Return the stacks of all threads. Use a pipe, because the temporary directory may be on a shared disk."""
    reader, writer = os.pipe()
    try:
        os.set_blocking(writer, False)
        with suppress(AttributeError, OSError):  # only Linux can enlarge a pipe
            fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        faulthandler.dump_traceback(writer, all_threads=True)
        return os.read(reader, _PIPE_BYTES).decode(errors="replace")
    finally:
        os.close(reader)
        os.close(writer)


def _format_stack(thread_id: int) -> str:
    """Format the thread's innermost frames, preceded by the innermost dscompat frames that enclose them.

    faulthandler holds no frame objects. Holding one would free its locals in the wrong thread, which corrupts
    torch's thread-local state.
    """
    stacks = [stack.splitlines() for stack in _dump_stacks().split("\n\n") if stack]
    frames = next((stack[1:] for stack in stacks if f"{thread_id:x}" in stack[0]), [])
    package_frames = [frame for frame in frames[_MAX_FRAMES:] if "dscompat" in frame]
    selected_frames = frames[:_MAX_FRAMES] + package_frames[:_MAX_FRAMES]
    return "".join(f"  {frame}\n" for frame in reversed(selected_frames))


class Watchdog:
    """A thread that reports each rank's location when the run stalls, and exits this rank when another has failed."""

    def __init__(self, stall_seconds: float) -> None:
        self.activity = "starting"
        self.phase = ""
        self.proposed_run_id = uuid.uuid4().hex
        self.barrier: OnDemandBarrier | None = None  # set by `join_run` if there are several ranks
        self._status_store = RankStatusStore()
        self._status = ""
        self._session_count = 0  # equal on all ranks; separates this session's failures from earlier ones
        self._stall_seconds = stall_seconds
        self._rank = int(os.environ.get("RANK", "0"))
        self._world_size = int(os.environ.get("WORLD_SIZE", "1"))

        self._activity_type = "start"
        self._start_time = time.monotonic()
        self._durations: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=50))
        self._report_count = 0

        self._progress_count = 0
        self._last_state = (0, "")
        self._last_progress_time = time.monotonic()
        self._thread: threading.Thread | None = None
        self._finished = threading.Event()

    @property
    def location(self) -> str:
        return f"{self.activity}, {self.phase}" if self.phase else self.activity

    def join_run(self, run_id: str, rank: int, world_size: int) -> None:
        """Switch to store keys that are specific to `run_id`, so that other trainers in these processes use others."""
        self._status_store.prefix = f"dscompat/{run_id}/"
        self._rank = rank
        self._world_size = world_size
        if world_size > 1:
            self.barrier = OnDemandBarrier(self._status_store.prefix, rank, world_size)

    def begin_activity(self, activity_type: str, activity: str) -> None:
        """Start timing `activity`. Activities of one `activity_type` are expected to have similar durations."""
        now = time.monotonic()
        if self._activity_type != "start":
            self._durations[self._activity_type].append(now - self._start_time)
        self._activity_type = activity_type
        self._start_time = now
        self._report_count = 0
        self.activity = activity
        self.phase = ""
        self.record_progress()

    def record_progress(self, *_: object) -> None:
        """Record that the run has progressed. It accepts any arguments, so that it can be used as a hook."""
        self._progress_count += 1

    @contextmanager
    def monitor_run(self) -> Iterator[None]:
        """Run the watchdog thread inside the block, and publish an exception to the other ranks. It can be nested."""
        if self._thread is not None:
            yield
            return
        self._activity_type = "start"
        self.begin_activity("start", "starting")
        self._finished.clear()
        self._session_count += 1
        # This rank's device may not be selected yet, and selecting GPU 0 would create a CUDA context on it.
        self._thread = start_thread(partial(self._run_monitor_loop, threading.get_ident()), inherit_cuda_device=False)
        failure = None
        try:
            yield
        except Exception:
            failure = f"Rank {self._rank} failed at {self.location}."
            raise
        finally:
            self._finished.set()
            self._thread.join()
            self._thread = None
            if failure and self.barrier:
                self._status_store.write_value(f"failed/{self._session_count}", escape_control_characters(failure))

    def _run_monitor_loop(self, thread_id: int) -> None:
        while self._send_heartbeat(thread_id):
            if failure := self._read_failure():
                # A GPU collective would wait for the failed rank until its timeout.
                if not self._finished.wait(_FAILURE_GRACE_SECONDS):
                    print(f"dscompat: {failure} Rank {self._rank} stops too.", file=sys.stderr)
                    os._exit(1)
            elif time.monotonic() - self._start_time > self._get_stall_timeout() * 2**self._report_count:
                self._report_count += 1
                self._report_stall(thread_id)

    def _send_heartbeat(self, thread_id: int) -> bool:
        """Wait for one interval, then publish this rank's status. Return False once monitoring has ended."""
        if self._finished.wait(HEARTBEAT_SECONDS):
            return False
        stack = ""
        with suppress(OSError):
            stack = _format_stack(thread_id)
        if (self._progress_count, stack) != self._last_state:
            self._last_state = (self._progress_count, stack)
            self._last_progress_time = time.monotonic()
        idle_seconds = time.monotonic() - self._last_progress_time
        status = {"time": time.time(), "location": self.location, "idle_seconds": idle_seconds, "stack": stack}
        self._status = json.dumps(status)
        # Before the rendezvous the store may not exist, so connect to it only if the rendezvous is late.
        is_late = self._world_size > 1 and time.monotonic() - self._start_time > self._stall_seconds / 2
        if self.barrier or is_late:
            self._status_store.write_value(str(self._rank), self._status)
        if self.barrier:
            self.barrier.poll_request(self._status_store)
        return True

    def _compute_median_duration(self) -> float | None:
        durations = list(self._durations[self._activity_type])
        return statistics.median(durations) if durations else None

    def _get_stall_timeout(self) -> float:
        median_seconds = self._compute_median_duration()
        if median_seconds is None:
            return self._stall_seconds
        return max(_STALL_FACTOR * median_seconds, min(_MIN_STALL_TIMEOUT_SECONDS, self._stall_seconds))

    def _report_stall(self, thread_id: int) -> None:
        start_time = self._start_time
        before = self._read_heartbeats()
        if not all(self._send_heartbeat(thread_id) for _ in range(3)) or start_time != self._start_time:
            return
        after = self._read_heartbeats()
        is_alive = [bool(new) and new != old for old, new in zip(before, after, strict=True)]
        if any(is_alive[: self._rank]):  # the lowest responsive rank reports
            return

        median_seconds = self._compute_median_duration()
        report = f"\ndscompat: {self.activity} has taken {time.monotonic() - start_time:.0f} s"
        report += ".\n" if median_seconds is None else f"; the median is {median_seconds:.1f} s.\n"
        report += _describe_ranks(after, is_alive)
        print(escape_control_characters(report), file=sys.stderr, flush=True)

    def _read_heartbeats(self) -> list[str]:
        names = [str(rank) for rank in range(self._world_size)]
        heartbeats = (self._world_size > 1 and self._status_store.read_values(names)) or [""] * self._world_size
        heartbeats[self._rank] = self._status
        return heartbeats

    def _read_failure(self) -> str:
        return "".join(self._status_store.read_values([f"failed/{self._session_count}"]) or ()) if self.barrier else ""


def _describe_ranks(heartbeats: list[str], is_alive: list[bool]) -> str:
    """Format the status of all ranks. Ranks with the same status share an entry, and the smallest group is first."""
    groups: dict[tuple[str, str, str], list[int]] = defaultdict(list)
    for rank, heartbeat in enumerate(heartbeats):
        status: dict[str, Any] = (
            json.loads(heartbeat) if heartbeat else {"location": "an unknown location", "stack": ""}
        )
        if not is_alive[rank]:
            state = "does not respond: it is stopped or not started, or its node or rank 0's is down. Last seen"
        elif status["idle_seconds"] < 3 * HEARTBEAT_SECONDS:
            state = "is still advancing,"
        else:
            state = f"has not advanced for about {max(5, round(status['idle_seconds'] / 5) * 5)} s,"
        groups[state, status["location"], status["stack"]].append(rank)
    entries = sorted(groups.items(), key=lambda entry: len(entry[1]))
    return "".join(
        f"  {format_ranks(ranks)} {state} at {location}\n{stack}" for (state, location, stack), ranks in entries
    )


def format_ranks(ranks: list[int]) -> str:
    """Format `ranks` for a message, such as "rank 0, 3". A long list is truncated."""
    more = f" and {len(ranks) - _MAX_LISTED_RANKS} more" if len(ranks) > _MAX_LISTED_RANKS else ""
    return f"rank {', '.join(map(str, ranks[:_MAX_LISTED_RANKS]))}{more}"
