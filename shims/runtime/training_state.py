"""The engine state that a checkpoint stores in addition to the master weights and optimizer state."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Size, Tensor

from dscompat._support.errors import DeepSpeedError
from dscompat.shims.runtime import master_weights, trace
from dscompat.shims.runtime.engines import get_parameter_offload, is_sharded

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def get_full_shape(param: Tensor) -> Size:
    """Return the shape of a parameter without gathering it.

    Args:
        param: A sharded or unsharded parameter.

    Returns:
        The shape of the full parameter. `param.shape` is `(0,)` while ZeRO-3 has it sharded.
    """
    return Size(param.ds_shape if is_sharded(param) else param.shape)


def get_working_slice(param: Tensor) -> tuple[Tensor, int]:
    """Return this rank's flattened slice of the weight that the forward pass uses, and its start index in `param`."""
    if not is_sharded(param):
        return param.detach().view(-1), 0
    if param.ds_tensor.final_location == "nvme":
        raise DeepSpeedError("Weights that `offload_param` keeps on NVMe cannot be checkpointed. Use device 'cpu'.")
    start, length = master_weights.get_shard_range(param)
    return param.ds_tensor.detach()[:length], start


def list_frozen_fragments(engine: DeepSpeedEngine) -> list[master_weights.Fragment]:
    """Return this rank's fragments of all parameters of an engine that has no optimizer."""
    parts = ((param, *get_working_slice(param)) for param in engine.module.parameters())
    return [master_weights.Fragment(param, part, 0, start, part.numel()) for param, part, start in parts]


def free_gathered_params(engine: DeepSpeedEngine) -> None:
    """Free the gathered parameters and hpZ's secondary shards, which become stale when the shards change."""
    if offload := get_parameter_offload(engine):
        trace.drain_coordinators(offload)
        offload.empty_partition_cache()
        for param in filter(is_sharded, offload.module.parameters()):
            param.ds_secondary_tensor = None


def get_loss_scaler(engine: DeepSpeedEngine) -> Any:
    """Return the object that has the loss scale attributes. Its class depends on the optimizer wrapper and release."""
    attributes = vars(engine.optimizer)
    return attributes.get("loss_scaler") or attributes.get("loss_scale_config") or engine.optimizer


def get_loss_scale_state(engine: DeepSpeedEngine) -> dict[str, float] | None:
    """Return the state of the dynamic fp16 loss scaler, or None if the engine has none."""
    if master_weights.get_torch_optimizer(engine) is None or not (
        engine.fp16_enabled() and engine.dynamic_loss_scale()
    ):
        return None
    return {
        name: getattr(get_loss_scaler(engine), name)
        for name in _SCALER_FIELDS
        if hasattr(get_loss_scaler(engine), name)
    }


def restore_loss_scale(engine: DeepSpeedEngine, saved: dict[str, float] | None) -> None:
    """Restore the fields of `saved` that the engine's loss scaler has."""
    for name in (saved or {}).keys() & (get_loss_scale_state(engine) or {}).keys():
        setattr(get_loss_scaler(engine), name, (saved or {})[name])
