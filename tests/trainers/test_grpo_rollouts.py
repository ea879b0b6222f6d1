"""Test which completions GRPO trains on: dynamic sampling, masking and multi-update rollouts, at any world size."""

import functools
import signal

import pytest
import torch

from dscompat.data.batching.step import Step
from dscompat.distributed.metrics import MetricAccumulator
from dscompat.trainers.algorithms.importance_sampling import log_logp_difference
from tests import ranks, tiny
from tests.tiers import mark_slow
from tests.trainers import plain, runs
from tests.trainers.attempts import attempt_training, complete_training
from tests.trainers.test_invariance import BASELINE_LAYOUT, LAYOUTS
from tests.trainers.test_stopping import train_and_signal_at_forward

pytestmark = pytest.mark.ranks

# Only the rows that start with y have rewards with nonzero variance.
ROWS = [{"prompt": text} for text in ("ya", "nb", "nc", "nd", "ne", "yf", "ng", "nh", "yi", "nj", "nk", "yl")]
ONE_STEP = runs.PLAIN_SGD | {"micro_batch_size": 3, "max_steps": 1, "shuffle_dataset": False, "log_completions": True}


def score_token_id_sum(prompts, completion_ids):
    return [sum(ids) / 100 * prompt.startswith("y") for prompt, ids in zip(prompts, completion_ids, strict=True)]


def make_trainer_kwargs(rows=ROWS, **overrides):
    return {"train_dataset": rows, "eval_dataset": None, "reward_funcs": score_token_id_sum, **overrides}


def train_without_saving(trainer):
    trainer.train()


@pytest.mark.parametrize("has_enough_rows", [True, False], ids=["until it is full", "until the limit"])
def test_dynamic_sampling_trains_first_groups_with_reward_variance(has_enough_rows, models, tmp_path):
    rows = ROWS if has_enough_rows else ROWS[:5]
    settings = {"learning_rate": 0.3, "beta": 0.2}
    sampling = {"dynamic_sample": True, "max_resample_times": 5 if has_enough_rows else 2}
    outcome = complete_training(
        "grpo",
        models(),
        tmp_path,
        train_without_saving,
        trainer_kwargs=make_trainer_kwargs(rows),
        **ONE_STEP,
        **settings,
        **sampling,
    )
    actual = outcome.result
    assert "same reward" not in outcome.log_text
    assert "differ for only" not in outcome.log_text

    entries = plain.read_logged_completions(tmp_path)
    sorted_indices = sorted(range(len(entries)), key=lambda index: entries[index]["resample"])
    logged = plain.read_generated_episodes(models(), tmp_path)
    episodes = [logged[index] for index in sorted_indices]
    groups = [episodes[start : start + 3] for start in range(0, len(episodes), 3)]
    prompts = [entries[index]["prompt"] for index in sorted_indices[::3]]
    informative_groups = [group for group, prompt in zip(groups, prompts, strict=True) if prompt.startswith("y")]
    assert prompts[:2] == ["ya", "nb"]
    assert actual.get_column("dynamic_sample/resample_times") == [len(groups) / 2 - 1]
    assert actual.get_column("dynamic_sample/frac_reward_zero_std") == pytest.approx(
        [1 - len(informative_groups) / len(groups)]
    )
    assert actual.get_column("frac_reward_zero_std") == [0]
    if has_enough_rows:
        assert len(set(prompts)) == len(prompts)
        assert [prompt for prompt in prompts[:-2] if prompt.startswith("y")] == ["ya"]
    else:
        # The remaining rows are sampled first. Then the step's original rows are resampled with new completions.
        assert (sorted(prompts[2:5]), prompts[5:]) == (["nc", "nd", "ne"], ["ya"])
        assert groups[5] != groups[0]

    trained = informative_groups[0] + informative_groups[1]
    rewards = torch.tensor([sum(episode.ids) / 100 for episode in trained]).view(2, 3)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    expected = plain.run_grpo(models(), models(), trained, advantages.view(-1), **settings)
    expected.history[0]["reward"] = sum(
        sum(episode.ids) / 100 for group in informative_groups for episode in group
    ) / len(episodes)
    runs.assert_equals_oracle(expected, actual)


def test_dynamic_sampling_falls_back_to_original_groups(models, tmp_path):
    common = {"trainer_kwargs": make_trainer_kwargs(ROWS[:5]), **ONE_STEP}
    outcome = complete_training(
        "grpo", models(), tmp_path / "on", train_without_saving, dynamic_sample=True, max_resample_times=1, **common
    )
    actual = outcome.result
    assert "differ for only 1 of the 2 prompts" in outcome.log_text
    without_sampling = ranks.run(2, runs.train, "grpo", models(), tmp_path / "off", **common)
    assert len(plain.read_logged_completions(tmp_path / "on")) == 12
    assert actual.get_column("grad_norm")[0] > 0
    torch.testing.assert_close(actual.weights, without_sampling.weights, atol=0, rtol=0)


