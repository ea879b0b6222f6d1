"""Test asynchronous rollouts: the weights that generate them, their importance weights, and resuming."""

import signal
import time
from functools import partial

import pytest
import torch

from tests import tiny
from tests.tiers import mark_slow
from tests.trainers import plain, runs
from tests.trainers.attempts import attempt_training, complete_training, list_checkpoint_steps
from tests.trainers.test_grpo_rollouts import ROWS, make_trainer_kwargs, score_token_id_sum, train_without_saving
from tests.trainers.test_stopping import NO_SAVE_SETTINGS, train_and_signal_at_forward

pytestmark = pytest.mark.ranks
ASYNC_SETTINGS = {"max_staleness": 1, "vllm_importance_sampling_mode": "token_truncate", "log_completions": True}


def test_stale_rollout_uses_previous_weights_and_importance_ratio(models, tmp_path):
    settings = runs.PLAIN_SGD | {
        "micro_batch_size": 3,
        "max_steps": 2,
        "beta": 0,
        "learning_rate": 0.5,
        "save_only_model": True,
    }
    trainer_kwargs = make_trainer_kwargs(reward_funcs=tiny.share_of_early_letters)
    actual = complete_training(
        "grpo", models(), tmp_path, train_without_saving, trainer_kwargs=trainer_kwargs, **settings, **ASYNC_SETTINGS
    ).result
    assert actual.get_column("sampling/updates_behind") == [0, 1]

    episodes = plain.read_generated_episodes(models(), tmp_path, step=2)
    sampler = plain.load_model(models())
    model = plain.load_model(tmp_path / "checkpoint-1")
    training = plain.TrainingLoop({"model": model}, 0.5)
    logps = torch.cat([plain.compute_logps(model, episode) for episode in episodes])
    logp_difference = (logps - torch.cat([plain.compute_logps(sampler, episode) for episode in episodes])).detach()
    lengths = torch.tensor([len(episode.trained) for episode in episodes])
    advantages = plain.compute_group_advantages(episodes, 3).repeat_interleave(lengths)
    training.update(-(logp_difference.exp().clamp(max=3) * advantages * logps).mean())
    training.end_step()

    mean_difference = logp_difference.abs().mean().item()
    assert mean_difference > 0.05, "the first update is too small to distinguish the two policies"
    assert actual.get_column("sampling/sampling_logp_difference/mean") == pytest.approx([0, mean_difference], abs=1e-5)
    runs.assert_same_update(training.get_result(), actual, tolerance=1e-3)


@pytest.mark.parametrize("method", ["grpo", *mark_slow(["ppo", "gkd"])])
def test_zero_staleness_matches_synchronous_run(method, models, tmp_path):
    """Check also that the first step matches with max_staleness=2, because its rollout is not stale."""
    common = {
        "trainer_kwargs": runs.get_auxiliary_models(method, models) | {"eval_dataset": None},
        "max_steps": 2,
        "save_strategy": "no",
    }
    common |= {"lmbda": 1} if method == "gkd" else {}
    default, synchronous, asynchronous = (
        complete_training(method, models(), tmp_path / str(index), train_without_saving, **common, **settings).result
        for index, settings in enumerate([{}, {"max_staleness": 0}, {"max_staleness": 2}])
    )
    runs.assert_same_result(default, synchronous, tolerance=0)
    assert asynchronous.get_column("grad_norm")[0] == pytest.approx(default.get_column("grad_norm")[0], rel=1e-4)
    fresh, stale = asynchronous.get_column("sampling/sampling_logp_difference/mean")
    assert fresh < 1e-5 and stale > 1e-4


def read_scheduled_prompts(directory):
    entries = plain.read_logged_completions(directory)
    return [(entry["step"], entry["prompt"]) for entry in entries if not entry.get("resample")]


@pytest.mark.parametrize(
    ("size", "overrides"),
    [(2, {"max_staleness": 2}), *mark_slow([(1, {}), (2, {"generation_batch_size": 12, "dynamic_sample": True})])],
)
def test_resume_trains_each_prompt_exactly_once(size, overrides, models, tmp_path):
    settings = (
        NO_SAVE_SETTINGS
        | ASYNC_SETTINGS
        | {"trainer_kwargs": make_trainer_kwargs(), "max_steps": 6, "deepspeed": runs.make_zero_config(2)}
        | overrides
    )
    stopped = attempt_training(
        "grpo", models(), tmp_path / "out", partial(train_and_signal_at_forward, signal.SIGTERM, 1), **settings
    )
    assert (stopped.exit_code, list_checkpoint_steps(tmp_path / "out")) == (143, [1])
    complete_training(
        "grpo", models(), tmp_path / "out", train_without_saving, size=size, resume_from_checkpoint=True, **settings
    )
    complete_training(
        "grpo", models(), tmp_path / "synchronous", train_without_saving, **settings | {"max_staleness": 0}
    )

    trained_prompts = read_scheduled_prompts(tmp_path / "out")
    assert trained_prompts == read_scheduled_prompts(tmp_path / "synchronous")
    assert sorted(prompt for _, prompt in trained_prompts[: 3 * len(ROWS) : 3]) == sorted(row["prompt"] for row in ROWS)


def score_after_first_update(completion_ids, trainer_state, calls):
    """Block in the second call until the first update has finished."""
    calls.append(None)
    deadline = time.monotonic() + 30
    while len(calls) == 2 and trainer_state.global_step == 0:
        assert time.monotonic() < deadline, "step 1 is blocked on the reward of step 2"
        time.sleep(0.01)
    return tiny.share_of_early_letters(completion_ids)


def test_rewards_run_concurrently_with_training(models, tmp_path):
    trainer_kwargs = {"reward_funcs": partial(score_after_first_update, calls=[]), "eval_dataset": None}
    outcome = complete_training(
        "grpo",
        models(),
        tmp_path,
        train_without_saving,
        trainer_kwargs=trainer_kwargs,
        max_steps=2,
        save_strategy="no",
        **ASYNC_SETTINGS,
    )
    assert min(outcome.result.get_column("grad_norm")) > 0


def score_or_fail_on_third_call(prompts, completion_ids, calls):
    calls.append(None)
    if len(calls) == 3:
        raise ValueError("no score")
    return score_token_id_sum(prompts, completion_ids)


def test_prefetched_reward_error_is_raised_at_its_step(models, tmp_path):
    trainer_kwargs = make_trainer_kwargs(reward_funcs=partial(score_or_fail_on_third_call, calls=[]))
    outcome = attempt_training(
        "grpo", models(), tmp_path, trainer_kwargs=trainer_kwargs, max_steps=4, save_strategy="no", **ASYNC_SETTINGS
    )
    assert "raised ValueError: no score" in outcome.error
    assert list_checkpoint_steps(tmp_path) == [2]
