"""The loss of KTO (Ethayarajh et al. 2024, arXiv:2402.01306)."""

from __future__ import annotations

import torch
from torch import Tensor

from dscompat.objectives.total import Total


def kl_estimate(mismatched: Tensor, mismatched_reference: Tensor) -> Tensor:
    """Estimate the paper's reference point from completions that are paired with another row's prompt.

        max(0, mean(mismatched - mismatched_reference))

    Args:
        mismatched: The policy's log-probabilities, summed over each mismatched completion, [completions].
        mismatched_reference: The same for the reference model, [completions].

    Returns:
        A scalar tensor.
    """
    return (mismatched - mismatched_reference).mean().clamp(min=0)


def kto_loss(
    logps: Tensor, reference: Tensor, desirable: Tensor, kl: float, *, beta: float, weights: tuple[float, float]
) -> Total:
    """Compute the KTO loss. With gain = beta * (logps - reference - kl):

        weights[0] * (1 - sigmoid(gain))   for a desirable completion
        weights[1] * (1 - sigmoid(-gain))  for an undesirable one

    Args:
        logps: The policy's log-probabilities, summed over each completion, [completions].
        reference: The same for the reference model, [completions].
        desirable: Boolean labels, [completions].
        kl: The reference point, from `kl_estimate`.
        beta: The scale of the log-ratio.
        weights: The weights of desirable and of undesirable completions.

    Returns:
        The summed loss, with the completion count.
    """
    gain = beta * (logps - reference - kl)
    desirable_loss = weights[0] * torch.sigmoid(-gain)
    undesirable_loss = weights[1] * torch.sigmoid(gain)
    return Total.of(torch.where(desirable, desirable_loss, undesirable_loss))
