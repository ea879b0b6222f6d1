"""The limits of a model that follow from its config. The probe detects the others once the weights are loaded."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from dscompat._support.errors import ConfigError
from dscompat.models.loading.source import ModelSource

if TYPE_CHECKING:
    from transformers import PretrainedConfig


def list_layer_configs(config: PretrainedConfig) -> list[Any]:
    """Return one config per layer if the layers differ, as Gemma 4's do. `config` then raises for such attributes."""
    return list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]


def _get_static_rope_limit(config: PretrainedConfig) -> float:
    """Return the length above which the rotary frequencies of all rows in a batch depend on the longest row."""
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    limits = [math.inf]
    for parameters in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        rope_type = parameters.get("rope_type", parameters.get("type"))
        if rope_type == "dynamic":
            limits.append(config.max_position_embeddings)
        elif rope_type == "longrope":
            key = "original_max_position_embeddings"
            limits.append(parameters.get(key) or getattr(config, key, 0))
    return min(limits)


def get_packing_unsupported_reason(config: PretrainedConfig, max_length: int) -> str | None:
    """Return why the model cannot run packed rows, or None. It covers the cases that a short probe cannot detect."""
    for layer in list_layer_configs(config.get_text_config()):
        if getattr(layer, "attention_chunk_size", None) or getattr(layer, "attn_temperature_tuning", None):
            return "its attention depends on a token's offset in the row"
        if max_length > _get_static_rope_limit(layer):
            return f"its rotary scaling depends on the batch for rows of {max_length} tokens"
    return None


def get_head_count(config: PretrainedConfig) -> int:
    """Return the largest number of attention heads in a layer, or 0 for a model without attention."""
    counts = (getattr(layer, "num_attention_heads", None) for layer in list_layer_configs(config.get_text_config()))
    return max(count or 0 for count in counts)


def get_context_length(config: PretrainedConfig) -> int | None:
    """Return the context length, including the rotary scaling that some configs omit from max_position_embeddings."""
    config = list_layer_configs(config.get_text_config())[0]
    position_count = getattr(config, "max_position_embeddings", None)
    if not isinstance(position_count, int) or position_count <= 0:
        return None
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    if rope.get("rope_type", rope.get("type")) not in ("yarn", "dynamic"):
        return position_count
    return max(
        position_count,
        int((rope.get("original_max_position_embeddings") or position_count) * (rope.get("factor") or 1)),
    )


def check_length(name: str, config: PretrainedConfig, max_length: int) -> None:
    """Raise if `max_length` exceeds the model's table of learned positions."""
    limit = getattr(config, "n_positions", None)
    if limit and max_length > limit:
        raise ConfigError(
            f"{name} has {limit} positions, but rows reach {max_length} tokens. Lower max_length or "
            "max_completion_length."
        )


def check_sequence_parallel(size: int, world_size: int, sources: Iterable[ModelSource], max_length: int) -> None:
    """Raise unless `size` divides `world_size` and all `sources` support sequence parallelism."""
    if size == 1:
        return
    for source in sources:
        padding_reason = get_packing_unsupported_reason(source.config, max_length)
        if padding_reason or not get_head_count(source.config):
            raise ConfigError(
                f"'sequence_parallel_size' must be 1 for {source.name}: {padding_reason or 'it has no attention'}."
            )
    if world_size % size:
        divisors = [str(candidate) for candidate in range(1, world_size + 1) if world_size % candidate == 0]
        raise ConfigError(
            f"'sequence_parallel_size' is {size}, but it must divide the {world_size} ranks. "
            f"Valid sizes: {', '.join(divisors)}."
        )
