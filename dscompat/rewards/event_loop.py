"""The shared event loop for users' async functions, which may keep a client or a semaphore between calls."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from dscompat.distributed.background import start_thread

T = TypeVar("T")

_LIVENESS_TIMEOUT_SECONDS = 1.0  # after this, a loop that has not run a callback counts as blocked


class _DaemonExecutor(ThreadPoolExecutor):
    """The executor for `asyncio.to_thread`. Python joins the default executor's threads at exit, even hung ones."""

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(function(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        start_thread(run)
        return future


def _run_forever(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        with suppress(SystemExit, KeyboardInterrupt):  # the exception is stored in the task that raised it
            loop.run_forever()


class EventLoop:
    """A thread-safe event loop that starts in a dedicated thread on first use."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._pending_tasks: dict[
            Future[Any], list[asyncio.Task[Any] | None]
        ] = {}  # the task of each future, once started

    def submit(self, function: Callable[[], Awaitable[T]]) -> Future[T]:
        """Schedule `function` on the loop, and return a future for its awaited result."""
        task: list[asyncio.Task[Any] | None] = []

        async def run() -> T:
            task.append(asyncio.current_task())
            return await function()

        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self._loop.set_default_executor(_DaemonExecutor())
                start_thread(partial(_run_forever, self._loop), "event loop")
            future = asyncio.run_coroutine_threadsafe(run(), self._loop)
            self._pending_tasks[future] = task
        future.add_done_callback(lambda done: self._pending_tasks.pop(done, None))
        return future

    def cancel_call(self, future: Future[Any]) -> None:
        """Cancel the call. If it blocks the loop, cancel all calls, and use a new loop for later ones."""
        task = self._pending_tasks.get(future, [])
        future.cancel()
        with self._lock:
            if self._loop is None or asyncio.current_task(self._loop) not in task:
                return
            responded = threading.Event()
            self._loop.call_soon_threadsafe(responded.set)
            if responded.wait(_LIVENESS_TIMEOUT_SECONDS):
                return
            self._loop = None
            for pending_future in list(self._pending_tasks):
                pending_future.cancel()


# One per process, because a module-level semaphore in a user's file outlives a trainer.
EVENT_LOOP = EventLoop()
