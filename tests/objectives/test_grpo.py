import pytest
import torch

from dscompat.objectives.grpo import group_advantages, grpo_loss, policy_ratio


def test_rloo_baseline_is_leave_one_out_mean():
    actual = group_advantages(torch.tensor([[1.0, 2.0, 6.0]]), baseline="rloo", scale="none")
    torch.testing.assert_close(actual, torch.tensor([[1 - 4, 2 - 3.5, 6 - 1.5]]))


@pytest.mark.parametrize(
    ("loss_type", "expected"),
    [("dapo", (3 * -2 + 1) / 4), ("grpo", (-2 + 1) / 2), ("dr_grpo", (3 * -2 / 8 + 1 / 8) / 2)],
)
def test_masked_tokens_are_excluded_from_loss_and_gradient(loss_type, expected):
    """Use equal policy, old and reference log-probs, so that each token's loss is its negated advantage."""
    mask = torch.tensor([[True, False, True, True], [False, True, False, False]])
    logps = torch.full(mask.shape, -1.0, requires_grad=True)
    reference_logps = logps.detach().masked_fill(~mask, -3.0)
    advantages = torch.tensor([2.0, -1.0])
    total = grpo_loss(
        logps,
        reference_logps,
        reference_logps,
        advantages,
        mask,
        kind=loss_type,
        beta=0.1,
        clip=(0.2, 0.2),
        max_tokens=8,
    )
    assert total.mean().item() == pytest.approx(expected)
    total.sum.backward()
    assert torch.equal(logps.grad != 0, mask)


@pytest.mark.parametrize("level", ["sequence", "sequence_token"])
def test_sequence_ratio_excludes_masked_tokens(level):
    mask = torch.tensor([[True, False, True], [False, False, False]])
    logps = torch.tensor([[2.0, 100.0, 8.0], [3.0, 3.0, 3.0]]).log()
    ratio = policy_ratio(logps, torch.zeros(2, 3), mask, level=level)
    torch.testing.assert_close(ratio[:, 0], torch.tensor([4.0, 1.0]))
