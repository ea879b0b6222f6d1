"""The `rope_scaling` setting, which extends a model's rotary position embeddings to longer sequences."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from dscompat._support.errors import ConfigError
from dscompat._support.log import logger
from dscompat.models.loading.source import ModelSource

_ORIGINAL_LENGTH_KEY = "original_max_position_embeddings"
_NON_SCALING_KEYS = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


def apply_rope_scaling(source: ModelSource, scaling: dict[str, Any], max_length: int | None) -> ModelSource:
    """Return `source` with `scaling` applied to its config.

    The default factor is the smallest integer that reaches `scaling["max_position_embeddings"]`, or else `max_length`.
    """
    if source.module is not None:
        raise ConfigError("'rope_scaling' is set, but the model is already loaded. Pass its name instead.")
    config = source.config.get_text_config()
    key = "rope_parameters" if hasattr(config, "rope_parameters") else "rope_scaling"  # before transformers 5
    current = getattr(config, key, None) or {}
    if "rope_theta" not in current and not hasattr(config, "rope_theta"):
        raise ConfigError(
            f"{source.name} does not use a single type of rotary position embedding. Remove 'rope_scaling'."
        )

    scaling = dict(scaling)
    target_length = scaling.pop("max_position_embeddings", None)
    unscaled_length = config.max_position_embeddings // (current.get("factor") or 1)
    original_length = int(
        scaling.pop(_ORIGINAL_LENGTH_KEY, None) or current.get(_ORIGINAL_LENGTH_KEY) or unscaled_length
    )
    if "factor" not in scaling:
        if not (required_length := target_length or max_length):
            raise ConfigError("'rope_scaling' needs a factor, or 'max_length' to derive one from.")
        if required_length <= config.max_position_embeddings:
            logger.warning(
                f"'rope_scaling' has no effect, because {source.name} has {config.max_position_embeddings:,} positions."
            )
            return source
        scaling["factor"] = float(math.ceil(required_length / original_length))
    if scaling["rope_type"] in ("yarn", "llama3"):
        scaling[_ORIGINAL_LENGTH_KEY] = original_length
    if scaling["rope_type"] == "llama3":
        scaling = {"low_freq_factor": 1.0, "high_freq_factor": 4.0} | scaling

    preserved = {name: current[name] for name in _NON_SCALING_KEYS if name in current}
    changes = {
        key: preserved | scaling,
        "max_position_embeddings": target_length or int(original_length * scaling["factor"]),
    }
    return replace(source, text_config_changes=changes)
