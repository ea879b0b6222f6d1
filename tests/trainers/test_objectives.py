"""Compare full steps of GRPO's objectives and of the off-policy correction with TRL or plain PyTorch."""

import statistics
from functools import partial

import pytest
import torch
import trl
from datasets import Dataset
from trl.rewards import get_soft_overlong_punishment

from dscompat.rollout.generator import Generation
from tests import ranks, tiny
from tests.tiers import mark_slow
from tests.trainers import plain, runs
from tests.trainers.test_against_trl import COMPLETIONS, ONE_SGD_STEP
from tests.trainers.test_method_settings import END, PPO_SETTINGS

pytestmark = pytest.mark.ranks

ROWS = tiny.make_rows("grpo", 2)
COMMON = ONE_SGD_STEP | {"learning_rate": 0.3, "temperature": 0.8, "max_completion_length": 6, "shuffle_dataset": False}
FAST_LAYOUT = {"deepspeed": runs.make_zero_config(1), "micro_batch_size": 3}  # other tests cover the other layouts
GRPO = COMMON | {"num_generations": 3, "beta": 0.2}
# The trainer's log-probs minus the sampler's. The sequence-level ratios are 0.5, 4.1, 1.3, 2.5, 0.8 and 1.1.
LOG_RATIOS = [
    [-0.5, 0.1, -0.4, 0.1],
    [0.8, 0.5, 0.1],
    [0.1, -0.3, 0.6, 0, 0.1, -0.2],
    [0.9],
    [0.3, -0.6, 0, 0.2, -0.1],
    [0.4, -0.3],
]


