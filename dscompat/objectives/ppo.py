"""The losses of PPO (Schulman et al. 2017, arXiv:1707.06347) for language models.

A token outside the mask is not an action, and does not count as a time step.
"""

from __future__ import annotations

import torch
from torch import Tensor

from dscompat.objectives.total import Total

Moments = tuple[float, float, float]  # the count, the mean, and the sum of squared deviations


def whiten(values: Tensor, mask: Tensor, *, keep_mean: bool = False, moments: Moments | None = None) -> Tensor:
    """Normalize `values` to (values - mean) / sqrt(variance + 1e-8).

    Args:
        values: [completions, tokens].
        mask: True for the values to include, [completions, tokens].
        keep_mean: Whether to add the mean back.
        moments: The statistics of a larger batch. By default those of the masked values are used.

    Returns:
        The normalized values, [completions, tokens], with 0 outside the mask.
    """
    if moments is None:
        masked_values = values[mask]
        mean = masked_values.mean()
        variance = masked_values.var() if masked_values.numel() > 1 else masked_values.new_zeros(())
    else:
        count, batch_mean, squares = moments
        mean = values.new_tensor(batch_mean)
        variance = values.new_tensor(squares / max(count - 1, 1))
    whitened = (values - mean) * torch.rsqrt(variance + 1e-8)
    if keep_mean:
        whitened = whitened + mean
    return whitened * mask


def token_rewards(scores: Tensor, kl: Tensor, mask: Tensor, kl_coef: float) -> Tensor:
    """Compute -kl_coef * kl for each token, plus the score on the last masked token (Ziegler et al. 2019).

    Args:
        scores: The reward of each completion, [completions].
        kl: The KL estimate of each token, [completions, tokens].
        mask: True for actions, [completions, tokens].
        kl_coef: The coefficient of the KL penalty.

    Returns:
        The per-token rewards, [completions, tokens].
    """
    positions = torch.arange(mask.shape[1], device=mask.device)
    last_position = (positions * mask).amax(1, keepdim=True)
    return (-kl_coef * kl * mask).scatter_add(1, last_position, scores[:, None])


def generalized_advantages(
    rewards: Tensor, values: Tensor, mask: Tensor, *, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    """Compute generalized advantage estimates (equations 11 and 12 of the paper).

        delta[t] = rewards[t] + gamma * values[t + 1] - values[t]
        advantages[t] = delta[t] + gamma * lam * advantages[t + 1]
        returns[t] = advantages[t] + values[t]

    Args:
        rewards: The per-token rewards, [completions, tokens].
        values: The value estimates, [completions, tokens].
        mask: True for actions, [completions, tokens].
        gamma: The discount factor.
        lam: The lambda of GAE.

    Returns:
        The advantages, not whitened, and the returns. Both are [completions, tokens].
    """
    values = values * mask
    advantages = torch.zeros_like(rewards + values)
    next_value = next_advantage = advantages.new_zeros(len(mask))
    for position in reversed(range(mask.shape[1])):
        is_action = mask[:, position].bool()
        delta = rewards[:, position] + gamma * next_value - values[:, position]
        next_advantage = torch.where(is_action, delta + gamma * lam * next_advantage, next_advantage)
        next_value = torch.where(is_action, values[:, position], next_value)
        advantages[:, position] = next_advantage * is_action
    return advantages, advantages + values


def clipped_surrogate(
    ratio: Tensor, advantages: Tensor, low: float, high: float, *, delta: float | None = None
) -> tuple[Tensor, Tensor]:
    """Compute the clipped surrogate loss (equation 7 of the paper).

        -min(min(ratio, delta) * advantages, clip(ratio, 1 - low, 1 + high) * advantages)

    Args:
        ratio: The policy ratios, broadcastable to [completions, tokens].
        advantages: Broadcastable to [completions, tokens].
        low: The clip range below 1.
        high: The clip range above 1.
        delta: If set, bounds the loss for negative advantages too (INTELLECT-2, arXiv:2505.07291).

    Returns:
        The per-token loss, and a boolean tensor that marks where the clipped term is the larger one. Both have the
        broadcast shape of `ratio` and `advantages`.
    """
    unclipped = -advantages * (ratio if delta is None else ratio.clamp(max=delta))
    clipped = -advantages * ratio.clamp(1 - low, 1 + high)
    return torch.maximum(unclipped, clipped), clipped > unclipped


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, mask: Tensor, cliprange: float) -> Total:
    """Compute the clipped value loss of Ziegler et al. 2019.

        max((values - returns)^2, (clip(values, old_values - cliprange, old_values + cliprange) - returns)^2) / 2

    Args:
        values: The current value estimates, [completions, tokens].
        old_values: The value estimates at rollout time, [completions, tokens].
        returns: The targets, [completions, tokens].
        mask: True for actions, [completions, tokens].
        cliprange: The clip range around `old_values`.

    Returns:
        The summed loss, with the token count.
    """
    clipped_values = values.clamp(old_values - cliprange, old_values + cliprange)
    unclipped = (values - returns).square()
    clipped = (clipped_values - returns).square()
    return Total.of(0.5 * torch.maximum(unclipped, clipped), mask)


def adapted_kl_coef(kl_coef: float, kl: float, target: float, samples: int, horizon: float) -> float:
    """Compute the next KL coefficient with the adaptive controller of Ziegler et al. 2019.

        kl_coef * (1 + clip(kl / target - 1, -0.2, 0.2) * samples / horizon)

    Args:
        kl_coef: The current coefficient.
        kl: The measured KL divergence.
        target: The target KL divergence.
        samples: The number of completions since the last adaptation.
        horizon: The controller's time constant, in completions.

    Returns:
        The new coefficient.
    """
    error = min(max(kl / target - 1, -0.2), 0.2)
    return kl_coef * (1 + error * samples / horizon)


def merged_moments(first: Moments, second: Moments) -> Moments:
    """Merge the moments of two sets of values (Chan et al. 1979).

    Args:
        first: The count, mean and sum of squared deviations of one set.
        second: The same for the other set.

    Returns:
        The moments of both sets together.
    """
    first_count, first_mean, first_squares = first
    second_count, second_mean, second_squares = second
    if second_count == 0:
        return first
    count = first_count + second_count
    shift = second_mean - first_mean
    mean = first_mean + shift * second_count / count
    squares = first_squares + second_squares + shift**2 * first_count * second_count / count
    return count, mean, squares


def updated_moments(moments: Moments, scores: Tensor) -> Moments:
    """Add a batch of scores to running moments.

    Args:
        moments: The count, mean and sum of squared deviations of the previous scores.
        scores: The new scores, [completions].

    Returns:
        The moments of all scores.
    """
    double_scores = scores.double()
    squares = (double_scores - double_scores.mean()).square().sum()
    return merged_moments(moments, (len(double_scores), float(double_scores.mean()), float(squares)))
