"""Proximal policy optimization, with a value head on the policy."""

from __future__ import annotations

import math
from functools import reduce
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dscompat.config.methods import PPOConfig
from dscompat.data.batching.collate import build_loss_mask, pad_per_token
from dscompat.data.batching.step import Step
from dscompat.data.sample import Sample
from dscompat.objectives import ppo
from dscompat.objectives.total import Total
from dscompat.rewards.inputs import encode_prompt
from dscompat.trainers.algorithms import importance_sampling
from dscompat.trainers.algorithms.base import Components
from dscompat.trainers.method_spec import MethodSpec

_EMPTY_MOMENTS = (0.0, 0.0, 0.0)  # count, mean, sum of squared deviations


class PPO:
    """Generates one completion for each prompt, and makes several clipped updates from its advantages."""

    def __init__(self, args: PPOConfig, components: Components) -> None:
        assert components.rollouts is not None and components.rewards is not None and components.reference is not None
        # The KL coefficient is None until it has adapted.
        self.state: dict[str, Any] = {"kl_coef": None, "score_moments": _EMPTY_MOMENTS}
        self._args = args
        self._context = components.context
        self._batcher = components.batcher
        self._policy = components.policy
        self._reference = components.reference
        self._rollouts = components.rollouts
        self._rewards = components.rewards
        self._correction = importance_sampling.ImportanceSamplingCorrection(args, components)

    @staticmethod
    def get_spec(args: PPOConfig) -> MethodSpec:
        return MethodSpec(
            encode_prompt,
            args.max_prompt_length or args.max_length,
            head="value",
            needs_reference=True,
            needs_rewards=True,
            generates=True,
            batches_per_step=args.ppo_buffer_size,
            passes_per_step=args.num_ppo_epochs,
        )

    def build_prompts(self, samples: list[Sample], step: Step) -> list[Sample]:
        return samples

    def prepare(self, samples: list[Sample], step: Step) -> list[list[Sample]]:
        args = self._args
        samples = self._rollouts.collect(self.build_prompts(samples, step), step)
        scores = self._rewards.compute_rewards(samples, step).total
        samples = list(compress(samples, (~scores.isnan()).tolist()))  # those without a reward are not trained on
        if not self._context.compute_local_range("rewarded completions", len(samples))[1]:
            return [] if step.training else [[]]
        scores = self._adjust_scores(scores[~scores.isnan()], samples, step)
        outputs = self._batcher.map_no_grad("the old policy", samples, step, self._compute_old_outputs)
        samples = [
            sample.merge_per_token_values(old=old, values=values, reference=reference)
            for sample, (old, values, reference) in zip(samples, outputs, strict=True)
        ]
        if self._rollouts.is_off_policy:
            samples = self._correction.apply(samples, step, has_old_logps=True)

        mask = build_loss_mask(samples)
        token_kl = pad_per_token(samples, "old") - pad_per_token(samples, "reference")
        kl_coef = args.kl_coef if self.state["kl_coef"] is None else self.state["kl_coef"]
        rewards = ppo.token_rewards(scores, token_kl, mask, kl_coef)
        if args.whiten_rewards:
            rewards = ppo.whiten(rewards, mask, keep_mean=True, moments=self._gather_moments(rewards[mask]))
        values = pad_per_token(samples, "values")
        advantages, returns = ppo.generalized_advantages(rewards, values, mask, gamma=args.gamma, lam=args.lam)
        advantages = ppo.whiten(advantages, mask, moments=self._gather_moments(advantages[mask]))
        samples = [
            sample.merge_per_token_values(advantages=advantages[row], returns=returns[row])
            for row, sample in enumerate(samples)
        ]

        step.metrics.add_values("objective/kl", token_kl.sum(1))
        step.metrics.add_values("objective/scores", scores)
        step.metrics.add("objective/kl_coef", kl_coef)
        if not step.training:
            return [samples]
        if args.kl_target:
            count, mean_kl, _ = self._gather_moments(token_kl.sum(1))
            if math.isfinite(mean_kl):
                self.state["kl_coef"] = ppo.adapted_kl_coef(
                    kl_coef, mean_kl, args.kl_target, int(count), args.kl_horizon
                )
        return self._build_shuffled_updates(samples, step)

    def _adjust_scores(self, scores: Tensor, samples: list[Sample], step: Step) -> Tensor:
        """Apply `missing_eos_penalty` and score normalization to each completion's reward."""
        args = self._args
        if args.missing_eos_penalty:
            is_truncated = [sample.completions[0].finish_reason == "length" for sample in samples]
            scores = scores - args.missing_eos_penalty * torch.tensor(is_truncated)
        if not args.use_score_norm:
            return scores
        moments = ppo.merged_moments(self.state["score_moments"], self._gather_moments(scores))
        if step.training:
            self.state["score_moments"] = moments
        count, mean, squares = moments
        deviation = math.sqrt(squares / max(count - 1, 1))
        return (scores - mean) / (deviation + torch.finfo().eps)

    def _compute_old_outputs(self, samples: list[Sample]) -> Tensor:
        """Stack the policy's log-probs, its values and the reference's log-probs. Shape: [samples, 3, tokens]."""
        policy = self._policy.forward(samples, temperature=self._args.temperature)
        reference = self._reference.forward(samples, temperature=self._args.temperature)
        return torch.stack([policy.logps, policy.values, reference.logps], 1)

    def _gather_moments(self, local_values: Tensor) -> ppo.Moments:
        local_moments = ppo.updated_moments(_EMPTY_MOMENTS, local_values)
        return reduce(ppo.merged_moments, self._context.gather_dp("moments", local_moments), _EMPTY_MOMENTS)

    def _build_shuffled_updates(self, samples: list[Sample], step: Step) -> list[list[Sample]]:
        """Divide the global step randomly into updates for each PPO epoch, and return this rank's samples of each."""
        local_indices, total = self._context.compute_local_range("completions", len(samples))
        random_state = np.random.RandomState(step.seed)
        updates = []
        for _ in range(self._args.num_ppo_epochs):
            for part in np.array_split(random_state.permutation(total), min(self._args.ppo_buffer_size, total)):
                updates.append(
                    [samples[index - local_indices.start] for index in part.tolist() if index in local_indices]
                )
        return updates

    def compute_denominators(self, samples: list[Sample]) -> dict[str, int]:
        tokens = sum(sample.supervised_token_count for sample in samples)
        return {"loss/policy_avg": tokens, "loss/value_avg": tokens}

    def compute_loss(self, samples: list[Sample]) -> dict[str, Total]:
        args = self._args
        outputs = self._policy.forward(samples, temperature=args.temperature, with_entropy=True)
        mask = outputs.mask
        log_ratio = outputs.logps - pad_per_token(samples, "old", mask.device)
        old_values = pad_per_token(samples, "values", mask.device)
        advantages = pad_per_token(samples, "advantages", mask.device)
        returns = pad_per_token(samples, "returns", mask.device)

        surrogate, is_clipped = ppo.clipped_surrogate(log_ratio.exp(), advantages, args.cliprange, args.cliprange)
        if (weights := importance_sampling.get_importance_weights(samples, mask.device)) is not None:
            surrogate = surrogate * weights
        value_loss = ppo.value_loss(outputs.values, old_values, returns, mask, args.cliprange_value)
        return {
            "loss/policy_avg": Total.of(surrogate, mask),
            "loss/value_avg": value_loss.times(args.vf_coef),
            "policy/clipfrac_avg": Total.of(is_clipped, mask),
            "policy/approxkl_avg": Total.of(log_ratio.square() / 2, mask),
            "policy/entropy_avg": Total.of(outputs.entropy, mask),
        }

    def run_preflight(self, samples: list[Sample]) -> Tensor:
        outputs = self._policy.forward([self._rollouts.build_longest_sample(sample) for sample in samples])
        return outputs.logps + outputs.values
