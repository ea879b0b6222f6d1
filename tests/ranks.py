"""Helpers that run a function on real ranks. Tests reuse the ranks, because starting them takes seconds."""

import contextlib
import functools
import gc
import importlib
import inspect
import logging
import os
import pickle
import signal
import socket
import time
import traceback
from multiprocessing.connection import wait

import psutil
import pytest

from matrix import overlays
from tests import devices, fork_server

TIMEOUT = 240
_MAX_POOL_COUNT = 5
_pools = {}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _initialize_rank():
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup the ranks would inherit SIG_IGN
    if hasattr(os, "SCHED_BATCH"):
        # gloo's threads otherwise preempt each other on a small machine, and a collective takes three times as long.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        cores = sorted(os.sched_getaffinity(0))
        if len(cores) == world_size:
            os.sched_setaffinity(0, {cores[rank]})
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
    import torch

    from dscompat.shims import distributed
    from dscompat.shims.patching import registry

    if devices.get_simulator():
        devices.complete_simulator()
    distributed.init_process_group()
    # torch computes fp16 on any CPU, but DeepSpeed allows it only with fp16 hardware support.
    accelerator = registry.load_deepspeed().get_accelerator()
    accelerator.is_fp16_supported = lambda: True
    accelerator.supported_dtypes = lambda: [torch.float32, torch.bfloat16, torch.float16]


def serve(pipe):
    """Run the tasks that arrive on `pipe`. It is the main function of a rank."""
    _initialize_rank()
    while task := pipe.recv():
        module, name, args, kwargs = pickle.loads(task)
        try:
            function = inspect.unwrap(getattr(importlib.import_module(module), name))
            # DeepSpeed collects garbage many times per engine, and would traverse earlier tests' objects each time.
            gc.collect()
            gc.freeze()
            result = function(*args, **kwargs)
            devices.assert_no_stream_errors()
            pipe.send(("ok", pickle.dumps(result)))
        except pytest.skip.Exception as skip:
            pipe.send(("skip", str(skip)))
        except BaseException:
            pipe.send(("error", traceback.format_exc(-8)))


class Pool:
    def __init__(self, world_size, cell):
        paths = overlays.build_environment(cell)["PYTHONPATH"].split(os.pathsep) if cell else []
        port = find_free_port()
        self.pipes, self.processes = [], []
        for rank in range(world_size):
            environment = devices.build_environment(rank, world_size, port, paths)
            has_stack = "+" in (cell or "")
            pid, pipe = fork_server.start_process("tests.ranks.serve", environment, replaces_libraries=has_stack)
            self.processes.append(psutil.Process(pid))
            self.pipes.append(pipe)

    def run_task(self, task):
        for pipe in self.pipes:
            pipe.send(pickle.dumps(task))
        replies, deadline = {}, time.monotonic() + TIMEOUT
        while pending_pipes := [pipe for pipe in self.pipes if pipe not in replies]:
            ready = wait(pending_pipes, max(0, deadline - time.monotonic()))
            if not ready:
                break
            for pipe in ready:
                replies[pipe] = ("died", "the process exited")
                with contextlib.suppress(EOFError, ConnectionError):
                    replies[pipe] = pipe.recv()
                if replies[pipe][0] in ("error", "died"):
                    deadline = min(deadline, time.monotonic() + 3)
        return [
            replies.get(pipe, ("died", f"no reply before the timeout (TIMEOUT={TIMEOUT} s)")) for pipe in self.pipes
        ]

    def close(self):
        for process in self.processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(self.processes)


def close(world_size, cell):
    _pools.pop((world_size, cell, devices.get_selected())).close()


def close_all():
    while _pools:
        _pools.popitem()[1].close()


def run(world_size, function, /, *args, cell=None, **kwargs):
    """Call a module-level function on `world_size` ranks, and return rank 0's result. `cell` selects an overlay."""
    key = world_size, cell, devices.get_selected()
    if key not in _pools:
        while len(_pools) >= _MAX_POOL_COUNT:
            _pools.pop(next(iter(_pools))).close()
        _pools[key] = Pool(world_size, cell)
    _pools[key] = _pools.pop(key)
    replies = _pools[key].run_task((function.__module__, function.__name__, args, kwargs))
    statuses = {status for status, _ in replies}
    if "died" in statuses or len(statuses) > 1:
        _pools.pop(key).close()
    if statuses == {"skip"}:
        pytest.skip(replies[0][1])
    if statuses != {"ok"}:
        failures = {message: rank for rank, (status, message) in enumerate(replies) if status != "ok"}
        pytest.fail("\n".join(f"rank {rank}: {message}" for message, rank in failures.items()), pytrace=False)
    return pickle.loads(replies[0][1])


def get_default_world_size():
    return int(os.environ.get("DSCOMPAT_TEST_RANKS", "2"))


def on_ranks(test):
    @functools.wraps(test)
    def launch(**kwargs):
        run(get_default_world_size(), test, **kwargs)

    return pytest.mark.ranks(launch)
