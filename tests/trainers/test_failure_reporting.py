"""Test that a failed run is never reported as successful, and that no setting or override is silently ignored."""

import functools
from unittest import mock

import pytest
import torch

from dscompat import ConfigError, TrainingError
from dscompat.export.resolution import resolve_auxiliary_model, resolve_model
from dscompat.trainers import DPOTrainer, SFTTrainer
from tests import forked, tiny
from tests.trainers import runs
from tests.trainers.attempts import ADAM, attempt_training, complete_training, list_checkpoint_steps


@pytest.mark.ranks
@pytest.mark.parametrize("steps", [1, 4])
def test_diverged_run_fails_and_saves_no_model(steps, models, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.make_rows("dpo"))
    settings = {"method": "dpo", "model": models(), "dataset": rows, "output_dir": tmp_path / "out"}
    assert "diverged" in forked.train_expecting_error(**settings, learning_rate=1e30, max_steps=steps)
    assert not list((tmp_path / "out").rglob("*.safetensors"))


def diverge_in_step_3(trainer):
    """Set the learning rate to 1e30 in step 3, then try to save the model."""
    prepare = trainer._prepare_step

    def prepare_with_high_learning_rate(step_index):
        if step_index == 3:
            trainer._engine.native.optimizer.param_groups[0]["lr"] = 1e30
        return prepare(step_index)

    trainer._prepare_step = prepare_with_high_learning_rate
    with pytest.raises(TrainingError, match=r"diverged in step 3.*resume from .*checkpoint-2"):
        trainer.train()
    trainer.save_model()


@pytest.mark.ranks
def test_resume_after_divergence_uses_earlier_checkpoint(models, tmp_path):
    settings = {"max_steps": 9, "save_total_limit": 1, **ADAM}
    assert "not saved" in attempt_training("sft", models(), tmp_path, diverge_in_step_3, **settings).error
    assert list_checkpoint_steps(tmp_path) == [2]
    outcome = complete_training(
        "sft", models(), tmp_path, resume_from_checkpoint=True, **settings | {"learning_rate": 1e-3}
    )
    assert "after step 2" in outcome.log_text
    assert all(weight.abs().max() < 10 for weight in outcome.result.weights.values())
    assert list_checkpoint_steps(tmp_path) == [9]


def train_with_nan_gradients(steps, trainer):
    def inject_nan(grad):
        return grad * torch.nan if trainer.state.global_step + 1 in steps else grad

    def register_gradient_hook(module, inputs, output):
        if output.requires_grad:
            output.register_hook(inject_nan)

    trainer.model.model.norm.register_forward_hook(register_gradient_hook)
    trainer.train()


@pytest.mark.ranks
def test_skipped_update_warns_and_consecutive_final_skips_fail(models, tmp_path):
    outcome = complete_training("sft", models(), tmp_path / "a", functools.partial(train_with_nan_gradients, [3]))
    assert "1 of 3 updates were skipped" in outcome.log_text
    outcome = attempt_training("sft", models(), tmp_path / "b", functools.partial(train_with_nan_gradients, [2, 3]))
    assert "2 updates in a row were skipped" in outcome.error
    outcome = attempt_training(
        "sft", models(), tmp_path / "c", functools.partial(train_with_nan_gradients, [2]), max_nonfinite_steps=1
    )
    assert "the gradient of step 2 is not finite" in outcome.error


@pytest.mark.ranks
def test_fp16_run_fails_when_all_updates_overflow(models, tmp_path):
    config = runs.make_zero_config(2) | {"fp16": {"initial_scale_power": 40}}
    outcome = attempt_training("sft", models(), tmp_path, deepspeed=config, fp16=True)
    assert outcome.log_text.count("fp16 gradient overflowed") == 1
    assert "All 3 updates were skipped" in outcome.error and not (tmp_path / "model.safetensors").exists()


def score_prompt_length(prompts):
    return [len(prompt[0]["content"]) for prompt in prompts]


def score_constant(prompts):
    return [1] * len(prompts)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("method", "reward", "warning_count"),
    [("grpo", score_prompt_length, 1), ("ppo", score_constant, 1), ("ppo", score_prompt_length, 0)],
)
def test_identical_rewards_log_warning(method, reward, warning_count, models, tmp_path):
    log_text = complete_training(
        method, models(), tmp_path, trainer_kwargs={"reward_funcs": reward}, max_steps=2
    ).log_text
    assert log_text.count("got the same reward") == warning_count


@pytest.mark.ranks
def test_ineffective_lora_settings_raise_or_warn(models, tmp_path):
    misspelled = attempt_training("sft", models(), tmp_path, adapter={"target_modules": ["q_proj", "vproj"]})
    assert "'vproj'" in misspelled.error
    assert "Did you mean 'v_proj'" in misspelled.error
    assert "'lmhead'" in attempt_training("sft", models(), tmp_path, adapter={"modules_to_save": ["lmhead"]}).error
    assert (
        "'lora_dropout' has no effect"
        in complete_training("sft", models(), tmp_path, adapter={"lora_dropout": 0.1}).log_text
    )


def test_model_revision_applies_only_to_policy():
    options = {"revision": "v2", "token": "t"}
    with mock.patch("dscompat.models.loading.source.cached_file", return_value=None) as download:
        policy = resolve_model("org/policy", options)
        teacher = resolve_auxiliary_model("org/teacher", options, policy)
        same_as_policy = resolve_auxiliary_model("org/policy", options, policy)
    assert (policy.options, teacher.options, same_as_policy.options) == (options, {"token": "t"}, options)
    assert [call.kwargs.get("revision") for call in download.call_args_list[:2]] == ["v2", None]


@pytest.mark.parametrize(
    "name", ["compute_loss", "training_step", "log", "create_optimizer", "_save_checkpoint", "get_batch_loss_metrics"]
)
def test_unsupported_method_override_raises(name):
    with pytest.raises(ConfigError, match=f"overrides '{name}'"):
        type("CustomTrainer", (DPOTrainer,), {name: lambda self: None})
    mixin = type("Mixin", (), {name: lambda self: None})
    with pytest.raises(ConfigError, match=f"Mixin overrides '{name}'"):
        type("CustomTrainer", (mixin, SFTTrainer), {})


def mutate_and_train(trainer):
    for name in ("compute_loss", "optimizer", "train_dataset", "args"):
        with pytest.raises(ConfigError, match=f"Setting '{name}'"):
            setattr(trainer, name, None)
    trainer.custom_attribute = "allowed"
    for name, value in (("learning_rate", 1.0), ("loss_type", "simpo")):
        original_value = getattr(trainer.args, name)
        setattr(trainer.args, name, value)
        with pytest.raises(ConfigError, match=f"'{name}' .* cannot be changed after"):
            trainer.train()
        setattr(trainer.args, name, original_value)

    evaluate = trainer.evaluate
    trainer.evaluate = lambda: trainer.state.log_history.append({"custom": evaluate()["eval_loss"]})
    trainer.args.logging_steps = 3
    trainer.train()


@pytest.mark.ranks
def test_trainer_mutation_takes_effect_or_raises(models, tmp_path):
    result = complete_training("dpo", models(), tmp_path, mutate_and_train).result
    assert len(result.get_column("loss")) == 1
    assert result.get_column("custom") == result.get_column("eval_loss") != []
