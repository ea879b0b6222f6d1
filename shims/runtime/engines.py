"""Lookup of the DeepSpeed objects behind a model, a wrapped model or an engine."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeGuard

from torch import Tensor, nn

from dscompat._support.errors import ModelError
from dscompat.shims.probes import check_release

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine
    from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
    from deepspeed.runtime.zero.partition_parameters import AllGatherCoalescedHandle, ZeroParamStatus
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
    from torch import Size
    from torch.distributed import ProcessGroup

    class ZeroParameter(nn.Parameter):
        """The attributes that ZeRO-3 adds to a parameter. This class exists only for type checking."""

        ds_id: int
        ds_numel: int
        ds_shape: Size
        ds_tensor: Any  # the shard: a tensor with further attributes
        ds_secondary_tensor: Tensor | None
        ds_status: ZeroParamStatus
        ds_persist: bool
        ds_active_sub_modules: set[int]
        ds_process_group: ProcessGroup
        _z3_optimizer: DeepSpeedZeroOptimizer_Stage3
        all_gather: Callable[..., object]
        all_gather_coalesced: Callable[..., AllGatherCoalescedHandle]
        partition: Callable[..., None]
        partition_numel: Callable[[], int]


HAS_UNIFORM_BACKWARDS = "_dscompat_uniform_backwards"  # an attribute of an engine's optimizer
_known_engines: weakref.WeakSet[DeepSpeedEngine] = weakref.WeakSet()


def _get_engine_class() -> Any:
    """Return `DeepSpeedEngine`, or an empty tuple, which `isinstance` never matches, if it is not imported."""
    return getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", ())


def is_sharded(param: Tensor) -> TypeGuard[ZeroParameter]:
    """Return whether ZeRO-3 manages a parameter.

    Args:
        param: A parameter or any other tensor.

    Returns:
        True if the parameter is partitioned across the ranks, even while it is temporarily gathered.
    """
    return hasattr(param, "ds_id")


def unwrap_module(model: object) -> nn.Module:
    """Return the user's module without the wrappers of DeepSpeed, DistributedDataParallel and `torch.compile`."""
    while True:
        if isinstance(model, (_get_engine_class(), nn.parallel.DistributedDataParallel)):
            model = model.module
        elif not isinstance(model, nn.Module):
            raise ModelError(f"Expected a model or an engine, got {type(model).__name__}.")
        elif "_orig_mod" in model._modules:
            model = model._modules["_orig_mod"]
        else:
            return model


def register_engine(engine: DeepSpeedEngine) -> None:
    """Record a weak reference to `engine`, for `find_engines`."""
    _known_engines.add(engine)


def find_engines(params: Iterable[Tensor]) -> list[DeepSpeedEngine]:
    """Return the live engines whose module contains any of `params`."""
    if not _get_engine_class():
        return []
    param_ids = {id(param) for param in params}

    def search_known_engines() -> list[DeepSpeedEngine]:
        return [
            engine for engine in _known_engines if any(id(param) in param_ids for param in engine.module.parameters())
        ]

    if engines := search_known_engines():
        return engines
    # A module has no reference to its engine, which other code may have created before dscompat was imported.
    classes = (_get_engine_class(), *_get_engine_class().__subclasses__())
    _known_engines.update(
        obj for obj in gc.get_referrers(*classes) if type(obj) in classes and "optimizer" in vars(obj)
    )
    return search_known_engines()


def get_engine(model: object) -> DeepSpeedEngine | None:
    """Return the DeepSpeed engine that `model` is or belongs to, or None for an unsharded model without one."""
    if isinstance(model, _get_engine_class()):
        check_release()
        register_engine(model)
        return model
    params = list(unwrap_module(model).parameters())
    if engines := find_engines(params):
        return get_engine(engines[0])
    if any(map(is_sharded, params)):
        raise ModelError(
            f"This {type(model).__name__} is sharded, but no DeepSpeed engine holds it. "
            "Call dscompat.initialize() or accelerator.prepare() first, and keep the engine alive."
        )
    return None


def get_parameter_offload(model: object) -> DeepSpeedZeRoOffload | None:
    """Return the object that manages ZeRO-3's hooks and traces for `model`, or None below stage 3."""
    if not any(map(is_sharded, unwrap_module(model).parameters())):
        return None
    optimizer = get_engine(model).optimizer  # type: ignore[union-attr]
    # In a frozen stage 3 engine, `engine.optimizer` is the offload object itself.
    return getattr(optimizer, "parameter_offload", optimizer)
