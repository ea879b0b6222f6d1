"""The settings in an accelerate config file, or in the environment variables that `accelerate launch` exports."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, TypeVar

from dscompat._support.errors import ConfigError
from dscompat._support.log import logger
from dscompat.config.common import Settings
from dscompat.config.compat.accelerate_file import build_deepspeed_config, select_set_values
from dscompat.config.fields import convert_setting, replace_defaults, was_given

SettingsT = TypeVar("SettingsT", bound=Settings)
_PRECISIONS = ("bf16", "fp16")
_DEEPSPEED_NUMERIC_KEYS = {
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "max_grad_norm": "gradient_clipping",
}
_UNSUPPORTED_PARALLELISM = ("tp_size", "cp_size")


def read_environment() -> dict[str, Any]:
    """Read accelerate's environment variables, under the keys of its config file with the sections merged."""
    values = {}
    for variable, value in os.environ.items():
        if variable.startswith(("ACCELERATE_", "PARALLELISM_CONFIG_")):
            values[variable.lower().removeprefix("accelerate_").removeprefix("deepspeed_")] = value.strip()
    values = select_set_values(values)
    for distributed_type in ("deepspeed", "fsdp", "megatron_lm"):
        if f"use_{distributed_type}" in values:
            values["distributed_type"] = distributed_type
    return values


def translate_config(values: Mapping[str, Any]) -> dict[str, Any]:
    """Translate the values of an accelerate config to native settings."""
    distributed_type = str(values.get("distributed_type", "")).lower()
    if distributed_type in ("fsdp", "megatron_lm"):
        raise ConfigError(
            f"The accelerate config has distributed_type={distributed_type}; FSDP and Megatron are not supported. "
            "Use distributed_type: DEEPSPEED."
        )
    for name in _UNSUPPORTED_PARALLELISM:
        if str(values.get(f"parallelism_config_{name}", 1)) != "1":
            raise ConfigError(
                f"The accelerate config has a {name}, which is not supported. "
                "Use sp_size to split sequences, and ZeRO-3 to shard weights."
            )
    translated: dict[str, Any] = {}
    if precision := values.get("mixed_precision"):
        if precision not in _PRECISIONS:
            raise ConfigError(f"The accelerate config's mixed_precision is {precision}; expected bf16 or fp16.")
        translated = {name: name == precision for name in _PRECISIONS}
    numeric_keys = {"sequence_parallel_size": "parallelism_config_sp_size"}
    if distributed_type == "deepspeed":
        translated["deepspeed"] = convert_setting(Settings, "deepspeed", build_deepspeed_config(values))
        numeric_keys |= _DEEPSPEED_NUMERIC_KEYS
    return translated | {
        name: convert_setting(Settings, name, values[key]) for name, key in numeric_keys.items() if key in values
    }


def select_unset_settings(accelerate_settings: Mapping[str, Any], explicit: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `accelerate_settings` that `explicit` does not override, and log the names of the others."""
    has_explicit_precision = any(name in explicit for name in _PRECISIONS)
    selected = {}
    overridden = []
    for name, value in accelerate_settings.items():
        if name in _PRECISIONS and has_explicit_precision:
            if value and not explicit.get(name):
                overridden.append("precision")
        elif name not in explicit:
            selected[name] = value
        elif explicit[name] != value:
            overridden.append(name)
    if overridden:
        logger.warning_once(f"explicit settings override the accelerate config: {', '.join(overridden)}.")
    return selected


def apply_accelerate_environment(args: SettingsT) -> SettingsT:
    """Return `args` with the config of `accelerate launch` applied to the settings that the user did not set."""
    values = read_environment()
    accelerate_settings = translate_config(values)
    if args.deepspeed and not values.keys() & {"zero_stage", "config_file"}:  # TRL's config set only use_deepspeed
        accelerate_settings.pop("deepspeed", None)
    explicit = {name: getattr(args, name) for name in (*accelerate_settings, *_PRECISIONS) if was_given(args, name)}
    return replace_defaults(args, **select_unset_settings(accelerate_settings, explicit))
