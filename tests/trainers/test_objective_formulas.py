"""Compare objectives with their papers' formulas, on sampled two-turn episodes with non-contiguous loss masks."""

import pytest
import torch

from tests import ranks, tiny
from tests.rollout.test_environment import MAX_TOKENS, STOP_TOKENS, TwoTurns, read_masked_episodes
from tests.trainers import plain, runs
from tests.trainers.test_grpo_rollouts import make_off_policy

pytestmark = pytest.mark.ranks

LEARNING_RATE = 0.3
BETA = 0.05


def compute_clipped_objective(ratio, advantage):
    return torch.minimum(ratio * advantage, ratio.clamp(0.98, 1.03) * advantage)


# These return a completion's objective: the mean over its tokens, or a sum to divide by the batch's token count.
# Their names are the test ids.
def gspo(logps, old_logps, advantage):
    """Compute the objective of Zheng et al. 2025."""
    return compute_clipped_objective((logps.sum() - old_logps.sum()).exp() ** (1 / len(logps)), advantage)


def cispo(logps, old_logps, advantage):
    """Compute the objective of MiniMax 2025."""
    return ((logps - old_logps).exp().clamp(max=1.05).detach() * advantage * logps).sum()


def sapo(logps, old_logps, advantage):
    """Compute the objective of Gao et al. 2025."""
    tau = 2.0 if advantage > 0 else 6.0
    return (torch.sigmoid(tau * ((logps - old_logps).exp() - 1)) * 4 / tau * advantage).mean()


def bnpo(logps, old_logps, advantage):
    return compute_clipped_objective((logps - old_logps).exp(), advantage).sum()


def fipo(logps, old_logps, advantage):
    """Compute the objective of Ma et al. 2026, for a single-turn completion."""
    log_ratio = (logps - old_logps).detach()
    future_sums = [
        sum(2 ** (-offset / 2) * value for offset, value in enumerate(log_ratio[position:]))
        for position in range(len(logps))
    ]
    weights = torch.stack(future_sums).exp().clamp(0.9, 1.1)
    if advantage < 0:
        weights = torch.where(log_ratio.exp() > 1.01, weights.clamp(0.8, 1), weights)
    return (weights * compute_clipped_objective((logps - old_logps).exp(), advantage)).sum()


CLIP_SETTINGS = {"epsilon": 0.02, "epsilon_high": 0.03}
CASES = {
    gspo: {
        "loss_type": "grpo",
        "importance_sampling_level": "sequence",
        **CLIP_SETTINGS,
        "deepspeed": runs.make_zero_config(3),
    },
    cispo: {"loss_type": "cispo", "epsilon_high": 1.05, "deepspeed": runs.make_zero_config(2)},
    sapo: {
        "loss_type": "sapo",
        "sapo_temperature_pos": 2,
        "sapo_temperature_neg": 6,
        "deepspeed": runs.make_zero_config(1),
    },
    bnpo: {"loss_type": "bnpo", **CLIP_SETTINGS, "deepspeed": runs.make_zero_config(0)},
}


def train_off_policy(*args, **settings):
    trainer = make_off_policy(runs.build_trainer(*args, **settings))
    runs.get_components(trainer).rollouts.environment_factory = TwoTurns
    trainer.train()
    return runs.collect_result(trainer)


