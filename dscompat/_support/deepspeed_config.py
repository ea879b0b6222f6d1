"""Reading and validation of DeepSpeed configs, and resolution of their "auto" values."""

from __future__ import annotations

import copy
import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

from dscompat._support import file_reading
from dscompat._support.errors import CompatError, ConfigError, get_error_category
from dscompat._support.safe_text import quote_value

ConfigSource: TypeAlias = "str | os.PathLike[str] | Mapping[str, Any]"
AUTO = "auto"
PRESETS = {
    "zero0": (0, ()),
    "zero1": (1, ()),
    "zero2": (2, ()),
    "zero3": (3, ()),
    "zero2_offload": (2, ("offload_optimizer",)),
    "zero3_offload": (3, ("offload_optimizer", "offload_param")),
}
# transformers' rules for "auto" values, as functions of the model's hidden size.
_AUTO_SIZE_RULES = {
    "reduce_bucket_size": lambda hidden_size: hidden_size * hidden_size,
    "stage3_prefetch_bucket_size": lambda hidden_size: int(0.9 * hidden_size * hidden_size),
    "stage3_param_persistence_threshold": lambda hidden_size: 10 * hidden_size,
}
_SECTIONS = ("zero_optimization", "fp16", "bf16", "data_types", "optimizer", "scheduler")
_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


def _build_preset(name: str) -> dict[str, Any]:
    stage, offload_sections = PRESETS[name]
    sizes = {key: AUTO for key in _AUTO_SIZE_RULES if stage == 3 or not key.startswith("stage3")}
    zero = {"stage": stage, **sizes, **{section: {"device": "cpu"} for section in offload_sections}}
    return {"zero_optimization": zero, "fp16": {"enabled": AUTO}, "bf16": {"enabled": AUTO}}


def read_file(path: str | os.PathLike[str]) -> object:
    """Return the content of a JSON file, without validating it as a config."""
    try:
        content = file_reading.parse_json(file_reading.read_text(path), "the config")
    except FileNotFoundError:
        raise ConfigError(f"no such file, and not one of the presets {', '.join(PRESETS)}.") from None
    except json.JSONDecodeError as error:
        raise ConfigError(f"line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}).") from None
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot be read ({error}).") from None
    file_reading.check_limits(content, "the config")
    return content


@contextmanager
def add_error_context(source: ConfigSource) -> Iterator[None]:
    """Prefix the message of a CompatError from the block with the config's `source`, keeping the error's category."""
    try:
        yield
    except CompatError as error:
        location = f" {source}" if isinstance(source, str | os.PathLike) else ""
        raise get_error_category(error)(f"DeepSpeed config{location}: {error}") from None


def read_config(source: ConfigSource) -> dict[str, Any]:
    """Return a normalized, mutable copy of a preset, JSON file or mapping. Its "auto" values are not resolved."""
    if isinstance(source, str) and source in PRESETS:
        return _build_preset(source)
    with add_error_context(source):
        return normalize_config(read_file(source) if isinstance(source, str | os.PathLike) else source)


def normalize_config(content: object) -> dict[str, Any]:
    """Return a copy of `content` that has a ZeRO stage, after checking that its sections are objects."""
    if not isinstance(content, Mapping):
        raise ConfigError(f"expected an object of settings, got {type(content).__name__}.")
    file_reading.check_limits(content, "the config")
    config = copy.deepcopy(dict(content))
    if "bfloat16" in config and "bf16" not in config:
        config["bf16"] = config.pop("bfloat16")
    for name in _SECTIONS:
        if not isinstance(config.get(name, {}), dict):
            raise ConfigError(f"'{name}' must be an object of settings, not {quote_value(config[name])}.")
    stage = config.setdefault("zero_optimization", {}).setdefault("stage", 0)
    if isinstance(stage, bool) or stage not in (0, 1, 2, 3):
        raise ConfigError(f"'zero_optimization.stage' must be 0, 1, 2 or 3, not {quote_value(stage)}.")
    return config


def _parse_number(value: Any, key: str, *, minimum: float) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not minimum <= number < math.inf:
        raise ConfigError(f"'{key}' must be a number of at least {minimum}, not {quote_value(value)}.")
    return number


def _convert_to_integers(section: dict[str, Any]) -> None:
    """Convert the floats of a ZeRO section to integers, in place.

    Every number there except `ratio` is a count. JSON parses 1e9 as a float, which some releases reject.
    """
    for key, value in section.items():
        if isinstance(value, dict):
            _convert_to_integers(value)
        elif isinstance(value, float) and math.isfinite(value) and key != "ratio":
            section[key] = int(value)


def _read_batch_sizes(config: dict[str, Any]) -> list[int | None]:
    sizes = {}
    for key in _BATCH_KEYS:
        if config.get(key, AUTO) != AUTO:
            sizes[key] = int(_parse_number(config[key], key, minimum=1))
            if sizes[key] != float(config[key]):
                raise ConfigError(f"'{key}' must be an integer, not {config[key]!r}.")
    return [*map(sizes.get, _BATCH_KEYS)]


