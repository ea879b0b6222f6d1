"""Cleanup after an exception in a ZeRO-3 forward pass."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from dscompat.shims.runtime import trace
from dscompat.shims.runtime.engines import is_sharded

if TYPE_CHECKING:
    from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload


@contextmanager
def clean_up_on_error(offload: DeepSpeedZeRoOffload) -> Iterator[None]:
    """Restore ZeRO-3's state if the context raises.

    An exception skips the hooks that pop the process-wide module stack and shard the parameters again.
    """
    from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK

    depth = len(FWD_MODULE_STACK)
    try:
        yield
    except BaseException:
        interrupted = len(FWD_MODULE_STACK) > depth
        del FWD_MODULE_STACK[depth:]
        for module in offload.module.modules():
            if hasattr(module._parameters, "_in_forward"):
                module._parameters._in_forward = False
        if interrupted:
            trace.reset_traces(offload)
            for param in filter(is_sharded, offload.module.parameters()):
                param.ds_active_sub_modules.clear()
                if not param.ds_persist:
                    param.partition()
        raise