# With these settings a step has four updates, and the second step ends an epoch with fewer rows.
ALL_FEATURES = {
    "generation_batch_size": 12,
    "num_iterations": 2,
    "dynamic_sample": True,
    "mask_truncated_completions": True,
    "importance_sampling_level": "sequence",
    "loss_type": "bnpo",
    "baseline": "reinforce_plus_plus",
    "vllm_importance_sampling_mode": "token_truncate",
    "epsilon": 0.01,
    "max_steps": 2,
}


def get_model_with_many_stop_tokens(models):
    return models(eos_token_id=[1, 6, 7, 8])


def make_off_policy(trainer, logp_offset=0.01):
    """Make the generator report log-probs that are too low by `logp_offset` times the token id."""
    rollouts = runs.get_components(trainer).rollouts
    generate = rollouts.generator.generate

    def generate_with_offset(requests):
        generations = generate(requests)
        return [
            generation._replace(
                logps=[logp - logp_offset * token for logp, token in zip(generation.logps, generation.ids, strict=True)]
            )
            for generation in generations
        ]

    rollouts.generator.generate = generate_with_offset
    rollouts.is_off_policy = True
    rollouts.is_on_policy = lambda sample: False
    return trainer


def train_off_policy(*args, **settings):
    trainer = make_off_policy(runs.build_trainer(*args, **settings))
    trainer.train()
    return runs.collect_result(trainer)


@pytest.mark.parametrize("adapter", [None, *mark_slow([{}])], ids=lambda adapter: "full" if adapter is None else "lora")
def test_result_is_independent_of_stage_ranks_and_micro_batches(adapter, models, tmp_path, request):
    common = {
        "trainer_kwargs": make_trainer_kwargs(ROWS[:7], eval_dataset=ROWS[7:]),
        "adapter": adapter,
        **ALL_FEATURES,
    }
    expected = ranks.run(
        1,
        train_off_policy,
        "grpo",
        get_model_with_many_stop_tokens(models),
        tmp_path / "plain",
        **common,
        **BASELINE_LAYOUT,
    )
    for name in ("completions/clipped_ratio", "clip_ratio/region_mean", "dynamic_sample/resample_times"):
        assert min(expected.get_column(name)) > 0
    for name in LAYOUTS if request.config.getoption("--slow") else ["sequence parallel"]:
        size, layout = LAYOUTS[name]
        actual = ranks.run(
            size, train_off_policy, "grpo", get_model_with_many_stop_tokens(models), tmp_path / name, **common, **layout
        )
        runs.assert_same_result(expected, actual)
        for metric in {key for entry in expected.history for key in entry}:
            if any(part in metric for part in ("entropy", "clip_ratio/", "sampl", "kl")):
                assert actual.get_column(metric) == pytest.approx(expected.get_column(metric), abs=1e-5), (name, metric)


def stop_in_second_update(trainer):
    train_and_signal_at_forward(signal.SIGTERM, 2, make_off_policy(trainer))


def train_to_completion(trainer):
    make_off_policy(trainer).train()


@pytest.mark.parametrize("size", [2, *mark_slow([1])])
def test_run_stopped_within_rollout_resumes_exactly(size, models, tmp_path):
    """Stop after training on the first half of the rollout, with three updates pending."""
    model = get_model_with_many_stop_tokens(models)
    settings = ALL_FEATURES | {
        "trainer_kwargs": make_trainer_kwargs(),
        "max_steps": 3,
        "micro_batch_size": 3,
        "save_strategy": "no",
    }
    uninterrupted = attempt_training("grpo", model, tmp_path / "uninterrupted", train_to_completion, **settings).result
    assert (
        "a part of the next"
        in attempt_training("grpo", model, tmp_path / "out", stop_in_second_update, **settings).log_text
    )
    resumed = attempt_training(
        "grpo", model, tmp_path / "out", train_to_completion, size=size, resume_from_checkpoint=True, **settings
    ).result
    assert uninterrupted.get_column("dynamic_sample/resample_times")[-1] > 0
    runs.assert_same_result(uninterrupted, resumed, tolerance=0 if size == 2 else 1e-5)


def train_as_if_off_policy(trainer):
    runs.get_components(trainer).rollouts.is_off_policy = True
    trainer.train()


@pytest.mark.parametrize("method", ["grpo", *mark_slow(["ppo"])])
def test_unchanged_policy_has_importance_ratio_one(method, models, tmp_path):
    settings = {
        "temperature": 0.7,
        "top_k": 5,
        "top_p": 0.8,
        "max_steps": 1,
        "micro_batch_size": 3,
        "trainer_kwargs": make_trainer_kwargs(ROWS[:1] * 6),
    }
    actual = attempt_training(method, models(), tmp_path, train_as_if_off_policy, **settings).result
    assert actual.get_column("sampling/sampling_logp_difference/max")[0] < 1e-5
    for name in ("min", "max"):
        assert actual.get_column(f"sampling/importance_sampling_ratio/{name}") == pytest.approx([1], abs=1e-4)


