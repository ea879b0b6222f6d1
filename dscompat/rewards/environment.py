"""The reward that an environment computes for its episode."""

from __future__ import annotations

from dscompat.rewards.function import add_error_context
from dscompat.rewards.inputs import RewardInput


class EnvironmentReward:
    """The `get_reward` method of one environment class. Episodes of other classes get None."""

    def __init__(self, environment_class: type) -> None:
        self.name = environment_class.__name__
        self._class = environment_class

    def __call__(self, inputs: list[RewardInput]) -> list[object]:
        environments = [item.environment for item in inputs]
        if not all(environments):
            raise RuntimeError("Environment rewards must be precomputed on the rank that ran the episodes.")
        futures = [env.start_reward() if env and type(env.instance) is self._class else None for env in environments]
        with add_error_context(self.name):
            return [future and future.result() for future in futures]
