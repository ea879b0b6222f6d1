"""Losses over preference pairs. In tensors of shape [pairs, 2], the chosen completion comes first."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from dscompat.objectives.total import Total

LOSS_TYPES_WITH_REFERENCE = tuple(
    "sigmoid robust hinge ipo sigmoid_norm exo_pair discopop apo_zero apo_down bco_pair nca_pair sppo_hard".split()
)


def _compute_gap(values: Tensor) -> Tensor:
    return values[:, 0] - values[:, 1]


def _compute_logistic_loss(margin: Tensor, smoothing: float) -> Tensor:
    return -(1 - smoothing) * logsigmoid(margin) - smoothing * logsigmoid(-margin)


def _compute_pointwise_loss(loss_type: str, rewards: Tensor, beta: float, shift: float) -> Tensor:
    """Compute a loss that depends on both implicit rewards, not only on their difference."""
    chosen, rejected = rewards.unbind(1)
    if loss_type == "apo_zero":
        return torch.sigmoid(-chosen) + torch.sigmoid(rejected)
    if loss_type == "apo_down":
        return torch.sigmoid(chosen) + torch.sigmoid(rejected - chosen)
    if loss_type == "bco_pair":
        return -logsigmoid(chosen - shift) - logsigmoid(shift - rejected)
    if loss_type == "nca_pair":
        return -logsigmoid(chosen) - logsigmoid(-rewards).mean(1)
    if loss_type == "sppo_hard":
        return ((chosen - 0.5).square() + (rejected + 0.5).square()) / beta**2
    raise ValueError(loss_type)


def dpo_loss(
    kind: str,
    logps: Tensor,
    reference: Tensor,
    lengths: Tensor,
    *,
    beta: float,
    smoothing: float = 0,
    gamma: float = 0,
    tau: float = 0.05,
    shift: float = 0,
) -> Total:
    """Compute the loss of DPO or of a variant.

    With gap(x) = x[chosen] - x[rejected], m = beta * gap(logps - reference) and e = smoothing:

    sigmoid  -(1 - e) logsigmoid(m) - e logsigmoid(-m)                Rafailov et al. 2023; Mitchell 2023 for e > 0
    robust   (-(1 - e) logsigmoid(m) + e logsigmoid(-m)) / (1 - 2e)   Chowdhury et al. 2024
    hinge    max(0, 1 - m)                                            Liu et al. 2023 (RSO)
    ipo      (gap((logps - reference) / lengths) - 1 / (2 beta))^2    Azar et al. 2023, per token as in TRL
    simpo    as sigmoid, with m = beta * gap(p) - gamma               Meng et al. 2024; p = logps / lengths
    orpo     -p[chosen] - beta logsigmoid(gap(p - log(1 - exp(p))))   Hong et al. 2024

    odds_ratio    orpo without its first term
    cpo           as sigmoid, with m = beta * gap(logps)               Xu et al. 2024
    sigmoid_norm  -logsigmoid(beta * gap((logps - reference) / lengths))
    exo_pair      KL((sigmoid(m), sigmoid(-m)) || (1 - e, e))          Ji et al. 2024
    discopop      -(1 - s) logsigmoid(m) + s exp(-m)                   Lu et al. 2024; s = sigmoid(m / tau)

    With c and r for beta * (logps - reference) of the chosen and the rejected completion:

    apo_zero   sigmoid(-c) + sigmoid(r)                                 D'Oosterlinck et al. 2024
    apo_down   sigmoid(c) + sigmoid(r - c)
    bco_pair   -logsigmoid(c - shift) - logsigmoid(shift - r)           Jung et al. 2024
    nca_pair   -logsigmoid(c) - (logsigmoid(-c) + logsigmoid(-r)) / 2   Chen et al. 2024
    sppo_hard  ((c - 1/2)^2 + (r + 1/2)^2) / beta^2                     Wu et al. 2024

    Args:
        kind: The loss type, a name from the tables above.
        logps: The policy's log-probabilities, summed over each completion, [pairs, 2].
        reference: The same for the reference model, [pairs, 2].
        lengths: The token count of each completion, [pairs, 2].
        beta: The scale of the implicit rewards.
        smoothing: The label smoothing, e.
        gamma: The target margin of `simpo`.
        tau: The temperature of `discopop`.
        shift: The reward baseline of `bco_pair`.

    Returns:
        The summed loss, with the pair count.

    Raises:
        ValueError: If `kind` is unknown.
    """
    margin = beta * _compute_gap(logps - reference)
    per_token = logps / lengths
    if kind == "sigmoid":
        losses = _compute_logistic_loss(margin, smoothing)
    elif kind == "robust":
        unbiased = -(1 - smoothing) * logsigmoid(margin) + smoothing * logsigmoid(-margin)
        losses = unbiased / (1 - 2 * smoothing)
    elif kind == "hinge":
        losses = (1 - margin).relu()
    elif kind == "ipo":
        per_token_margin = _compute_gap((logps - reference) / lengths)
        losses = (per_token_margin - 1 / (2 * beta)).square()
    elif kind == "simpo":
        losses = _compute_logistic_loss(beta * _compute_gap(per_token) - gamma, smoothing)
    elif kind == "cpo":
        losses = _compute_logistic_loss(beta * _compute_gap(logps), smoothing)
    elif kind == "sigmoid_norm":
        losses = -logsigmoid(beta * _compute_gap((logps - reference) / lengths))
    elif kind == "exo_pair":
        sides = ((margin, 1 - smoothing), (-margin, smoothing))
        losses = torch.stack([side.sigmoid() * (logsigmoid(side) - math.log(p)) for side, p in sides]).sum(0)
    elif kind == "discopop":
        losses = torch.lerp(-logsigmoid(margin), torch.exp(-margin), torch.sigmoid(margin / tau))
    elif kind in ("orpo", "odds_ratio"):
        clamped_logps = per_token.clamp(max=-1e-7)  # keeps the odds finite at probability 1
        log_odds = per_token - torch.log(-torch.expm1(clamped_logps))
        losses = -beta * logsigmoid(_compute_gap(log_odds))
        if kind == "orpo":
            losses = losses - per_token[:, 0]
    else:
        losses = _compute_pointwise_loss(kind, beta * (logps - reference), beta, shift)
    return Total.of(losses)


def bradley_terry_loss(rewards: Tensor, margins: Tensor, centering: float = 0) -> Total:
    """Compute a reward model's loss (Ouyang et al. 2022), with Llama 2's margin.

        -logsigmoid(chosen - rejected - margin) + centering * (chosen + rejected)^2

    Args:
        rewards: The model's scores, [pairs, 2].
        margins: The target difference between the scores of each pair, [pairs].
        centering: The coefficient of the term that centers the scores at 0 (Eisenstein et al. 2023).

    Returns:
        The summed loss, with the pair count.
    """
    ranking = -logsigmoid(_compute_gap(rewards) - margins)
    return Total.of(ranking + centering * rewards.sum(1).square())
