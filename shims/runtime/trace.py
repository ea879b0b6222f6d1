"""ZeRO-3's recorded module traces, and the prefetches that they have started."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
    from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator

SPARE_COORDINATORS = "_dscompat_coordinators"


def mangle_name(coordinator: PartitionedParameterCoordinator, name: str) -> str:
    """Return the mangled name of the coordinator's private attribute `__<name>`."""
    return f"_{type(coordinator).__name__}__{name}"


def list_coordinators(offload: DeepSpeedZeRoOffload) -> list[PartitionedParameterCoordinator]:
    """Return all parameter coordinators of `offload`.

    Up to 0.15.3 there is one for training and one for evaluation, later a single one. The trace repair adds more.
    """
    state = vars(offload)
    builtin = state["param_coordinators"].values() if "param_coordinators" in state else [state["param_coordinator"]]
    return list(dict.fromkeys([*builtin, *state.get(SPARE_COORDINATORS, {}).values()]))


def drain_prefetches(coordinator: PartitionedParameterCoordinator) -> None:
    """Wait for the parameters that were prefetched and never used, and shard them again."""
    registry = getattr(coordinator, mangle_name(coordinator, "inflight_param_registry"))
    release = getattr(coordinator, mangle_name(coordinator, "release_param"))
    if not registry:
        return
    from deepspeed.accelerator import get_accelerator

    # Wait for all handles before any release: parameters share handles, and a wait marks all parameters of its handle
    # as available.
    in_flight = list(registry.items())
    registry.clear()
    for _, handle in in_flight:
        handle.wait()
    # The gathers ran on a side stream, which must finish before their buffers are freed.
    get_accelerator().synchronize()
    with torch.no_grad():
        for param, _ in in_flight:
            release(param)


def drain_coordinators(offload: DeepSpeedZeRoOffload) -> None:
    """Wait for and release the unused prefetches of every coordinator of `offload`."""
    for coordinator in list_coordinators(offload):
        drain_prefetches(coordinator)


def reset_traces(offload: DeepSpeedZeRoOffload) -> None:
    """Invalidate the traces of `offload`, so that the next forward pass records new ones."""
    drain_coordinators(offload)
    for coordinator in list_coordinators(offload):
        if not coordinator.is_invalid_trace():
            coordinator._invalidate_trace()
        # Up to 0.19.9 the release decisions are cached on the class and outlive the trace that they came from.
        params_to_release = getattr(type(coordinator), mangle_name(coordinator, "params_to_release"))
        for function in (
            params_to_release,
            *(cell.cell_contents for cell in getattr(params_to_release, "__closure__", None) or ()),
        ):
            if hasattr(function, "cache_clear"):
                function.cache_clear()
