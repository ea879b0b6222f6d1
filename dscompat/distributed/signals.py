"""Conversion of stop signals into a request that the training loop handles. It does not import torch."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType

from dscompat._support.log import logger
from dscompat.distributed.background import start_thread

# Launchers send SIGKILL 30 s after SIGTERM. A step that ends within this period is kept; the save uses the rest.
GRACE_PERIOD_SECONDS = 5.0


class _AbortInterrupt(KeyboardInterrupt):
    """Aborts rank-local work. As a KeyboardInterrupt, it propagates through asyncio and `except Exception`."""


def get_stop_signals() -> list[signal.Signals]:
    """Return the signals that request a stop.

    SIGHUP is excluded under nohup, and SLURM's SIGUSR1 is excluded if the program handles or ignores it.
    """
    optional_signals = [
        signal_number
        for signal_number in (signal.SIGHUP, signal.SIGUSR1)
        if signal.getsignal(signal_number) == signal.SIG_DFL
    ]
    return [signal.SIGINT, signal.SIGTERM, *optional_signals]


def redirect_closed_terminal() -> None:
    """Redirect stdout and stderr to the null device if writing to them fails after SIGHUP, which would abort a save."""
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"")
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


class SignalCatcher:
    """The first stop signal that this rank has received, and whether its grace period has expired."""

    def __init__(self) -> None:
        self.signal_number = 0
        self.is_grace_period_expired = False
        self._sigint_count = 0
        self._is_catching = False
        self._can_abort = False
        self._finished = threading.Event()
        self._timer: threading.Thread | None = None

    @contextmanager
    def catch_signals(self) -> Iterator[None]:
        """Handle the stop signals inside the block. It has no effect if nested, or outside the main thread."""
        if self._is_catching or threading.current_thread() is not threading.main_thread():
            yield
            return
        with ExitStack() as stack:
            for signal_number in get_stop_signals():
                previous_handler = signal.signal(signal_number, self._handle_signal)
                stack.callback(signal.signal, signal_number, previous_handler)
            stack.callback(self._reset_state)
            self._is_catching = True
            yield

    @contextmanager
    def allow_abort(self) -> Iterator[None]:
        """Abort the block when a stop signal's grace period expires.

        Use it for long work without collectives, and call `DistributedContext.check_stop_request` afterwards.
        """
        with suppress(_AbortInterrupt):
            try:
                self._can_abort = True
                yield
            finally:
                self._can_abort = False

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        if signal_number == signal.SIGINT:
            self._sigint_count += 1
            if self._sigint_count > 1:
                raise KeyboardInterrupt
        if signal_number == signal.SIGHUP:
            redirect_closed_terminal()
        if self.is_grace_period_expired and self._can_abort:
            self._can_abort = False
            raise _AbortInterrupt
        if not self.signal_number:
            self.signal_number = signal_number
            self._timer = start_thread(self._run_grace_timer, inherit_cuda_device=False)

    def _run_grace_timer(self) -> None:
        # Log in this thread, because the signal handler may have interrupted a write to the same stream.
        logger.warning(
            f"{signal.Signals(self.signal_number).name} received: saving, then stopping. "
            "A second Ctrl-C stops immediately."
        )
        if self._finished.wait(GRACE_PERIOD_SECONDS):
            return
        self.is_grace_period_expired = True
        while not self._finished.wait(0.1):
            if self._can_abort:
                # Only a signal wakes the main thread from a sleep or a read.
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _reset_state(self) -> None:
        self._finished.set()
        if self._timer is not None:
            self._timer.join()
        self._finished.clear()
        self._timer = None
        self.signal_number = self._sigint_count = 0
        self.is_grace_period_expired = self._is_catching = False
