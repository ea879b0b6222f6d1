"""The entry point of `dscompat train`."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from dscompat._support import launcher_environment
from dscompat._support.errors import CompatError, ConfigError
from dscompat._support.log import logger
from dscompat.cli import launch
from dscompat.cli.train import help
from dscompat.config.common import Settings
from dscompat.recipes.core import argument_parsing
from dscompat.recipes.core.job import Job, ensure_list

_REQUIRED_PACKAGES = (
    "torch",
    "deepspeed",
    "transformers",
    "accelerate",
    "peft",
    "datasets",
    "pydantic",
    "safetensors",
    "yaml",
    "urllib3",
)
_MAX_RENDEZVOUS_TIMEOUT_SECONDS = 1800  # many recipes set ddp_timeout to years


def _get_local_world_size(nproc: int | None) -> int:
    # LLaMA-Factory and ms-swift read NPROC_PER_NODE too.
    return nproc or launcher_environment.read_integer_variable("NPROC_PER_NODE") or launch.count_accelerators() or 1


def _get_world_size(nproc: int | None) -> int:
    if node := launcher_environment.find_node_to_launch(nproc):
        return node.count * _get_local_world_size(nproc)
    world_size = launcher_environment.get_launched_world_size() or 1
    if nproc not in (None, world_size, launcher_environment.read_integer_variable("LOCAL_WORLD_SIZE")):
        raise ConfigError(f"'nproc' is {nproc}, but the launcher has started {world_size} ranks. Remove 'nproc'.")
    return world_size


def _check_output_dir(job: Job, args: Settings) -> None:
    """Check `output_dir` early. The trainer repeats the checks, but only after the models have loaded."""
    from dscompat.trainers.output import directory_checks

    output_directory = Path(args.output_dir)
    inputs = [job.model, job.adapter, job.ref_model, job.ref_adapter, job.teacher_model, *ensure_list(job.reward)]
    inputs += [
        getattr(dataset, "origin", dataset) for dataset in (*ensure_list(job.dataset), *ensure_list(job.eval_dataset))
    ]
    directory_checks.check_no_input_overlap(
        output_directory, [Path(name) for name in inputs if isinstance(name, str) and os.path.exists(name)]
    )
    node = launcher_environment.find_node_to_launch(job.nproc)
    is_primary = node.rank == 0 if node else os.environ["RANK"] == "0"
    if is_primary and not job.dry_run:
        directory_checks.check_unlocked(output_directory)
    if not (args.overwrite_output_dir or args.resume_from_checkpoint):
        directory_checks.check_unused(output_directory, require_empty=True)


def _run_training(job: Job, args: Settings) -> None:
    from dscompat.cli.train.execute import train

    train(job, args)


def _run_on_ranks(target: Callable[[], None], nproc: int | None, timeout_seconds: int) -> int:
    node = launcher_environment.find_node_to_launch(nproc)
    local_world_size = _get_local_world_size(nproc)
    if node is None and "LOCAL_RANK" not in os.environ and local_world_size > 1:
        logger.warning(
            f"RANK and WORLD_SIZE make this node one rank. To use all its GPUs, set NPROC_PER_NODE={local_world_size}."
        )
    if node is None or node.count * local_world_size == 1:
        launch.run_in_current_process(target)
    os.environ.setdefault("OMP_NUM_THREADS", str(launch.compute_threads_per_rank(local_world_size)))
    device_count = launch.count_accelerators()
    if 0 < device_count < local_world_size:
        raise ConfigError(f"'nproc' is {local_world_size}, but there are {device_count} GPUs. Each rank needs one GPU.")
    if node.count == 1:
        return launch.launch_local_ranks(target, local_world_size)

    from dscompat.cli.nodes import launch_node_ranks

    return launch_node_ranks(target, local_world_size, node, min(timeout_seconds, _MAX_RENDEZVOUS_TIMEOUT_SECONDS))


def _start_job(arguments: list[str]) -> int:
    missing = [name for name in _REQUIRED_PACKAGES if not find_spec(name)]
    if missing:
        raise ConfigError(f"Training needs {', '.join(missing)}. Install dscompat with the extras [deepspeed,train].")
    from dscompat.recipes import dialect_selection, resolve  # these import the packages checked above

    task = launcher_environment.find_scheduler_task()
    if task is not None and not task.is_only_task_on_node:  # sets RANK, which the logger reads
        launcher_environment.export_rank_variables()
    job, args = resolve.resolve_recipe(argument_parsing.read_layers(arguments), _get_world_size)
    logger.info(dialect_selection.describe_defaults(job, args))
    os.environ.update({name: str(value) for name, value in (job.env or {}).items()})
    world_size = _get_world_size(job.nproc)
    _check_output_dir(job, args)
    if job.dry_run:
        launch.suppress_library_output()
        from dscompat.cli.train.dry_run import DryRun

        if os.environ.get("RANK", "0") == "0":
            DryRun(job, args, world_size).show()
        return 0
    return _run_on_ranks(partial(_run_training, job, args), job.nproc, args.ddp_timeout)


def main(arguments: list[str]) -> int:
    if not arguments or {"-h", "--help"} & set(arguments):
        print(help.format_help(argument_parsing.find_method(arguments)))
        return 0 if arguments else 2
    try:
        return _start_job(arguments)
    except CompatError as error:
        if "LOCAL_RANK" in os.environ and "RANK" in os.environ:
            launch.exit_with_error(f"dscompat: error: {error}")
        raise