def train_with_large_logp_offset(trainer):
    make_off_policy(trainer, logp_offset=-1).train()


def test_vanishing_importance_weights_warn_once(models, tmp_path):
    outcome = complete_training(
        "grpo", models(), tmp_path, train_with_large_logp_offset, trainer_kwargs=make_trainer_kwargs(), max_steps=2
    )
    assert max(outcome.result.get_column("sampling/importance_sampling_ratio/mean")) < 0.25
    assert outcome.log_text.count("vllm_importance_sampling_mode: token_truncate") == 1


def compute_student_logp_difference(model, directory, teacher):
    """Collect one GKD sample, so that rank 1 has none, and return its token ids and the metrics."""
    trainer = make_off_policy(
        runs.build_trainer("gkd", model, directory, trainer_kwargs={"teacher_model": teacher}, temperature=0.7)
    )
    components = runs.get_components(trainer)
    dataset = runs.get_train_dataset(trainer)
    step = Step(1, (0, 1), training=True, dataset=dataset, window=range(len(dataset)))
    runs.get_engine(trainer).eval()
    samples = components.rollouts.collect(components.context.select_local_batch([dataset[0]]), step)
    log_logp_difference([], step, components)
    assert "sampling/sampling_logp_difference/max" not in step.metrics
    log_logp_difference(samples, step, components)
    ids = components.context.gather_local_batches("the test's ids", [sample.completions[0].ids for sample in samples])
    return ids, MetricAccumulator.from_accumulators(runs.gather_from_ranks(step.metrics)).compute_means()


def test_logp_difference_is_logged_without_importance_correction(models, tmp_path):
    (ids,), metrics = ranks.run(2, compute_student_logp_difference, models(), tmp_path, models(seed=1))
    assert metrics["sampling/sampling_logp_difference/mean"] == pytest.approx(sum(ids) / len(ids) / 100, abs=1e-5)
    assert metrics["sampling/sampling_logp_difference/max"] == pytest.approx(max(ids) / 100, abs=1e-5)


def test_fully_masked_step_has_zero_gradient_and_warns(models, tmp_path):
    model = models(eos_token_id=0)
    settings = {"mask_truncated_completions": True, "max_completion_length": 1, "top_k": 1, "max_steps": 2}
    outcome = complete_training(
        "grpo",
        model,
        tmp_path,
        trainer_kwargs=make_trainer_kwargs(eval_dataset=ROWS[:2]),
        deepspeed=runs.make_zero_config(3),
        **settings,
    )
    assert outcome.result.get_column("completions/clipped_ratio") == [1, 1]
    assert outcome.result.get_column("loss") == outcome.result.get_column("grad_norm") == [0, 0]
    assert outcome.result.get_column("skipped_updates") == [0, 0]
    assert outcome.log_text.count("were truncated") == 1


def test_invalid_generation_batch_sizes_raise_or_warn(models, tmp_path):
    get_error = functools.partial(ranks.run, 2, runs.get_training_error, "grpo", models(), tmp_path)
    assert "multiple of the 6 of an update" in get_error(generation_batch_size=9)
    assert "multiple of 'num_generations'" in get_error(steps_per_generation=4)
    assert "multiple of the 6 of an update" in get_error(generation_batch_size=3, num_iterations=2)
    assert "needs 'soft_cache_length'" in get_error(trainer_kwargs={"reward_funcs": "soft_overlong"})

    ineffective_settings = {"generation_batch_size": 3, "soft_cache_length": 2, "delta": 2, "loss_type": "bnpo"}
    log_text = complete_training("grpo", models(), tmp_path, max_steps=1, **ineffective_settings).log_text
    for warning in ("generated at once", "'soft_cache_length' has no effect", "'delta' has no effect", "bnpo averages"):
        assert log_text.count(warning) == 1


def assert_rejects_deepspeed_only_batch_sizes(model, directory):
    from dscompat import ConfigError
    from dscompat.trainers import GRPOConfig, GRPOTrainer

    deepspeed = runs.make_zero_config(0) | {"gradient_accumulation_steps": 2}
    args = GRPOConfig(output_dir=str(directory), deepspeed=deepspeed, steps_per_generation=4, max_completion_length=4)
    with pytest.raises(ConfigError, match="gradient_accumulation_steps as settings too"):
        GRPOTrainer(model, score_token_id_sum, args=args, train_dataset=tiny.make_rows("grpo"))


def test_steps_per_generation_rejects_batch_sizes_only_in_deepspeed_config(models, tmp_path):
    ranks.run(2, assert_rejects_deepspeed_only_batch_sizes, models(), tmp_path)
