"""Compare training with a custom `loss_func` with plain PyTorch, and run the examples in the docs."""

import re
from pathlib import Path

import pytest
import torch

from tests import forked, ranks, tiny
from tests.trainers import plain, runs
from tests.trainers.attempts import attempt_training, complete_training

pytestmark = pytest.mark.ranks
DOC_PATH = Path(__file__).parents[2] / "docs/adding-a-method.md"
ONE_STEP = {"max_steps": 1, "lr_scheduler_type": "constant", "max_grad_norm": 0, "shuffle_dataset": False}
LAYOUTS = {"ZeRO-3": {}, "sequence parallel": {"sequence_parallel_size": 2, "micro_batch_size": 2}}


def compute_weighted_hinge_loss(logps, ref_logps, mask, weight, args):
    rewards = args.beta * (logps - ref_logps).sum(-1) / mask.sum(-1)
    return {"loss": weight * (1 - rewards[:, 0] + rewards[:, 1]).relu(), "reward": rewards[:, 0]}


def compute_unlikelihood_loss(logps, label):
    return -torch.where(label[:, None], logps, (1 - logps.exp()).clamp(min=1e-6).log())


def compute_policy_gradient_loss(logps, old_logps, advantages):
    return -(logps - old_logps).exp() * advantages[:, None]


def run_training(method, model, output_directory, rows, trainer_kwargs=None, **settings):
    trainer_kwargs = {"train_dataset": rows, "eval_dataset": None, **(trainer_kwargs or {})}
    return ranks.run(
        2,
        runs.train,
        method,
        model,
        output_directory,
        trainer_kwargs=trainer_kwargs,
        record_initial_weights=True,
        **ONE_STEP | settings,
    )


def compute_expected_result(model, loss):
    training = plain.TrainingLoop({"model": model}, 0.05)
    training.update(loss)
    training.end_step()
    return training.get_result()


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_per_pair_loss_receives_column_and_reference_logps(layout, models, tmp_path):
    rows = [row | {"weight": index / 2} for index, row in enumerate(tiny.make_rows("dpo", 6))]
    model, reference = plain.load_model(models()), plain.load_model(models(seed=1))
    losses = []
    for row in rows:
        answers = [plain.encode_episodes(models(), [row], side)[0] for side in ("chosen", "rejected")]
        chosen, rejected = (
            0.3 * (plain.compute_logps(model, answer) - plain.compute_logps(reference, answer).detach()).mean()
            for answer in answers
        )
        losses.append(row["weight"] * (1 - chosen + rejected).relu())
    trainer_kwargs = {"ref_model": models(seed=1)}
    actual = run_training(
        "dpo", models(), tmp_path, rows, trainer_kwargs, loss_func=compute_weighted_hinge_loss, beta=0.3, **layout
    )
    assert actual.history[0].pop("reward")
    runs.assert_equals_oracle(compute_expected_result(model, torch.stack(losses).mean()), actual)


def test_per_token_loss_is_averaged_over_tokens(models, tmp_path):
    rows, model = tiny.make_rows("kto", 6), plain.load_model(models())
    losses = []
    for row, answer in zip(rows, plain.encode_episodes(models(), rows), strict=True):
        logps = plain.compute_logps(model, answer)
        losses.append(-logps if row["label"] else -(1 - logps.exp()).log())
    actual = run_training("kto", models(), tmp_path, rows, loss_func=compute_unlikelihood_loss)
    runs.assert_equals_oracle(compute_expected_result(model, torch.cat(losses).mean()), actual)


def test_rollout_loss_receives_old_logps_and_advantages(models, tmp_path):
    settings = {"beta": 0, "log_completions": True, "scale_rewards": "none"}
    actual = run_training(
        "grpo", models(), tmp_path, tiny.make_rows("grpo", 2), loss_func=compute_policy_gradient_loss, **settings
    )
    episodes = plain.read_generated_episodes(models(), tmp_path)
    rewards = torch.tensor([episode.reward for episode in episodes]).view(2, 3)
    advantages = (rewards - rewards.mean(1, keepdim=True)).flatten()
    model = plain.load_model(models())
    pairs = zip((plain.compute_logps(model, episode) for episode in episodes), advantages, strict=True)
    loss = torch.cat([-(logps - logps.detach()).exp() * advantage for logps, advantage in pairs]).mean()
    assert actual.history[0].pop("reward")
    runs.assert_equals_oracle(compute_expected_result(model, loss), actual)


def test_custom_loss_run_resumes_exactly(models, tmp_path):
    settings = {"loss_func": compute_unlikelihood_loss, "lr_scheduler_type": "constant"}
    uninterrupted = complete_training("kto", models(), tmp_path / "uninterrupted", **settings, max_steps=3)
    complete_training("kto", models(), tmp_path / "resumed", **settings, max_steps=1)
    resumed = complete_training(
        "kto", models(), tmp_path / "resumed", **settings, max_steps=3, resume_from_checkpoint=True
    )
    assert "loss_func" not in resumed.log_text
    torch.testing.assert_close(resumed.result.weights, uninterrupted.result.weights, atol=0, rtol=0)


def batch_mean(logps):
    return -logps.mean()


def centred(logps):
    return logps.sum(-1) - logps.sum(-1).mean()


def over_padding(logps):
    return -logps.mean(-1)


def constant(mask):
    return mask.float()


def compute_column_loss(logps, score):
    return logps.sum(-1) * score


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (batch_mean, "Do not average over rows"),
        (centred, "depends on the other rows or on the padding"),
        (over_padding, "depends on the other rows or on the padding"),
        (constant, "does not depend on 'logps'"),
        (compute_column_loss, "row 1: the loss requires the column 'score', which is missing"),
    ],
)
def test_invalid_loss_function_is_rejected(function, message, models, tmp_path):
    assert message in attempt_training("sft", models(), tmp_path, loss_func=function).error


def test_documented_examples_reduce_loss(models, tmp_path, monkeypatch):
    loss_source, method_source = re.findall(r"```python\n(.*?)```", DOC_PATH.read_text(), re.DOTALL)
    assert len(method_source.splitlines()) < 40
    monkeypatch.chdir(tmp_path)
    Path("losses.py").write_text(loss_source)
    rows = tiny.write_rows("rows.jsonl", [row | {"weight": 2} for row in tiny.make_rows("dpo")])
    settings = {"max_steps": 2, "logging_steps": 1, "learning_rate": 0.01, "per_device_train_batch_size": 11}
    forked.train("dpo", model=models(), dataset=rows, loss_func="losses.py:weighted_dpo", output_dir="out", **settings)
    first, second = (entry["loss"] for entry in forked.read_metrics("out"))
    assert first == pytest.approx(2 * 0.693147) and second < first - 0.01

    first, second = ranks.run(2, train_documented_method, method_source, models(), str(tmp_path / "method"))
    assert second < first - 0.01


def train_documented_method(source, model, output_directory):
    namespace = {"__name__": __name__}
    exec(source, namespace)
    settings = {"max_steps": 2, "logging_steps": 1, "learning_rate": 0.01, "deepspeed": "zero3", "alpha": 0.5}
    args = namespace["UnlikelihoodConfig"](output_dir=output_directory, **settings)
    trainer = namespace["KTOTrainer"](model, args=args, train_dataset=tiny.make_rows("kto"))
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history]
