"""Group-relative policy optimization."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dscompat._support.errors import ConfigError
from dscompat._support.log import logger
from dscompat.config.methods import GRPOConfig
from dscompat.data.batching.collate import pad_per_token, stack_field
from dscompat.data.batching.step import Step
from dscompat.data.sample import Sample
from dscompat.models.reference import Reference
from dscompat.objectives.grpo import (
    averages_over_tokens,
    clip_fractions,
    compute_deviation,
    decoupled_advantages,
    fipo_weights,
    group_advantages,
    grpo_loss,
    kl_to_reference,
    policy_ratio,
)
from dscompat.objectives.total import Total
from dscompat.rewards.inputs import encode_prompt
from dscompat.trainers.algorithms import generation_batch, importance_sampling, overlong
from dscompat.trainers.algorithms.base import Components
from dscompat.trainers.algorithms.custom_loss import LossFunction, report_replaced_settings
from dscompat.trainers.algorithms.dynamic_sampling import DynamicSampling
from dscompat.trainers.method_spec import MethodSpec


class GRPO:
    """Generates several completions per prompt, and increases the probability of those with higher rewards."""

    def __init__(self, args: GRPOConfig, components: Components) -> None:
        assert components.rollouts is not None and components.rewards is not None
        self.state: dict[str, Any] = {}
        self._args = args
        self._context = components.context
        self._batcher = components.batcher
        self._policy = components.policy
        self._reference = components.reference
        self._rollouts = components.rollouts
        self._rewards = components.rewards
        self._dynamic_sampling = DynamicSampling(self._roll_out, args, components.context)
        self._correction = importance_sampling.ImportanceSamplingCorrection(args, components)
        self._has_reported_empty_step = False

    @staticmethod
    def get_spec(args: GRPOConfig) -> MethodSpec:
        update_count = generation_batch.count_updates_per_rollout(args)
        # The loop requires complete groups in each batch, so updates that a group spans count as passes over one batch.
        updates_per_group = 1
        if update_count > 1:
            per_update = generation_batch.count_completions_per_update(args)
            updates_per_group = args.num_generations // math.gcd(per_update, args.num_generations)
        return MethodSpec(
            encode_prompt,
            args.max_prompt_length or args.max_length,
            needs_reference=args.beta > 0,
            needs_rewards=True,
            generates=True,
            completions_per_row=args.num_generations // updates_per_group,
            batches_per_step=update_count // updates_per_group,
            passes_per_step=args.num_iterations * updates_per_group,
        )

    def build_prompts(self, samples: list[Sample], step: Step) -> list[Sample]:
        return [replace(sample, group=sample.index) for sample in samples for _ in range(self._args.num_generations)]

    def prepare(self, samples: list[Sample], step: Step) -> list[list[Sample]]:
        args = self._args
        if args.dynamic_sample and step.training:
            samples = self._dynamic_sampling.roll_out(samples, step)
        else:
            samples = self._roll_out(samples, step)

        update_count = generation_batch.count_updates_per_rollout(args) if step.training else 1
        pass_count = args.num_iterations if step.training else 1
        has_old_logps = update_count * pass_count > 1 or args._has_kl_in_reward
        if has_old_logps:
            samples = self._add_logps("old", self._policy, samples, step)
        if self._reference is not None:
            samples = self._add_logps("reference", self._reference, samples, step)
        samples = self._add_advantages(samples, step)
        if not self._context.compute_local_range("rewarded completions", len(samples))[1]:
            return [] if step.training else [[]]

        generated = samples
        masks_truncated = args.mask_truncated_completions or args.overlong_filter
        if masks_truncated:
            samples = self._mask_truncated(samples, step)
        if self._rollouts.is_off_policy:
            samples = self._correction.apply(samples, step, has_old_logps=has_old_logps)
        if (
            has_old_logps and update_count * pass_count == 1
        ):  # the ratio is 1, and two forwards would only add noise to it
            samples = [sample.merge_fields(is_only_update=True) for sample in samples]

        if args.loss_type in ("dapo", "cispo", "fipo") and (masks_truncated or update_count > 1):
            samples = self._add_mean_length(samples, samples if args.mask_truncated_completions else generated)
        updates = generation_batch.split_into_updates(samples, update_count, step, self._context)
        if args.loss_type == "bnpo" and masks_truncated:
            updates = [self._add_mean_length(update, update) for update in updates]
        return updates * pass_count

    def _roll_out(self, samples: list[Sample], step: Step) -> list[Sample]:
        samples = self._rollouts.collect(self.build_prompts(samples, step), step)
        if self._args.dynamic_sample:  # suppresses the warning about equal rewards, which are expected here
            step = replace(step, training=False)
        rewards, per_function_rewards = self._rewards.compute_rewards(samples, step)
        if self._args._is_gdpo:
            samples = [
                sample.merge_fields(each_reward=row)
                for sample, row in zip(samples, per_function_rewards.tolist(), strict=True)
            ]
        if self._args.reward_clip_range:
            rewards = rewards.clamp(*self._args.reward_clip_range)
        pairs = zip(samples, rewards.tolist(), strict=True)
        return [sample.merge_fields(total_reward=reward) for sample, reward in pairs]

    def _add_logps(self, name: str, model: Reference, samples: list[Sample], step: Step) -> list[Sample]:
        def compute(batch: list[Sample]) -> Tensor:
            return model.forward(batch, temperature=self._args.temperature).logps

        rows = self._batcher.map_no_grad(f"the {name} policy", samples, step, compute)
        return [sample.merge_per_token_values(**{name: row}) for sample, row in zip(samples, rows, strict=True)]

    def _add_advantages(self, samples: list[Sample], step: Step) -> list[Sample]:
        """Add advantages, and drop the samples without a reward, which count neither in their group nor in the loss."""
        args = self._args
        groups = self._gather_groups("rewards", [sample.fields["total_reward"] for sample in samples])
        is_unrewarded = groups.isnan()
        rewarded = groups[~is_unrewarded.all(1)]
        step.metrics.add_values("reward_std", compute_deviation(rewarded, 1).view(-1))
        is_constant = rewarded.nan_to_num(-math.inf).amax(1) == rewarded.nan_to_num(math.inf).amin(1)
        step.metrics.add_values("frac_reward_zero_std", is_constant)
        if args._has_kl_in_reward:
            token_kl = pad_per_token(samples, "old") - pad_per_token(samples, "reference")
            groups = groups - args.beta * self._gather_groups("the KL", token_kl.sum(1).tolist())

        if args._is_gdpo:
            per_function_rewards = self._context.gather_local_batches(
                "each reward", [sample.fields["each_reward"] for sample in samples]
            )
            advantages = decoupled_advantages(
                torch.tensor(per_function_rewards).view(*groups.shape, -1), self._rewards.weights
            )
            samples = [sample.merge_fields(each_reward=None) for sample in samples]  # a checkpoint cannot hold NaN
        else:
            advantages = group_advantages(groups, baseline=args.baseline, scale=args._reward_scaling)
        advantages = advantages.masked_fill(is_unrewarded, math.nan).view(-1)
        if args.normalize_advantages:
            advantages = (advantages - advantages.nanmean()) / (compute_deviation(advantages, 0) + 1e-4)
        indices, _ = self._context.compute_local_range("rewards", len(samples))
        local_slice = slice(indices.start, indices.stop)
        triples = zip(
            samples, advantages[local_slice].tolist(), is_unrewarded.view(-1)[local_slice].tolist(), strict=True
        )
        return [
            sample.merge_fields(advantage=advantage)
            for sample, advantage, has_no_reward in triples
            if not has_no_reward
        ]

    def _gather_groups(self, operation_name: str, local_values: list[float]) -> Tensor:
        """Gather `local_values` from all ranks. Shape: [prompts, generations]."""
        return torch.tensor(self._context.gather_local_batches(operation_name, local_values)).view(
            -1, self._args.num_generations
        )

    def _mask_truncated(self, samples: list[Sample], step: Step) -> list[Sample]:
        samples = [overlong.mask_if_truncated(sample) for sample in samples]
        has_tokens = self._context.gather_dp(
            "the presence of supervised tokens", any(sample.supervised_token_count for sample in samples)
        )
        if step.training and not any(has_tokens) and not self._has_reported_empty_step:
            self._has_reported_empty_step = True
            logger.warning(
                f"all completions of step {step.index} were truncated, so none is trained on. "
                "Raise max_completion_length."
            )
        return samples

    def _add_mean_length(self, samples: list[Sample], counted: list[Sample]) -> list[Sample]:
        """Add the mean supervised length of `counted`, which may span several updates or have no supervised tokens."""
        lengths = self._context.gather_local_batches("lengths", [sample.supervised_token_count for sample in counted])
        return [sample.merge_fields(mean_length=max(sum(lengths), 1) / len(lengths)) for sample in samples]

    def compute_denominators(self, samples: list[Sample]) -> dict[str, int]:
        if samples and averages_over_tokens(self._args.loss_type) and "mean_length" not in samples[0].fields:
            return {"loss/policy": sum(sample.supervised_token_count for sample in samples)}
        return {"loss/policy": len(samples)}

    def compute_loss(self, samples: list[Sample]) -> dict[str, Total]:
        args = self._args
        outputs = self._policy.forward(samples, temperature=args.temperature, with_entropy=True)
        mask = outputs.mask
        fields = samples[0].fields
        per_token = samples[0].completions[0].per_token
        old = reference = outputs.logps.detach()
        if "old" in per_token and "is_only_update" not in fields:
            old = pad_per_token(samples, "old", mask.device)
        if "reference" in per_token:
            reference = pad_per_token(samples, "reference", mask.device)
        advantages = stack_field(samples, "advantage", mask.device)
        weights = importance_sampling.get_importance_weights(samples, mask.device)
        kl_weights = (
            weights if args.rollout_importance_sampling_mode else None
        )  # as in ms-swift; TRL's KL is unweighted
        if args.loss_type == "fipo":
            weights = self._compute_fipo_weights(outputs.logps - old, advantages, mask) * (
                1 if weights is None else weights
            )

        policy_loss = grpo_loss(
            outputs.logps,
            old,
            reference,
            advantages,
            mask,
            kind=args.loss_type,
            beta=0.0 if args._has_kl_in_reward else args.beta,
            clip=args._clip_range,
            max_tokens=args.max_completion_length,
            weigh_kl=args.use_bias_correction_kl,
            level=args.importance_sampling_level,
            delta=args.delta,
            sapo_temperatures=(args.sapo_temperature_pos, args.sapo_temperature_neg),
            weights=weights,
            kl_weights=kl_weights,
            mean_length=fields.get("mean_length"),
            max_kl=args.max_token_kl,
        )
        level = "product" if args.loss_type == "rloo" else args.importance_sampling_level
        ratio = policy_ratio(outputs.logps.detach(), old, mask, level=level)
        totals = {"loss/policy": policy_loss, "entropy": Total.of(outputs.entropy, mask)}
        totals |= clip_fractions(ratio, advantages, mask, kind=args.loss_type, clip=args._clip_range)
        if args.beta:
            totals["kl"] = Total.of(kl_to_reference(outputs.logps, reference), mask)
        return totals

    def _compute_fipo_weights(self, log_ratio: Tensor, advantages: Tensor, mask: Tensor) -> Tensor:
        args = self._args
        clip_range = args.fipo_clip_range or math.inf
        return fipo_weights(
            log_ratio,
            advantages,
            mask,
            half_life=args.fipo_decay_rate,
            bounds=(1 if args.fipo_clip_range and args.fipo_clip_high_only else 1 - clip_range, 1 + clip_range),
            safe_ratio=args.fipo_safety_threshold,
            delta=args.delta,
        )

    def run_preflight(self, samples: list[Sample]) -> Tensor:
        return self._policy.forward([self._rollouts.build_longest_sample(sample) for sample in samples]).logps


class CustomLossGRPO(GRPO):
    """GRPO's rollouts and advantages, trained with `loss_func`."""

    def __init__(self, args: GRPOConfig, components: Components) -> None:
        super().__init__(args, components)
        report_replaced_settings(args)
        self._function = self._build_loss_function(args)

    @staticmethod
    def _build_loss_function(args: GRPOConfig) -> LossFunction:
        return LossFunction(args, extra_inputs=("advantages", "old_logps"))

    @staticmethod
    def get_spec(args: GRPOConfig) -> MethodSpec:
        function = CustomLossGRPO._build_loss_function(args)
        needs_reference = function.needs_reference or args._has_kl_in_reward
        if args.beta and not needs_reference:
            raise ConfigError(
                "'beta' is above 0, but 'loss_func' takes no ref_logps. Add that parameter, or set beta to 0."
            )
        return replace(GRPO.get_spec(args), encode=function.wrap_encode(encode_prompt), needs_reference=needs_reference)

    def compute_denominators(self, samples: list[Sample]) -> dict[str, int]:
        return self._function.compute_denominators(samples)

    def compute_loss(self, samples: list[Sample]) -> dict[str, Total]:
        outputs = self._policy.forward(samples, temperature=self._args.temperature, with_entropy=True)
        logps = outputs.logps
        if (weights := importance_sampling.get_importance_weights(samples, logps.device)) is not None:
            logps = logps.detach() + weights * (logps - logps.detach())  # each token's gradient gets its weight
        return self._function.compute_totals(samples, logps, outputs.mask) | {
            "entropy": Total.of(outputs.entropy, outputs.mask)
        }
