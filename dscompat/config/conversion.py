"""The conversion of a TRL or transformers config to a dscompat config, without importing either library."""

from __future__ import annotations

from dataclasses import MISSING, Field, fields, is_dataclass
from enum import Enum
from typing import Any, TypeVar

from dscompat._support.errors import ConfigError
from dscompat._support.log import logger
from dscompat.config.common import RewardSettings, Settings
from dscompat.config.compat import trl_keys
from dscompat.config.compat.key_rules import normalize_value
from dscompat.config.fields import build_config

SettingsT = TypeVar("SettingsT", bound=Settings)
_LIBRARIES = ("trl", "transformers")
# These keep dscompat's defaults: TRL's suit only its implementation, and do not affect the trained weights.
_NATIVE_DEFAULT_PREFIXES = ("padding_free", "shuffle_dataset", "disable_tqdm", "report_to", "vllm_")


def _get_field_default(field: Field[Any]) -> object:
    return field.default if field.default_factory is MISSING else field.default_factory()


def _normalize_field_value(value: object) -> object:
    if isinstance(value, Enum):
        return value.value
    value_type: Any = type(value)
    return None if is_dataclass(value) and value == value_type() else value


def _find_library_class(args: object) -> type | None:
    return next((cls for cls in type(args).__mro__ if cls.__module__.partition(".")[0] in _LIBRARIES), None)


def _drop_derived_values(raw_values: dict[str, Any], args: Any) -> dict[str, Any]:
    """Return `raw_values` without the settings that TRL and transformers derive from other settings."""
    if "steps_per_generation" in raw_values:
        raw_values.pop("generation_batch_size", None)
        if args.steps_per_generation == args.gradient_accumulation_steps:
            del raw_values["steps_per_generation"]
    if raw_values.get("activation_checkpointing") == args.gradient_checkpointing:
        del raw_values["activation_checkpointing"]
    derived = ("local_rank", "do_eval", "disable_tqdm", "fsdp_config", "pad_to_multiple_of", "_n_gpu")
    return {key: value for key, value in raw_values.items() if key not in derived or value is True}


def convert_config(args: Any, config_class: type[SettingsT]) -> SettingsT:
    """Convert a TRL or transformers config to `config_class`. An instance of `config_class` is returned unchanged."""
    if isinstance(args, config_class):
        return args
    library_class = _find_library_class(args)
    if library_class is None or library_class.__name__ not in (config_class._get_trl_class_name(), "TrainingArguments"):
        actual_type = f"{type(args).__module__.partition('.')[0]}'s {type(args).__name__}"
        raise ConfigError(f"'args' must be a {config_class.__name__}, of dscompat or of TRL, not {actual_type}.")

    native_names = {field.name for field in fields(config_class)}
    raw_values, defaults = {}, trl_keys.get_defaults(config_class._method)
    for field in fields(library_class):  # fields that a user's subclass adds are not settings
        value = _normalize_field_value(getattr(args, field.name, None))
        if field.init and normalize_value(value) != normalize_value(_normalize_field_value(_get_field_default(field))):
            raw_values[field.name] = value
        elif field.name in native_names and value is not None and not field.name.startswith(_NATIVE_DEFAULT_PREFIXES):
            defaults[field.name] = value
    for name in ("bf16", "gradient_checkpointing"):  # true by default, although the field default is None
        if raw_values.get(name) is True:
            defaults[name] = raw_values.pop(name)
    raw_values = _drop_derived_values(raw_values, args) | {"eval_strategy": _normalize_field_value(args.eval_strategy)}
    if args.eval_strategy == "no":
        raw_values.pop("eval_steps", None)
    if (
        issubclass(config_class, RewardSettings)
        and args.load_best_model_at_end
        and args.metric_for_best_model == "loss"
    ):
        del raw_values["metric_for_best_model"]  # TrainingArguments fills in both
        raw_values.pop("greater_is_better", None)

    explicit = dict(raw_values)
    for warning in trl_keys.drop_ignored_settings(config_class._method, raw_values, explicit):
        logger.warning(warning)
    config = build_config(
        config_class, explicit, {name: value for name, value in defaults.items() if name in native_names}
    )
    config._other_keys["dialect"] = "trl"
    return config
