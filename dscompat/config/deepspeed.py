"""The reconciliation of a trainer's settings with the user's DeepSpeed config, which can set the same values."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any, TypeVar

from dscompat._support import deepspeed_config
from dscompat._support.deepspeed_config import AUTO
from dscompat._support.errors import ConfigError
from dscompat._support.log import logger
from dscompat._support.safe_text import quote_value
from dscompat.config.common import ADAM_SETTINGS, Settings
from dscompat.config.fields import convert_setting, replace_defaults, was_given

SettingsT = TypeVar("SettingsT", bound=Settings)
# Maps keys of the DeepSpeed config to the equivalent settings.
_ALWAYS_WRITTEN = {
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
}
_EQUIVALENT_SETTINGS = {
    **_ALWAYS_WRITTEN,
    "bf16.enabled": "bf16",
    "fp16.enabled": "fp16",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
    "sequence_parallel_size": "sequence_parallel_size",
}
_ADAM_PARAMS = {"adam_beta1": "betas", "adam_beta2": "betas", "adam_epsilon": "eps"}
_SCHEDULERS_WITH_MAX_LR = ("WarmupLR", "WarmupDecayLR")
_SCHEDULERS_WITH_WARMUP = (*_SCHEDULERS_WITH_MAX_LR, "WarmupCosineLR")
_SCHEDULERS_IGNORING_LR = ("OneCycle", "LRRangeTest")
_ABSOLUTE_RATES = ("warmup_min_lr", "warmup_max_lr", "lr_range_test_min_lr", "base_lr", "max_lr")
_MIN_WARMUP_STEPS = 2  # DeepSpeed's minimum
_DEFAULT_MAX_LIVE_PARAMETERS = 1e9  # DeepSpeed's default


def reconcile_deepspeed_config(args: SettingsT, world_size: int) -> tuple[SettingsT, dict[str, Any]]:
    """Reconcile `args` with its DeepSpeed config, and return both. Call it once per run.

    A value in the DeepSpeed config replaces a setting that the user did not set. Conflicting values raise
    ConfigError. A warning is logged for each explicit setting that has no effect.
    """
    args._check_consistency()  # settings may have been assigned after construction
    source = args.deepspeed or "zero0"
    config = deepspeed_config.read_config(source)

    warnings: list[str] = []
    with deepspeed_config.add_error_context(source):
        config_settings = _read_config_settings(args, config)
        args = replace_defaults(args, **config_settings)
        args._check_consistency()
        if "optimizer" in config:
            warnings += _reconcile_optimizer(args, *_get_type_and_params(config, "optimizer"))
        if "scheduler" in config:
            warnings += _reconcile_scheduler(args, *_get_type_and_params(config, "scheduler"))
        train_batch_size = _get_config_value(config, "train_batch_size")
        if train_batch_size is not None:
            dp_size = max(1, world_size // args.sequence_parallel_size)
            args = _fit_batch_size(args, train_batch_size, dp_size, config_settings)
    for warning in (*args._iter_warnings(), *warnings):
        logger.warning(warning)

    config.pop("train_batch_size", None)
    config.pop("sequence_parallel_size", None)
    for key, name in _ALWAYS_WRITTEN.items():
        config[key] = getattr(args, name)
    return args, config


def _get_config_value(config: dict[str, Any], path: str) -> Any:
    """Return the value at the dotted `path`, or None if it is absent or "auto"."""
    value: Any = config
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return None if value == AUTO else value


def _make_conflict_error(path: str, value: object, args: Settings, name: str) -> ConfigError:
    return ConfigError(f"'{path}' is {quote_value(value)}, but '{name}' is {getattr(args, name)}. Make one \"auto\".")


def _read_config_settings(args: Settings, config: dict[str, Any]) -> dict[str, Any]:
    """Return the values that the DeepSpeed `config` sets, by setting name."""
    candidates = [(path, name, _get_config_value(config, path)) for path, name in _EQUIVALENT_SETTINGS.items()]
    betas = _get_config_value(config, "optimizer.params.betas")
    if isinstance(betas, list | tuple):
        for name, beta in zip(("adam_beta1", "adam_beta2"), betas, strict=False):
            candidates.append(("optimizer.params.betas", name, beta))

    config_settings = {}
    for path, name, value in candidates:
        if value is None:
            continue
        value = convert_setting(type(args), name, value, key=path)
        is_set = was_given(args, name) and getattr(args, name) is not None
        if is_set and value != getattr(args, name):
            raise _make_conflict_error(path, value, args, name)
        config_settings[name] = value

    # Enabling one precision disables the other, if only a tool's default enabled that.
    for name, other in (("bf16", "fp16"), ("fp16", "bf16")):
        if config_settings.get(name) and getattr(args, other) and not was_given(args, other):
            config_settings.setdefault(other, False)
    return config_settings


def _get_type_and_params(config: dict[str, Any], section: str) -> tuple[str, dict[str, Any]]:
    params = config[section].setdefault("params", {})
    if not isinstance(params, dict):
        raise ConfigError(f"'{section}.params' must be an object of settings, not {quote_value(params)}.")
    return str(config[section].get("type")), params


def _reconcile_optimizer(args: Settings, optimizer_type: str, params: dict[str, Any]) -> Iterator[str]:
    """Add the explicit settings that the optimizer's `params` lack. Yield warnings for those that cannot apply."""
    because = f"the DeepSpeed config's optimizer is {optimizer_type}"
    optimizer_type = optimizer_type.lower()
    equivalent_types = ("adam", "adamw") if args.optim.startswith("adamw_torch") else (args.optim,)
    for name in ("optim_args", "loraplus_lr_ratio", "vit_lr", "aligner_lr"):
        if getattr(args, name) is not None:
            raise ConfigError(f"'{name}' conflicts with the 'optimizer' section. Remove that section.")
    if was_given(args, "optim") and optimizer_type not in equivalent_types:
        if args.optim != Settings.optim:
            raise ConfigError(f"optim={args.optim} conflicts with optimizer.type={optimizer_type}. Remove one of them.")
        yield from args._describe_unused("optim", because=because)

    if was_given(args, "weight_decay"):
        params.setdefault("weight_decay", AUTO)
    has_moments = "adam" in optimizer_type or "lamb" in optimizer_type
    unused = []
    for name in ADAM_SETTINGS:
        if has_moments and was_given(args, name):
            params.setdefault(_ADAM_PARAMS[name], AUTO)
        if _ADAM_PARAMS[name] not in params:
            unused.append(name)
    if args.optim != "sgd":  # the config already warns for sgd
        yield from args._describe_unused(*unused, because=because)


