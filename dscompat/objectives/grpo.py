"""The loss of GRPO (Shao et al. 2024, arXiv:2402.03300), and its variants."""

from __future__ import annotations

import torch
from torch import Tensor

from dscompat.objectives.ppo import clipped_surrogate
from dscompat.objectives.total import Total


def group_advantages(rewards: Tensor, *, baseline: str, scale: str) -> Tensor:
    """Compute each reward's advantage relative to the other completions of its prompt.

        (reward - baseline) / (standard deviation + 1e-4)

    Args:
        rewards: [prompts, generations]. A NaN reward is excluded from all statistics, and stays NaN.
        baseline: `mean` for the group mean, or `rloo` for the mean of the group's other rewards (Ahmadian et al. 2024).
            `reinforce_plus_plus` subtracts the group mean, and computes the deviation after that (Hu et al. 2025,
            arXiv:2501.03262).
        scale: The scope of the standard deviation, `group` or `batch`. `none` skips the division.

    Returns:
        The advantages, [prompts, generations].
    """
    generation_counts = (~rewards.isnan()).sum(1, keepdim=True)
    advantages = rewards - rewards.nanmean(1, keepdim=True)
    if baseline == "rloo":
        advantages = advantages * generation_counts / (generation_counts - 1).clamp(min=1)
    if scale == "none":
        return advantages
    deviation_input = advantages if baseline == "reinforce_plus_plus" else rewards
    deviation = compute_deviation(deviation_input if scale == "group" else deviation_input.reshape(1, -1), 1)
    return advantages / (deviation + 1e-4)


def compute_deviation(values: Tensor, dim: int) -> Tensor:
    """Compute the sample standard deviation, ignoring NaN values.

    Args:
        values: A tensor of any shape.
        dim: The dimension to reduce.

    Returns:
        A tensor of the shape of `values`, with size 1 in `dim`.
    """
    squares = (values - values.nanmean(dim, keepdim=True)).square().nansum(dim, keepdim=True)
    return (squares / ((~values.isnan()).sum(dim, keepdim=True) - 1).clamp(min=1)).sqrt()


def decoupled_advantages(rewards: Tensor, weights: Tensor) -> Tensor:
    """Compute the advantages of GDPO (Liu et al. 2026, arXiv:2601.05242).

    Each reward is standardized within its group, and their weighted sum within the batch, so that a reward with a wide
    range does not dominate the others.

    Args:
        rewards: [prompts, generations, rewards], with NaN where a reward returned None.
        weights: The weight of each reward, [rewards].

    Returns:
        The advantages, [prompts, generations].
    """
    scores = _standardize(rewards, 1)
    summed = (scores * weights).nansum(2).masked_fill(rewards.isnan().all(2), torch.nan)
    return _standardize(summed.view(-1), 0).view_as(summed).nan_to_num()


def _standardize(values: Tensor, dim: int) -> Tensor:
    return (values - values.nanmean(dim, keepdim=True)) / (compute_deviation(values, dim) + 1e-4)


def kl_to_reference(logps: Tensor, reference: Tensor) -> Tensor:
    """Estimate the KL divergence with Schulman's k3 estimator (equation 4 of the paper).

        exp(d) - d - 1,  d = reference - logps

    Args:
        logps: The policy's log-probabilities, [completions, tokens].
        reference: The reference model's log-probabilities, [completions, tokens].

    Returns:
        The non-negative estimate, [completions, tokens].
    """
    log_ratio = reference - logps
    return torch.expm1(log_ratio) - log_ratio


def overlong_penalty(lengths: Tensor, max_length: int, cache_length: int) -> Tensor:
    """Compute the soft overlong punishment, equation 13 of DAPO (Yu et al. 2025, arXiv:2503.14476).

        clip((max_length - cache_length - lengths) / cache_length, -1, 0)

    Args:
        lengths: Token counts, [completions].
        max_length: The length at which the penalty reaches -1.
        cache_length: The number of tokens before `max_length` over which the penalty falls from 0.

    Returns:
        The penalties, [completions].
    """
    return ((max_length - cache_length - lengths) / cache_length).clamp(-1, 0)


