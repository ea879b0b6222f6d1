"""The loss of GKD (Agarwal et al. 2024, arXiv:2306.13649)."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def _compute_kl(logps: Tensor, other_logps: Tensor) -> Tensor:
    return (logps.exp() * (logps - other_logps)).sum(-1)


def generalized_jsd(student_logits: Tensor, teacher_logits: Tensor, beta: float, temperature: float = 1.0) -> Tensor:
    """Compute the generalized Jensen-Shannon divergence (equation 1 of the paper).

        beta * KL(teacher || M) + (1 - beta) * KL(student || M),  M = beta * teacher + (1 - beta) * student

    Args:
        student_logits: [..., vocabulary].
        teacher_logits: [..., vocabulary].
        beta: The teacher's weight in the mixture M. 0 gives KL(teacher || student), and 1 gives KL(student || teacher).
        temperature: The divisor of both logits.

    Returns:
        The divergence at each position, [...].
    """
    student = (student_logits.float() / temperature).log_softmax(-1)
    teacher = (teacher_logits.float() / temperature).log_softmax(-1)
    if beta == 0:
        return _compute_kl(teacher, student)
    if beta == 1:
        return _compute_kl(student, teacher)
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
    return beta * _compute_kl(teacher, mixture) + (1 - beta) * _compute_kl(student, mixture)