def _reconcile_scheduler(args: Settings, scheduler_type: str, params: dict[str, Any]) -> Iterator[str]:
    """Add the explicit settings that the scheduler's `params` lack. Yield warnings for those that cannot apply."""
    if was_given(args, "lr_scheduler_type") and args.lr_scheduler_type != Settings.lr_scheduler_type:
        raise ConfigError(
            f"lr_scheduler_type={args.lr_scheduler_type} conflicts with scheduler.type={scheduler_type}. "
            "Remove one of them."
        )
    unused = ["lr_scheduler_type", "lr_scheduler_kwargs"]

    if scheduler_type in _SCHEDULERS_IGNORING_LR:
        unused.append("learning_rate")
    elif scheduler_type in _SCHEDULERS_WITH_MAX_LR and was_given(args, "learning_rate"):
        max_lr = params.setdefault("warmup_max_lr", AUTO)
        if max_lr not in (AUTO, args.learning_rate):
            raise _make_conflict_error("scheduler.params.warmup_max_lr", max_lr, args, "learning_rate")

    warmups = [name for name in ("warmup_steps", "warmup_ratio") if was_given(args, name)]
    if scheduler_type in _SCHEDULERS_WITH_WARMUP and warmups:
        warmup_steps = params.setdefault("warmup_num_steps", AUTO)
        if warmup_steps not in (AUTO, args.warmup_steps):
            because = f'the DeepSpeed config\'s warmup_num_steps is {quote_value(warmup_steps)}, not "auto"'
            yield from args._describe_unused(*warmups, because=because)
    elif params.get("warmup_num_steps") != AUTO:
        unused += warmups
    yield from args._describe_unused(*unused, because=f"the DeepSpeed config's scheduler is {scheduler_type}")