def policy_ratio(logps: Tensor, old_logps: Tensor, mask: Tensor, *, level: str = "token") -> Tensor:
    """Compute the ratio of the policy's probability to the old policy's.

        exp(logps - old_logps)

    Args:
        logps: The policy's log-probabilities, [completions, tokens].
        old_logps: The old policy's log-probabilities, [completions, tokens].
        mask: True for trained tokens, [completions, tokens].
        level: `token` for each token's ratio. `sequence` for their geometric mean over a completion (GSPO, Zheng et al.
            2025, arXiv:2507.18071). `sequence_token` for that value with per-token gradients (GSPO-token). `product`
            for their product over a completion.

    Returns:
        The ratios: [completions, 1] for `sequence` and `product`, otherwise [completions, tokens].
    """
    log_ratio = logps - old_logps
    if level == "token":
        return log_ratio.exp()
    total = log_ratio.where(mask, 0.0).sum(1, keepdim=True)
    if level == "product":
        return total.exp()
    mean = total / mask.sum(1, keepdim=True).clamp(min=1)
    if level == "sequence":
        return mean.exp()
    return (mean.detach() + (logps - logps.detach())).exp()


def cispo_surrogate(ratio: Tensor, logps: Tensor, advantages: Tensor, cap: float) -> Tensor:
    """Compute the surrogate loss of CISPO (MiniMax 2025, arXiv:2506.13585).

        -stop_gradient(min(ratio, cap)) * advantages * logps

    Args:
        ratio: The policy ratios, broadcastable to [completions, tokens].
        logps: The policy's log-probabilities, [completions, tokens].
        advantages: Broadcastable to [completions, tokens].
        cap: The upper bound of the ratio. A capped token keeps its gradient.

    Returns:
        The per-token loss, [completions, tokens].
    """
    return -ratio.detach().clamp(max=cap) * advantages * logps


def sapo_surrogate(ratio: Tensor, advantages: Tensor, positive: float, negative: float) -> Tensor:
    """Compute the surrogate loss of SAPO (Gao et al. 2025, arXiv:2511.20347), a smooth gate instead of a clip.

        -sigmoid(t * (ratio - 1)) * 4 / t * advantages,  t = positive if advantages > 0 else negative

    Args:
        ratio: The policy ratios, broadcastable to [completions, tokens].
        advantages: Broadcastable to [completions, tokens].
        positive: The gate's temperature for positive advantages.
        negative: The gate's temperature for all other advantages.

    Returns:
        The per-token loss, in the broadcast shape of `ratio` and `advantages`.
    """
    temperature = torch.where(advantages > 0, positive, negative)
    return -torch.sigmoid(temperature * (ratio - 1)) * 4 / temperature * advantages


def fipo_weights(
    log_ratio: Tensor,
    advantages: Tensor,
    mask: Tensor,
    *,
    half_life: float,
    bounds: tuple[float, float],
    safe_ratio: float,
    delta: float | None,
) -> Tensor:
    """Compute the token weights of FIPO (Ma et al. 2026, arXiv:2603.19835).

    A token's weight increases if the tokens after it have become more probable:

        clip(exp(sum over k >= t of 2 ** ((t - k) / half_life) * log_ratio[k]), *bounds)

    Args:
        log_ratio: The log of the policy ratios, [completions, tokens].
        advantages: [completions].
        mask: True for trained tokens, [completions, tokens].
        half_life: The distance, in tokens, at which a later token's contribution halves.
        bounds: The minimum and maximum weight.
        safe_ratio: With a negative advantage, a token whose ratio exceeds this has its weight clamped to [0.8, 1].
        delta: A token whose ratio exceeds this is excluded from the sum. None excludes no token.

    Returns:
        The weights, [completions, tokens], without a gradient.
    """
    log_ratio = log_ratio.detach()
    ratio = log_ratio.exp()
    future_sum = log_ratio.where(mask & (ratio <= (delta or torch.inf)), 0.0)
    # Each iteration doubles the number of later tokens in a token's sum.
    for exponent in range((future_sum.shape[1] - 1).bit_length()):
        offset = 2**exponent
        future_sum = future_sum + 2 ** (-offset / half_life) * torch.nn.functional.pad(
            future_sum[:, offset:], (0, offset)
        )
    weights = future_sum.exp().clamp(*bounds)
    return weights.where((advantages[:, None] >= 0) | (ratio <= safe_ratio), weights.clamp(0.8, 1))


def averages_over_tokens(kind: str) -> bool:
    """Return whether `grpo_loss` averages over tokens.

    Args:
        kind: A loss type of `grpo_loss`.

    Returns:
        True if the loss is normalized by the token count, and False if by the completion count.
    """
    return kind in ("dapo", "bnpo", "cispo", "fipo")


