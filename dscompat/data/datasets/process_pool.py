"""A parallel `map` over forked processes, with results and errors in item order."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.context import ForkContext, ForkProcess
from typing import Any, TypeVar

from dscompat._support.errors import DataError

Item = TypeVar("Item")
Result = TypeVar("Result")
_PENDING_ITEMS_PER_PROCESS = 4
_PARALLELISM_VARIABLE = "TOKENIZERS_PARALLELISM"
_worker_function: Callable[[Any], Any]  # set in each worker, which inherits it without pickling


def map_in_processes(function: Callable[[Item], Result], items: Iterable[Item], processes: int) -> Generator[Result]:
    """Yield `function(item)` for each item. Closing the generator cancels queued items and joins the workers.

    Workers are forked, like those of `datasets` and of a DataLoader, because spawning would run the user's script
    again. They never use CUDA or a process group.
    """
    if processes == 1 or multiprocessing.current_process().daemon:  # a daemon process cannot have children
        yield from map(function, items)
        return
    executor = ProcessPoolExecutor(processes, _WorkerContext(), initializer=_initialize_worker, initargs=(function,))
    pending: deque[Future[Result]] = deque()
    try:
        for future in _submit_items(executor, function, items):
            pending.append(future)
            if len(pending) == _PENDING_ITEMS_PER_PROCESS * processes:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise DataError(
            f"A tokenizing process died, possibly because it ran out of memory. Lower 'dataset_num_proc' ({processes})."
        ) from None
    finally:
        executor.shutdown(cancel_futures=True)


def _submit_items(
    executor: ProcessPoolExecutor, function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Future[Result]]:
    """Yield a future for each item. An error in this process becomes the last future, to preserve the error order."""
    future: Future[Result]
    try:
        for item in items:
            try:
                pickled_item = pickle.dumps(item)
            except (pickle.PicklingError, TypeError, AttributeError):  # rows passed from Python may contain any object
                future = Future()
                future.set_result(function(item))
            else:
                future = executor.submit(_process_item, pickled_item)
            yield future
    except Exception as error:
        future = Future()
        future.set_exception(error)
        yield future


class _WorkerProcess(ForkProcess):
    def start(self) -> None:
        was_set = _PARALLELISM_VARIABLE in os.environ
        os.environ.setdefault(_PARALLELISM_VARIABLE, "false")  # otherwise `tokenizers` warns at each fork
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # Python 3.12+ warns if other threads exist
                super().start()
        finally:
            if not was_set:
                del os.environ[_PARALLELISM_VARIABLE]

    def terminate(self) -> None:
        self.kill()  # workers ignore SIGTERM, so a broken executor would wait for them forever


class _WorkerContext(ForkContext):
    Process = _WorkerProcess


def _initialize_worker(function: Callable[[Any], Any]) -> None:
    global _worker_function
    _worker_function = function
    os.environ[_PARALLELISM_VARIABLE] = "false"
    if torch := sys.modules.get("torch"):  # an image processor may use torch, whose threads do not survive a fork
        torch.set_num_threads(1)
    # Only the parent handles signals that are sent to the process group.
    signal.set_wakeup_fd(-1)
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(signal_number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _process_item(pickled_item: bytes) -> Any:
    return _worker_function(pickle.loads(pickled_item))
