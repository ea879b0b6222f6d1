"""Test that a resume continues the same run, or reports how it differs."""

import datetime
import functools
import os
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from tests import ranks, tiny
from tests.trainers import runs
from tests.trainers.attempts import ADAM, attempt_on_current_rank, attempt_training, complete_training, hash_files

pytestmark = pytest.mark.ranks

DATED_TEMPLATE = "{{ strftime_now('%A') | lower }}" + tiny.TEMPLATE
PAIRS = tiny.make_rows("dpo")


@pytest.fixture(scope="module")
def lora_run(models, tmp_path_factory):
    directory = tmp_path_factory.mktemp("lora")
    return directory, complete_training("dpo", models(), directory, adapter={}, max_steps=4, **ADAM).result


@pytest.fixture
def resume(lora_run, models, tmp_path):
    def resume_run(model=None, step=2, **settings):
        defaults = {"adapter": {}, "max_steps": 4, "resume_from_checkpoint": lora_run[0] / f"checkpoint-{step}", **ADAM}
        return attempt_training("dpo", model or models(), tmp_path / "out", **defaults | settings)

    return resume_run


def build_dataset_settings(rows):
    return {"trainer_kwargs": {"train_dataset": rows}}


def test_resume_accepts_moved_files_and_other_layout(resume, lora_run, models, tmp_path):
    model = shutil.copytree(models(), tmp_path / "moved")
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{**row, "id": 1} for row in PAIRS])
    outcome = resume(
        str(model),
        **build_dataset_settings(rows),
        deepspeed=runs.make_zero_config(3),
        micro_batch_size=1,
        max_length=500,
    )
    assert "differs" not in outcome.log_text
    torch.testing.assert_close(outcome.result.weights, lora_run[1].weights, atol=1e-5, rtol=0)


def test_resume_rejects_changed_data_seed_adapter_or_model(resume, models, tmp_path):
    swapped = [{**row, "chosen": row["rejected"], "rejected": row["chosen"]} for row in PAIRS]
    reversed_text = [
        {**row, "chosen": tiny.make_messages("assistant", row["chosen"][0]["content"][::-1])} for row in PAIRS
    ]
    (tmp_path / "other.jinja").write_text("x" + tiny.TEMPLATE)
    for settings, expected in (
        (build_dataset_settings(swapped), "other data"),
        (build_dataset_settings(reversed_text), "other data"),
        ({"max_length": 12}, "'max_length' was None and is now 12"),
        ({"chat_template_path": tmp_path / "other.jinja"}, "another chat template"),
        ({"seed": 1}, "'seed' was 42 and is now 1"),
        ({"adapter": {"lora_alpha": 16}}, "'lora_alpha' was 8 and is now 16"),
        ({"adapter": {"use_rslora": True}}, "'use_rslora'"),
        ({"model": models(seed=1)}, "another model"),
        ({"trainer_kwargs": {"ref_model": models(seed=1)}}, "another reference"),
    ):
        assert expected in resume(**settings).error
    assert not hash_files(tmp_path / "out")


def test_resume_rejects_changed_labels_or_model_of_any_role(models, tmp_path):
    flipped = [{**row, "label": not row["label"]} for row in tiny.make_rows("kto")]
    classifiers = [{"reward_funcs": models(classifier=1, seed=seed)} for seed in (0, 1)]
    for method, initial_kwargs, resumed_kwargs, model, expected in (
        ("kto", {}, {"train_dataset": flipped}, models(), "other data"),
        ("sft", {}, {}, models(seed=1), "another model"),
        ("gkd", {"teacher_model": models(seed=1)}, {"teacher_model": models(seed=2)}, models(), "another teacher"),
        ("grpo", *classifiers, models(), "another reward model"),
    ):
        complete_training(method, models(), tmp_path / method, trainer_kwargs=initial_kwargs, max_steps=1)
        assert (
            expected
            in attempt_training(
                method, model, tmp_path / method, trainer_kwargs=resumed_kwargs, resume_from_checkpoint=True
            ).error
        )


