"""Entropy through a frozen and a trainable output layer, on inputs that span several chunks."""

import pytest
import torch
from torch import nn

from dscompat.models.runner import chunked_logits
from dscompat.objectives.likelihood import log_probs_and_entropy


@pytest.mark.parametrize("head_mode", ["frozen chunks", "trained chunks"])
@pytest.mark.parametrize("with_grads", [True, False])
def test_entropy_matches_softmax_and_has_no_gradient(head_mode, with_grads):
    torch.manual_seed(0)
    layer = nn.Linear(16, 1300).requires_grad_(head_mode == "trained chunks")
    hidden = (torch.randn(2100, 16) * 4).requires_grad_()
    targets = torch.randint(1300, (2100,))

    def reduce_logits(logits, rows):
        return torch.stack(log_probs_and_entropy(logits, targets[rows], 0.7), 1)

    with torch.set_grad_enabled(with_grads):
        actual = chunked_logits.apply_head(layer, reduce_logits, hidden, single_gradient_column=True)

    distribution = torch.distributions.Categorical(logits=layer(hidden) / 0.7)
    torch.testing.assert_close(
        actual, torch.stack([distribution.log_prob(targets), distribution.entropy()], 1), atol=2e-5, rtol=0
    )
    if with_grads:
        weights = torch.randn(2100, 1)
        (expected,) = torch.autograd.grad((distribution.log_prob(targets)[:, None] * weights).sum(), hidden)
        torch.testing.assert_close(torch.autograd.grad((actual * weights).sum(), hidden)[0], expected)


def test_token_with_zero_probability_adds_no_entropy():
    _, entropy = log_probs_and_entropy(torch.tensor([[0.0, -torch.inf, 0.0]]), torch.tensor([0]))
    torch.testing.assert_close(entropy, torch.tensor([2.0]).log())
