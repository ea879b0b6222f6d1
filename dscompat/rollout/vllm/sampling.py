"""Conversion of requests to vLLM's sampling parameters, and of its outputs to generations."""

from __future__ import annotations

from typing import Any

import numpy as np

from dscompat._support.errors import ConfigError, RolloutError
from dscompat._support.log import logger
from dscompat.config.common import SamplingSettings
from dscompat.rollout.generator import Generation, Request
from dscompat.rollout.stopping import StopCriteria

_MAX_BIASED_TOKENS = 1024  # vLLM's limit
# vLLM's limits from 0.35. It generates past the other stops, and `build_generation` truncates there.
_MAX_STOP_TEXTS, _MAX_STOP_TOKENS = 4, 128
_MIN_LOGIT_BIAS = -100.0  # the minimum that vLLM accepts


def changes_distribution(args: SamplingSettings) -> bool:
    """Return whether sampling modifies the logits by more than the temperature.

    If it does, vLLM's processed log-probabilities cannot match the trainer's.
    """
    return (args.top_k or 0) > 0 or args.top_p < 1 or args.repetition_penalty != 1


def check_max_length(limit: int, setting_name: str, longest_prompt_length: int, args: SamplingSettings) -> None:
    """Check that the longest prompt fits in vLLM's maximum length `limit`. Warn if its completion may not."""
    if longest_prompt_length >= limit:
        raise ConfigError(
            f"The longest row has {longest_prompt_length} tokens, but vLLM's limit is {limit}, including the "
            f"completion. Raise {setting_name}, or lower max_length."
        )
    if longest_prompt_length + args.max_completion_length > limit:
        logger.warning(
            f"{setting_name} is {limit}, so the longest row's completions end after "
            f"{limit - longest_prompt_length} tokens."
        )


class VllmSampling:
    """A run's sampling settings for vLLM. `unused_ids` pad the output layer, and must not be sampled."""

    def __init__(self, args: SamplingSettings, stops: StopCriteria, unused_ids: range) -> None:
        self._stops = stops
        # All parameters are explicit, because a server would take omitted ones from the model's generation config.
        self._common_parameters = {
            "temperature": args.temperature,
            "top_k": max(0, args.top_k or 0),
            "top_p": args.top_p,
            "min_p": 0.0,
            "repetition_penalty": args.repetition_penalty,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "logit_bias": dict.fromkeys(unused_ids[:_MAX_BIASED_TOKENS], _MIN_LOGIT_BIAS) or None,
            "ignore_eos": True,  # only `stop` and `stop_token_ids` end a completion
            "stop": list(stops.texts[:_MAX_STOP_TEXTS]),
            "stop_token_ids": sorted(stops.token_ids)[:_MAX_STOP_TOKENS],
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
            "logprobs": 0,
        }

    def build_parameters(self, request: Request, max_model_length: int) -> dict[str, Any] | None:
        """Build the arguments for SamplingParams or /v1/completions. Return None if no token fits after the prompt."""
        max_tokens = min(request.max_tokens, max_model_length - len(request.prompt))
        if max_tokens < 1:
            return None
        seed = int(np.random.RandomState(request.seed).randint(2**63, dtype=np.int64))
        return {**self._common_parameters, "max_tokens": max_tokens, "seed": seed}

    def build_generation(self, ids: list[int], logps: list[float], finish_reason: str, version: int) -> Generation:
        """Convert vLLM's output, truncating it at the first stop token or stop string."""
        if finish_reason not in ("stop", "length"):
            raise RolloutError(f"vLLM ended a completion with '{finish_reason}'. Check vLLM's log for the cause.")
        if self._stops.texts or len(self._stops.token_ids) > _MAX_STOP_TOKENS:  # vLLM detects stop strings late
            for length in range(1, len(ids) + 1):
                if self._stops.is_met(ids, length):
                    return Generation(ids[:length], logps[:length], "stop", version)
        return Generation(ids, logps, finish_reason, version)
