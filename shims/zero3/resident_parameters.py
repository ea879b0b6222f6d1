"""ZeRO-3 parameters that stay gathered between passes, within `stage3_max_live_parameters`.

A frozen resident parameter is gathered once per run, and a trained one once per update.
"""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import nn

from dscompat._support.log import logger
from dscompat.shims.parameters.gather import get_status
from dscompat.shims.patching.edits import Original, PatchSet
from dscompat.shims.zero3 import leaf_modules
from dscompat.shims.zero3.prefetch import (
    MAX_LIVE_PARAMETERS,
    MAX_REUSE_DISTANCE,
    PREFETCH_BUCKET_SIZE,
    count_elements,
    get_setting,
    set_setting,
)

if TYPE_CHECKING:
    from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload

    from dscompat.shims.runtime.engines import ZeroParameter

_RESIDENT = "_dscompat_resident"
_GATHER_BUCKET_SIZE = 2**24  # elements per gather, which temporarily allocates the same amount again


def _supports_residents(zero_config: dict[str, Any]) -> bool:
    """Return False for settings that keep separate copies of weights, or swap a freed weight's storage."""
    incompatible_keys = (
        "zero_quantized_weights",
        "zero_quantized_nontrainable_weights",
        "stage3_module_granularity_threshold",
    )
    on_nvme = (zero_config.get("offload_param") or {}).get("device") == "nvme"
    return not (
        on_nvme or any(map(zero_config.get, incompatible_keys)) or zero_config.get("zero_hpz_partition_size", 1) > 1
    )


def select_residents(model: nn.Module, zero_config: dict[str, Any]) -> list[nn.Parameter] | None:
    """Select the resident parameters, and subtract their size from the budget in `zero_config`.

    Call before the engine is created. Return None if the config does not support resident parameters.
    """
    if not _supports_residents(zero_config):
        logger.warning_once(
            "no weights stay gathered between passes, because the config quantizes, swaps or regroups them."
        )
        return None
    remaining = budget = get_setting(zero_config, MAX_LIVE_PARAMETERS)
    units = leaf_modules.list_gather_units(model)
    if count_elements(model.parameters()) > budget:
        # Reserve capacity for the other parameters: the running block and its prefetch.
        remaining -= max(map(count_elements, units)) + get_setting(zero_config, PREFETCH_BUCKET_SIZE)
    small_params = [
        param
        for param in model.parameters()
        if count_elements([param]) <= get_setting(zero_config, "param_persistence_threshold")
    ]
    selected: dict[int, nn.Parameter] = {}
    for unit in (small_params, *units):
        unselected = {id(param): param for param in unit if id(param) not in selected}
        if (count := count_elements(unselected.values())) <= remaining:
            selected |= unselected
            remaining -= count
    if selected:
        set_setting(zero_config, MAX_LIVE_PARAMETERS, budget - count_elements(selected.values()))
    # DeepSpeed does not count the parameters that it keeps for reuse against the budget. Reuse stays enabled if only
    # small parameters, such as norms, are resident, because it then saves more communication.
    if selected.keys() - set(map(id, small_params)):
        set_setting(zero_config, MAX_REUSE_DISTANCE, 0)
    return list(selected.values())


def _list_residents(module: nn.Module) -> list[ZeroParameter]:
    return cast("list[ZeroParameter]", [param for param in module.parameters() if hasattr(param, _RESIDENT)])


@cache
def _patch_release_methods() -> None:
    """Patch DeepSpeed, once per process, so that it does not free resident parameters after each module."""
    from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
    from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator as Coordinator

    edits = PatchSet()

    @edits.wrap(Coordinator, f"_{Coordinator.__name__}__release_param")
    def release(original: Original, self: Coordinator, param: ZeroParameter, *args: Any, **kwargs: Any) -> None:
        if not hasattr(param, _RESIDENT):
            original(self, param, *args, **kwargs)

    @edits.wrap(DeepSpeedZeRoOffload, "partition_all_parameters")
    def release_all(original: Original, self: DeepSpeedZeRoOffload) -> None:
        # An optimizer step requires every parameter to be sharded. It cannot change the frozen ones, so their gathered
        # data is restored afterwards.
        gathered = [param for param in _list_residents(self.module) if get_status(param) == "AVAILABLE"]
        frozen = [(param, param.data, param.ds_status) for param in gathered if not param.requires_grad]
        for param in gathered:
            param.ds_active_sub_modules.clear()
            param.partition()
        original(self)
        for param, data, ds_status in frozen:
            param.data, param.ds_status = data, ds_status


def make_resident(offload: DeepSpeedZeRoOffload, selected: set[nn.Parameter]) -> None:
    """Mark `selected` and DeepSpeed's persistent parameters as resident, and gather them."""
    _patch_release_methods()
    # DeepSpeed would gather its small, persistent parameters individually after each step.
    for param in (*selected, *offload.persistent_parameters):
        setattr(param, _RESIDENT, True)
    offload.persistent_parameters.clear()
    gather_residents(offload.module)


@torch.no_grad()
def gather_residents(module: nn.Module) -> None:
    """Gather the resident parameters of `module` that are sharded, in buckets of one dtype. Call on all ranks."""
    buckets: list[list[ZeroParameter]] = []
    remaining = 0
    for param in sorted(_list_residents(module), key=lambda param: str(param.dtype)):
        if get_status(param) == "NOT_AVAILABLE":
            if not buckets or count_elements([param]) > remaining or param.dtype != buckets[-1][0].dtype:
                buckets.append([])
                remaining = _GATHER_BUCKET_SIZE
            buckets[-1].append(param)
            remaining -= count_elements([param])
    for bucket in buckets:
        bucket[0].all_gather_coalesced(bucket).wait()