def _fit_batch_size(
    args: SettingsT, train_batch_size: object, dp_size: int, config_settings: dict[str, Any]
) -> SettingsT:
    """Reach `train_batch_size` by changing a batch setting that neither the user nor the DeepSpeed config set."""
    micro_batch_size = args.per_device_train_batch_size
    accumulation_steps = args.gradient_accumulation_steps
    batch_size = micro_batch_size * accumulation_steps * dp_size
    if train_batch_size == batch_size:
        return args

    other_factors = {
        "gradient_accumulation_steps": micro_batch_size * dp_size,
        "per_device_train_batch_size": accumulation_steps * dp_size,
    }
    for name, factor in other_factors.items():
        is_fixed = was_given(args, name) or name in config_settings
        if (
            not is_fixed
            and isinstance(train_batch_size, int)
            and train_batch_size > 0
            and train_batch_size % factor == 0
        ):
            return replace_defaults(args, **{name: train_batch_size // factor})
    raise ConfigError(
        f"'train_batch_size' is {quote_value(train_batch_size)}, "
        f'but the batch settings make {batch_size}. Make it "auto".'
    )


def apply_precision(config: dict[str, Any], precision: str) -> dict[str, Any]:
    """Return a copy of `config` for `precision`, which is bf16, fp16 or fp32."""
    config = copy.deepcopy(config)
    for name in ("bf16", "fp16"):
        config.setdefault(name, {})["enabled"] = name == precision
    return config


def resolve_auto_schedule(config: dict[str, Any], args: Settings, updates: int, warmup: int) -> dict[str, Any]:
    """Return a copy of `config` with "auto" resolved in the optimizer and scheduler sections, as in transformers."""
    auto_values = {
        "lr": args.learning_rate,
        "betas": [args.adam_beta1, args.adam_beta2],
        "eps": args.adam_epsilon,
        "weight_decay": args.weight_decay,
        "warmup_min_lr": 0,
        "warmup_max_lr": args.learning_rate,
        "warmup_num_steps": max(warmup, _MIN_WARMUP_STEPS),
        "total_num_steps": updates,
    }
    config = copy.deepcopy(config)
    if "optimizer" in config:
        config["optimizer"].setdefault("params", {}).setdefault("lr", AUTO)
    for section in ("optimizer", "scheduler"):
        params = config.get(section, {}).get("params", {})
        for key, value in auto_values.items():
            if params.get(key) == AUTO:
                params[key] = value
    return config


def scale_scheduler_rates(section: dict[str, Any], group_rates: list[float], learning_rate: float) -> None:
    """Scale the learning rates in the scheduler `section` per parameter group.

    A scalar would give all groups one rate.
    """
    if len(set(group_rates)) < 2:
        return
    if section.get("type") == "OneCycle":
        raise ConfigError("DeepSpeed's OneCycle gives all parameter groups one learning rate. Use another scheduler.")
    reference_rate = learning_rate if learning_rate in group_rates else group_rates[0]
    params = section.get("params", {})
    for key in _ABSOLUTE_RATES:
        if reference_rate and isinstance(params.get(key), int | float):
            params[key] = [params[key] * rate / reference_rate for rate in group_rates]


def divide_live_parameter_budget(config: dict[str, Any], model_count: int) -> dict[str, Any]:
    """Return a copy of `config` with stage3_max_live_parameters divided by `model_count`.

    The resident weights of a run's models add up.
    """
    config = copy.deepcopy(config)
    zero_section = config["zero_optimization"]
    budget = zero_section.pop("max_live_parameters", zero_section.get("stage3_max_live_parameters", AUTO))
    if zero_section["stage"] != 3:
        return config
    if budget == AUTO:
        budget = _DEFAULT_MAX_LIVE_PARAMETERS
    if isinstance(budget, int | float):
        budget //= model_count
    zero_section["stage3_max_live_parameters"] = budget
    return config
