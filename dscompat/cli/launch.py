"""The single-node launcher, and the exit handling of all ranks.

torch's elastic launcher is used only across nodes, where its rendezvous is needed. In the main thread it sends SIGKILL
30 seconds after a stop signal, which aborts a longer save; torch 2.5 has no setting for that timeout, so `nodes` must
run it in a background thread. Even there, it responds to a failed rank with SIGTERM, which the other ranks treat as a
request to save, and waits up to 30 seconds for them. This launcher kills them within seconds and prints one message,
supports a timeout, and does not import torch at module level.
"""

from __future__ import annotations

import atexit
import bz2
import gc
import gzip
import io
import logging
import lzma
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import wait
from typing import TYPE_CHECKING, NoReturn

from dscompat._support.errors import CompatError, DistributedError
from dscompat._support.safe_text import sanitize_text
from dscompat.distributed.signals import get_stop_signals, redirect_closed_terminal

if TYPE_CHECKING:
    from multiprocessing.process import BaseProcess
    from multiprocessing.queues import SimpleQueue

_EXIT_TIMEOUT_SECONDS = 600  # limits the user's exit handlers
_FAILURE_EXIT_TIMEOUT_SECONDS = 5


def count_accelerators() -> int:
    """Return the number of accelerators on this node, or 0 if DS_ACCELERATOR selects the CPU."""
    import torch

    if os.environ.get("DS_ACCELERATOR") == "cpu":
        return 0
    backends = (getattr(torch, name, None) for name in ("cuda", "xpu", "npu"))
    return next((backend.device_count() for backend in backends if backend is not None and backend.is_available()), 0)


def compute_threads_per_rank(rank_count: int) -> int:
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, core_count // rank_count)


def suppress_library_output() -> None:
    """Suppress routine library warnings on rank 0, and everything but errors on the other ranks."""
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
    for category in (FutureWarning, DeprecationWarning):
        warnings.filterwarnings("ignore", category=category)
    warnings.filterwarnings("ignore", module=r"(deepspeed|torch\.(distributed|autograd))\b")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if os.environ.get("RANK", "0") != "0":
        logging.disable(logging.WARNING)
        warnings.simplefilter("ignore")
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"


def _run_target(target: Callable[[], None]) -> tuple[int, str]:
    """Call `target`, and return its exit status and its error message, which may be empty."""
    suppress_library_output()
    try:
        target()
    except SystemExit as exit_request:
        return (
            (exit_request.code or 0, "") if isinstance(exit_request.code, int | None) else (1, str(exit_request.code))
        )
    except KeyboardInterrupt:
        return 130, ""
    except CompatError as error:
        return 1, f"dscompat: error: {error}"
    except Exception:
        details = sanitize_text(traceback.format_exc()[-20_000:].rstrip())
        return 1, f"dscompat: rank {os.environ.get('RANK', '0')} failed:\n{details}"
    return 0, ""


def _close_open_files() -> None:
    """Close each writable file, outer layers first, as the interpreter does when it exits."""
    objects = gc.get_objects()
    file_types = {cls for cls in set(map(type, objects)) if issubclass(cls, io.IOBase)}
    files = [candidate for candidate in objects if type(candidate) in file_types]
    layers = (io.TextIOBase, (gzip.GzipFile, bz2.BZ2File, lzma.LZMAFile), io.IOBase)
    for file in (file for layer in layers for file in files if isinstance(file, layer)):
        with suppress(Exception):  # the file is already closed, or has no descriptor
            if file.writable() and file.fileno() > 2:
                file.close()


def exit_process(status: int) -> NoReturn:
    """Run the exit handlers and exit, without tearing the process group down, which can wait for dead ranks."""
    timer = threading.Timer(_FAILURE_EXIT_TIMEOUT_SECONDS if status else _EXIT_TIMEOUT_SECONDS, os._exit, [status])
    timer.daemon = True
    timer.start()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):  # the terminal may be closed
            stream.flush()
    _close_open_files()
    os._exit(status)


def _is_first_to_fail() -> bool:
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_initialized():
        return os.environ.get("LOCAL_RANK", "0") == "0"
    try:
        return bool(dist.distributed_c10d._get_default_store().add("dscompat/failed", 1) == 1)
    except RuntimeError:
        return False  # the rank that hosted the store has already exited


