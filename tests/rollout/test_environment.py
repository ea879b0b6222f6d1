"""Test two-turn episodes: the model reads the environment's observation, which is masked out of the loss."""

import pytest

from tests import ranks, tiny
from tests.trainers import plain, runs
from tests.trainers.test_method_settings import PPO_SETTINGS

STOP_TOKENS = [1, 6, 7, 8, 9, 10, 11]  # enough that most turns end before MAX_TOKENS
OBSERVATION = [3, 30, 31, 4]
MAX_TOKENS = 16
SETTINGS = {
    "grpo": {"learning_rate": 0.5, "beta": 0.2},
    "ppo": PPO_SETTINGS | {"missing_eos_penalty": 0},
    "gkd": {"learning_rate": 0.5, "beta": 0.3},
}
_TRAINER_ONLY_SETTINGS = {"grpo": {}, "ppo": {"use_score_norm": False, "max_steps": 2}, "gkd": {"lmbda": 1.0}}


class TwoTurns:
    def reset(self, sample):
        self._has_answered = False
        return [5, *sample.prompt]

    def step(self, reply):
        if self._has_answered:
            return None
        self._has_answered = True
        return OBSERVATION


def mask_observation(episode):
    """Mask the observation, which follows the first stop token unless the episode ends there."""
    stops = [position for position, token in enumerate(episode.ids[:-1]) if token in STOP_TOKENS]
    if not stops:
        return episode
    (stop,) = stops
    observed = range(stop + 1, stop + 1 + len(OBSERVATION))
    assert [episode.ids[position] for position in observed] == OBSERVATION
    return episode._replace(trained=[position for position in episode.trained if position not in observed])


def read_masked_episodes(model, directory, step=1):
    """Read the logged episodes of `step`, with their observations masked."""
    episodes = [mask_observation(episode) for episode in plain.read_generated_episodes(model, directory, step)]
    assert sum(len(episode.trained) < len(episode.ids) for episode in episodes) >= 3
    assert all(episode.prompt[0] == 5 and len(episode.ids) <= MAX_TOKENS for episode in episodes)
    return episodes


def compute_oracle(method, model, other_model, directory):
    episodes = read_masked_episodes(model, directory)
    if method == "grpo":
        return plain.run_grpo(
            model, other_model, episodes, plain.compute_group_advantages(episodes, 3), **SETTINGS[method]
        )
    if method == "gkd":
        return plain.run_gkd(model, other_model, episodes, [], **SETTINGS[method])
    rollouts = [episodes, read_masked_episodes(model, directory, step=2)]
    return plain.run_ppo(model, other_model, rollouts, STOP_TOKENS, **SETTINGS[method])


@pytest.mark.ranks
@pytest.mark.parametrize("method", SETTINGS)
def test_two_turn_training_matches_plain_pytorch_on_one_and_two_ranks(method, models, tmp_path):
    model = models(eos_token_id=STOP_TOKENS)
    other_model = models(seed=1)
    inputs = {"train_dataset": tiny.make_rows(method, 6), "eval_dataset": None}
    inputs["teacher_model" if method == "gkd" else "ref_model"] = other_model
    common = runs.PLAIN_SGD | {"max_steps": 1} | SETTINGS[method] | _TRAINER_ONLY_SETTINGS[method]
    common |= {
        "trainer_kwargs": inputs,
        "environment": TwoTurns,
        "max_completion_length": MAX_TOKENS,
        "log_completions": True,
    }

    single_rank_result = ranks.run(1, runs.train, method, model, tmp_path / "one_rank", **common)
    expected = compute_oracle(method, model, other_model, tmp_path / "one_rank")
    runs.assert_equals_oracle(expected, single_rank_result)

    sharded = common | {"deepspeed": runs.make_zero_config(3), "micro_batch_size": 3}
    runs.assert_equals_oracle(expected, ranks.run(2, runs.train, method, model, tmp_path / "two_ranks", **sharded))
    assert plain.read_generated_episodes(model, tmp_path / "two_ranks") == plain.read_generated_episodes(
        model, tmp_path / "one_rank"
    )
