"""Measurement and correction of the mismatch between the sampling policy and the trained policy."""

from __future__ import annotations

import torch
from torch import Tensor

from dscompat._support.errors import RolloutError
from dscompat._support.log import logger
from dscompat.config.methods import GRPOConfig, PPOConfig
from dscompat.data.batching.collate import build_loss_mask, pad_per_token
from dscompat.data.batching.step import Step
from dscompat.data.sample import Sample
from dscompat.distributed.context import SharedError
from dscompat.objectives.importance_sampling import geometric_importance_weights, importance_weights
from dscompat.trainers.algorithms.base import Components

_WEIGHTS_FIELD = "importance_weights"  # a per-token field
_LOW_MEAN_WEIGHT = 0.25  # the mean is approximately 1 if the two policies are close
# Mean log-prob differences that exceed rounding error, which is near 1e-5 in fp32 and 0.01 to 0.1 in 16 bits.
_FP32_LOGP_TOLERANCE = 0.02
_HALF_PRECISION_LOGP_TOLERANCE = 0.5


def log_logp_difference(samples: list[Sample], step: Step, components: Components) -> None:
    """Log the sampler's log-prob error, with one forward pass without gradients. Call on all ranks."""
    _log_difference(_compute_trainer_logps(samples, step, components), samples, step, components)


class ImportanceSamplingCorrection:
    """Logs the same metrics as `log_logp_difference`, and adds importance weights if the settings enable them."""

    def __init__(self, args: GRPOConfig | PPOConfig, components: Components) -> None:
        self._args = args
        self._components = components
        self._has_reported_low_weights = False

    def apply(self, samples: list[Sample], step: Step, *, has_old_logps: bool) -> list[Sample]:
        """Return `samples` with their importance weights, if enabled. Call on all ranks.

        With `has_old_logps`, `per_token["old"]` at the sampling temperature may save a forward pass.
        """
        args = self._args
        if has_old_logps and _get_sampler_temperature(self._components) == args.temperature:
            logps = pad_per_token(samples, "old")
        else:
            logps = _compute_trainer_logps(samples, step, self._components)
        _log_difference(logps, samples, step, self._components)

        mask = build_loss_mask(samples)
        sampling_logps = pad_per_token(samples, "sampling_logps")
        if mode := args.rollout_importance_sampling_mode:
            threshold = args.rollout_importance_sampling_threshold
            weights, is_out_of_bounds = geometric_importance_weights(
                logps, sampling_logps, mask, mode=mode, high=threshold
            )
        elif args.vllm_importance_sampling_correction:
            mode = args.vllm_importance_sampling_mode
            low, high = args._ratio_bounds
            weights, is_out_of_bounds = importance_weights(logps, sampling_logps, mask, mode=mode, low=low, high=high)
        else:
            return samples

        valid_mask = mask if weights.shape == mask.shape else mask.any(1, keepdim=True)
        self._log_weights(weights[valid_mask], is_out_of_bounds.expand_as(valid_mask)[valid_mask], step)
        rows = weights.expand_as(mask)
        return [
            sample.merge_per_token_values(**{_WEIGHTS_FIELD: row}) for sample, row in zip(samples, rows, strict=True)
        ]

    def _log_weights(self, weights: Tensor, is_out_of_bounds: Tensor, step: Step) -> None:
        step.metrics.add_values("sampling/importance_sampling_ratio/mean", weights)
        step.metrics.add_values("sampling/frac_modified_importance_sampling_ratio", is_out_of_bounds)
        local_stats = (
            [(float(weights.min()), float(weights.max()), float(weights.sum()), len(weights))] if len(weights) else []
        )
        rank_stats = self._components.context.gather_local_batches("importance weights", local_stats)
        if not rank_stats:
            return
        # Metrics are averaged over the ranks, so all must log the same minimum and maximum.
        minima, maxima, sums, counts = zip(*rank_stats, strict=True)
        step.metrics.add("sampling/importance_sampling_ratio/min", min(minima))
        step.metrics.add("sampling/importance_sampling_ratio/max", max(maxima))

        mean = sum(sums) / sum(counts)
        if step.training and mean < _LOW_MEAN_WEIGHT and not self._has_reported_low_weights:
            self._has_reported_low_weights = True
            setting_prefix = "rollout" if self._args.rollout_importance_sampling_mode else "vllm"
            logger.warning(
                f"the importance weights of step {step.index} average {mean:.2g}, so it trains little. Check "
                "sampling/sampling_logp_difference/mean, and for long completions or a high max_staleness use "
                f"{setting_prefix}_importance_sampling_mode: token_truncate."
            )


def get_importance_weights(samples: list[Sample], device: torch.device) -> Tensor | None:
    """Return a micro-batch's importance weights, or None if it has none. Shape: [completions, tokens]."""
    is_corrected = _WEIGHTS_FIELD in samples[0].completions[0].per_token
    return pad_per_token(samples, _WEIGHTS_FIELD, device) if is_corrected else None


def _get_sampler_temperature(components: Components) -> float:
    """Return the temperature at which the sampler reports log-probs. vLLM may use 1 at any sampling temperature."""
    assert components.rollouts is not None
    return components.rollouts.generator.logps_temperature


def _compute_trainer_logps(samples: list[Sample], step: Step, components: Components) -> Tensor:
    """Compute the policy's log-probs at the sampler's temperature. Shape: [completions, tokens]."""
    temperature = _get_sampler_temperature(components)

    def compute(batch: list[Sample]) -> Tensor:
        return components.policy.forward(batch, temperature=temperature).logps

    rows = components.batcher.map_no_grad("the sampled tokens", samples, step, compute)
    return pad_per_token(
        [sample.merge_per_token_values(logps=row) for sample, row in zip(samples, rows, strict=True)], "logps"
    )


def _log_difference(logps: Tensor, samples: list[Sample], step: Step, components: Components) -> None:
    difference = (logps - pad_per_token(samples, "sampling_logps")).abs()
    is_valid = build_loss_mask(samples) & ~difference.isnan()
    valid_differences = difference[is_valid]
    step.metrics.add_values("sampling/sampling_logp_difference/mean", valid_differences)
    local_maximum = [float(valid_differences.max())] if len(valid_differences) else []
    if maxima := components.context.gather_local_batches("the largest difference", local_maximum):
        step.metrics.add("sampling/sampling_logp_difference/max", max(maxima))

    assert components.rollouts is not None
    is_on_policy = torch.tensor([components.rollouts.is_on_policy(sample) for sample in samples], dtype=torch.bool)
    _check_sampler_weights(difference[is_valid & is_on_policy[:, None]], components)


def _check_sampler_weights(differences: Tensor, components: Components) -> None:
    """Raise if the sampler missed a weight update or runs another model, which importance sampling would hide."""
    assert components.rollouts is not None
    rank_stats = components.context.gather_dp("the differences", (float(differences.sum()), len(differences)))
    mean = sum(total for total, _ in rank_stats) / max(1, sum(count for _, count in rank_stats))
    if mean > (_FP32_LOGP_TOLERANCE if components.rollouts.generator.is_fp32 else _HALF_PRECISION_LOGP_TOLERANCE):
        raise SharedError.from_category(
            RolloutError,
            f"The generator does not hold the policy's weights: its log-probs differ from the trainer's by {mean:.2g} "
            "on average. Check that nothing else updates the vLLM server, or try vllm_enable_lora: false, "
            "vllm_model_impl: transformers, or use_vllm: false.",
        )
