"""The collection of a step's episodes, on demand or several steps in advance."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Protocol

from dscompat import Engine
from dscompat.data.batching.step import Step
from dscompat.data.sample import Completion, Sample
from dscompat.distributed.background import run_in_background
from dscompat.distributed.context import DistributedContext
from dscompat.distributed.redistribution import Redistribution
from dscompat.rollout.environment import Environment, SingleTurn
from dscompat.rollout.episode import EpisodeBatch, record_metrics
from dscompat.rollout.generator import Generator
from dscompat.rollout.local import LocalGenerator


class RewardProvider(Protocol):
    """The part of RewardManager that a collector uses."""

    @property
    def needs_environments(self) -> bool: ...

    def precompute_rewards(self, samples: list[Sample]) -> list[Sample]: ...


@dataclass
class _PendingRollout:
    """A started rollout. Its futures hold the samples whose episodes run on this rank."""

    step_number: int
    version: int  # of the oldest weights that generate any of its tokens
    plan: Redistribution
    indices: range
    generated: Future[list[Sample]]
    rewarded: Future[list[Sample]]


class RolloutCollector:
    """Generates completions for samples. Call its methods on all ranks, each with its local batch.

    Each episode runs on one rank. A server generates in the background, and with `max_staleness` the rewards are
    computed in the background too. Two collectors in one run need different `stream` values, which enter the seeds.
    """

    def __init__(
        self,
        generator: Generator,
        engine: Engine,
        context: DistributedContext,
        *,
        max_tokens: int,
        stream: int = 0,
        max_staleness: int = 0,
        rewards: RewardProvider | None = None,
        environment_factory: Callable[[], Environment] = SingleTurn,
    ) -> None:
        self.generator = generator
        self.environment_factory = environment_factory
        self.max_staleness = max_staleness
        # Whether the weights or kernels that generate may differ from the trainer's current ones.
        self.is_off_policy = max_staleness > 0 or not isinstance(generator, LocalGenerator)
        self._engine = engine
        self._context = context
        self._max_tokens = max_tokens
        self._stream = stream
        self._rewards = rewards
        self._pending_rollouts: dict[
            tuple[int, ...], _PendingRollout | None
        ] = {}  # by step seed; None if there are no prompts
        self._last_rewarded = _make_completed_future([])
        self._closed = threading.Event()

    def has_started(self, step: Step) -> bool:
        return step.seed in self._pending_rollouts

    def start(self, samples: list[Sample], step: Step) -> None:
        """Start the rollout that `collect` will return for `step`."""
        context = self._context
        local_batch_sizes = context.gather_dp("the number of prompts", len(samples))
        prompt_count = sum(local_batch_sizes)
        if prompt_count == 0:
            self._pending_rollouts[step.seed] = None
            return
        prompts_per_rank = math.ceil(prompt_count / context.world_size)
        indices_by_rank = [
            range(prompt_count)[rank * prompts_per_rank : (rank + 1) * prompts_per_rank]
            for rank in range(context.world_size)
        ]
        plan = Redistribution(context, local_batch_sizes, indices_by_rank)
        local_samples = list(plan.send("prompts", samples).values())
        indices = indices_by_rank[context.rank]
        seeds = [(*step.seed, index, self._stream) for index in indices]

        version = self._engine.global_step
        self._wait_for_oldest(step, version)
        try:
            with self._track_phase("sync", "sending the weights"):
                self.generator.update_weights(version)
            if self.generator.is_remote:
                closed = self._closed
                generated = run_in_background(lambda: self._run_episodes_async(local_samples, seeds, closed))
            else:
                with self._track_phase("generation", "generation"):
                    generated = _make_completed_future(self._run_episodes_in_lockstep(local_samples, seeds))
        finally:
            self.generator.sleep()
        rewarded = self._start_background_rewards(generated) if self.max_staleness else generated
        self._pending_rollouts[step.seed] = _PendingRollout(step.index, version, plan, indices, generated, rewarded)

    def collect(self, samples: list[Sample], step: Step) -> list[Sample]:
        """Return the samples with their completions. Start the rollout of `step` if necessary, and wait for it."""
        if not self.has_started(step):
            self.start(samples, step)
        rollout = self._pending_rollouts.pop(step.seed)
        if rollout is None:
            return []

        with self._track_phase("generation", "generation"), self._guard_local_work():
            rollout.generated.result()
        with self._track_phase("rewards", "the rewards"), self._guard_local_work():
            local_samples = rollout.rewarded.result()
            if self._rewards is not None and self._rewards.needs_environments and not self.max_staleness:
                local_samples = self._rewards.precompute_rewards(local_samples)
        local_samples = [_set_policy_version(sample, rollout.version) for sample in local_samples]
        finished = rollout.plan.send_back("completions", dict(zip(rollout.indices, local_samples, strict=True)))

        record_metrics(finished, step.metrics)
        if self.max_staleness and step.training:
            step.metrics.add("sampling/updates_behind", self._engine.global_step - rollout.version)
        return finished

    def is_on_policy(self, sample: Sample) -> bool:
        """Return whether the rollout of `sample` was started with the current weights."""
        return sample.completions[0].policy_version == self._engine.global_step

    def build_longest_sample(self, sample: Sample) -> Sample:
        """Return `sample` with a completion of the maximum length, for the memory check."""
        return sample.replace_completions(Completion.create_supervised(sample.prompt[-1:] * self._max_tokens))

    def close(self) -> None:
        """Cancel the rollouts in progress. The collector can be used again afterwards."""
        self._closed.set()
        self._closed = threading.Event()
        self._pending_rollouts.clear()
        self._last_rewarded = _make_completed_future([])
        self.generator.close()

    def _wait_for_oldest(self, step: Step, version: int) -> None:
        """Let a due rollout finish before the weights change, which makes `max_staleness=1` reproducible."""
        due_step = step.index - self.max_staleness if step.training else step.index + 1
        for rollout in self._pending_rollouts.values():
            if rollout is not None and rollout.step_number <= due_step and rollout.version != version:
                with self._track_phase("generation", "generation"), self._guard_local_work():
                    rollout.generated.result()

    def _run_episodes_in_lockstep(self, samples: list[Sample], seeds: list[tuple[int, ...]]) -> list[Sample]:
        with self._guard_local_work():
            episodes = EpisodeBatch(samples, seeds, self.environment_factory, self._max_tokens)
            requests = episodes.get_requests()
        while any(self._context.all_gather("the episode status", bool(requests))):
            replies = self.generator.generate(requests)
            with self._guard_local_work():
                episodes.advance(replies)
                requests = episodes.get_requests()
        with self._guard_local_work():
            finished = episodes.get_finished_samples()
        return finished

    def _run_episodes_async(
        self, samples: list[Sample], seeds: list[tuple[int, ...]], closed: threading.Event
    ) -> list[Sample]:
        episodes = EpisodeBatch(samples, seeds, self.environment_factory, self._max_tokens)
        while requests := episodes.get_requests():
            if closed.is_set():
                return []
            episodes.advance(self.generator.generate(requests))
        return episodes.get_finished_samples()

    def _start_background_rewards(self, generated: Future[list[Sample]]) -> Future[list[Sample]]:
        rewards = self._rewards
        if rewards is None:
            return generated
        previous_future = self._last_rewarded
        closed = self._closed

        def compute() -> list[Sample]:
            wait([previous_future])  # users' reward functions must not run concurrently
            samples = generated.result()
            return [] if closed.is_set() else rewards.precompute_rewards(samples)

        self._last_rewarded = run_in_background(compute)
        return self._last_rewarded

    @contextmanager
    def _track_phase(self, name: str, description: str) -> Iterator[None]:
        self._context.watchdog.phase = description
        with self._context.stopwatch.measure_phase(name):
            yield

    @contextmanager
    def _guard_local_work(self) -> Iterator[None]:
        """Run work that has no collectives, without a timeout. A signal may abort it, and an error stops all ranks."""
        context = self._context
        with context.disable_timeout(), context.raise_on_all_ranks("The rollout"), context.signals.allow_abort():
            yield
        context.check_stop_request("the end of a part of the rollout")


def _make_completed_future(samples: list[Sample]) -> Future[list[Sample]]:
    future: Future[list[Sample]] = Future()
    future.set_result(samples)
    return future


def _set_policy_version(sample: Sample, version: int) -> Sample:
    return sample.replace_completions(replace(sample.completions[0], policy_version=version))
