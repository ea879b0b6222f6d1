"""Gathering of ZeRO-3 parameters, and persistence of writes to them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from dscompat.shims.runtime import master_weights, trace
from dscompat.shims.runtime.engines import find_engines, get_parameter_offload, is_sharded

if TYPE_CHECKING:
    from dscompat.shims.runtime.engines import ZeroParameter

_PARTITION_GUARD = "_dscompat_hold"


def get_status(param: ZeroParameter) -> str:
    """Return the name of the parameter's `ZeroParamStatus`: "AVAILABLE", "NOT_AVAILABLE" or "INFLIGHT"."""
    return str(param.ds_status.name)


def wait_for_prefetches(params: Sequence[ZeroParameter]) -> None:
    """Wait for the prefetches of `params`. DeepSpeed's gather skips an in-flight parameter without waiting for it."""
    if in_flight := [param for param in params if get_status(param) == "INFLIGHT"]:
        for engine in find_engines(in_flight):
            trace.drain_coordinators(get_parameter_offload(engine))


class _PartitionGuard:
    """A replacement for `param.partition` that stops hooks and `GatheredParameters` from sharding a parameter."""

    def __init__(self, param: ZeroParameter) -> None:
        self.param, self.partition = param, param.partition
        self.was_gathered = get_status(param) == "AVAILABLE"
        self.depth = 0

    def __call__(
        self,
        param_list: Sequence[ZeroParameter] | None = None,
        *args: Any,
        has_been_updated: bool = False,
        **kwargs: Any,
    ) -> None:
        for param in param_list or [self.param]:
            if not hasattr(param, _PARTITION_GUARD):
                param.partition([param], *args, has_been_updated=has_been_updated, **kwargs)
            elif has_been_updated:
                _write_shard(param)


def _acquire_param(param: ZeroParameter) -> None:
    if not hasattr(param, _PARTITION_GUARD):
        guard = _PartitionGuard(param)
        # Gather parameters singly: a batched gather uses the dtype of the first, and up to 0.19.7 waits only for the
        # last.
        param.all_gather(param_list=[param])
        setattr(param, _PARTITION_GUARD, guard)
        param.partition = guard
    getattr(param, _PARTITION_GUARD).depth += 1


def _release_param(param: ZeroParameter) -> None:
    guard = getattr(param, _PARTITION_GUARD)
    guard.depth -= 1
    if guard.depth == 0:
        delattr(param, _PARTITION_GUARD)
        param.partition = guard.partition
        if not guard.was_gathered and not param.ds_active_sub_modules:
            param.partition()


def _write_shard(param: ZeroParameter) -> None:
    """Copy the gathered value of `param` to its shard, and keep it gathered.

    DeepSpeed updates a shard only while it frees the full parameter, so the data and status are restored afterwards.
    """
    full_data, ds_status, active_modules = param.data, param.ds_status, param.ds_active_sub_modules
    param.ds_active_sub_modules = set()
    getattr(param, _PARTITION_GUARD, param).partition(has_been_updated=True)
    param.data, param.ds_status, param.ds_active_sub_modules = full_data, ds_status, active_modules


def write_master_weights(fragment: master_weights.Fragment, written: Tensor | None = None) -> None:
    """Copy `written`, by default the matching slice of the parameter, to the master weights of `fragment`."""
    # Unchanged elements keep their low-order bits, which the 16-bit working copy lacks.
    master = fragment.slice_flat(fragment.flat)
    written = (fragment.slice_param(fragment.param) if written is None else written).to(master.device)
    master.copy_(torch.where(master.to(written.dtype) == written, master, written.to(master.dtype)))


def store_writes(params: Sequence[ZeroParameter]) -> None:
    """Copy the gathered values of `params`, which must be equal on all ranks, to their shards and master weights."""
    for param in params:
        _write_shard(param)
        if param.requires_grad and getattr(param, "_z3_optimizer", None) is not None:
            write_master_weights(master_weights.get_stage3_fragment(param._z3_optimizer, param))


def _broadcast_writes(params: Sequence[Tensor], source_rank: int) -> None:
    """Broadcast `params` from `source_rank`, and update their shards and master weights."""
    sharded = [param for param in params if is_sharded(param)]
    unsharded_ids = {id(param) for param in params if not is_sharded(param)}
    engines = find_engines(param for param in params if id(param) in unsharded_ids) if unsharded_ids else []
    managed_ids = {id(param) for engine in engines for param in engine.module.parameters()} & unsharded_ids
    for param in params:
        if is_sharded(param) or id(param) in managed_ids:
            dist.broadcast(param.data, source_rank)
    store_writes(sharded)
    for engine in engines:
        for fragment in master_weights.list_fragments(engine):
            if id(fragment.param) in unsharded_ids and fragment.flat is not fragment.param:
                write_master_weights(fragment)


@contextmanager
def gather_parameters(params: Sequence[Tensor], modifier_rank: int | None = None) -> Iterator[None]:
    """Keep `params` gathered inside the context. Call on all ranks; contexts may be nested.

    If `modifier_rank` is set, the values on that rank are stored on all ranks on exit.
    """
    params = list({id(param): param for param in params}.values())
    # Callers may pass a set, whose order differs between ranks.
    sharded = sorted(filter(is_sharded, params), key=lambda param: param.ds_id)
    wait_for_prefetches(sharded)
    acquired = []
    try:
        for param in sharded:
            _acquire_param(param)
            acquired.append(param)
        yield
        if modifier_rank is not None:
            _broadcast_writes([*sharded, *(param for param in params if not is_sharded(param))], modifier_rank)
    finally:
        for param in acquired:
            _release_param(param)
