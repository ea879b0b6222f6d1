"""Compare non-default values of method-specific settings with the paper's formula on the same completions."""

import pytest
import torch
import transformers
from torch.nn.functional import logsigmoid
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests import ranks, tiny
from tests.trainers import plain, runs

pytestmark = pytest.mark.ranks

END = tiny.SPECIAL_TOKENS.index("<end>")


def run_training(method, model, output_directory, rows, trainer_kwargs=None, function=runs.train, **settings):
    trainer_kwargs = {"train_dataset": rows, "eval_dataset": None, **(trainer_kwargs or {})}
    settings = runs.PLAIN_SGD | {"max_steps": 1} | settings
    return ranks.run(1, function, method, model, output_directory, trainer_kwargs=trainer_kwargs, **settings)


def test_dpo_rpo_alpha_adds_nll_of_chosen_tokens(models, tmp_path):
    rows = tiny.make_rows("dpo", 6)
    actual = run_training("dpo", models(), tmp_path, rows, learning_rate=0.5, beta=0.3, rpo_alpha=0.6)

    model = plain.load_model(models())
    training = plain.TrainingLoop({"model": model}, 0.5)
    chosen = plain.encode_episodes(models(), rows, "chosen")
    rejected = plain.encode_episodes(models(), rows, "rejected")
    logp_sums = torch.stack([plain.compute_logps(model, episode).sum() for episode in chosen + rejected])
    chosen_ratio, rejected_ratio = (logp_sums - logp_sums.detach()).chunk(2)
    training.update(
        -logsigmoid(0.3 * (chosen_ratio - rejected_ratio)).mean() + 0.6 * plain.compute_sft_loss(model, chosen)
    )
    training.end_step()
    runs.assert_equals_oracle(training.get_result(), actual)


def test_kto_pref_ftx_adds_nll_of_desirable_completions(models, tmp_path):
    """Assume a KL estimate of 0, because the initial policy equals the reference."""
    rows = tiny.make_rows("kto", 6)
    actual = run_training("kto", models(), tmp_path, rows, learning_rate=0.5, beta=0.4, pref_ftx=0.3)

    model = plain.load_model(models())
    training = plain.TrainingLoop({"model": model}, 0.5)
    values = []
    likelihoods = []
    for row, episode in zip(rows, plain.encode_episodes(models(), rows), strict=True):
        logps = plain.compute_logps(model, episode)
        reward = 0.4 * (logps - logps.detach()).sum()
        values.append(torch.sigmoid(reward if row["label"] else -reward))
        if row["label"]:
            likelihoods.append(logps.mean())
    training.update(1 - torch.stack(values).mean() - 0.3 * torch.stack(likelihoods).mean())
    training.end_step()
    runs.assert_equals_oracle(training.get_result(), actual)


@pytest.mark.parametrize(
    "clip_settings",
    [{"epsilon": 0.03}, {"epsilon": 0.02, "epsilon_high": 0.06, "use_bias_correction_kl": False}],
    ids=["symmetric", "higher above"],
)
def test_grpo_clips_ratio_in_later_iterations(clip_settings, models, tmp_path):
    settings = {"learning_rate": 0.3, "beta": 0.2, "num_iterations": 3, **clip_settings}
    trainer_kwargs = {"ref_model": models(seed=1)}
    actual = run_training(
        "grpo", models(), tmp_path, tiny.make_rows("grpo", 2), trainer_kwargs, log_completions=True, **settings
    )

    episodes = plain.read_generated_episodes(models(), tmp_path)
    expected = plain.run_grpo(
        models(), models(seed=1), episodes, plain.compute_group_advantages(episodes, 3), **settings
    )
    assert min(expected.get_column("clipped_below") + expected.get_column("clipped_above")) > 0
    runs.assert_equals_oracle(expected, actual)


def first_token(completion_ids, **_):
    return [float(ids[0]) for ids in completion_ids]


def test_rloo_applies_reward_weights(models, tmp_path):
    settings = {"learning_rate": 0.3, "beta": 0.0}
    sampling = {"num_generations": 2, "max_completion_length": 4, "log_completions": True}
    reward_settings = {"baseline": "rloo", "reward_weights": [2.0, -0.05]}
    trainer_kwargs = {"reward_funcs": [tiny.share_of_early_letters, first_token]}
    actual = run_training(
        "grpo", models(), tmp_path, tiny.make_rows("grpo", 3), trainer_kwargs, **settings, **sampling, **reward_settings
    )

    episodes = plain.read_generated_episodes(models(), tmp_path)
    assert max(len(episode.ids) for episode in episodes) == 4
    rewards = torch.tensor([2 * episode.reward - 0.05 * episode.ids[0] for episode in episodes]).view(3, 2)
    advantages = rewards - rewards.flip(1)
    expected = plain.run_grpo(models(), models(), episodes, advantages.view(-1), **settings)
    expected.history[0]["reward"] = rewards.mean().item()
    runs.assert_equals_oracle(expected, actual)


PPO_SETTINGS = {
    "learning_rate": 0.2,
    "num_ppo_epochs": 3,
    "temperature": 0.8,
    "kl_coef": 0.2,
    "kl_target": 0.1,
    "kl_horizon": 10,
    "cliprange": 0.03,
    "cliprange_value": 0.02,
    "vf_coef": 0.6,
    "gamma": 0.9,
    "lam": 0.7,
    "missing_eos_penalty": 0.8,
}


