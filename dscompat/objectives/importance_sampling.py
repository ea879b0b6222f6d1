"""Importance weights, which correct a policy gradient for completions sampled by a slightly different policy.

A token outside the mask, or whose sampling log-probability is NaN, has the ratio 1.
"""

from __future__ import annotations

import math

from torch import Tensor


def importance_weights(
    logps: Tensor, sampling_logps: Tensor, mask: Tensor, *, mode: str, low: float | None, high: float | None
) -> tuple[Tensor, Tensor]:
    """Compute truncated (Ionides 2008) or masked importance weights, as TRL defines them.

        ratio = exp(logps - sampling_logps)

    Args:
        logps: The trainer's log-probabilities, [completions, tokens].
        sampling_logps: The sampler's log-probabilities, [completions, tokens].
        mask: True for trained tokens, [completions, tokens].
        mode: `token_truncate`, `token_mask`, `sequence_truncate` or `sequence_mask`. The `token_` modes use each
            token's ratio, and the `sequence_` modes the product over the completion. A ratio outside [low, high] is
            clamped with `_truncate`, and set to 0 with `_mask`.
        low: The lower bound of the ratio, or None.
        high: The upper bound of the ratio, or None.

    Returns:
        The weights, and a boolean tensor that marks ratios outside the bounds. Both are [completions, tokens] in the
        `token_` modes, and [completions, 1] in the `sequence_` modes.
    """
    log_ratio = _compute_log_ratio(logps, sampling_logps, mask)
    if mode.startswith("sequence"):
        log_ratio = log_ratio.sum(1, keepdim=True)
    ratio = log_ratio.exp()
    bounded = ratio.clamp(low or 0.0, math.inf if high is None else high)
    is_outside = bounded != ratio
    if mode.endswith("truncate"):
        return bounded, is_outside
    return ratio.masked_fill(is_outside, 0.0), is_outside


def geometric_importance_weights(
    logps: Tensor, sampling_logps: Tensor, mask: Tensor, *, mode: str, high: float
) -> tuple[Tensor, Tensor]:
    """Compute importance weights as ms-swift defines them: a completion's ratio is the geometric mean.

        ratio = exp(mean(logps - sampling_logps))

    Args:
        logps: The trainer's log-probabilities, [completions, tokens].
        sampling_logps: The sampler's log-probabilities, [completions, tokens].
        mask: True for trained tokens, [completions, tokens].
        mode: The `token_` modes are those of `importance_weights`. `sequence_truncate` gives min(ratio, high).
            `sequence_mask` gives 0 for a completion whose ratio exceeds `high`, and otherwise each token's ratio.
        high: The upper bound of the ratio.

    Returns:
        The weights, and a boolean tensor that marks ratios above `high`. Both are [completions, tokens] in the `token_`
        modes, and [completions, 1] in the `sequence_` modes, except that the weights of `sequence_mask` are per token.
    """
    if mode.startswith("token"):
        return importance_weights(logps, sampling_logps, mask, mode=mode, low=None, high=high)
    log_ratio = _compute_log_ratio(logps, sampling_logps, mask).clamp(-20, 20)  # `high` does not bound single tokens
    ratio = (log_ratio.sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)).exp()
    is_outside = ratio > high
    if mode.endswith("truncate"):
        return ratio.clamp(max=high), is_outside
    return log_ratio.exp().masked_fill(is_outside, 0.0), is_outside


def _compute_log_ratio(logps: Tensor, sampling_logps: Tensor, mask: Tensor) -> Tensor:
    return (logps - sampling_logps).where(mask & ~sampling_logps.isnan(), 0.0)