def exit_with_error(message: str) -> None:
    """Exit with status 1. If several ranks fail together, only the first prints `message`."""
    if _is_first_to_fail():
        print(message, file=sys.stderr)
    else:
        time.sleep(2)  # a launcher terminates all ranks when one exits, including the one that prints
    exit_process(1)


def run_in_current_process(target: Callable[[], None]) -> NoReturn:
    """Call `target` and exit. This process is the only rank, or an external launcher has started it."""
    status, message = _run_target(target)
    if message:
        exit_with_error(message)
    exit_process(status)


def create_error_queue(start_method: str) -> SimpleQueue[str]:
    """Create the queue for the ranks' error messages.

    SLURM signals every process of a job, so the resource tracker that Python starts here must ignore stop signals.
    """
    with ExitStack() as stack:
        for signal_number in get_stop_signals():
            stack.callback(signal.signal, signal_number, signal.signal(signal_number, signal.SIG_IGN))
        return multiprocessing.get_context(start_method).SimpleQueue()


def run_and_report(target: Callable[[], None], error_queue: SimpleQueue[str]) -> int:
    """Call `target` in a child rank, put any error message in `error_queue`, and return the exit status."""
    status, message = _run_target(target)
    if message:
        error_queue.put(message)
    return status


def _run_rank(rank: int, world_size: int, port: int, error_queue: SimpleQueue[str], target: Callable[[], None]) -> None:
    variables = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": world_size,
        "LOCAL_WORLD_SIZE": world_size,
        "MASTER_PORT": port,
    }
    os.environ.update({name: str(value) for name, value in variables.items()}, MASTER_ADDR="127.0.0.1")
    exit_process(run_and_report(target, error_queue))


def describe_failure(statuses: dict[int, int | None], error_queue: SimpleQueue[str]) -> str:
    """Return the message for a failed run, or "". `statuses` maps ranks to exit statuses, negative for a signal."""
    for rank, status in statuses.items():
        if status is not None and status < 0:
            name = signal.Signals(-status).name
            message = f"dscompat: error: rank {rank} was terminated by {name}."
            if name == "SIGKILL":
                message += " If you did not send it, the machine ran out of memory: lower the batch size or max_length."
            return message
    return "" if error_queue.empty() else str(error_queue.get())


def report_exit_status(status: int, message: str) -> int:
    """Print `message`, and return `status` in the shell's convention: 128 + N for signal N."""
    if message:
        print(f"\n{message}", file=sys.stderr)
    return status if status >= 0 else 128 - status


def request_stop(processes: Iterable[BaseProcess]) -> None:
    """Send SIGTERM to each of `processes`."""
    redirect_closed_terminal()
    for process in processes:
        with suppress(ProcessLookupError):
            process.terminate()  # not SIGINT: the ranks count those, and the terminal may have sent one


@contextmanager
def handle_stop_signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Call `handler` with the number of each stop signal that arrives inside the context."""
    with ExitStack() as stack:
        for signal_number in get_stop_signals():
            stack.callback(
                signal.signal, signal_number, signal.signal(signal_number, lambda received, _: handler(received))
            )
        yield


def launch_local_ranks(
    target: Callable[[], None], world_size: int, *, start_method: str = "spawn", timeout_seconds: float | None = None
) -> int:
    """Run the picklable `target` on `world_size` new ranks on this node, and return the exit status."""
    from torch.multiprocessing import start_processes

    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    error_queue = create_error_queue(start_method)
    context = start_processes(
        _run_rank, (world_size, port, error_queue, target), world_size, False, False, start_method
    )
    processes = context.processes

    with handle_stop_signals(lambda _: request_stop(processes)), ExitStack() as stack:
        for process in processes:
            stack.callback(process.join)
        for process in processes:
            stack.callback(process.kill)
        while (running := [p for p in processes if p.exitcode is None]) and not any(p.exitcode for p in processes):
            if not wait([process.sentinel for process in running], timeout_seconds):
                raise DistributedError(f"The ranks did not finish in {timeout_seconds:g} seconds.")
        status = next((process.exitcode for process in processes if process.exitcode), 0)
        for process in running:
            process.join(0.5 if status == 1 else 5)  # ranks that stop together close their logs first
        message = describe_failure({rank: process.exitcode for rank, process in enumerate(processes)}, error_queue)
    return report_exit_status(status, message)
