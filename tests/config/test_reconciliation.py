"""Test that an explicit setting is applied, warned about once, or rejected, by other settings and DeepSpeed's JSON."""

from dataclasses import replace

import pytest

from dscompat import ConfigError
from dscompat.config import deepspeed
from dscompat.config.fields import build_config, was_given
from dscompat.config.methods import CONFIGS, DPOConfig


def build_optimizer_section(type_name="AdamW", **params):
    return {"optimizer": {"type": type_name, "params": params}}


def build_scheduler_section(type_name="WarmupLR", **params):
    return {"scheduler": {"type": type_name, "params": params}}


def resolve_deepspeed_config(**settings):
    args, config = deepspeed.reconcile_deepspeed_config(DPOConfig(**settings), world_size=1)
    return deepspeed.resolve_auto_schedule(config, args, updates=100, warmup=int(args.warmup_steps))


@pytest.mark.parametrize(
    ("config", "name", "config_value"),
    [
        (build_optimizer_section(lr=1e-3), "learning_rate", 1e-3),
        (build_optimizer_section(eps=1e-6), "adam_epsilon", 1e-6),
        (build_optimizer_section(weight_decay=0.1), "weight_decay", 0.1),
        (build_optimizer_section(betas=[0.8, 0.999]), "adam_beta1", 0.8),
        (build_optimizer_section(betas=(0.9, 0.95)), "adam_beta2", 0.95),
        ({"gradient_clipping": "0.5"}, "max_grad_norm", 0.5),
        ({"gradient_accumulation_steps": 4}, "gradient_accumulation_steps", 4),
        ({"train_micro_batch_size_per_gpu": 2}, "per_device_train_batch_size", 2),
        ({"sequence_parallel_size": 2}, "sequence_parallel_size", 2),
    ],
)
def test_deepspeed_config_overrides_default_but_conflicts_with_explicit_value(config, name, config_value):
    args, _ = deepspeed.reconcile_deepspeed_config(DPOConfig(deepspeed=config), world_size=2)
    assert (getattr(args, name), was_given(args, name)) == (config_value, False)
    args, _ = deepspeed.reconcile_deepspeed_config(DPOConfig(deepspeed=config, **{name: config_value}), world_size=2)
    assert getattr(args, name) == config_value

    default = {name: getattr(DPOConfig(), name)}
    assigned = DPOConfig(deepspeed=config)
    setattr(assigned, name, default[name])
    for explicit_args in (
        DPOConfig(deepspeed=config, **default),
        replace(DPOConfig(deepspeed=config), **default),
        assigned,
    ):
        with pytest.raises(ConfigError, match=f"but '{name}' is"):
            deepspeed.reconcile_deepspeed_config(explicit_args, world_size=2)


def test_unchanged_settings_are_returned_as_the_same_object():
    args = DPOConfig(deepspeed={"gradient_clipping": 1.0})
    assert deepspeed.reconcile_deepspeed_config(args, world_size=1)[0] is args


def test_deepspeed_config_overrides_dialect_defaults():
    config = build_optimizer_section(lr=1e-3) | build_scheduler_section() | {"fp16": {"enabled": True}}
    defaults = {"learning_rate": 5e-5, "lr_scheduler_type": "cosine", "bf16": True}
    args, _ = deepspeed.reconcile_deepspeed_config(
        build_config(DPOConfig, {"deepspeed": config}, defaults), world_size=1
    )
    assert (args.learning_rate, args.bf16, args.fp16) == (1e-3, False, True)


@pytest.mark.parametrize(
    ("config", "settings", "expected"),
    [
        ({}, {}, (8, 2)),
        ({}, {"per_device_train_batch_size": 2}, (2, 8)),
        ({}, {"gradient_accumulation_steps": 1}, (16, 1)),
        ({"gradient_accumulation_steps": 4}, {}, (4, 4)),
    ],
)
def test_train_batch_size_determines_unset_batch_settings(config, settings, expected):
    args, _ = deepspeed.reconcile_deepspeed_config(
        DPOConfig(deepspeed={"train_batch_size": 32, **config}, **settings), world_size=2
    )
    assert (args.per_device_train_batch_size, args.gradient_accumulation_steps) == expected


def test_explicit_settings_fill_missing_optimizer_and_scheduler_params():
    sections = build_optimizer_section() | build_scheduler_section()
    config = resolve_deepspeed_config(
        deepspeed=sections, weight_decay=0.3, adam_beta2=0.5, adam_epsilon=0.1, learning_rate=0.2
    )
    assert config["optimizer"]["params"] == {"lr": 0.2, "weight_decay": 0.3, "betas": [0.9, 0.5], "eps": 0.1}
    assert config["scheduler"]["params"] == {"warmup_max_lr": 0.2}
    assert resolve_deepspeed_config(deepspeed=sections, warmup_steps=7)["scheduler"]["params"] == {
        "warmup_num_steps": 7
    }
    default_config = resolve_deepspeed_config(deepspeed=sections)
    assert (default_config["optimizer"]["params"], default_config["scheduler"]["params"]) == ({"lr": 1e-6}, {})


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        (
            build_scheduler_section(warmup_max_lr=1e-3),
            {"learning_rate": 1e-6},
            "warmup_max_lr' is 0.001, but 'learning_rate'",
        ),
        (build_scheduler_section(), {"lr_scheduler_type": "cosine"}, "cosine conflicts with scheduler.type"),
        (build_optimizer_section(), {"optim": "sgd"}, "sgd conflicts with optimizer.type"),
        ({"fp16": {"enabled": True}}, {"bf16": True}, "both true"),
        ({"bf16": {"enabled": True}}, {"bf16": False}, "'bf16.enabled' is True, but 'bf16' is False"),
        ({"train_batch_size": 32}, {"gradient_accumulation_steps": 1, "per_device_train_batch_size": 8}, "make 8"),
        ({"gradient_clipping": -1}, {}, "'gradient_clipping' must be at least 0"),
        ({"optimizer": {"params": 1}}, {}, "'optimizer.params' must be an object"),
        ({"optimizer": {"params": None}}, {}, "'optimizer.params' must be an object"),
    ],
)
def test_invalid_or_conflicting_deepspeed_config_is_rejected(config, settings, message):
    with pytest.raises(ConfigError, match=message):
        deepspeed.reconcile_deepspeed_config(DPOConfig(deepspeed=config, **settings), world_size=1)


