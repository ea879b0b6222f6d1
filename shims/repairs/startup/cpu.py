"""Repairs that let DeepSpeed start on a CPU without compiling anything."""

from __future__ import annotations

import os
import shutil
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from dscompat.shims.patching.edits import Original, PatchSet, override_attributes
from dscompat.shims.patching.import_repairs import INTEL_MODULES


def use_gloo(edits: PatchSet) -> None:
    """Use gloo if oneCCL is missing, and skip stream synchronization on a CPU.

    0.14.0 always selects oneCCL as the CPU backend, and waits on a stream in a single-process run.
    """
    from deepspeed.accelerator import get_accelerator
    from deepspeed.runtime.zero.partition_parameters import NoGatherCoalescedHandle, NoGatherHandle

    if get_accelerator().device_name() != "cpu":
        return
    if not find_spec(INTEL_MODULES[1]):
        edits.set(get_accelerator(), "_communication_backend_name", "gloo")

    def wait(original: Original, self: NoGatherHandle | NoGatherCoalescedHandle) -> None:
        # The CPU accelerator substitutes for a stream, because its `synchronize` is a no-op.
        with override_attributes(get_accelerator(), current_stream=get_accelerator):
            original(self)

    edits.wrap(NoGatherHandle, "wait")(wait)
    edits.wrap(NoGatherCoalescedHandle, "wait")(wait)


def count_cpus_without_numactl(edits: PatchSet) -> None:
    """Read the CPU device count from LOCAL_SIZE if `numactl` is not installed.

    Up to 0.15.4 the CPU accelerator runs `numactl` to count sockets, and fails without it.
    """
    from deepspeed.accelerator import get_accelerator

    if get_accelerator().device_name() == "cpu" and not shutil.which("numactl"):
        edits.set(get_accelerator(), "device_count", lambda: int(os.environ.get("LOCAL_SIZE", "1")))


def skip_shared_memory_op(edits: PatchSet) -> None:
    """Skip the build of the shared-memory op, which only inference uses.

    From 0.14.2 every CPU run compiles it, and the lock file of a killed build hangs later runs.
    """

    @edits.wrap(import_module("deepspeed.comm.torch"), "build_shm_op")
    def skip_build(original: Original, *args: Any) -> None:
        return None


def release_blocks_to_cpu(edits: PatchSet) -> None:
    """Report "cpu" as the current device while a module is released.

    0.16.3-0.17.6 use the local rank as the device of a released block's weights, which is invalid on a CPU.
    """
    from deepspeed.accelerator import get_accelerator
    from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator as Coordinator

    def release(original: Original, self: Coordinator, *args: Any, **kwargs: Any) -> None:
        with override_attributes(get_accelerator(), current_device=lambda: "cpu"):
            original(self, *args, **kwargs)

    if get_accelerator().device_name() == "cpu":
        edits.wrap(Coordinator, "release_sub_module")(release)
