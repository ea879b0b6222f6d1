"""Compare the loss and gradients with TRL's, by one SGD step with learning_rate=1 on the same rows."""

import pytest
import torch
import transformers
import trl
from datasets import Dataset
from trl.experimental import cpo, orpo
from trl.experimental.gkd import GKDConfig, GKDTrainer

from dscompat.rollout.generator import Generation
from tests import ranks, tiny
from tests.trainers import runs

pytestmark = pytest.mark.ranks

ONE_SGD_STEP = {
    "optim": "sgd",
    "learning_rate": 1.0,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0.0,
    "max_steps": 1,
    "save_strategy": "no",
}
COMPLETIONS = [[7, 30, 9, 1], [25, 26, 1], [8, 8, 22, 23, 24, 6], [1], [12, 13, 14, 27, 1], [20, 6]]


def generate_scripted(requests):
    """Return COMPLETIONS, so that both trainers use the same data. A request's seed contains its index."""
    completions = [COMPLETIONS[request.seed[-2]] for request in requests]
    return [Generation(ids, [0.0] * len(ids), "stop" if ids[-1] == 1 else "length", 0) for ids in completions]


def train_with_dscompat(method, model, directory, rows, trainer_kwargs, settings):
    trainer = runs.build_trainer(
        method,
        model,
        directory,
        trainer_kwargs={"train_dataset": rows, "eval_dataset": None, **trainer_kwargs},
        **settings,
    )
    if method in ("ppo", "grpo", "gkd", "rloo"):
        runs.get_generator(trainer).generate = generate_scripted
    trainer.train()
    return runs.collect_result(trainer)


def train_with_trl(trainer_class, config_class, model, directory, rows, trainer_kwargs, **settings):
    cpu_settings = {
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "report_to": "none",
        "disable_tqdm": True,
    }
    args = config_class(
        output_dir=str(directory), per_device_train_batch_size=6, **ONE_SGD_STEP, **cpu_settings, **settings
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    trainer = trainer_class(
        model=model, args=args, train_dataset=Dataset.from_list(rows), processing_class=tokenizer, **trainer_kwargs
    )
    return trainer.train().training_loss, dict(trainer.model.named_parameters())


def load_model(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path)


def assert_matches_oracle(method, model, directory, rows, trainer_kwargs, settings, oracle):
    loss, weights = oracle
    actual = ranks.run(
        2,
        train_with_dscompat,
        method,
        model,
        directory / "dscompat",
        rows,
        trainer_kwargs,
        ONE_SGD_STEP | {"shuffle_dataset": False} | settings,
    )
    assert actual.get_column("loss") == pytest.approx([loss], abs=1e-5, rel=1e-6)
    assert actual.get_column("grad_norm")[0] > 0.01
    expected = {f"model.{name}": weight.detach() for name, weight in weights.items()}
    torch.testing.assert_close(actual.weights, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {"loss_type": ["sigmoid"]},
        {"loss_type": ["hinge"], "beta": 0.3},
        {"loss_type": ["ipo"], "beta": 0.5},
        {"loss_type": ["robust"], "label_smoothing": 0.2},
        {"loss_type": ["sigmoid", "sft"], "loss_weights": [0.7, 0.4]},
    ],
    ids=lambda settings: "+".join(settings["loss_type"]),
)
@pytest.mark.parametrize("is_text", [False, True], ids=["conversation", "text"])
def test_dpo_matches_trl(is_text, settings, models, tmp_path):
    rows = tiny.make_rows("dpo", 6)
    rows = [{key: turns[0]["content"] for key, turns in row.items()} for row in rows] if is_text else rows
    trainer_kwargs = {"ref_model": load_model(models(seed=1))}
    oracle = train_with_trl(
        trl.DPOTrainer, trl.DPOConfig, load_model(models()), tmp_path, rows, trainer_kwargs, **settings
    )
    assert_matches_oracle("dpo", models(), tmp_path, rows, {"ref_model": models(seed=1)}, settings, oracle)


