"""The multi-node launcher, built on torch's elastic launcher."""

from __future__ import annotations

import logging
import multiprocessing
import signal
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.queues import SimpleQueue

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from dscompat._support.errors import DistributedError
from dscompat._support.launcher_environment import Node
from dscompat._support.safe_text import get_first_line
from dscompat.cli import launch
from dscompat.distributed.background import run_in_background


def _run_rank(error_queue: SimpleQueue[str], target: Callable[[], None]) -> None:
    if status := launch.run_and_report(target, error_queue):  # the launcher expects a rank that succeeds to return
        launch.exit_process(status)


def _build_launch_config(
    node: Node, local_world_size: int, timeout_seconds: int, start_method: str, log_directory: str
) -> LaunchConfig:
    return LaunchConfig(
        min_nodes=node.count,
        max_nodes=node.count,
        nproc_per_node=local_world_size,
        run_id="dscompat",
        rdzv_backend="static",
        rdzv_endpoint=f"{node.master_address}:{node.port}",
        rdzv_configs={"rank": node.rank, "timeout": timeout_seconds},
        max_restarts=0,
        monitor_interval=0.1,
        start_method=start_method,
        logs_specs=DefaultLogsSpecs(log_dir=log_directory),
    )


def _stop_ranks(signal_number: int) -> None:
    processes = multiprocessing.active_children()
    if not processes:  # the rendezvous has not completed
        launch.exit_process(128 + signal_number)
    launch.request_stop(processes)


def launch_node_ranks(
    target: Callable[[], None], local_world_size: int, node: Node, timeout_seconds: int, *, start_method: str = "spawn"
) -> int:
    """Run `target` on this node's ranks, and return the exit status. `timeout_seconds` limits the rendezvous."""
    node.check_complete()
    for name in ("torch.distributed.elastic", "torch.distributed.launcher", "torch.multiprocessing.spawn"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    print(
        f"dscompat: node {node.rank} of {node.count} joins the rendezvous at {node.master_address}:{node.port}.",
        file=sys.stderr,
    )

    error_queue = launch.create_error_queue(start_method)
    with tempfile.TemporaryDirectory(prefix="dscompat-") as log_directory, launch.handle_stop_signals(_stop_ranks):
        launcher = elastic_launch(
            _build_launch_config(node, local_world_size, timeout_seconds, start_method, log_directory), _run_rank
        )
        try:
            # In the main thread, torch would handle the signals itself and kill a rank that saves for over 30 s.
            run_in_background(lambda: launcher(error_queue, target)).result()
        except ChildFailedError as error:
            rank, failure = error.get_first_failure()
            status = failure.exitcode or -signal.SIGKILL
            return launch.report_exit_status(status, launch.describe_failure({rank: status}, error_queue))
        except RuntimeError as error:
            raise DistributedError(
                f"The rendezvous at {node.master_address}:{node.port} failed: {get_first_line(error).rstrip('.')}. "
                "Check that each node has started, has a unique NODE_RANK, and can reach MASTER_ADDR and MASTER_PORT."
            ) from None
    return 0
