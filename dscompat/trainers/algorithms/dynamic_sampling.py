"""Dynamic sampling (DAPO, Yu et al. 2025), which replaces prompts whose completions all have the same reward."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dscompat._support.log import logger
from dscompat.config.methods import GRPOConfig
from dscompat.data.batching.step import Step
from dscompat.data.sample import Sample
from dscompat.distributed.context import DistributedContext
from dscompat.distributed.redistribution import Redistribution

_SEED_NAMESPACE = 2**31  # separates these seeds from the seed of the step's first rollout

# Maps this rank's prompts to their completions, ordered by group, each with the field `total_reward`.
RolloutFunction = Callable[[list[Sample], Step], list[Sample]]


class _GroupKey(NamedTuple):
    """The sort key that orders groups for selection, independently of the rank that holds them."""

    has_equal_rewards: bool
    attempt: int
    position: int  # within its attempt


class DynamicSampling:
    """Generates completions for extra prompts until a step has enough groups whose rewards differ.

    The extra prompts are sampled with the step's seed and do not advance the data position. Checkpoints therefore need
    no additional state, and the first rollout of a subsequent step can start before this step ends.
    """

    def __init__(self, roll_out_once: RolloutFunction, args: GRPOConfig, context: DistributedContext) -> None:
        self._roll_out_once = roll_out_once
        self._args = args
        self._context = context
        self._has_reported_shortage = False

    def roll_out(self, prompts: list[Sample], step: Step) -> list[Sample]:
        """Return this rank's shard of the selected groups. Call on all ranks.

        If too few groups have differing rewards after the last attempt, groups from the first attempt fill the step.
        """
        context = self._context
        max_attempts = self._args.max_resample_times
        step_rows = context.gather_local_batches("rows", [prompt.index for prompt in prompts])
        required_count = len(step_rows)
        samples_by_group = self._run_attempt(0, prompts, step)
        attempt = 0
        while (
            informative_count := self._count_informative_groups(samples_by_group)
        ) < required_count and attempt < max_attempts:
            attempt += 1
            rows = _sample_extra_rows(step, step_rows, required_count * attempt)[-required_count:]
            samples_by_group |= self._run_attempt(
                attempt, [step.dataset[row] for row in context.select_local_batch(rows)], step
            )

        step.metrics.add("dynamic_sample/resample_times", attempt)
        if informative_count < required_count and not self._has_reported_shortage:
            self._has_reported_shortage = True
            logger.warning(
                f"in step {step.index} the rewards differ for only {informative_count} of the {required_count} "
                "prompts that are trained on. If this persists, check the reward, or raise max_resample_times."
            )
        return _select_groups(required_count, samples_by_group, context)

    def _run_attempt(self, attempt: int, prompts: list[Sample], step: Step) -> dict[_GroupKey, list[Sample]]:
        # The first attempt uses the step's seed, which is the key of a rollout that was started in advance.
        seed = (*step.seed, _SEED_NAMESPACE, attempt) if attempt else step.seed
        attempt_step = replace(step, seed=seed, completions=[])
        samples = self._roll_out_once(prompts, attempt_step)
        step.completions += [(sample, columns | {"resample": attempt}) for sample, columns in attempt_step.completions]

        group_size = self._args.num_generations
        positions, _ = self._context.compute_local_range("prompts", len(prompts))
        samples_by_group = {}
        for position, start in zip(positions, range(0, len(samples), group_size), strict=True):
            group = samples[start : start + group_size]
            rewards = {sample.fields["total_reward"] for sample in group}
            has_equal_rewards = sum(not math.isnan(reward) for reward in rewards) <= 1
            step.metrics.add("dynamic_sample/frac_reward_zero_std", has_equal_rewards)
            samples_by_group[_GroupKey(has_equal_rewards, attempt, position)] = group
        return samples_by_group

    def _count_informative_groups(self, samples_by_group: dict[_GroupKey, list[Sample]]) -> int:
        local_count = sum(not group.has_equal_rewards for group in samples_by_group)
        return sum(self._context.gather_dp("the count of informative groups", local_count))


def _sample_extra_rows(step: Step, step_rows: list[int], count: int) -> list[int]:
    """Return `count` random row indices. No index repeats, including `step_rows`, until all others are used."""
    shuffled = step.window.start + np.random.RandomState((*step.seed, _SEED_NAMESPACE)).permutation(len(step.window))
    other_rows = shuffled[~np.isin(shuffled, step_rows)]
    rows: list[int] = np.resize(np.concatenate([other_rows[:count], step_rows]), count).tolist()
    return rows


def _select_groups(
    count: int, samples_by_group: dict[_GroupKey, list[Sample]], context: DistributedContext
) -> list[Sample]:
    """Select the first `count` groups across all ranks, and return this rank's shard of their samples."""
    shards = context.gather_dp("groups", list(samples_by_group))
    all_groups = [group for shard in shards for group in shard]
    selected = sorted(range(len(all_groups)), key=all_groups.__getitem__)[:count]
    assignments = context.all_gather("the groups to train on", context.select_local_batch(selected))
    plan = Redistribution(context, [len(shard) for shard in shards], assignments)
    received = plan.send("groups", list(samples_by_group.values()))
    return [sample for group in received.values() for sample in group]
