"""Prefetch limits that let ZeRO-3 gather the next block while the current one runs.

ZeRO-3 prefetches at most `stage3_prefetch_bucket_size` elements, and only while fewer than `stage3_max_live_parameters`
are gathered. The usual values suit single layers: they cover a fifth of a block of Llama 8B or 70B.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from dscompat.shims.runtime.training_state import get_full_shape
from dscompat.shims.zero3 import leaf_modules

PREFETCH_BUCKET_SIZE = "prefetch_bucket_size"
MAX_LIVE_PARAMETERS = "max_live_parameters"
MAX_REUSE_DISTANCE = "max_reuse_distance"
_DEFAULTS = {
    PREFETCH_BUCKET_SIZE: 5e7,
    MAX_LIVE_PARAMETERS: 1e9,
    MAX_REUSE_DISTANCE: 1e9,
    "param_persistence_threshold": 1e5,
}


def get_setting(zero_config: dict[str, Any], name: str) -> int:
    """Return the value of `stage3_<name>` or its alias `name`, or else the default."""
    return int(zero_config.get(f"stage3_{name}", zero_config.get(name, _DEFAULTS[name])))


def set_setting(zero_config: dict[str, Any], name: str, value: int) -> None:
    """Set `stage3_<name>` to `value`, and remove its alias `name`."""
    zero_config.pop(name, None)
    zero_config[f"stage3_{name}"] = value


def count_elements(params: Iterable[Tensor]) -> int:
    """Return the total number of elements of `params`, counting sharded ones at their full size."""
    return sum(get_full_shape(param).numel() for param in params)


def fit_prefetch_to_blocks(model: nn.Module, zero_config: dict[str, Any], *, is_auto: bool) -> str | None:
    """Increase the limits in `zero_config` to prefetch one leaf module, and return a warning to log, if any.

    Call after the leaf modules are marked. Nothing is changed if the bucket size is set explicitly.
    """
    block_size = max(
        (count_elements(module.parameters()) for module in model.modules() if vars(module).get("_z3_leaf")), default=0
    )
    bucket_size, budget = get_setting(zero_config, PREFETCH_BUCKET_SIZE), get_setting(zero_config, MAX_LIVE_PARAMETERS)
    if not block_size or not bucket_size or not budget or count_elements(model.parameters()) <= budget:
        return None
    required_budget = max(map(count_elements, leaf_modules.list_gather_units(model))) + block_size
    is_explicit = not is_auto and bool(zero_config.keys() & {PREFETCH_BUCKET_SIZE, f"stage3_{PREFETCH_BUCKET_SIZE}"})
    if is_explicit and (bucket_size < block_size or budget < required_budget):
        return (
            f"'stage3_{PREFETCH_BUCKET_SIZE}' ({bucket_size:,}) or 'stage3_{MAX_LIVE_PARAMETERS}' ({budget:,}) "
            f"is too small to prefetch a block of {block_size:,} weights, so the GPU waits for each block. "
            f"Set 'stage3_{PREFETCH_BUCKET_SIZE}' to \"auto\"."
        )
    if is_explicit or (bucket_size >= block_size and not is_auto):
        return None
    set_setting(zero_config, PREFETCH_BUCKET_SIZE, max(bucket_size, block_size))
    if budget >= required_budget:
        return None
    set_setting(zero_config, MAX_LIVE_PARAMETERS, required_budget)
    return (
        f"up to {required_budget:,} weights are gathered at a time to prefetch a block, "
        f"which exceeds 'stage3_{MAX_LIVE_PARAMETERS}' ({budget:,})."
    )