def test_combined_dpo_losses_match_trl(models, tmp_path):
    loss_types = ["sigmoid_norm", "apo_zero", "apo_down", "bco_pair", "nca_pair", "sppo_hard", "exo_pair", "discopop"]
    settings = {"loss_type": loss_types, "loss_weights": [0.3, 0.5, 0.7, 0.2, 0.4, 0.002, 0.1, 0.6]}
    settings |= {"label_smoothing": 0.1, "discopop_tau": 0.3}
    rows, trainer_kwargs = tiny.make_rows("dpo", 6), {"ref_model": load_model(models(seed=1))}
    oracle = train_with_trl(
        trl.DPOTrainer, trl.DPOConfig, load_model(models()), tmp_path, rows, trainer_kwargs, **settings
    )
    assert_matches_oracle("dpo", models(), tmp_path, rows, {"ref_model": models(seed=1)}, settings, oracle)


@pytest.mark.parametrize(
    ("method", "settings"),
    [("orpo", {"beta": 0.3}), ("cpo", {"cpo_alpha": 0.7}), ("cpo", {"loss_type": "simpo", "simpo_gamma": 0.9})],
)
def test_orpo_and_cpo_match_trl(method, settings, models, tmp_path):
    classes = (orpo.ORPOTrainer, orpo.ORPOConfig) if method == "orpo" else (cpo.CPOTrainer, cpo.CPOConfig)
    rows = tiny.make_rows("dpo", 6)
    oracle = train_with_trl(*classes, load_model(models()), tmp_path, rows, {}, **settings)
    assert_matches_oracle(method, models(), tmp_path, rows, {}, settings, oracle)