def compute_expected_result(objective, model_directory, reference_directory, episodes):
    """Run two updates with REINFORCE++ advantages (Hu et al. 2025), weighting completions by truncated ratios."""
    model, reference = plain.load_model(model_directory), plain.load_model(reference_directory)
    training = plain.TrainingLoop({"model": model}, LEARNING_RATE)
    with torch.no_grad():
        old_logps = [plain.compute_logps(model, episode) for episode in episodes]
        kl = torch.stack(
            [
                (old_logps[index] - plain.compute_logps(reference, episode)).sum()
                for index, episode in enumerate(episodes)
            ]
        )
    rewards = torch.tensor([episode.reward for episode in episodes])
    groups = (rewards - BETA * kl).view(-1, 3)
    centred = (groups - groups.mean(1, keepdim=True)).view(-1)
    advantages = centred / (centred.std() + 1e-4)
    log_ratios = torch.tensor(
        [sum(episode.ids[position] / 100 for position in episode.trained) for episode in episodes]
    )
    weights = log_ratios.exp().clamp(max=3)
    denominator = len(episodes) if objective in (gspo, sapo) else sum(map(len, old_logps))

    entropies = []
    for _ in range(2):
        entropies.append(plain.compute_entropy(model, episodes, 1.0))
        values = [
            objective(plain.compute_logps(model, episode), old_logps[index], advantages[index])
            for index, episode in enumerate(episodes)
        ]
        training.update(-(weights * torch.stack(values)).sum() / denominator)
    mean_log_ratio = log_ratios.sum().item() / sum(map(len, old_logps))
    training.end_step(reward=rewards.mean().item(), entropy=sum(entropies) / 2, gap=mean_log_ratio)
    return training.get_result()


@pytest.mark.parametrize("objective", CASES, ids=lambda objective: objective.__name__)
def test_objective_matches_paper_formula(objective, models, tmp_path):
    model = models(eos_token_id=STOP_TOKENS)
    trainer_kwargs = {"train_dataset": tiny.make_rows("grpo", 6), "eval_dataset": None, "ref_model": models(seed=1)}
    settings = runs.PLAIN_SGD | {
        "micro_batch_size": 3,
        "max_steps": 1,
        "learning_rate": LEARNING_RATE,
        "num_iterations": 2,
    }
    settings |= {"baseline": "reinforce_plus_plus", "beta": BETA, "vllm_importance_sampling_mode": "sequence_truncate"}
    settings |= {"max_completion_length": MAX_TOKENS, "log_completions": True, **CASES[objective]}
    actual = ranks.run(2, train_off_policy, "grpo", model, tmp_path, trainer_kwargs=trainer_kwargs, **settings)

    expected = compute_expected_result(objective, model, models(seed=1), read_masked_episodes(model, tmp_path))
    runs.assert_equals_oracle(expected, actual)
    assert actual.get_column("entropy") == pytest.approx(expected.get_column("entropy"), abs=1e-5)
    assert actual.get_column("sampling/sampling_logp_difference/mean") == pytest.approx(
        expected.get_column("gap"), abs=1e-5
    )
    assert 0 < actual.get_column("sampling/frac_modified_importance_sampling_ratio")[0] < 1
    if objective is not sapo:
        assert actual.get_column("cispo_clip_ratio" if objective is cispo else "clip_ratio/region_mean")[0] > 0


def test_fipo_matches_paper_formula(models, tmp_path):
    trainer_kwargs = {"train_dataset": tiny.make_rows("grpo", 6), "eval_dataset": None}
    settings = runs.PLAIN_SGD | {
        "micro_batch_size": 3,
        "max_steps": 1,
        "learning_rate": LEARNING_RATE,
        "num_iterations": 2,
        "beta": 0,
    }
    settings |= {"fipo_decay_rate": 2, "fipo_clip_range": 0.1, "fipo_clip_high_only": False, **CLIP_SETTINGS}
    settings |= {"loss_type": "fipo", "fipo_safety_threshold": 1.01, "log_completions": True}
    actual = ranks.run(2, runs.train, "grpo", models(), tmp_path, trainer_kwargs=trainer_kwargs, **settings)

    episodes = plain.read_generated_episodes(models(), tmp_path)
    advantages = plain.compute_group_advantages(episodes, 3)
    model = plain.load_model(models())
    training = plain.TrainingLoop({"model": model}, LEARNING_RATE)
    old_logps = [plain.compute_logps(model, episode).detach() for episode in episodes]
    for _ in range(2):
        values = [
            fipo(plain.compute_logps(model, episode), old_logps[index], advantages[index])
            for index, episode in enumerate(episodes)
        ]
        training.update(-torch.stack(values).sum() / sum(map(len, old_logps)))
    training.end_step(reward=sum(episode.reward for episode in episodes) / len(episodes))
    runs.assert_equals_oracle(training.get_result(), actual)