def grpo_loss(
    logps: Tensor,
    old_logps: Tensor,
    reference: Tensor,
    advantages: Tensor,
    mask: Tensor,
    *,
    kind: str,
    beta: float,
    clip: tuple[float, float],
    max_tokens: int,
    weigh_kl: bool = True,
    level: str = "token",
    delta: float | None = None,
    sapo_temperatures: tuple[float, float] = (1.0, 1.05),
    weights: Tensor | None = None,
    kl_weights: Tensor | None = None,
    mean_length: float | None = None,
    max_kl: float | None = None,
) -> Total:
    """Compute the loss of GRPO (equation 3 of the paper) or of a variant. For each token:

        -min(ratio * A, clip(ratio, 1 - low, 1 + high) * A) * weights + beta * KL * kl_weights

    The loss types are:

    - `dapo` and `bnpo` average over all tokens (Yu et al. 2025).
    - `grpo` averages within each completion first.
    - `dr_grpo` divides each completion's sum by `max_tokens` (Liu et al. 2025).
    - `cispo` uses `cispo_surrogate`, capped at `high`, and averages like `dapo`.
    - `sapo` uses `sapo_surrogate`, and averages like `grpo`.
    - `rloo` uses the `product` ratio of each completion, and averages like `grpo` (Ahmadian et al. 2024).
    - `fipo` is `dapo`, with `fipo_weights` included in `weights` by the caller.

    Args:
        logps: The policy's log-probabilities, [completions, tokens].
        old_logps: The old policy's log-probabilities, [completions, tokens].
        reference: The reference model's log-probabilities, [completions, tokens]. Unused if `beta` is 0.
        advantages: A in the formula, [completions].
        mask: True for trained tokens, [completions, tokens].
        kind: The loss type.
        beta: The coefficient of the KL term.
        clip: `(low, high)` in the formula.
        max_tokens: The divisor of `dr_grpo`.
        weigh_kl: Whether each token's KL is multiplied by its token-level ratio.
        level: The `level` of `policy_ratio`.
        delta: The upper bound of the unclipped ratio (INTELLECT-2, arXiv:2505.07291).
        sapo_temperatures: `(positive, negative)` of `sapo_surrogate`.
        weights: Multipliers of the policy term, broadcastable to [completions, tokens].
        kl_weights: Multipliers of the KL term, broadcastable to [completions, tokens].
        mean_length: If set, an average over all tokens counts this many tokens for each completion.
        max_kl: The upper bound of each token's KL.

    Returns:
        The summed loss, with its count of tokens or completions.
    """
    ratio = policy_ratio(logps, old_logps, mask, level="product" if kind == "rloo" else level)
    advantages = advantages[:, None]
    if kind == "cispo":
        per_token = cispo_surrogate(ratio, logps, advantages, clip[1])
    elif kind == "sapo":
        per_token = sapo_surrogate(ratio, advantages, *sapo_temperatures)
    else:
        per_token, _ = clipped_surrogate(ratio, advantages, *clip, delta=delta)
    if weights is not None:
        per_token = per_token * weights

    if beta:
        if max_kl is None:
            penalty = beta * kl_to_reference(logps, reference)
        else:  # an infinite term would give NaN in the backward pass, even under the cap
            penalty = beta * kl_to_reference(logps.clamp(min=reference - 50), reference).clamp(max=max_kl)
        if weigh_kl:
            penalty = penalty * policy_ratio(logps, old_logps, mask)
        per_token = per_token + (penalty if kl_weights is None else penalty * kl_weights)

    length: Tensor | float
    if averages_over_tokens(kind):
        if mean_length is None:
            return Total.of(per_token, mask)
        length = mean_length
    else:
        length = max_tokens if kind == "dr_grpo" else mask.sum(1).clamp(min=1)
    return Total.of((per_token * mask).sum(1) / length)


def clip_fractions(
    ratio: Tensor, advantages: Tensor, mask: Tensor, *, kind: str, clip: tuple[float, float]
) -> dict[str, Total]:
    """Compute how often `grpo_loss` clips the ratio.

    Args:
        ratio: The result of `policy_ratio`. If it is [completions, 1], completions are counted instead of tokens.
        advantages: [completions].
        mask: True for trained tokens, [completions, tokens].
        kind: The loss type of `grpo_loss`.
        clip: `(low, high)`, as in `grpo_loss`.

    Returns:
        The clipped and total counts, by metric name. Empty for `sapo`, which does not clip.
    """
    if kind == "sapo":
        return {}
    low, high = clip
    advantages = advantages[:, None]
    if ratio.shape != mask.shape:
        mask = mask.any(1, keepdim=True)
    if kind == "cispo":
        return {"cispo_clip_ratio": Total.of((ratio > high) & (advantages > 0), mask)}
    is_low = (ratio < 1 - low) & (advantages < 0)
    is_high = (ratio > 1 + high) & (advantages > 0)
    return {
        "clip_ratio/low_mean": Total.of(is_low, mask),
        "clip_ratio/high_mean": Total.of(is_high, mask),
        "clip_ratio/region_mean": Total.of(is_low | is_high, mask),
    }
