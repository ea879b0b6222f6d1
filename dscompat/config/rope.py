"""The parser of the `rope_scaling` setting."""

from __future__ import annotations

from typing import Any

from dscompat._support.errors import ConfigError
from dscompat._support.safe_text import quote_value, suggest_name
from dscompat.config.fields import convert_value

_ROPE_TYPES = ("linear", "dynamic", "yarn", "llama3")
_LENGTH_KEYS = ("max_position_embeddings", "original_max_position_embeddings")
_FLOAT_KEYS = (
    "factor rope_theta attention_factor beta_fast beta_slow mscale mscale_all_dim low_freq_factor high_freq_factor"
)
_VALUE_TYPES = dict.fromkeys(_FLOAT_KEYS.split(), float) | dict.fromkeys(_LENGTH_KEYS, int) | {"truncate": bool}


def parse_rope_scaling(rope_scaling: object) -> dict[str, Any]:
    """Parse a RoPE type, or a JSON object with transformers' keys, into validated RoPE parameters."""
    is_type_name = isinstance(rope_scaling, str) and not rope_scaling.lstrip().startswith("{")
    values: dict[str, Any]
    values = (
        {"rope_type": rope_scaling}
        if is_type_name
        else dict(convert_value("rope_scaling", rope_scaling, dict[str, Any]))
    )
    rope_type = values.pop("rope_type", values.pop("type", None))
    if rope_type not in _ROPE_TYPES:
        raise ConfigError(
            f"The type of 'rope_scaling' must be one of {', '.join(_ROPE_TYPES)}, not {quote_value(rope_type)}."
        )
    for name, value in values.items():
        if name not in _VALUE_TYPES:
            hint = suggest_name(name, _VALUE_TYPES, default="Put it in the model's config.json.")
            raise ConfigError(f"'rope_scaling' has the unknown key {quote_value(name)}. {hint}")
        values[name] = convert_value(f"rope_scaling.{name}", value, _VALUE_TYPES[name])
        if _VALUE_TYPES[name] is not bool and values[name] <= 0:
            raise ConfigError(f"'rope_scaling.{name}' must be above 0.")
    return {"rope_type": rope_type, **values}
