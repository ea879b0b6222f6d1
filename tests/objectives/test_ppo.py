"""Each PPO function equals its formula applied to the sequence with the masked positions removed."""

import pytest
import torch

from dscompat.objectives import ppo

# The rows have no masked positions, masked positions in the middle, masked positions at both ends, and one action.
MASK = torch.tensor(
    [
        [1, 1, 1, 1, 1, 1, 1],
        [1, 1, 0, 0, 1, 1, 0],
        [0, 1, 0, 1, 1, 0, 0],
        [0, 0, 0, 1, 0, 0, 0],
    ]
).bool()


def make_values(seed):
    """Return random values, with 1000 at the masked positions so that reading one changes the result."""
    values = torch.randn(MASK.shape, generator=torch.Generator().manual_seed(seed))
    return values.masked_fill(~MASK, 1000.0)


def test_token_rewards_add_score_to_last_action_and_penalty_to_all():
    scores = torch.tensor([1.0, -2.0, 3.0, 4.0])
    kl = make_values(0)
    actual = ppo.token_rewards(scores, kl, MASK, 0.3)
    for row, is_action in enumerate(MASK):
        expected = -0.3 * kl[row, is_action]
        expected[-1] += scores[row]
        torch.testing.assert_close(actual[row, is_action], expected)
    assert not actual[~MASK].any()


@pytest.mark.parametrize(("gamma", "lam"), [(0.9, 0.7), (1.0, 1.0), (0.5, 0.0)])
def test_advantages_skip_masked_positions(gamma, lam):
    all_rewards = make_values(0)
    all_values = make_values(1)
    advantages, returns = ppo.generalized_advantages(all_rewards, all_values, MASK, gamma=gamma, lam=lam)
    for row, is_action in enumerate(MASK):
        rewards = all_rewards[row, is_action].tolist()
        values = [*all_values[row, is_action].tolist(), 0.0]
        deltas = [reward + gamma * values[step + 1] - values[step] for step, reward in enumerate(rewards)]
        expected = [
            sum((gamma * lam) ** distance * delta for distance, delta in enumerate(deltas[step:]))
            for step in range(len(deltas))
        ]
        torch.testing.assert_close(advantages[row, is_action], torch.tensor(expected))
        torch.testing.assert_close(returns[row, is_action], torch.tensor(expected) + torch.tensor(values[:-1]))
    assert not advantages[~MASK].any()
    assert not returns[~MASK].any()


@pytest.mark.parametrize("keep_mean", [False, True])
@pytest.mark.parametrize("rows_by_rank", [[[0, 1, 2, 3]], [[0], [1, 2, 3]], [[], [0, 1, 2], [], [3]]], ids=str)
def test_distributed_whitening_matches_global_batch(rows_by_rank, keep_mean):
    values = make_values(0)
    unmasked = values[MASK]
    expected = torch.zeros_like(values)
    expected[MASK] = (unmasked - unmasked.mean()) / unmasked.std() + (unmasked.mean() if keep_mean else 0)
    torch.testing.assert_close(ppo.whiten(values, MASK, keep_mean=keep_mean), expected)

    moments = (0.0, 0.0, 0.0)
    for rows in rows_by_rank:
        local_moments = ppo.updated_moments((0.0, 0.0, 0.0), values[rows][MASK[rows]])
        moments = ppo.merged_moments(moments, local_moments)
    for rows in rows_by_rank:
        actual = ppo.whiten(values[rows], MASK[rows], keep_mean=keep_mean, moments=moments)
        torch.testing.assert_close(actual, expected[rows])


def test_value_loss_is_maximum_of_clipped_and_unclipped_error():
    values = torch.tensor([[0.5, 9.0, 0.1, -0.5]], requires_grad=True)
    mask = torch.tensor([[True, False, True, True]])
    total = ppo.value_loss(values, torch.zeros(1, 4), torch.ones(1, 4), mask, 0.2)
    assert total.mean().item() == pytest.approx((0.8**2 + 0.9**2 + 1.5**2) / 2 / 3)
    total.sum.backward()
    torch.testing.assert_close(values.grad, torch.tensor([[0.0, 0.0, -0.9, -1.5]]))


def test_surrogate_clips_only_improvements():
    ratio = torch.tensor([0.5, 0.5, 1.1, 2.0, 2.0])
    advantages = torch.tensor([1.0, -1.0, 1.0, 1.0, -1.0])
    losses, is_clipped = ppo.clipped_surrogate(ratio, advantages, 0.2, 0.3)
    torch.testing.assert_close(losses, torch.tensor([-0.5, 0.8, -1.1, -1.3, 2.0]))
    assert is_clipped.tolist() == [False, True, False, True, False]
