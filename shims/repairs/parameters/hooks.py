"""Repairs to ZeRO-3's module hooks and to `no_sync`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload

from dscompat.shims.patching.edits import Original, PatchSet, override_attributes
from dscompat.shims.runtime import no_sync
from dscompat.shims.zero3 import hooks

if TYPE_CHECKING:
    from torch import nn


def alias_register_method(edits: PatchSet) -> None:
    """Provide the hook registration method under both of its names.

    0.16.4 renamed it, and a trainer written for a release on one side of that change calls a name that the other side
    lacks.
    """
    existing_name, missing_name = sorted(
        hooks.REGISTER_METHOD_NAMES, key=lambda name: not hasattr(DeepSpeedZeRoOffload, name)
    )

    def call_existing(self: DeepSpeedZeRoOffload, *args: Any, **kwargs: Any) -> object:
        return getattr(self, existing_name)(*args, **kwargs)

    edits.set(DeepSpeedZeRoOffload, missing_name, call_existing)


def keep_module_ids(edits: PatchSet) -> None:
    """Keep the module ids when a trainer registers the hooks again.

    In all releases each registration takes new ids from a process-wide counter, while a trace that is being recorded
    refers to the old ids.
    """

    @edits.wrap(DeepSpeedZeRoOffload, "setup_zero_stage3_hooks")
    def setup(original: Original, self: DeepSpeedZeRoOffload) -> object:
        with override_attributes(self, _dscompat_first_registration=True):
            return original(self)

    def register(
        original: Original, self: DeepSpeedZeRoOffload, module: nn.Module, *args: Any, **kwargs: Any
    ) -> object:
        if args or kwargs or module is not self.module or hasattr(self, "_dscompat_first_registration"):
            return original(self, module, *args, **kwargs)
        hooks.register_hooks(self)
        return None

    for name in hooks.REGISTER_METHOD_NAMES:
        if hasattr(DeepSpeedZeRoOffload, name):
            edits.wrap(DeepSpeedZeRoOffload, name)(register)


def disable_no_sync(edits: PatchSet) -> None:
    """Make `no_sync` a no-op.

    From 0.16.0 it asserts at stages 2 and 3, and up to 0.18.2 it skips the division by the accumulation count at stages
    0 and 1. Those stages reduce only at the accumulation boundary, so they do not need it.
    """
    edits.set(DeepSpeedEngine, "no_sync", no_sync.skip_no_sync)


def gather_for_each_backward(edits: PatchSet) -> None:
    """Gather a module in every backward through it.

    All releases gather it for only as many backwards as it had forwards, so on a retained graph it stays sharded.
    """

    @edits.wrap(DeepSpeedZeRoOffload, "pre_sub_module_backward_function")
    def prepare_backward(original: Original, self: DeepSpeedZeRoOffload, module: nn.Module) -> object:
        vars(module)["applied_pre_backward_ref_cnt"] = 2  # the caller decrements it
        return original(self, module)
