"""Worker threads for user code, which may never return."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Protocol

from dscompat.distributed.background import start_thread


class EventLoop(Protocol):
    """The event loop for async functions, which tools share with the rewards."""

    def submit(self, function: Callable[[], Awaitable[Any]]) -> Future[Any]: ...

    def cancel_call(self, future: Future[Any]) -> None: ...


class _CallCancelledError(BaseException):
    """Raised inside a call that has timed out. The user's `except Exception` does not catch it."""


class WorkerThread:
    """Runs functions in order in one daemon thread. A ThreadPoolExecutor would keep the process alive."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[Future[object], Callable[[], object]] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._running_future: Future[object] | None = None
        self._thread = start_thread(self._process_queue, "tool")

    def submit(self, function: Callable[[], object]) -> Future[object]:
        future: Future[object] = Future()
        self._queue.put((future, function))
        return future

    def close(self) -> None:
        """Stop the thread after the submitted functions have run."""
        self._queue.put(None)

    def cancel_call(self, future: Future[Any]) -> None:
        """Cancel a call. Running Python code is interrupted, because an infinite loop would slow the run permanently.

        A call that blocks in native code cannot be interrupted, and is abandoned.
        """
        if future.cancel():
            return
        with self._lock:
            if self._running_future is future:
                thread_id = ctypes.c_ulong(self._thread.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread_id, ctypes.py_object(_CallCancelledError))

    def _process_queue(self) -> None:
        with suppress(_CallCancelledError):
            while task := self._queue.get():
                self._run_task(*task)

    def _run_task(self, future: Future[object], function: Callable[[], object]) -> None:
        try:
            self._running_future = future
            if future.set_running_or_notify_cancel():
                future.set_result(function())
        except _CallCancelledError:
            raise
        except BaseException as error:  # a tool that runs generated code may raise SystemExit
            future.set_exception(error)
        finally:
            with self._lock:
                self._running_future = None
