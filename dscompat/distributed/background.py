"""Daemon threads, which never block the process's exit. Importing this module does not load torch."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def run_in_background(function: Callable[[], T]) -> Future[T]:
    """Call `function` in a daemon thread, and return a future of its result.

    An executor joins its threads at exit, so a call that hangs on a server or in a user's code would block the exit.
    """
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    start_thread(run)
    return future


def start_thread(
    function: Callable[[], object], name: str | None = None, *, inherit_cuda_device: bool = True
) -> threading.Thread:
    """Start a daemon thread that calls `function`, and return it.

    The current CUDA device is thread-local, so "cuda" in a new thread would mean GPU 0 on every rank. With
    `inherit_cuda_device`, the thread takes the caller's device. Disable it for a thread that must not call CUDA.
    """
    device = None
    if inherit_cuda_device:
        import torch

        device = torch.cuda.current_device() if torch.cuda.is_initialized() else None

    def run() -> None:
        if device is not None:
            torch.cuda.set_device(device)
        function()

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread
