"""Token sampling. Each sequence has separate random numbers, so its result is independent of batch and rank."""

from __future__ import annotations

import torch
from torch import Tensor

from dscompat.config.common import SamplingSettings


def sample_next_tokens(logits: Tensor, uniforms: Tensor, seen: Tensor | None, args: SamplingSettings) -> Tensor:
    """Sample one token per sequence, by inverse transform sampling.

    `logits` and `seen` are [sequences, vocabulary]; `seen` marks the tokens that get the repetition penalty.
    `uniforms`, in [0, 1), and the result are [sequences].
    """
    logits = logits.float().nan_to_num(nan=0.0)  # the loss check reports NaN later, and names the rows
    if seen is not None:
        penalized = torch.where(logits < 0, logits * args.repetition_penalty, logits / args.repetition_penalty)
        logits = torch.where(seen, penalized, logits)
    logits = logits / args.temperature

    top_k = args.top_k or 0
    if 0 < top_k < logits.shape[1]:
        cutoff = logits.topk(top_k).values[:, -1:]
        logits = logits.masked_fill(logits < cutoff, -torch.inf)

    probabilities = logits.softmax(-1)
    if args.top_p < 1:
        sorted_probabilities = probabilities.sort(descending=True).values
        mass_above = sorted_probabilities.cumsum(-1) - sorted_probabilities
        cutoff = sorted_probabilities.masked_fill(mass_above >= args.top_p, torch.inf).amin(-1, keepdim=True)
        probabilities = probabilities * (probabilities >= cutoff)

    cumulative = probabilities.cumsum(-1)
    thresholds = (1 - uniforms[:, None]) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, thresholds).squeeze(1)
