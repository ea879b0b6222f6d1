"""The rank or node of this process, according to the environment variables of launchers and job schedulers."""

from __future__ import annotations

import os
import re
import zlib
from dataclasses import dataclass

from dscompat._support.errors import DistributedError
from dscompat._support.safe_text import quote_value

_DEFAULT_PORT = 29500
# For each MPI implementation, the variables for the rank, world size, local rank and local world size.
_MPI_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
_JOB_ID_VARIABLES = ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE")
_FIRST_HOST_PATTERN = re.compile(r"(?:[^,\[]|\[[^\]]*\])*")


@dataclass(frozen=True)
class Task:
    """One of the processes that `srun` or `mpirun` has started."""

    rank: int
    count: int
    local_rank: int
    node_count: int | None  # None if unknown
    is_only_task_on_node: bool


@dataclass(frozen=True)
class Node:
    """A machine on which this process has to launch the ranks. `count` is the number of nodes."""

    rank: int | None
    count: int
    master_address: str  # the address of node 0
    port: int

    def check_complete(self) -> None:
        """Raise DistributedError unless the node rank and master address are valid. A dry run needs only `count`."""
        if self.rank is None or self.rank >= self.count:
            node_rank = "not set" if self.rank is None else self.rank
            raise DistributedError(
                f"There are {self.count} nodes, but NODE_RANK is {node_rank}. "
                f"Set it to a different value from 0 to {self.count - 1} on each node."
            )
        if not self.master_address:
            raise DistributedError(
                f"There are {self.count} nodes, so set MASTER_ADDR to the address of node 0 on each node."
            )


def read_integer_variable(name: str, *, minimum: int = 0) -> int | None:
    """Return the integer in the environment variable `name`, or None if it is unset or empty."""
    text = os.environ.get(name, "").strip()
    if not text:
        return None
    if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) < minimum:
        raise DistributedError(f"{name} is {quote_value(text)}, but it must be an integer of at least {minimum}.")
    return int(text)


def get_launched_world_size() -> int | None:
    """Return the world size if a launcher has started this process as a rank, or else None."""
    return read_integer_variable("WORLD_SIZE", minimum=1) if "RANK" in os.environ else None


def _find_mpi_task() -> Task | None:
    for rank_name, count_name, local_rank_name, local_count_name in _MPI_VARIABLES:
        rank, count, local_count = (
            read_integer_variable(rank_name),
            read_integer_variable(count_name),
            read_integer_variable(local_count_name),
        )
        if rank is not None and count and local_count:
            node_count = 1 if local_count == count else None
            return Task(
                rank,
                count,
                read_integer_variable(local_rank_name) or 0,
                node_count,
                is_only_task_on_node=local_count == 1,
            )
    return None


def _find_slurm_task() -> Task | None:
    rank = read_integer_variable("SLURM_PROCID")
    if rank is None or "SLURM_PTY_PORT" in os.environ:  # only one task has the terminal
        return None
    # A batch script also has SLURM_NTASKS, although no task has been started.
    is_batch_job = os.environ.get("ENVIRONMENT") == "BATCH"
    count = read_integer_variable("SLURM_STEP_NUM_TASKS") or (
        None if is_batch_job else read_integer_variable("SLURM_NTASKS")
    )
    if count is None:
        return None
    node_count = read_integer_variable("SLURM_STEP_NUM_NODES") or read_integer_variable("SLURM_NNODES")
    return Task(
        rank, count, read_integer_variable("SLURM_LOCALID") or 0, node_count, is_only_task_on_node=node_count == count
    )


def find_scheduler_task() -> Task | None:
    """Return this process's `srun` or `mpirun` task, or None if it is the only task or has another launcher."""
    if get_launched_world_size():
        return None
    task = _find_mpi_task() or _find_slurm_task()  # in a SLURM job, mpirun's tasks inherit SLURM's variables
    return task if task is not None and task.count > 1 else None


def parse_first_host(node_list: str) -> str:
    """Return the first host name of a SLURM node list, such as `gpu[07-09,12],big1`."""
    first = _FIRST_HOST_PATTERN.findall(node_list)[0]
    return re.sub(r"\[([^\],-]*)[^\]]*\]", r"\1", first)


def _resolve_master_address(task: Task) -> tuple[str, int]:
    node_list = os.environ.get("SLURM_STEP_NODELIST") if _find_mpi_task() is None else None
    node_list = node_list or os.environ.get("SLURM_JOB_NODELIST", "")
    host = os.environ.get("MASTER_ADDR") or ("127.0.0.1" if task.node_count == 1 else parse_first_host(node_list))
    if not host:
        raise DistributedError(
            "The tasks are on several nodes, so set MASTER_ADDR to the first node: mpirun -x MASTER_ADDR=HOST"
        )
    # Derive the port from the job id, because two jobs may share a node. Linux's ephemeral ports start at 32768.
    job = " ".join(os.environ.get(name, "") for name in _JOB_ID_VARIABLES).strip()
    return host, read_integer_variable("MASTER_PORT") or (
        20000 + zlib.crc32(job.encode()) % 9000 if job else _DEFAULT_PORT
    )


def export_rank_variables() -> None:
    """Set torch's environment variables from those of `srun` or `mpirun`, so that their tasks form one run."""
    task = find_scheduler_task()
    if task is None:
        return
    import torch

    if torch.distributed.is_initialized():  # the program has set up its process group
        return
    host, port = _resolve_master_address(task)
    local_rank = 0 if torch.cuda.device_count() == 1 else task.local_rank  # the task may see only one GPU
    values = {"RANK": task.rank, "WORLD_SIZE": task.count, "LOCAL_RANK": local_rank, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in values.items()}, MASTER_ADDR=host)


def _build_node(rank: int | None, count: int) -> Node:
    return Node(
        0 if count == 1 else rank,
        count,
        os.environ.get("MASTER_ADDR", ""),
        read_integer_variable("MASTER_PORT") or _DEFAULT_PORT,
    )


def find_node_to_launch(nproc: int | None) -> Node | None:
    """Return the node on which this command has to launch ranks, or None if the process is itself a rank."""
    node_count = read_integer_variable("NNODES", minimum=1) or 1
    if launched_world_size := get_launched_world_size():
        # Kubernetes operators set RANK and WORLD_SIZE per node, and expect the program to launch the local ranks.
        should_launch_ranks = (
            node_count > 1 or "NPROC_PER_NODE" in os.environ or nproc not in (None, launched_world_size)
        )
        if "LOCAL_RANK" in os.environ or not should_launch_ranks:
            return None
        rank = read_integer_variable("NODE_RANK")
        return _build_node(
            read_integer_variable("RANK") if rank is None else rank,
            node_count if node_count > 1 else launched_world_size,
        )

    task = find_scheduler_task()
    if task is None:
        return _build_node(read_integer_variable("NODE_RANK"), node_count)
    if not task.is_only_task_on_node:
        return None
    if node_count not in (1, task.count):
        raise DistributedError(f"NNODES is {node_count}, but the job has {task.count} nodes. Unset NNODES.")
    return Node(task.rank, task.count, *_resolve_master_address(task))
