"""Rewards that ms-swift plugins register."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dscompat._support.errors import ConfigError
from dscompat._support.safe_text import quote_value, suggest_name
from dscompat.data.formats.messages import Messages
from dscompat.rewards import builtin, swift_stubs, user_code
from dscompat.rewards.inputs import RewardFunction, TextOrMessages

if TYPE_CHECKING:
    from dscompat.config.methods import GRPOConfig, PPOConfig


@dataclass(frozen=True)
class PluginReward:
    """A reference to the reward `name` in the plugin `files`. Each rank loads it separately."""

    name: str
    files: tuple[str, ...]

    def load(self, args: PPOConfig | GRPOConfig) -> RewardFunction:
        """Import the plugins, and return the reward as a function with TRL's calling convention."""
        registered: dict[str, Any] = {}
        with swift_stubs.enable_swift_imports():
            for file in self.files:
                registered |= user_code.load_object(f"{file}:orms", "plugin")[0] or {}
        if self.name not in registered and self.name in builtin.REWARD_NAMES:
            return builtin.get_builtin_reward(self.name, args)
        if self.name not in registered:
            hint = suggest_name(self.name, registered, default="A plugin adds its rewards to ms-swift's `orms`.")
            raise ConfigError(f"No plugin in 'external_plugins' registers the reward {quote_value(self.name)}. {hint}")
        reward_class = registered[self.name]
        takes_args = "args" in inspect.signature(reward_class.__init__).parameters
        try:
            reward = reward_class(args=args) if takes_args else reward_class()
        except Exception as error:  # user code can raise anything
            raise ConfigError(
                f"The reward {self.name} cannot be instantiated: {user_code.describe_error(error)}"
            ) from None

        def compute_rewards(
            prompts: list[TextOrMessages],
            completions: list[TextOrMessages],
            completion_ids: list[list[int]],
            **columns: object,
        ) -> object:
            texts = list(map(builtin.get_completion_text, completions))
            columns["messages"] = [
                _build_conversation(prompt, text) for prompt, text in zip(prompts, texts, strict=True)
            ]
            return reward(texts, response_token_ids=completion_ids, **columns)

        compute_rewards.__name__ = self.name
        return compute_rewards


def _build_conversation(prompt: TextOrMessages, answer: str) -> Messages:
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return [*turns, {"role": "assistant", "content": answer}]
