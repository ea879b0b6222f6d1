"""Log-probabilities of tokens, and the supervised loss."""

from __future__ import annotations

from torch import Tensor

from dscompat.objectives.total import Total


def log_probs(logits: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
    """Compute log softmax(logits / temperature) at each target token.

    Args:
        logits: [..., vocabulary].
        targets: Token ids, [...].
        temperature: The divisor of the logits.

    Returns:
        The log-probabilities in fp32, [...].
    """
    return _compute_log_softmax(logits, temperature).gather(-1, targets[..., None]).squeeze(-1)


def log_probs_and_entropy(logits: Tensor, targets: Tensor, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
    """Compute `log_probs` and the entropy -sum(p * log p) from one softmax.

    Args:
        logits: [..., vocabulary].
        targets: Token ids, [...].
        temperature: The divisor of the logits.

    Returns:
        The log-probabilities and the entropy, both [...]. The entropy has no gradient.
    """
    all_logps = _compute_log_softmax(logits, temperature)
    logps = all_logps.gather(-1, targets[..., None]).squeeze(-1)
    all_logps = all_logps.detach()
    # A logit of -inf gives 0 * -inf, which counts as 0.
    return logps, -all_logps.exp().mul_(all_logps).nansum(-1)


def _compute_log_softmax(logits: Tensor, temperature: float) -> Tensor:
    logits = logits.float() if temperature == 1 else logits.float() / temperature
    return logits.log_softmax(-1)


def entropy_weights(logits: Tensor, power: float) -> Tensor:
    """Compute the token weights of EAFT (Diao et al. 2026, arXiv:2601.02151).

    A token's weight decreases with the model's confidence, whether or not its prediction is correct:

        (entropy of the top 20 tokens / 3) ** power,  where 3 approximates ln 20

    Args:
        logits: [..., vocabulary].
        power: The exponent.

    Returns:
        The weights, [...], without a gradient.
    """
    top_logps = logits.detach().topk(min(20, logits.shape[-1])).values.float().log_softmax(-1)
    return (-(top_logps.exp() * top_logps).nansum(-1) / 3).clamp(min=0) ** power


def negative_log_likelihood(logps: Tensor, mask: Tensor) -> Total:
    """Compute the cross-entropy loss of a language model: -logps over the masked tokens.

    Args:
        logps: The log-probabilities of the target tokens, [completions, tokens].
        mask: True for trained tokens, [completions, tokens].

    Returns:
        The summed loss, with the token count.
    """
    return Total.of(-logps, mask)