def test_ppo_clips_policy_ratio_and_values(models, tmp_path):
    stop_tokens = [END, 6, 7, 8, 9]
    model = models(eos_token_id=stop_tokens)
    extra_settings = {"max_steps": 2, "use_score_norm": False, "log_completions": True}
    actual = run_training(
        "ppo",
        model,
        tmp_path,
        tiny.make_rows("ppo", 6),
        {"ref_model": models(seed=1)},
        **PPO_SETTINGS,
        **extra_settings,
    )

    rollouts = [plain.read_generated_episodes(model, tmp_path, step) for step in (1, 2)]
    expected = plain.run_ppo(model, models(seed=1), rollouts, stop_tokens, **PPO_SETTINGS)
    assert 0 < actual.get_column("completions/clipped_ratio")[0] < 1
    assert all(max(expected.get_column(name)) > 0 for name in ("clipped_below", "clipped_above", "clipped_values"))
    runs.assert_equals_oracle(expected, actual)


def count_updates(*args, **settings):
    updates = []
    with register_optimizer_step_post_hook(lambda *_: updates.append(1)):
        runs.train(*args, **settings)
    return len(updates)


def test_ppo_buffer_size_multiplies_rows_and_updates_per_step(models, tmp_path):
    settings = {"ppo_buffer_size": 3, "num_ppo_epochs": 2, "log_completions": True}
    update_count = run_training(
        "ppo", models(), tmp_path, tiny.make_rows("ppo", 20), function=count_updates, **settings
    )
    assert update_count == 3 * 2
    assert len(plain.read_logged_completions(tmp_path)) == 3 * runs.ROWS_PER_UPDATE


def test_max_prompt_length_truncates_prompt_from_left(models, tmp_path):
    rows = [{"prompt": "abcdefghij"}, {"prompt": "xyz"}]
    run_training("grpo", models(), tmp_path, rows, max_prompt_length=4, log_completions=True)
    assert {entry["prompt"] for entry in plain.read_logged_completions(tmp_path)} == {"ghij", "xyz"}


def test_classifier_reward_is_log_odds_of_reward_label(models, tmp_path):
    classifier_directory = models(classifier=3)
    rows = [{"prompt": "ab"}, {"prompt": "cde"}]
    run_training(
        "grpo",
        models(),
        tmp_path,
        rows,
        {"reward_funcs": classifier_directory},
        reward_label="LABEL_1",
        log_completions=True,
    )

    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(classifier_directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(classifier_directory)
    entries = plain.read_logged_completions(tmp_path)
    assert len(entries) == 6
    for entry in entries:
        answer = tokenizer.decode(tokenizer.encode(entry["completion"]), skip_special_tokens=True)
        ids = torch.tensor([tokenizer.encode(f"{entry['prompt']}{answer}<end>")])
        probability = classifier(ids).logits.softmax(1)[0, 1]
        assert entry["reward"] == pytest.approx(torch.logit(probability).item(), abs=1e-5)


GKD = {"learning_rate": 0.5, "beta": 0.3, "loss_temperature": 2.0, "sft_alpha": 0.4}


def assert_greedy(model_directory, episodes):
    model = plain.load_model(model_directory)
    assert episodes
    for episode in episodes:
        assert plain.compute_logits(model, episode).argmax(1).tolist() == episode.ids


def test_gkd_mixes_student_and_dataset_completions(models, tmp_path):
    rows = tiny.make_rows("gkd", 6)
    actual = run_training(
        "gkd",
        models(),
        tmp_path,
        rows,
        runs.get_auxiliary_models("gkd", models),
        top_p=1e-6,
        log_completions=True,
        **GKD,
    )

    student_episodes = plain.read_generated_episodes(models(), tmp_path)
    assert_greedy(models(), student_episodes)
    student_prompts = [episode.prompt for episode in student_episodes]
    dataset_episodes = [
        episode for episode in plain.encode_episodes(models(), rows) if episode.prompt not in student_prompts
    ]
    assert dataset_episodes
    runs.assert_equals_oracle(
        plain.run_gkd(models(), models(seed=1), student_episodes, dataset_episodes, **GKD), actual
    )


def test_gkd_seq_kd_generates_remaining_completions_with_teacher(models, tmp_path):
    sampling = {"seq_kd": True, "top_k": 1, "log_completions": True}
    actual = run_training(
        "gkd", models(), tmp_path, tiny.make_rows("gkd", 6), runs.get_auxiliary_models("gkd", models), **sampling, **GKD
    )

    student_episodes = plain.read_generated_episodes(models(), tmp_path, by="student")
    teacher_episodes = plain.read_generated_episodes(models(), tmp_path, by="teacher")
    assert_greedy(models(), student_episodes)
    assert_greedy(models(seed=1), teacher_episodes)
    runs.assert_equals_oracle(
        plain.run_gkd(models(), models(seed=1), student_episodes, teacher_episodes, **GKD), actual
    )


def get_teacher_stage_and_offload_device(*args, **settings):
    engine = runs.get_components(runs.build_trainer(*args, **settings)).teacher.engine
    offload = engine.native.zero_offload_param()
    return engine.zero_stage, offload and offload.device


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, (0, None)), ({"teacher_deepspeed": "zero3"}, (3, None)), ({"offload_teacher_model": True}, (3, "cpu"))],
    ids=["as the student", "its own config", "offloaded"],
)
def test_teacher_settings_select_zero_stage_and_offload(settings, expected, models, tmp_path):
    trainer_kwargs = runs.get_auxiliary_models("gkd", models)
    assert (
        run_training(
            "gkd",
            models(),
            tmp_path,
            tiny.make_rows("gkd"),
            trainer_kwargs,
            get_teacher_stage_and_offload_device,
            **settings,
        )
        == expected
    )