def test_changed_learning_rate_is_logged_and_scales_update(resume, lora_run):
    """Rely on Adam's update being proportional to the learning rate, for equal moments and gradients."""
    initial_weights = resume(step=3, action=load_without_training).result.weights
    outcome = resume(step=3, learning_rate=0.001)
    assert "'learning_rate' was 0.01 and is now 0.001" in outcome.log_text
    assert outcome.result.get_column("learning_rate") == pytest.approx([0.001 / 4])
    assert outcome.result.weights
    for name, weight in outcome.result.weights.items():
        expected = (lora_run[1].weights[name] - initial_weights[name]) / 10
        assert expected.abs().max() > 1e-5
        torch.testing.assert_close(weight - initial_weights[name], expected, atol=1e-7, rtol=0)


def load_without_training(trainer):
    trainer.evaluate()


def test_finished_run_is_extended_on_longer_schedule(resume):
    outcome = resume(step=4, max_steps=6, beta=0.3, loss_type="hinge")
    assert outcome.result.get_column("learning_rate") == pytest.approx([0.01 * 2 / 6, 0.01 * 1 / 6])
    assert all(f"'{key}' was" in outcome.log_text for key in ("max_steps", "beta", "loss_type"))
    assert outcome.result.get_column("loss/hinge")


def test_resume_applies_new_learning_rate_to_deepspeed_scheduler(models, tmp_path):
    params = {"warmup_min_lr": 0, "warmup_max_lr": "auto", "warmup_num_steps": 8, "warmup_type": "linear"}
    settings = {
        "deepspeed": runs.make_zero_config(2) | {"scheduler": {"type": "WarmupLR", "params": params}},
        "max_steps": 4,
    }
    original_rates = complete_training("sft", models(), tmp_path / "a", **settings).result.get_column("learning_rate")
    settings |= {"resume_from_checkpoint": tmp_path / "a/checkpoint-2", "learning_rate": 0.005}
    rates = complete_training("sft", models(), tmp_path / "b", **settings).result.get_column("learning_rate")
    assert rates == pytest.approx([rate / 10 for rate in original_rates[2:]])


def test_new_kl_coef_replaces_adapted_value(models, tmp_path):
    complete_training("ppo", models(), tmp_path, max_steps=1)
    outcome = complete_training("ppo", models(), tmp_path, max_steps=2, kl_coef=0.5, resume_from_checkpoint=True)
    assert outcome.result.get_column("objective/kl_coef")[-1] == 0.5


def train_on_day(day, *args, **settings):
    class FixedDatetime(datetime.datetime):
        @classmethod
        def now(cls):
            return cls(2026, 1, day)

    cache = {"DSCOMPAT_CACHE": os.path.join(os.environ["DSCOMPAT_CACHE"], f"day-{day}")}
    with (
        mock.patch("transformers.utils.chat_template_utils.datetime", FixedDatetime),
        mock.patch.dict(os.environ, cache),
    ):
        return attempt_on_current_rank(*args, **settings)


def test_template_with_date_resumes_on_next_day(models, tmp_path):
    """Use learning_rate=0, so that the loss differs from log 2 only if stale reference log-probs are reused."""
    (tmp_path / "dated.jinja").write_text(DATED_TEMPLATE)
    settings = {"chat_template_path": tmp_path / "dated.jinja", "learning_rate": 0, "adapter": {}, "beta": 5}
    ranks.run(2, train_on_day, 1, "dpo", models(), tmp_path / "out", max_steps=2, **settings)
    outcome = ranks.run(2, train_on_day, 2, "dpo", models(), tmp_path / "out", resume_from_checkpoint=True, **settings)
    assert "the rows are the same" in outcome.log_text
    assert outcome.result.get_column("loss") == pytest.approx([0.693147] * 3, abs=1e-4)


def save_without_training(directory, trainer):
    trainer.save_model(directory)


def test_save_model_without_training_saves_checkpoint_weights(resume, lora_run, tmp_path):
    assert resume(step=4, action=functools.partial(save_without_training, tmp_path / "saved")).error is None
    saved, trained = (
        load_file(directory / "adapter_model.safetensors") for directory in (tmp_path / "saved", lora_run[0])
    )
    torch.testing.assert_close(saved, trained, atol=0, rtol=0)
