"""The reader for `doctor --config`: a preset, DeepSpeed's JSON, or accelerate's YAML or JSON."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from dscompat._support import deepspeed_config, file_reading
from dscompat._support.errors import ConfigError
from dscompat.config.compat import accelerate_file


def _read_deepspeed_config(source: str, raw_config: Any) -> dict[str, Any]:
    """Normalize `raw_config` as `initialize` does, but accept "auto" as stage or offload section, like accelerate."""
    zero = raw_config.get("zero_optimization") if isinstance(raw_config, dict) else None
    is_auto = isinstance(zero, dict) and zero.get("stage") == deepspeed_config.AUTO
    with deepspeed_config.add_error_context(source):
        config = deepspeed_config.normalize_config(
            {**raw_config, "zero_optimization": {**zero, "stage": 0}} if zero and is_auto else raw_config
        )
        if is_auto:
            config["zero_optimization"]["stage"] = deepspeed_config.AUTO
        for name in ("offload_optimizer", "offload_param"):
            section = config["zero_optimization"].get(name)
            if section == deepspeed_config.AUTO:
                config["zero_optimization"][name] = {"device": deepspeed_config.AUTO}
            elif section is not None and not isinstance(section, dict):
                raise ConfigError(f"'zero_optimization.{name}' must be an object of settings, not {section!r}.")
    return config


def _read_accelerate_config(source: str, content: dict[str, Any]) -> dict[str, Any]:
    values = accelerate_file.flatten_accelerate_config(content)
    if str(values.get("distributed_type")).upper() != "DEEPSPEED":
        raise ConfigError(f"{source}: 'distributed_type' is {values.get('distributed_type')}, so it uses no DeepSpeed.")
    if str(values.get("zero_stage", 2)) not in ("0", "1", "2", "3"):
        raise ConfigError(f"{source}: 'zero_stage' must be 0, 1, 2 or 3, not {values['zero_stage']!r}.")
    config = accelerate_file.build_deepspeed_config(values)
    if not isinstance(config, dict):
        # accelerate resolves the path from the working directory, but the doctor often runs in another.
        path = Path(str(config)).expanduser()
        path = next((candidate for candidate in (path, Path(source).parent / path) if candidate.is_file()), path)
        with deepspeed_config.add_error_context(path):
            raw_config = deepspeed_config.read_file(path)
        return _read_deepspeed_config(str(path), raw_config)
    config["gradient_accumulation_steps"] = deepspeed_config.AUTO
    for key, parse in (("gradient_accumulation_steps", int), ("gradient_clipping", float)):
        try:
            config |= {key: parse(str(values[key]))} if key in values else {}  # accelerate also accepts quoted numbers
        except ValueError:
            raise ConfigError(f"{source}: '{key}' must be of type {parse.__name__}, not {values[key]!r}.") from None
    if "mixed_precision" in content:
        config |= {name: {"enabled": values.get("mixed_precision") == name} for name in ("bf16", "fp16")}
    return dict(config)


def _parse_yaml(source: str) -> object:
    try:
        from dscompat.recipes.core import yaml_file
    except ModuleNotFoundError:
        raise ConfigError(f"Reading {source} needs PyYAML. Run `pip install pyyaml`.") from None
    try:
        return yaml_file.parse_yaml(file_reading.read_text(source), source)
    except (OSError, ValueError) as error:
        raise ConfigError(f"{source} cannot be read ({error}).") from None


def read_config(source: str) -> dict[str, Any]:
    """Return the DeepSpeed config for the preset or file `source`, with its "auto" values."""
    if source in deepspeed_config.PRESETS:
        return deepspeed_config.read_config(source)
    if source.lower().endswith((".yaml", ".yml")):
        content = _parse_yaml(source)
        if not (isinstance(content, dict) and "distributed_type" in content):
            raise ConfigError(f"{source} is not an accelerate config: it has no 'distributed_type'.")
    else:
        with deepspeed_config.add_error_context(source):
            content = deepspeed_config.read_file(source)
    if isinstance(content, dict) and "distributed_type" in content:
        return _read_accelerate_config(source, content)
    return _read_deepspeed_config(source, content)
