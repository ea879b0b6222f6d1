"""The plan for ZeRO-3's parameter gathering. It needs only shapes, so it also serves memory estimates."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from dscompat.shims.zero3 import experts, leaf_modules, prefetch, resident_parameters


class FetchPlan(NamedTuple):
    """The result of `plan_fetching`: which parameters ZeRO-3 gathers together, and which stay gathered.

    Attributes:
        units: The groups of parameters that are gathered together, in module order.
        residents: The parameters that stay gathered between passes.
        budget: The maximum number of gathered elements of the other parameters (`stage3_max_live_parameters`).
        reuse_distance: The distance in elements within which a reused parameter stays gathered
            (`stage3_max_reuse_distance`).
        keeps_residents: Whether resident parameters were requested and the config supports them.
        warning: A message about the prefetch settings for the caller to log, or None.
    """

    units: list[list[nn.Parameter]]
    residents: set[nn.Parameter]
    budget: int
    reuse_distance: int = 0
    keeps_residents: bool = False
    warning: str | None = None


def plan_fetching(
    model: nn.Module,
    zero_config: dict[str, Any],
    blocks: Sequence[nn.Module],
    keep_resident: bool,
    is_prefetch_auto: bool,
) -> FetchPlan:
    """Plan how ZeRO-3 gathers the parameters of a model. Call it before the engine is created.

    Args:
        model: The model, which may be on the meta device. Its `blocks` and its mixture-of-experts blocks are marked as
            leaf modules.
        zero_config: The `zero_optimization` section. Its prefetch, live-parameter and reuse limits are modified.
        blocks: The submodules to gather with one collective each.
        keep_resident: Whether to keep parameters gathered between passes, within `stage3_max_live_parameters`.
        is_prefetch_auto: Whether `stage3_prefetch_bucket_size` was "auto", and may therefore be increased.

    Returns:
        The gather units, the resident parameters and the resulting limits.

    Raises:
        ModelError: If a block is not part of `model`, or has a trained parameter tied to one outside the block.
    """
    leaf_modules.mark_leaves(model, [*blocks, *experts.find_expert_blocks(model, blocks)])
    warning = prefetch.fit_prefetch_to_blocks(model, zero_config, is_auto=is_prefetch_auto)
    selected = resident_parameters.select_residents(model, zero_config) if keep_resident else None
    units = [unit for unit in leaf_modules.list_gather_units(model) if unit]
    budget, reuse_distance = (
        prefetch.get_setting(zero_config, name) for name in (prefetch.MAX_LIVE_PARAMETERS, prefetch.MAX_REUSE_DISTANCE)
    )
    return FetchPlan(units, set(selected or ()), budget, reuse_distance, selected is not None, warning)