def _resolve_batch_sizes(config: dict[str, Any], world_size: int) -> None:
    global_size, micro_size, accumulation_steps = _read_batch_sizes(config)
    if global_size:
        micro_size = micro_size or global_size // (world_size * (accumulation_steps or 1)) or 1
        accumulation_steps = accumulation_steps or global_size // (world_size * micro_size) or 1
    micro_size, accumulation_steps = micro_size or 1, accumulation_steps or 1
    if global_size and global_size != micro_size * accumulation_steps * world_size:
        raise ConfigError(
            f"'train_batch_size' is {global_size}, but world size {world_size} * micro-batch size {micro_size} * "
            f"{accumulation_steps} accumulation steps is {micro_size * accumulation_steps * world_size}."
        )
    config.update(
        zip(_BATCH_KEYS, (micro_size * accumulation_steps * world_size, micro_size, accumulation_steps), strict=True)
    )


def _resolve_precision(config: dict[str, Any], dtype: str) -> None:
    sections = {name: config.setdefault(name, {}) for name in ("fp16", "bf16")}
    is_explicitly_enabled = any(section.get("enabled") is True for section in sections.values())
    for name, section in sections.items():
        if section.setdefault("enabled", False) == AUTO:
            section["enabled"] = not is_explicitly_enabled and dtype == name
        if not isinstance(section["enabled"], bool):
            raise ConfigError(f"'{name}.enabled' must be true, false or \"auto\", not {section['enabled']!r}.")
    if all(section["enabled"] for section in sections.values()):
        raise ConfigError("'fp16.enabled' and 'bf16.enabled' are both true. Enable only one.")
    for key in ("loss_scale", "initial_scale_power", "loss_scale_window", "hysteresis", "min_loss_scale"):
        if config["fp16"].get(key, AUTO) != AUTO:
            number = _parse_number(config["fp16"][key], f"fp16.{key}", minimum=0)
            config["fp16"][key] = int(number) if number.is_integer() else number
    accumulation_dtype = config.get("data_types", {}).get("grad_accum_dtype")
    if accumulation_dtype not in (None, AUTO, "fp32", "bf16", "fp16"):
        raise ConfigError(
            f"'data_types.grad_accum_dtype' must be fp32, bf16 or fp16, not {quote_value(accumulation_dtype)}."
        )


def _remove_auto_values(section: dict[str, Any]) -> None:
    for key, value in list(section.items()):
        if value == AUTO:
            del section[key]
        elif isinstance(value, dict):
            _remove_auto_values(value)


def resolve_config(
    config: dict[str, Any], *, world_size: int, dtype: str = "fp32", hidden_size: int | None = None
) -> dict[str, Any]:
    """Return a copy of a normalized `config` without "auto" values.

    An "auto" that `world_size`, `dtype` and `hidden_size` do not determine is removed, so that the default applies.
    """
    config = copy.deepcopy(config)
    zero = config["zero_optimization"]
    for key, rule in _AUTO_SIZE_RULES.items():
        if zero.get(key) == AUTO and hidden_size:
            zero[key] = rule(hidden_size)
    _resolve_batch_sizes(config, world_size)
    _resolve_precision(config, dtype)
    _remove_auto_values(config)
    _convert_to_integers(zero)
    if "gradient_clipping" in config:
        config["gradient_clipping"] = _parse_number(config["gradient_clipping"], "gradient_clipping", minimum=0)
    return config


def list_invalid_values(config: dict[str, Any]) -> list[str]:
    """Return a message for each value of a normalized `config` that is invalid for every world size."""

    def check_batch_sizes() -> None:
        global_size, micro_size, accumulation_steps = _read_batch_sizes(config)
        if global_size and global_size % (per_rank_size := (micro_size or 1) * (accumulation_steps or 1)):
            raise ConfigError(
                f"'train_batch_size' is {global_size}, which is not a multiple of "
                f"the per-rank batch size {per_rank_size}."
            )

    def check_clipping() -> None:
        if config.get("gradient_clipping", AUTO) != AUTO:
            _parse_number(config["gradient_clipping"], "gradient_clipping", minimum=0)

    messages = []
    for check in (check_batch_sizes, check_clipping, lambda: _resolve_precision(copy.deepcopy(config), "fp32")):
        try:
            check()
        except CompatError as error:
            messages.append(str(error))
    return messages


def is_prefetch_auto(config: dict[str, Any]) -> bool:
    """Return whether `stage3_prefetch_bucket_size` is "auto" in a normalized `config` that is not yet resolved."""
    return bool(config["zero_optimization"].get("stage3_prefetch_bucket_size") == AUTO)


def get_precision(resolved: dict[str, Any]) -> str:
    """Return the precision name of a resolved config: "fp16", "bf16" or "fp32"."""
    return next((name for name in ("fp16", "bf16") if resolved[name]["enabled"]), "fp32")
