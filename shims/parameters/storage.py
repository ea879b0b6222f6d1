"""The tensors in which an engine stores its weights and optimizer state."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from torch import Tensor

from dscompat.shims.parameters import gather
from dscompat.shims.runtime import master_weights
from dscompat.shims.runtime.engines import is_sharded, unwrap_module

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine


def iter_weight_tensors(engine: DeepSpeedEngine) -> Iterator[Tensor]:
    """Yield the data and the shard of each parameter, after waiting for in-flight prefetches."""
    params = list(unwrap_module(engine).parameters())
    gather.wait_for_prefetches([param for param in params if is_sharded(param)])
    for param in params:
        yield param.data
        if is_sharded(param):
            yield param.ds_tensor


def iter_optimizer_tensors(engine: DeepSpeedEngine) -> Iterator[Tensor]:
    """Yield the master weights and the optimizer state. In fp32 the master weights may be the parameters."""
    optimizer = master_weights.get_torch_optimizer(engine)
    if optimizer is None:
        return
    # ZeRO-3 removes its master weights from the optimizer's parameter groups between steps.
    yield from vars(engine.optimizer).get("fp32_partitioned_groups_flat", ())
    for group in optimizer.param_groups:
        yield from group["params"]
    for state in optimizer.state.values():
        yield from (value for value in state.values() if isinstance(value, Tensor) and value.dim())