def build_scripted_episodes(model_directory, rows=ROWS):
    encode = plain.load_encoder(model_directory)
    prompts = [encode(f"<user>{row['prompt'][0]['content']}<end><assistant>") for row in rows]
    group_size = len(COMPLETIONS) // len(rows)
    return [
        plain.Episode(prompts[index // group_size], ids, list(range(len(ids)))) for index, ids in enumerate(COMPLETIONS)
    ]


@torch.no_grad()
def compute_stale_logps(model_directory, episodes, temperature=COMMON["temperature"]):
    model = plain.load_model(model_directory)
    policy_logps = [plain.compute_logps(model, episode, temperature) for episode in episodes]
    return [
        (logps - torch.tensor(log_ratios)).tolist() for logps, log_ratios in zip(policy_logps, LOG_RATIOS, strict=True)
    ]


def generate_scripted_completions(logps, requests):
    """Return the entry of COMPLETIONS for each request. The seed of a request contains its index."""
    generations = []
    for index in (request.seed[-2] for request in requests):
        ids = COMPLETIONS[index]
        reason = "stop" if ids[-1] == END else "length"
        generations.append(Generation(ids, logps[index] if logps else [0.0] * len(ids), reason, 0))
    return generations


def train_with_dscompat(
    method, model, output_directory, sampling_logps=None, trainer_kwargs=None, use_raw_logps=False, **settings
):
    """Return the result and the completion indices of each update.

    With `use_raw_logps`, the generator reports log-probs at temperature 1, as vLLM does.
    """
    trainer_kwargs = {"train_dataset": ROWS, "eval_dataset": None, **(trainer_kwargs or {})}
    trainer = runs.build_trainer(
        method, model, output_directory, trainer_kwargs=trainer_kwargs, **FAST_LAYOUT | settings
    )
    components = runs.get_components(trainer)
    components.rollouts.generator.generate = partial(generate_scripted_completions, sampling_logps)
    components.rollouts.is_off_policy = sampling_logps is not None
    components.rollouts.is_on_policy = lambda sample: False
    if use_raw_logps:
        components.rollouts.generator.logps_temperature = 1.0
    first_tokens = [ids[0] for ids in COMPLETIONS]
    iter_update_batches = components.batcher.iter_update_batches
    updates = []

    def record_update(samples):
        local_indices = [first_tokens.index(sample.completions[0].ids[0]) for sample in samples]
        updates.append(components.context.gather_local_batches("completion indices", local_indices))
        return iter_update_batches(samples)

    components.batcher.iter_update_batches = record_update
    trainer.train()
    return runs.collect_result(trainer), updates


class StaleGRPO(trl.GRPOTrainer):
    """TRL's trainer, whose loss treats `sampling_logps` as vLLM's log-probs."""

    sampling_logps = None

    def _generate_single_turn(self, *args, **kwargs):
        return COMPLETIONS, self.sampling_logps, None

    def _compute_loss(self, model, inputs):
        self.use_vllm = self.sampling_logps is not None
        loss = super()._compute_loss(model, inputs)
        self.use_vllm = False
        return loss


def train_with_trl(models, output_directory, sampling_logps, updates, rewards=tiny.share_of_early_letters, **settings):
    cpu_settings = {
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "report_to": "none",
        "disable_tqdm": True,
    }
    # TRL counts optimizer steps.
    settings |= {"max_steps": len(updates), "logging_steps": 1}
    args = trl.GRPOConfig(
        output_dir=str(output_directory), per_device_train_batch_size=len(updates[0]), **cpu_settings, **settings
    )
    model = plain.load_model(models())
    start = {f"model.{name}": weight.detach().clone() for name, weight in model.named_parameters()}
    trainer = StaleGRPO(model=model, args=args, train_dataset=Dataset.from_list(ROWS), reward_funcs=rewards)
    trainer.ref_model.load_state_dict(plain.load_model(models(seed=1)).state_dict())
    trainer.sampling_logps = sampling_logps
    trainer.train()
    weights = {f"model.{name}": weight.detach() for name, weight in trainer.model.named_parameters()}
    per_update = runs.Result(trainer.state.log_history[:-1], weights)
    means = {name: statistics.mean(per_update.get_column(name)) for name in per_update.history[0]}
    return runs.Result([means], weights, start)


def assert_same_metrics(expected, actual, *prefixes):
    excluded_names = ("clip_ratio/low_min", "clip_ratio/high_max")
    names = [name for name in expected.history[0] if name.startswith(prefixes) and name not in excluded_names]
    names = [name for name in names if "/raw_" not in name]
    assert names
    for name in names:
        assert actual.get_column(name) == pytest.approx(expected.get_column(name), abs=2e-5), name


TRL_CASES = {
    "gspo": {"importance_sampling_level": "sequence", "loss_type": "grpo", "epsilon": 0.1, "epsilon_high": 0.15},
    "cispo": {
        "loss_type": "cispo",
        "epsilon_high": 1.1,
        "mask_truncated_completions": True,
        "vllm_importance_sampling_mode": "token_truncate",
        "vllm_importance_sampling_clip_min": 0.7,
        "vllm_importance_sampling_clip_max": 1.5,
    },
    "sapo": {
        "loss_type": "sapo",
        "sapo_temperature_pos": 2.0,
        "sapo_temperature_neg": 5.0,
        "mask_truncated_completions": True,
        "vllm_importance_sampling_mode": "token_mask",
        "vllm_importance_sampling_cap": 1.6,
    },
    "bnpo": {
        "loss_type": "bnpo",
        "epsilon": 0.01,
        "delta": 1.02,
        "vllm_importance_sampling_mode": "sequence_truncate",
        "vllm_importance_sampling_clip_min": 0.6,
    },
}
SLOW_TRL_CASES = {
    "cispo's default": {"loss_type": "cispo", "importance_sampling_level": "sequence"},
    "sapo's defaults": {"loss_type": "sapo", "importance_sampling_level": "sequence"},
    "bnpo, masked": {
        "loss_type": "bnpo",
        "mask_truncated_completions": True,
        "vllm_importance_sampling_mode": "token_mask",
    },
    "dr_grpo": {
        "loss_type": "dr_grpo",
        "vllm_importance_sampling_clip_min": 0.6,
        "vllm_importance_sampling_clip_max": None,
    },
}


@pytest.mark.filterwarnings("ignore:.*vllm_importance_sampling_cap:FutureWarning")
@pytest.mark.parametrize("case", [*TRL_CASES, *mark_slow(SLOW_TRL_CASES)])
def test_objective_on_stale_samples_matches_trl(case, models, tmp_path):
    settings = GRPO | {"num_iterations": 3} | (TRL_CASES | SLOW_TRL_CASES)[case]
    logps = compute_stale_logps(models(), build_scripted_episodes(models()))
    actual, updates = ranks.run(
        2, train_with_dscompat, "grpo", models(), tmp_path, logps, {"ref_model": models(seed=1)}, **settings
    )
    expected = train_with_trl(models, tmp_path / "trl", logps, updates, **settings)

    runs.assert_equals_oracle(expected, actual)
    assert_same_metrics(expected, actual, "entropy", "clip_ratio/", "cispo_clip_ratio", "sampling/")
    if case in TRL_CASES:
        clip_ratios = [
            value for name, value in expected.history[0].items() if "clip_ratio" in name and "_min" not in name
        ]
        assert clip_ratios or case == "sapo"  # SAPO does not clip
        assert all(value > 0 for value in clip_ratios)
        assert 0 < expected.get_column("sampling/frac_modified_importance_sampling_ratio")[0] < 1


@pytest.mark.parametrize("loss_type", ["dapo", *mark_slow(["bnpo", "grpo"])])
def test_rollout_with_several_updates_matches_trl(loss_type, models, tmp_path, monkeypatch):
    """Split groups of 3 across updates of 2 rows. The learning rate decays, so the scheduler must count 6 updates."""
    settings = GRPO | {"num_iterations": 2, "gradient_accumulation_steps": 1, "lr_scheduler_type": "linear"}
    settings |= {"reward_weights": [1.0, 0.5], "steps_per_generation": 3, "loss_type": loss_type}
    penalty = {"soft_max_length": 5, "soft_cache_length": 3}
    trainer_kwargs = {"ref_model": models(seed=1), "reward_funcs": [tiny.share_of_early_letters, "soft_overlong"]}
    actual, updates = ranks.run(
        2,
        train_with_dscompat,
        "grpo",
        models(),
        tmp_path,
        None,
        trainer_kwargs,
        micro_batch_size=1,
        **settings,
        **penalty,
    )
    order = [index for update in updates[:3] for index in update]
    assert sorted(order) == list(range(6)) != order
    assert updates[3:] == updates[:3]

    def apply_dscompat_order(batch):
        return {name: value[order] if value.ndim else value for name, value in batch.items()}

    monkeypatch.setattr(trl.trainer.grpo_trainer, "shuffle_sequence_dict", apply_dscompat_order)
    rewards = [tiny.share_of_early_letters, get_soft_overlong_punishment(5, 3)]
    expected = train_with_trl(models, tmp_path / "trl", None, updates, rewards, **settings)
    runs.assert_same_update(expected, actual, tolerance=1e-4)
    assert actual.get_column("reward") == pytest.approx(expected.get_column("reward"))
    assert actual.get_column("rewards/soft_overlong/mean") == pytest.approx([-(2 / 3 + 1 / 3 + 1 + 1) / 6])


def compute_swift_step(models, compute_advantages, compute_weights, *, beta, kl_in_reward, filter_overlong=False):
    """Return the result of two updates of the DAPO loss with GSPO-token's ratios.

    The weights also apply to the KL term, and filtered tokens count in the denominator.
    """
    model, reference = plain.load_model(models()), plain.load_model(models(seed=1))
    training = plain.TrainingLoop({"model": model}, COMMON["learning_rate"])
    episodes = build_scripted_episodes(models())
    with torch.no_grad():
        old_logps, ref_logps = (
            [plain.compute_logps(module, episode, 0.8) for episode in episodes] for module in (model, reference)
        )
    rewards = torch.tensor([episode.reward for episode in episodes])
    kl = torch.stack([(policy - ref).sum() for policy, ref in zip(old_logps, ref_logps, strict=True)])
    advantages = compute_advantages((rewards - beta * kl if kl_in_reward else rewards).view(2, 3)).view(-1)

    for _ in range(2):
        loss = 0
        for index, episode in enumerate(episodes):
            if filter_overlong and episode.ids[-1] != END:
                continue
            logps = plain.compute_logps(model, episode, 0.8)
            ratio = (logps - old_logps[index]).mean().exp().detach() * logps.exp() / logps.exp().detach()
            per_token = -torch.minimum(ratio * advantages[index], ratio.clamp(0.8, 1.2) * advantages[index])
            if not kl_in_reward:
                per_token = per_token + beta * ((ref_logps[index] - logps).exp() - (ref_logps[index] - logps) - 1)
            loss = loss + (per_token * compute_weights(torch.tensor(LOG_RATIOS[index]))).sum()
        training.update(loss / sum(map(len, COMPLETIONS)))
    training.end_step(reward=rewards.mean().item())
    return training.get_result()


def compute_reinforce_plus_plus_advantages(rewards):
    """Return the advantages of REINFORCE++ with a baseline (Hu et al. 2025)."""
    centred = rewards - rewards.mean(1, keepdim=True)
    return centred / (centred.std() + 1e-4)


def compute_rloo_advantages(rewards):
    return rewards - (rewards.sum(1, keepdim=True) - rewards) / 2


SWIFT_CASES = {
    "reinforce++": (
        {
            "baseline": "reinforce_plus_plus",
            "overlong_filter": True,
            "vllm_importance_sampling_correction": False,
        },
        {
            "compute_advantages": compute_reinforce_plus_plus_advantages,
            "compute_weights": torch.ones_like,
            "kl_in_reward": True,
            "filter_overlong": True,
        },
    ),
    "rloo": (
        {
            "baseline": "rloo",
            "use_bias_correction_kl": False,
            "rollout_importance_sampling_mode": "sequence_mask",
            "rollout_importance_sampling_threshold": 1.5,
        },
        {
            "compute_advantages": compute_rloo_advantages,
            "compute_weights": lambda log_ratios: log_ratios.exp() * (log_ratios.mean().exp() <= 1.5),
            "kl_in_reward": False,
        },
    ),
    "kl in the reward": (
        {"baseline": "rloo", "kl_in_reward": True, "rollout_importance_sampling_mode": "sequence_truncate"},
        {
            "compute_advantages": compute_rloo_advantages,
            "compute_weights": lambda log_ratios: log_ratios.mean().exp().clamp(max=2),
            "kl_in_reward": True,
        },
    ),
}


@pytest.mark.parametrize("case", SWIFT_CASES)
def test_swift_objective_matches_formula(case, models, tmp_path):
    settings, formula = SWIFT_CASES[case]
    settings = GRPO | {"num_iterations": 2, "importance_sampling_level": "sequence_token"} | settings
    logps = compute_stale_logps(models(), build_scripted_episodes(models()), 1.0)
    trainer_kwargs = {"ref_model": models(seed=1)}
    actual, _ = ranks.run(
        2, train_with_dscompat, "grpo", models(), tmp_path, logps, trainer_kwargs, use_raw_logps=True, **settings
    )
    runs.assert_equals_oracle(compute_swift_step(models, beta=0.2, **formula), actual)

    trained_log_ratios = [
        log_ratios
        for log_ratios, ids in zip(LOG_RATIOS, COMPLETIONS, strict=True)
        if ids[-1] == END or "filter_overlong" not in formula
    ]
    log_ratios = torch.tensor([log_ratio for log_ratios in trained_log_ratios for log_ratio in log_ratios]).abs()
    assert actual.get_column("sampling/sampling_logp_difference/mean") == pytest.approx(
        [log_ratios.mean().item()], abs=1e-5
    )
    assert actual.get_column("sampling/sampling_logp_difference/max") == pytest.approx([0.9], abs=1e-5)


@pytest.mark.parametrize("use_raw_logps", [False, *mark_slow([True])])
def test_ppo_weights_policy_loss_of_stale_samples(use_raw_logps, models, tmp_path):
    rows = tiny.make_rows("ppo", 6)
    episodes = build_scripted_episodes(models(), rows)
    trainer_kwargs = {"train_dataset": rows, "ref_model": models(seed=1)}
    settings = COMMON | PPO_SETTINGS | {"use_score_norm": False}
    logps = compute_stale_logps(models(), episodes, 1.0 if use_raw_logps else COMMON["temperature"])
    actual, _ = ranks.run(
        2, train_with_dscompat, "ppo", models(), tmp_path, logps, trainer_kwargs, use_raw_logps, **settings
    )

    ratios = torch.tensor([sum(log_ratios) for log_ratios in LOG_RATIOS]).exp()
    weights = ratios * (ratios <= 3)
    per_token = weights.repeat_interleave(torch.tensor([len(log_ratios) for log_ratios in LOG_RATIOS]))
    expected = plain.run_ppo(models(), models(seed=1), [episodes], [END], weights=per_token, **PPO_SETTINGS)
    runs.assert_equals_oracle(expected, actual)
    assert actual.get_column("policy/entropy_avg") == pytest.approx(expected.get_column("entropy"), abs=1e-5)
    for name, value in {"min": 0, "mean": weights.mean(), "max": weights.max()}.items():
        assert actual.get_column(f"sampling/importance_sampling_ratio/{name}") == pytest.approx(
            [float(value)], abs=1e-4
        )


LAYOUTS = {
    "in slices, shared": {"adapter": {}, "sequence_parallel_size": 2, "deepspeed": runs.make_zero_config(3)},
    "padded": {"padding_free": False, "deepspeed": runs.make_zero_config(2)},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_entropy_is_correct_with_sequence_parallelism_and_padding(layout, models, tmp_path):
    model = models(vocab_size=1300)
    actual, _ = ranks.run(2, train_with_dscompat, "grpo", model, tmp_path, **GRPO | {"beta": 0} | LAYOUTS[layout])
    loaded = plain.load_model(model)
    assert actual.get_column("entropy") == pytest.approx(
        [plain.compute_entropy(loaded, build_scripted_episodes(model), 0.8)], abs=1e-5
    )
    assert actual.get_column("grad_norm")[0] > 0
