"""The watchdog reads the stack of a running thread without affecting that thread."""

import gc
import multiprocessing
import sys
import threading
import time
import weakref

import pytest

from dscompat.distributed import watchdog


def recurse(depth):
    """Recurse `depth` times. At a large depth, Python maps memory for the frames and unmaps it on return."""
    return recurse(depth - 1) if depth else time.sleep(1e-4)


def iterate_with_slow_gc():
    def release_gil(*_):  # as torch does when a collection frees a tensor
        if threading.current_thread() is not threading.main_thread():
            time.sleep(1e-4)

    gc.callbacks.append(release_gil)
    gc.set_threshold(20, 10**6)
    while True:
        recurse(600)
        time.sleep(1e-3)
        yield


def iterate_and_check_locals_freed():
    def create_local():
        local_object = threading.Event()
        return weakref.ref(local_object), recurse(20)

    sys.setswitchinterval(1e-6)
    while True:
        assert create_local()[0]() is None, "the watchdog kept a local variable alive"
        yield


def run_under_watchdog(workload):
    watchdog.HEARTBEAT_SECONDS, deadline = 1e-4, time.monotonic() + 3
    monitor = watchdog.Watchdog(600)
    with monitor.monitor_run():
        for _ in workload():
            if time.monotonic() > deadline:
                break
        while "in run_under_watchdog" not in monitor._status:
            assert time.monotonic() < deadline + 10, "the watchdog's status lacks the monitored thread's stack"
            time.sleep(0.05)
    assert gc.isenabled()


@pytest.mark.ranks
@pytest.mark.slow
@pytest.mark.parametrize("workload", [iterate_with_slow_gc, iterate_and_check_locals_freed])
def test_watchdog_does_not_disturb_monitored_thread(workload):
    process = multiprocessing.get_context("spawn").Process(target=run_under_watchdog, args=(workload,))
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0
