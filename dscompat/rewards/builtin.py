"""The built-in rewards that ms-swift and TRL recipes select by name."""

from __future__ import annotations

import math
import re
from importlib.util import find_spec
from typing import TYPE_CHECKING

from dscompat._support.errors import ConfigError
from dscompat._support.log import logger
from dscompat.config.common import RewardSettings
from dscompat.rewards.inputs import RewardFunction, TextOrMessages
from dscompat.rewards.math_answers import VerificationTask, verify_answers

if TYPE_CHECKING:
    from dscompat.config.methods import GRPOConfig, PPOConfig

_MATH_REWARDS = ("accuracy", "cosine", "accuracy_reward", "reasoning_accuracy_reward")
_SETTINGS_BY_REWARD = {
    "cosine": [name for name in RewardSettings.__dataclass_fields__ if name.startswith("cosine_")],
    "repetition": ["repetition_n_grams", "repetition_max_penalty"],
}
_TRL_MAX_LENGTH, _TRL_CACHE_LENGTH = 1280, 256  # in tokens; hard-coded in TRL's command line


def get_completion_text(completion: TextOrMessages) -> str:
    """Return the completion itself if it is text, or else the content of its last message."""
    return completion if isinstance(completion, str) else str(completion[-1]["content"])


def _extract_between(text: str, opening: str, closing: str) -> str | None:
    content, is_closed, _ = text.partition(opening)[2].partition(closing)
    return content.strip() if is_closed else None


class BuiltinRewards:
    """The built-in rewards. The name of each public method is the name that selects it in a recipe."""

    def __init__(self, args: PPOConfig | GRPOConfig) -> None:
        self._args = args

    def accuracy(self, completions: list[TextOrMessages], solution: list[object]) -> list[float]:
        """Reward an answer that equals the solution. It is read from <answer>, or else must be boxed."""
        tasks = []
        for text, gold in zip(map(get_completion_text, completions), map(str, solution), strict=True):
            tagged_answer = _extract_between(text, "<answer>", "</answer>")
            gold = _extract_between(gold, "<answer>", "</answer>") or gold
            tasks.append(
                VerificationTask(
                    gold, text if tagged_answer is None else tagged_answer, tagged_answer is None, "first_match"
                )
            )
        return [score or 0.0 for score in verify_answers(tasks)]

    def format(self, completions: list[TextOrMessages]) -> list[float]:
        """Reward a <think> block followed by an <answer> block, with nothing around them."""
        rewards = []
        for text in map(get_completion_text, completions):
            has_outer_tags = text.startswith("<think>") and text.endswith("</answer>")
            rewards.append(float(has_outer_tags and bool(re.search(r"</think>\s*<answer>", text))))
        return rewards

    def react_format(self, completions: list[TextOrMessages]) -> list[float]:
        """Reward a <think> block followed by "Action:" and "Action Input:"."""
        rewards = []
        for text in map(get_completion_text, completions):
            action = re.search(r"</think>\s*Action:", text)
            rewards.append(
                float(text.startswith("<think>") and bool(action and "Action Input:" in text[action.end() :]))
            )
        return rewards

    def cosine(
        self, completions: list[TextOrMessages], solution: list[object], completion_ids: list[list[int]]
    ) -> list[float]:
        """Interpolate the reward over the length with a half cosine (Yeo et al. 2025, arXiv:2502.03373)."""
        args = self._args
        rewards = []
        for is_correct, ids in zip(self.accuracy(completions, solution), completion_ids, strict=True):
            correctness = "correct" if is_correct else "wrong"
            min_length_value, max_length_value = (
                getattr(args, f"cosine_{end}_len_value_{correctness}") for end in ("min", "max")
            )
            progress = (1 - math.cos(math.pi * len(ids) / (args.cosine_max_len or args.max_completion_length))) / 2
            rewards.append(min_length_value + (max_length_value - min_length_value) * progress)
        return rewards

    def repetition(self, completions: list[TextOrMessages]) -> list[float]:
        """Penalize the fraction of repeated word n-grams (Yeo et al. 2025)."""
        ngram_size = self._args.repetition_n_grams
        rewards = []
        for text in map(get_completion_text, completions):
            words = text.lower().split()
            ngrams = [tuple(words[start : start + ngram_size]) for start in range(len(words) - ngram_size + 1)]
            rewards.append(self._args.repetition_max_penalty * (1 - len(set(ngrams)) / len(ngrams)) if ngrams else 0.0)
        return rewards

    def accuracy_reward(self, completions: list[TextOrMessages], solution: list[object]) -> list[float | None]:
        pairs = zip(solution, completions, strict=True)
        return verify_answers(
            [
                VerificationTask(str(gold), get_completion_text(completion), needs_anchor=True)
                for gold, completion in pairs
            ]
        )

    def reasoning_accuracy_reward(
        self, completions: list[TextOrMessages], solution: list[object]
    ) -> list[float | None]:
        """Verify only the text after </think>. A completion without </think> gets 0."""
        parts = [get_completion_text(completion).rpartition("</think>") for completion in completions]
        rewards = self.accuracy_reward([answer for _, _, answer in parts], solution)
        return [score if has_ended else 0.0 for score, (_, has_ended, _) in zip(rewards, parts, strict=True)]

    def think_format_reward(self, completions: list[TextOrMessages]) -> list[float]:
        """Reward exactly one <think> block, at the start."""
        texts = map(get_completion_text, completions)
        return [float(text.rfind("<think>") == 0 and "</think>" in text) for text in texts]

    def get_soft_overlong_punishment(self, completion_ids: list[list[int]]) -> list[float]:
        return [
            max(-1, min(0, (_TRL_MAX_LENGTH - _TRL_CACHE_LENGTH - len(ids)) / _TRL_CACHE_LENGTH))
            for ids in completion_ids
        ]


REWARD_NAMES = tuple(name for name in vars(BuiltinRewards) if not name.startswith("_"))


def get_builtin_reward(name: str, args: PPOConfig | GRPOConfig) -> RewardFunction:
    """Return the built-in reward `name`, after checking that its dependencies are installed."""
    if name in _MATH_REWARDS and not find_spec("math_verify"):
        raise ConfigError(f"The reward {name} needs math-verify. Run `pip install math-verify`.")
    function: RewardFunction = getattr(BuiltinRewards(args), name)
    return function


def report_unused_settings(names: list[str], args: PPOConfig | GRPOConfig) -> None:
    """Warn about settings of built-in rewards that are not among `names`."""
    for name, settings in _SETTINGS_BY_REWARD.items():
        if name not in names:
            for notice in args._describe_unused(*settings, because=f"no reward is {name}"):
                logger.warning(notice)
