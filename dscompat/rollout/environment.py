"""The interface of environments, which respond to the model during a rollout."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol, runtime_checkable

from dscompat.data.sample import Sample


class Environment(Protocol):
    """One episode. It exchanges token ids, so that the trained tokens are exactly the sampled ones.

    A slow method only starts its work, and returns a function that waits for the result, so that episodes run
    concurrently.
    """

    def reset(self, sample: Sample) -> list[int] | Callable[[], list[int]]:
        """Start the episode, and return the prompt."""

    def step(self, reply: list[int]) -> list[int] | Callable[[], list[int]] | None:
        """Return the observation tokens that follow `reply` and are not trained on, or None to end the episode."""


@runtime_checkable
class ReportingEnvironment(Protocol):
    """An environment that reports additional fields to the rewards and metrics."""

    def finish(self, sample: Sample) -> Sample:
        """Return `sample`, which has its completion, with the additional fields."""


class SingleTurn:
    """An environment that ends the episode after the first reply."""

    def reset(self, sample: Sample) -> list[int]:
        return sample.prompt

    def step(self, reply: list[int]) -> list[int] | None:
        return None
