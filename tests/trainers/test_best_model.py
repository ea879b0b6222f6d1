"""Test that the best checkpoint is kept and loaded, also after a resume."""

import functools
import shutil

import pytest
import torch
from safetensors.torch import load_file

from dscompat import CompatError
from tests import tiny
from tests.trainers.attempts import attempt_training, complete_training, list_checkpoint_steps

pytestmark = pytest.mark.ranks

# The model overfits the six rows within a few steps, so the evaluation loss has an early minimum.
OVERFITTING = {
    "trainer_kwargs": {"train_dataset": tiny.make_rows("sft", 6)},
    "optim": "adamw_torch",
    "learning_rate": 0.015,
    "lr_scheduler_type": "constant",
    "max_steps": 8,
    "eval_steps": 1,
    "save_steps": 4,
    "save_total_limit": 1,
}


@pytest.fixture(scope="module")
def best_run(models, tmp_path_factory):
    directory = tmp_path_factory.mktemp("best")
    outcome = complete_training("sft", models(), directory, load_best_model_at_end=True, **OVERFITTING)
    losses = outcome.result.get_column("eval_loss")
    step = losses.index(min(losses)) + 1
    assert 1 < step < 6
    return directory, outcome, step


def test_saved_model_has_weights_of_best_step(best_run, models, tmp_path):
    directory, outcome, step = best_run
    assert list_checkpoint_steps(directory) == [step, 8]
    assert outcome.state.best_model_checkpoint == str(directory / f"checkpoint-{step}")
    assert outcome.state.best_metric == min(outcome.result.get_column("eval_loss"))
    complete_training("sft", models(), tmp_path, **OVERFITTING | {"max_steps": step})
    torch.testing.assert_close(
        *(load_file(path / "model.safetensors") for path in (directory, tmp_path)), atol=0, rtol=0
    )


def train_with_crash(method_name, step, trainer):
    original = getattr(trainer, method_name)

    def call_or_crash(*args):
        if trainer.state.global_step == step:
            raise CompatError("crashed")
        return original(*args)

    setattr(trainer, method_name, call_or_crash)
    trainer.train()


@pytest.mark.parametrize(("method_name", "step_offset"), [("evaluate", 0), ("_prepare_step", 0), ("_prepare_step", 2)])
def test_best_checkpoint_is_kept_after_resume_in_moved_directory(method_name, step_offset, best_run, models, tmp_path):
    directory, _, step = best_run
    settings = OVERFITTING | {"load_best_model_at_end": True}
    crash = functools.partial(train_with_crash, method_name, step + step_offset)
    assert attempt_training("sft", models(), tmp_path / "first", crash, **settings).error == "crashed"
    moved = shutil.move(tmp_path / "first", tmp_path / "moved")
    complete_training("sft", models(), moved, resume_from_checkpoint=True, **settings)
    assert list_checkpoint_steps(moved) == [step, 8]
    assert (moved / "model.safetensors").read_bytes() == (directory / "model.safetensors").read_bytes()


def test_best_metric_follows_name_and_greater_is_better(models, tmp_path):
    settings = {"eval_steps": 1, "save_strategy": "no", "learning_rate": 0.5}
    highest = complete_training("dpo", models(), tmp_path / "a", metric_for_best_model="rewards/margins", **settings)
    assert highest.state.best_metric == max(highest.result.get_column("eval_rewards/margins"))
    lowest = complete_training(
        "dpo",
        models(),
        tmp_path / "b",
        metric_for_best_model="eval_rewards/margins",
        greater_is_better=False,
        **settings,
    )
    assert lowest.state.best_metric == min(lowest.result.get_column("eval_rewards/margins")) < highest.state.best_metric


def test_unavailable_metric_is_rejected_before_training(models, tmp_path):
    assert "It gives eval_loss" in attempt_training("sft", models(), tmp_path, metric_for_best_model="bleu").error
    without_evaluation = attempt_training(
        "sft", models(), tmp_path, load_best_model_at_end=True, trainer_kwargs={"eval_dataset": None}
    )
    assert "needs evaluation" in without_evaluation.error
    assert not list_checkpoint_steps(tmp_path)
