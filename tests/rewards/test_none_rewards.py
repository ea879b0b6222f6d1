"""Test that a completion whose reward is None is neither reinforced nor penalized."""

import functools

import pytest
import torch

from tests import tiny
from tests.trainers import plain, runs
from tests.trainers.attempts import complete_training

pytestmark = pytest.mark.ranks

ONE_STEP = {"max_steps": 1, "log_completions": True, "lr_scheduler_type": "constant", "max_grad_norm": 0}


def return_none_for_first(completion_ids, value=None):
    rewards = tiny.share_of_early_letters(completion_ids) if value is None else [value] * len(completion_ids)
    return [None, *rewards[1:]]


def return_constant(completion_ids):
    return [1.0] * len(completion_ids)


def return_none_for_all(completion_ids):
    return [None] * len(completion_ids)


def train(method, model, directory, rewards, **settings):
    inputs = {"reward_funcs": rewards, "eval_dataset": None}
    return complete_training(method, model, directory, trainer_kwargs=inputs, **ONE_STEP | settings)


@pytest.mark.parametrize("other_rewards", [[], [return_constant]], ids=["alone", "beside another reward"])
def test_none_among_equal_rewards_gives_no_gradient(other_rewards, models, tmp_path):
    attempt = train(
        "grpo", models(), tmp_path, [functools.partial(return_none_for_first, value=2.0), *other_rewards], beta=0
    )
    assert attempt.result.get_column("grad_norm") == [0] and attempt.result.get_column("reward") == [
        2 + len(other_rewards)
    ]


def test_grpo_excludes_none_reward_from_group_and_loss(models, tmp_path):
    attempt = train(
        "grpo",
        models(),
        tmp_path,
        return_none_for_first,
        beta=0.1,
        num_generations=6,
        micro_batch_size=3,
        size=1,
        gradient_accumulation_steps=2,
    )
    episodes = plain.read_generated_episodes(models(), tmp_path)[1:]
    rewards = torch.tensor([episode.reward for episode in episodes])
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    expected = plain.run_grpo(models(), models(), episodes, advantages, learning_rate=0.05, beta=0.1)
    runs.assert_equals_oracle(expected, attempt.result)


def test_ppo_excludes_none_reward(models, tmp_path):
    attempt = train(
        "ppo", models(), tmp_path, functools.partial(return_none_for_first, value=2.0), use_score_norm=False
    )
    assert attempt.result.get_column("objective/scores") == [2]


@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_step_without_rewards_leaves_weights_unchanged(method, models, tmp_path):
    attempt = train(method, models(), tmp_path, return_none_for_all)
    initial_weights = {f"model.{name}": weight for name, weight in plain.load_model(models()).named_parameters()}
    assert all(torch.equal(attempt.result.weights[name], weight) for name, weight in initial_weights.items())
    assert "so it is not trained on" in attempt.log_text
