"""GRPO's handling of overlong completions: a length penalty, and masking in the loss."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from dscompat._support.errors import ConfigError
from dscompat._support.log import logger
from dscompat.config.methods import GRPOConfig
from dscompat.data.sample import Sample
from dscompat.objectives.grpo import overlong_penalty

_REWARD_NAME = "soft_overlong"


def resolve_overlong_reward(rewards: Sequence[object], args: GRPOConfig) -> list[object]:
    """Return `rewards` with the name `soft_overlong` replaced by its reward function."""
    matches = [isinstance(reward, str) and reward == _REWARD_NAME for reward in rewards]
    if not any(matches):
        for notice in args._describe_unused(
            "soft_max_length", "soft_cache_length", because=f"no reward is {_REWARD_NAME}"
        ):
            logger.warning(notice)
        return list(rewards)
    if args.soft_cache_length is None:
        raise ConfigError(
            f"The reward {_REWARD_NAME} needs 'soft_cache_length': the token count over which it decreases to -1."
        )

    def soft_overlong(completion_ids: list[list[int]]) -> list[float]:
        assert args.soft_cache_length is not None
        lengths = torch.tensor([len(ids) for ids in completion_ids])
        max_length = args.soft_max_length or args.max_completion_length
        return overlong_penalty(lengths, max_length, args.soft_cache_length).tolist()

    return [soft_overlong if is_match else reward for reward, is_match in zip(rewards, matches, strict=True)]


def mask_if_truncated(sample: Sample) -> Sample:
    """Reduce a truncated completion to one masked token, so that it still counts as a completion at minimal cost."""
    (completion,) = sample.completions
    if completion.finish_reason != "length":
        return sample
    prefix = completion.truncate(1)
    return sample.replace_completions(replace(prefix, mask=[False] * len(prefix.ids)))