@pytest.mark.parametrize("variant", ["orpo", "simpo", "smoothed", "ftx"])
def test_dpo_losses_match_published_formulas(variant, models, tmp_path):
    rows, model, reference = tiny.make_rows("dpo", 6), load_model(models()), load_model(models(seed=1))
    tokenizer, losses = transformers.AutoTokenizer.from_pretrained(models()), []

    def compute_token_logps(network, row, side):
        ids = torch.tensor(tokenizer.encode(tokenizer.apply_chat_template(row["prompt"] + row[side], tokenize=False)))
        logps = -torch.nn.functional.cross_entropy(network(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        return logps[-len(row[side][0]["content"]) - 1 :]

    for row in rows:
        chosen, rejected, reference_chosen, reference_rejected = (
            compute_token_logps(network, row, side) for network in (model, reference) for side in ("chosen", "rejected")
        )
        preferred = torch.sigmoid(
            0.3 * (chosen.sum() - reference_chosen.sum() - rejected.sum() + reference_rejected.sum())
        )
        odds = [logps.mean().exp() / (1 - logps.mean().exp()) for logps in (chosen, rejected)]
        losses.append(
            {
                "orpo": -chosen.mean() - 0.3 * torch.sigmoid((odds[0] / odds[1]).log()).log(),
                "simpo": -torch.sigmoid(0.3 * chosen.mean() - 0.3 * rejected.mean() - 0.9).log(),
                "smoothed": -0.8 * preferred.log() - 0.2 * (1 - preferred).log(),
                "ftx": -preferred.log() - 0.4 * chosen.mean(),
            }[variant]
        )
    loss = torch.stack(losses).mean()
    loss.backward()
    oracle = loss.item(), {name: weight - weight.grad for name, weight in model.named_parameters()}
    settings = {"smoothed": {"label_smoothing": 0.2}, "ftx": {"pref_ftx": 0.4}}.get(variant, {"loss_type": variant})
    if variant == "simpo":
        settings |= {"simpo_gamma": 0.9}
    trainer_kwargs = {} if "loss_type" in settings else {"ref_model": models(seed=1)}
    assert_matches_oracle("dpo", models(), tmp_path, rows, trainer_kwargs, {"beta": 0.3, **settings}, oracle)


def test_sft_matches_trl(models, tmp_path):
    rows = tiny.make_rows("sft", 6)
    oracle = train_with_trl(trl.SFTTrainer, trl.SFTConfig, load_model(models()), tmp_path, rows, {})
    assert_matches_oracle("sft", models(), tmp_path, rows, {}, {}, oracle)


@pytest.mark.parametrize("settings", [{}, {"loss_type": "dft"}, {"completion_only_loss": False}], ids=str)
def test_sft_on_all_tokens_matches_trl(settings, models, tmp_path):
    rows = tiny.make_rows("sft", 6)
    if "completion_only_loss" not in settings:
        rows = [{"messages": row["prompt"] + row["completion"]} for row in rows]
    oracle = train_with_trl(trl.SFTTrainer, trl.SFTConfig, load_model(models()), tmp_path, rows, {}, **settings)
    dscompat_settings = {} if "completion_only_loss" in settings else {"train_on": "whole_messages"}
    assert_matches_oracle("sft", models(), tmp_path, rows, {}, settings | dscompat_settings, oracle)


def test_reward_model_matches_trl(models, tmp_path):
    rows, path = (
        [{**row, "margin": index / 4} for index, row in enumerate(tiny.make_rows("rm", 6))],
        models(classifier=1),
    )
    model, settings = (
        transformers.AutoModelForSequenceClassification.from_pretrained(path),
        {"center_rewards_coefficient": 0.1},
    )
    oracle = train_with_trl(trl.RewardTrainer, trl.RewardConfig, model, tmp_path, rows, {}, **settings)
    assert_matches_oracle("rm", path, tmp_path, rows, {}, settings, oracle)


@pytest.mark.parametrize(("policy", "reference"), [(0, 1), (1, 0)], ids=["one way", "other way"])
def test_kto_matches_trl(policy, reference, models, tmp_path):
    """Cover both a positive KL estimate and a clamped one, by swapping the policy and the reference."""
    rows, settings = tiny.make_rows("kto", 6), {"desirable_weight": 0.7, "undesirable_weight": 1.6}
    policy, reference = models(seed=policy), models(seed=reference)
    trainer_kwargs = {"ref_model": load_model(reference)}
    oracle = train_with_trl(
        trl.KTOTrainer, trl.KTOConfig, load_model(policy), tmp_path, rows, trainer_kwargs, **settings
    )
    rows = Dataset.from_list(rows).shuffle(seed=42).to_list()  # TRL shuffles before it pairs adjacent rows
    assert_matches_oracle("kto", policy, tmp_path, rows, {"ref_model": reference}, settings, oracle)


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_gkd_matches_trl(beta, models, tmp_path):
    rows = [{"messages": row["prompt"] + row["completion"]} for row in tiny.make_rows("gkd", 6)]
    settings, trainer_kwargs = {"beta": beta, "lmbda": 0.0}, {"teacher_model": load_model(models(seed=1))}
    oracle = train_with_trl(GKDTrainer, GKDConfig, load_model(models()), tmp_path, rows, trainer_kwargs, **settings)
    assert_matches_oracle("gkd", models(), tmp_path, rows, {"teacher_model": models(seed=1)}, settings, oracle)


class ScriptedGRPO(trl.GRPOTrainer):
    def __init__(self, reference, **arguments):
        super().__init__(**arguments)
        self.ref_model.load_state_dict(reference.state_dict())

    def _generate_single_turn(self, *args, **kwargs):
        return COMPLETIONS, None, None


@pytest.mark.parametrize(("loss_type", "scale"), [("dapo", "group"), ("grpo", "batch"), ("dr_grpo", "none")])
def test_grpo_matches_trl(loss_type, scale, models, tmp_path):
    rows, trainer_kwargs = tiny.make_rows("grpo", 2), {"reward_funcs": tiny.share_of_early_letters}
    settings = {"loss_type": loss_type, "scale_rewards": scale, "beta": 0.2, "temperature": 0.8, "num_generations": 3}
    settings |= {"max_completion_length": 6, "shuffle_dataset": False}
    reference = {"reference": load_model(models(seed=1))}
    oracle = train_with_trl(
        ScriptedGRPO, trl.GRPOConfig, load_model(models()), tmp_path, rows, trainer_kwargs | reference, **settings
    )
    assert_matches_oracle("grpo", models(), tmp_path, rows, {"ref_model": models(seed=1)}, settings, oracle)


def score_length_unless_shortest(completion_ids, **_):
    shortest = min(map(len, COMPLETIONS))
    return [None if len(ids) == shortest else 10.0 * len(ids) for ids in completion_ids]


def test_gdpo_matches_trl(models, tmp_path):
    rows, trainer_kwargs = (
        tiny.make_rows("grpo", 2),
        {"reward_funcs": [tiny.share_of_early_letters, score_length_unless_shortest]},
    )
    settings = {"multi_objective_aggregation": "normalize_then_sum", "reward_weights": [1.0, 0.5], "beta": 0.2}
    settings |= {"num_generations": 3, "max_completion_length": 6, "shuffle_dataset": False}
    reference = {"reference": load_model(models(seed=1))}
    oracle = train_with_trl(
        ScriptedGRPO, trl.GRPOConfig, load_model(models()), tmp_path, rows, trainer_kwargs | reference, **settings
    )
    assert_matches_oracle(
        "grpo", models(), tmp_path, rows, trainer_kwargs | {"ref_model": models(seed=1)}, settings, oracle
    )


class ScriptedRLOO(trl.RLOOTrainer):
    def __init__(self, reference, **arguments):
        super().__init__(**arguments)
        self.ref_model.load_state_dict(reference.state_dict())

    def _generate_single_turn(self, *args, **kwargs):
        return COMPLETIONS


@pytest.mark.parametrize("overrides", [{}, {"normalize_advantages": True, "reward_clip_range": (0.1, 0.5)}], ids=len)
def test_rloo_matches_trl(overrides, models, tmp_path):
    rows, trainer_kwargs = tiny.make_rows("grpo", 2), {"reward_funcs": tiny.share_of_early_letters}
    settings = {
        "temperature": 0.8,
        "num_generations": 3,
        "max_completion_length": 6,
        "shuffle_dataset": False,
        **overrides,
    }
    reference = {"reference": load_model(models(seed=1))}
    oracle = train_with_trl(
        ScriptedRLOO, trl.RLOOConfig, load_model(models()), tmp_path, rows, trainer_kwargs | reference, **settings
    )
    assert_matches_oracle(
        "rloo", models(), tmp_path, rows, trainer_kwargs | {"ref_model": models(seed=1)}, settings, oracle
    )


@pytest.mark.parametrize("normalized", [False, True], ids=["plain", "normalised"])
def test_ppo_matches_trl(normalized, models, tmp_path):
    """Run two rollouts of two epochs, so that the value head, both clips and the adaptive KL penalty take effect."""
    from tests.downstream.old_trl import compute_ppo_oracle

    prompts = [[3 + index, *range(10, 11 + index)] for index in range(6)]
    scores = tiny.share_of_early_letters(COMPLETIONS)
    losses, weights = ranks.run(
        1,
        compute_ppo_oracle,
        models(),
        models(seed=1),
        prompts,
        COMPLETIONS,
        scores,
        normalized,
        cell="0.16.3+trl-0.9.6",
    )
    settings = ONE_SGD_STEP | {
        "max_steps": 2,
        "learning_rate": 0.3,
        "shuffle_dataset": False,
        "gamma": 0.9,
        "kl_coef": 0.2,
    }
    settings |= {"use_score_norm": normalized, "whiten_rewards": normalized, "cliprange_value": 0.02}
    rows = [{"input_ids": ids} for ids in prompts]
    actual = ranks.run(2, train_with_dscompat, "ppo", models(), tmp_path, rows, {"ref_model": models(seed=1)}, settings)
    assert actual.get_column("loss") == pytest.approx(losses, abs=1e-5)
    assert max(actual.get_column("policy/clipfrac_avg")) > 0
    torch.testing.assert_close(actual.weights, weights, atol=1e-5, rtol=0)