def test_assigned_settings_are_validated_together_on_reconciliation():
    args = DPOConfig(fp16=True)
    args.bf16 = True
    with pytest.raises(ConfigError, match="both true"):
        deepspeed.reconcile_deepspeed_config(args, world_size=1)
    args.fp16 = False
    assert deepspeed.reconcile_deepspeed_config(args, world_size=1)[0].bf16 is True


@pytest.mark.parametrize(
    ("method", "unused", "other_settings"),
    [
        ("dpo", {"num_train_epochs": 3}, {"max_steps": 5}),
        ("dpo", {"truncation_mode": "drop"}, {"max_length": None}),
        ("dpo", {"warmup_ratio": 0.1}, {"warmup_steps": 5}),
        ("dpo", {"warmup_ratio": 0.1}, {"lr_scheduler_type": "constant"}),
        ("dpo", {"lr_scheduler_kwargs": {"a": 1}}, {"lr_scheduler_type": "constant_with_warmup"}),
        ("dpo", {"adam_beta1": 0.9, "adam_epsilon": 0.1}, {"optim": "sgd"}),
        ("dpo", {"model_init_kwargs": {"dtype": "float16"}}, {"bf16": True}),
        ("dpo", {"model_init_kwargs": {"torch_dtype": "bfloat16"}}, {"fp16": False}),
        ("dpo", {"save_steps": 500}, {"save_strategy": "epoch"}),
        ("dpo", {"save_before_eval": True}, {"save_strategy": "no"}),
        ("dpo", {"eval_steps": 5}, {"eval_strategy": "no"}),
        ("dpo", {"logging_steps": 5}, {"logging_strategy": "epoch"}),
        ("dpo", {"logging_dir": "logs"}, {"report_to": "wandb"}),
        ("dpo", {"run_name": "a"}, {"report_to": "tensorboard"}),
        ("dpo", {"report_to": "none,wandb"}, {}),
        ("dpo", {"simpo_gamma": 1}, {}),
        ("dpo", {"beta": 1}, {"loss_type": "sft"}),
        ("dpo", {"optim": "adamw_torch"}, {"deepspeed": build_optimizer_section("Lion")}),
        ("dpo", {"adam_beta2": 0.5}, {"deepspeed": build_optimizer_section("SGD")}),
        (
            "dpo",
            {"lr_scheduler_type": "linear", "lr_scheduler_kwargs": {"a": 1}},
            {"deepspeed": build_scheduler_section()},
        ),
        ("dpo", {"warmup_ratio": 0.1}, {"deepspeed": build_scheduler_section(warmup_num_steps=9)}),
        ("dpo", {"learning_rate": 1, "warmup_steps": 3}, {"deepspeed": build_scheduler_section("OneCycle")}),
        ("ppo", {"max_length": 50}, {"max_prompt_length": 20}),
        ("ppo", {"kl_horizon": 5}, {}),
        ("ppo", {"kl_target": 5}, {"kl_coef": 0}),
        ("grpo", {"epsilon": 0.1, "epsilon_high": 0.3}, {}),
        ("grpo", {"use_bias_correction_kl": True}, {}),
        ("gkd", {"seq_kd": True, "sft_alpha": 1}, {"lmbda": 1}),
        ("gkd", {"temperature": 1}, {"lmbda": 0}),
        ("gkd", {"teacher_deepspeed": "zero2"}, {"offload_teacher_model": True}),
    ],
)
def test_unused_setting_logs_one_warning_per_run(method, unused, other_settings, caplog):
    deepspeed.reconcile_deepspeed_config(CONFIGS[method](**other_settings), world_size=1)
    args = replace(replace(CONFIGS[method](**unused, **other_settings), seed=1), seed=2)
    assert caplog.messages == []
    deepspeed.reconcile_deepspeed_config(args, world_size=1)
    (warning,) = caplog.messages
    assert all(f"'{name}'" in warning for name in unused)


@pytest.mark.parametrize(
    "settings",
    [
        {"warmup_steps": 5, "warmup_ratio": 0},
        {"logging_steps": 5, "logging_strategy": "epoch", "eval_strategy": "steps"},
        {"model_init_kwargs": {"dtype": "bfloat16"}, "bf16": True},
        {"model_init_kwargs": {"dtype": "auto"}, "bf16": True},
        {"report_to": "wandb,tensorboard", "run_name": "a", "logging_dir": "logs"},
        {"optim": "adamw_torch", "adam_beta1": 0.5, "deepspeed": build_optimizer_section()},
        {"warmup_steps": 9, "deepspeed": build_scheduler_section(warmup_num_steps=9)},
    ],
)
def test_effective_setting_logs_no_warning(settings, caplog):
    deepspeed.reconcile_deepspeed_config(DPOConfig(**settings), world_size=1)
    assert caplog.messages == []
