"""The turn-by-turn state of episodes. This module runs no collective, so any thread may use it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch

from dscompat.data.sample import Completion, Sample
from dscompat.distributed.metrics import MetricAccumulator
from dscompat.rollout.environment import Environment, ReportingEnvironment
from dscompat.rollout.generator import Generation, Request


class _Episode:
    """One sample's completion in progress."""

    def __init__(self, sample: Sample, environment: Environment, seed: tuple[int, ...], max_tokens: int) -> None:
        self.is_done = False
        self._sample = sample
        self._pending_prompt = environment.reset(sample)
        self._observation: list[int] | Callable[[], list[int]] | None = None
        self._environment = environment
        self._seed = seed
        self._max_tokens = max_tokens
        self._ids: list[int] = []
        self._mask: list[bool] = []
        self._logps: list[float] = []
        self._finish_reason = "stop"
        self._policy_version = 0

    def wait_for_prompt(self) -> None:
        prompt = self._pending_prompt() if callable(self._pending_prompt) else self._pending_prompt
        self._sample = replace(self._sample, prompt=prompt)

    def build_request(self) -> Request:
        # Each later turn gets a distinct seed.
        seed = (*self._seed, len(self._ids)) if self._ids else self._seed
        return Request(self._sample.prompt + self._ids, seed, self._max_tokens - len(self._ids), self._sample.images)

    def append_reply(self, reply: Generation) -> None:
        if not self._ids:  # a completion is as stale as its first turn
            self._policy_version = reply.policy_version
        self._append_tokens(reply.ids, reply.logps, is_trained=True)
        self._finish_reason = reply.finish_reason
        self._observation = self._environment.step(reply.ids) if reply.finish_reason == "stop" else None

    def append_observation(self) -> None:
        observation = self._observation() if callable(self._observation) else self._observation
        if observation is None:
            self.is_done = True
        elif len(self._ids) + len(observation) >= self._max_tokens:
            self.is_done = True
            self._finish_reason = "length"
        else:
            self._append_tokens(observation, [0.0] * len(observation), is_trained=False)

    def build_sample(self) -> Sample:
        per_token = {"sampling_logps": torch.tensor(self._logps)}
        completion = Completion(self._ids, self._mask, per_token, self._finish_reason, self._policy_version)
        sample = self._sample.replace_completions(completion)
        return self._environment.finish(sample) if isinstance(self._environment, ReportingEnvironment) else sample

    def _append_tokens(self, ids: list[int], logps: list[float], *, is_trained: bool) -> None:
        self._ids += ids
        self._logps += logps
        self._mask += [is_trained] * len(ids)


class EpisodeBatch:
    """The episodes that one rank runs together. `max_tokens` limits each completion."""

    def __init__(
        self,
        samples: list[Sample],
        seeds: list[tuple[int, ...]],
        environment_factory: Callable[[], Environment],
        max_tokens: int,
    ) -> None:
        self._episodes = [
            _Episode(sample, environment_factory(), seed, max_tokens)
            for sample, seed in zip(samples, seeds, strict=True)
        ]
        for episode in self._episodes:
            episode.wait_for_prompt()
        self._active_episodes = self._episodes

    def get_requests(self) -> list[Request]:
        """Return one generation request for each active episode."""
        return [episode.build_request() for episode in self._active_episodes]

    def advance(self, replies: list[Generation]) -> None:
        """Append the replies to the requests of `get_requests`, and then the environments' observations."""
        for episode, reply in zip(self._active_episodes, replies, strict=True):
            episode.append_reply(reply)
        for episode in self._active_episodes:
            episode.append_observation()
        self._active_episodes = [episode for episode in self._active_episodes if not episode.is_done]

    def get_finished_samples(self) -> list[Sample]:
        return [episode.build_sample() for episode in self._episodes]


def record_metrics(samples: list[Sample], metrics: MetricAccumulator) -> None:
    """Record the length, truncation and episode metrics of finished samples."""
    completions = [sample.completions[0] for sample in samples]
    lengths = [sum(completion.mask) for completion in completions]  # generated tokens only, as in TRL
    is_truncated = [completion.finish_reason == "length" for completion in completions]
    metrics.add_values("completions/mean_length", torch.tensor(lengths))
    metrics.add_values("completions/clipped_ratio", torch.tensor(is_truncated))
    for sample in samples:
        metrics.merge(sample.fields.get("episode_metrics", {}))
