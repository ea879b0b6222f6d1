"""Division of a GRPO rollout into optimizer steps."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch.distributed as dist

from dscompat._support import launcher_environment
from dscompat._support.errors import ConfigError
from dscompat._support.log import logger
from dscompat.config.methods import GRPOConfig
from dscompat.data.batching.step import Step
from dscompat.data.sample import Sample
from dscompat.distributed.context import DistributedContext
from dscompat.trainers.schedule import counts_optimizer_steps

_planned_world_size: ContextVar[int] = ContextVar("planned_world_size", default=0)


@contextmanager
def override_world_size(world_size: int) -> Iterator[None]:
    """Compute batch sizes for `world_size` ranks within this context. A dry run uses this, as it has one process."""
    token = _planned_world_size.set(world_size)
    try:
        yield
    finally:
        _planned_world_size.reset(token)


def _compute_global_micro_batch_size(args: GRPOConfig) -> int:
    # `get_spec` is called before the process group is initialized.
    launcher_environment.export_rank_variables()
    world_size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))
    return args.per_device_train_batch_size * max(
        1, (_planned_world_size.get() or world_size) // args.sequence_parallel_size
    )


def count_completions_per_update(args: GRPOConfig) -> int:
    """Return the completion count of one optimizer step, across all ranks."""
    return _compute_global_micro_batch_size(args) * args.gradient_accumulation_steps


def _count_requested_completions(args: GRPOConfig) -> int:
    micro_steps = args.steps_per_generation or args.gradient_accumulation_steps
    return args.generation_batch_size or micro_steps * _compute_global_micro_batch_size(args)


def count_updates_per_rollout(args: GRPOConfig) -> int:
    """Return the optimizer step count of one pass over a rollout."""
    return max(1, _count_requested_completions(args) // count_completions_per_update(args))


def check_rollout_size(args: GRPOConfig) -> None:
    """Raise ConfigError unless the rollout size is compatible with the group size and the update size."""
    if not (args.steps_per_generation or args.generation_batch_size):
        return
    key = "steps_per_generation" if args.steps_per_generation else "generation_batch_size"
    requested = _count_requested_completions(args)
    per_update = count_completions_per_update(args)
    if requested % args.num_generations:
        raise ConfigError(
            f"'{key}' requests {requested} completions in a rollout, which is not a multiple of 'num_generations', "
            f"{args.num_generations}."
        )
    # Several rollouts within one update would use the same weights, so a single rollout is equivalent.
    is_part_of_update = per_update % requested == 0 and args.num_iterations == 1
    if requested % per_update and not is_part_of_update:
        raise ConfigError(
            f"'{key}' requests {requested} completions in a rollout. Make that a multiple of the {per_update} of an "
            "update: per_device_train_batch_size x gradient_accumulation_steps x ranks."
        )


def log_batch_warnings(args: GRPOConfig) -> None:
    """Log the warnings that depend on the world size."""
    update_count = count_updates_per_rollout(args)
    per_update = count_completions_per_update(args)
    if _count_requested_completions(args) < per_update:
        logger.warning(
            f"the {per_update} completions of an update are generated at once. rollout_batch_size limits the memory."
        )
    if update_count * args.num_iterations > 1 and args.max_steps > 0 and not counts_optimizer_steps(args):
        logger.warning(
            f"'max_steps' counts rollouts, and each makes {update_count * args.num_iterations} optimizer steps."
        )
    if args.loss_type == "bnpo" and per_update > args.per_device_train_batch_size:
        logger.warning(
            "bnpo averages over the tokens of an entire update, so that micro-batches do not change the result."
        )
    if update_count == 1 and (args.steps_per_generation or args.generation_batch_size):
        for notice in args._iter_single_update_warnings():
            logger.warning(notice)


def split_into_updates(
    samples: list[Sample], count: int, step: Step, context: DistributedContext
) -> list[list[Sample]]:
    """Divide the global step randomly into `count` updates, and return this rank's samples of each."""
    if count == 1:
        return [samples]
    local_indices, total = context.compute_local_range("completions", len(samples))
    shuffled = np.random.RandomState(step.seed).permutation(total)
    updates = []
    for part in np.array_split(shuffled, min(count, total)):
        sorted_indices = sorted(part.tolist())  # adjacent samples reuse their prompt's computation
        updates.append([samples[index - local_indices.start] for index in sorted_indices if index in local_indices])
    return updates
