"""Run a test on gloo ranks. They are forked, because importing DeepSpeed takes longer than most tests."""

from __future__ import annotations

import gc
import logging
import multiprocessing
import os
import socket
import time
import traceback
from collections.abc import Callable
from importlib import import_module
from multiprocessing.connection import Connection, wait
from typing import Any

import pytest

from dscompat.shims.patching.import_repairs import repair_import

MAX_WORLD_SIZE = 2
_TIMEOUT_SECONDS = 20
_TIMEOUT_AFTER_FAILURE_SECONDS = 1


def import_deepspeed() -> None:
    """Import DeepSpeed, and make it run on any CPU without a compiler, both bare and patched."""
    with repair_import():
        deepspeed = import_module("deepspeed")
    import torch

    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    accelerator = deepspeed.get_accelerator()
    accelerator.device_count = lambda: MAX_WORLD_SIZE
    accelerator.is_fp16_supported = lambda: True
    accelerator.supported_dtypes = lambda: [torch.float32, torch.bfloat16, torch.float16]
    import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # type: ignore[attr-defined]
    builder = import_module("deepspeed.ops.op_builder.builder").OpBuilder
    builder.jit_load = lambda *args, **kwargs: pytest.skip("needs a compiler")

    # Nearly every test names Adam, which DeepSpeed would compile.
    original_optimizer_params = deepspeed.DeepSpeedEngine.optimizer_params

    def optimizer_params(engine: Any) -> Any:
        if engine.optimizer_name() in ("adam", "adamw"):
            return {**(original_optimizer_params(engine) or {}), "torch_adam": True}
        return original_optimizer_params(engine)

    deepspeed.DeepSpeedEngine.optimizer_params = optimizer_params
    # The first optimizer imports much of torch, and DeepSpeed collects garbage many times for each engine.
    torch.optim.SGD([torch.zeros(1)])
    gc.freeze()


def _run_rank(
    test: Callable[[], None], rank: int, world_size: int, port: int, init_distributed: bool, pipe: Connection
) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size), LOCAL_SIZE=str(world_size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    if hasattr(os, "SCHED_BATCH"):  # gloo's threads otherwise preempt each other on a small machine
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        import torch

        torch.manual_seed(rank)
        if init_distributed:
            torch.distributed.init_process_group("gloo")
            import_module("deepspeed").init_distributed("gloo")
        test()
        pipe.send(("passed", ""))
    except pytest.skip.Exception as skip:
        pipe.send(("skipped", str(skip)))
    except BaseException:
        pipe.send(("failed", f"rank {rank}: {traceback.format_exc(-4)}"))
    # Exiting now would break a collective that another rank is still running.
    time.sleep(_TIMEOUT_SECONDS)


def _collect_replies(pipes: list[Connection]) -> list[tuple[str, str]]:
    """Return the ranks' replies in order of arrival, so that a root cause precedes the failures that follow it."""
    replies, pending_pipes = [], list(pipes)
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while pending_pipes and (ready := wait(pending_pipes, max(0, deadline - time.monotonic()))):
        for pipe in [pipe for pipe in pending_pipes if pipe in ready]:
            pending_pipes.remove(pipe)
            try:
                status, message = pipe.recv()
            except EOFError:
                status, message = "failed", f"Rank {pipes.index(pipe)} died."
            replies.append((status, message))
            if status != "passed":
                deadline = min(deadline, time.monotonic() + _TIMEOUT_AFTER_FAILURE_SECONDS)
    return replies + [("failed", f"Rank {pipes.index(pipe)} hung.") for pipe in pending_pipes]


def run_test(test: Callable[[], None], world_size: int, init_distributed: bool) -> None:
    """Run `test` on `world_size` ranks. If `init_distributed` is true, initialize the process group first."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    context = multiprocessing.get_context("fork")
    pipes, processes = [], []
    try:
        for rank in range(world_size):
            reader, writer = context.Pipe(duplex=False)
            process = context.Process(target=_run_rank, args=(test, rank, world_size, port, init_distributed, writer))
            process.start()
            writer.close()
            pipes.append(reader)
            processes.append(process)
        replies = _collect_replies(pipes)
    finally:
        for process in processes:
            process.kill()
            process.join()
    for status, message in replies:
        if status == "skipped":
            pytest.skip(message)
        if status == "failed":
            pytest.fail(message, pytrace=False)
