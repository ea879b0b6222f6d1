"""Repairs to ZeRO-3's trace cache."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator as Coordinator
from torch import nn

from dscompat.shims.patching.edits import Original, PatchSet
from dscompat.shims.repairs.gradients.accumulation_boundary import is_boundary
from dscompat.shims.repairs.gradients.reduction import get_stage3_optimizer
from dscompat.shims.runtime import trace

# The maximum number of forwards in one trace before its backward. It bounds a trace that has no backward.
_MAX_FORWARDS_PER_TRACE = 8
_RELEASE_METHOD_NAME, _ORDER_ATTRIBUTE = (
    f"_{Coordinator.__name__}__{name}" for name in ("release_param", "param_order")
)


def drain_before_reset(edits: PatchSet) -> None:
    """Wait for unused prefetches and free them before the coordinator resets, as later releases do.

    Up to 0.15.2 a prefetched parameter that no module used raises an error.
    """

    def call_after_draining(original: Original, self: Coordinator, *args: Any) -> object:
        trace.drain_prefetches(self)
        return original(self, *args)

    edits.wrap(Coordinator, "reset_step")(call_after_draining)
    edits.wrap(Coordinator, "release_and_reset_all")(call_after_draining)


def share_inflight_registry(edits: PatchSet) -> None:
    """Use one registry of in-flight parameters for training and evaluation.

    Up to 0.15.3 each mode has a separate registry, and asserts on a parameter that the other mode prefetched.
    """

    @edits.wrap(DeepSpeedZeRoOffload, "setup_zero_stage3_hooks")
    def setup(original: Original, self: DeepSpeedZeRoOffload) -> object:
        registries = self.module.ds_inflight_param_registry
        registries[False] = registries[True]
        return original(self)


def _get_pass_key(offload: DeepSpeedZeRoOffload) -> Hashable:
    """Return a key of the state that determines which modules a forward calls. One PEFT layer represents all."""
    state = vars(offload)
    if "_dscompat_adapter" not in state:
        layers = (module for module in offload.module.modules() if "_disable_adapters" in vars(module))
        state["_dscompat_adapter"] = next(layers, None)
    layer = state["_dscompat_adapter"]
    adapters = None if layer is None else (layer._disable_adapters, str(getattr(layer, "_active_adapter", "")))
    return torch.is_grad_enabled(), offload.module.training, adapters


def _select_coordinator(offload: DeepSpeedZeRoOffload, current: Coordinator) -> Coordinator:
    """Return the coordinator for the pass that is starting.

    All coordinators share one registry of in-flight parameters and one budget of live parameters.
    """
    coordinators = vars(offload).setdefault(trace.SPARE_COORDINATORS, {})
    pass_key = _get_pass_key(offload)
    if pass_key not in coordinators:
        args, kwargs = current._dscompat_arguments
        coordinators[pass_key] = Coordinator(*args, **kwargs)
        coordinators[pass_key]._dscompat_trains = torch.is_grad_enabled() and offload.module.training
    live_count_attribute = trace.mangle_name(current, "n_available_params")
    setattr(coordinators[pass_key], live_count_attribute, getattr(current, live_count_attribute))
    return coordinators[pass_key]


def _can_stay_gathered(coordinator: Coordinator) -> bool:
    """Return whether `coordinator` has a training trace whose parameters fit the reuse distance and the live limit.

    The next micro-batch then needs every parameter again within the user's limits.
    """
    order, state = getattr(coordinator, _ORDER_ATTRIBUTE), vars(coordinator)
    # With fast sharding DeepSpeed empties a leaf's weights itself, so their release cannot be skipped.
    if not state.get("_dscompat_trains") or state.get("fast_sharding_for_leaf_module"):
        return False
    if state.get("_dscompat_measured") is not order and coordinator.is_complete_trace():
        names = ("max_reuse_dist_in_numel", "max_n_available_params")
        limit = min(getattr(coordinator, trace.mangle_name(coordinator, name)) for name in names)
        state.update(_dscompat_measured=order, _dscompat_fits=sum(use.param.ds_numel for use in order) <= limit)
    return state.get("_dscompat_measured") is order and bool(state["_dscompat_fits"])


def _allow_several_traces(edits: PatchSet) -> None:
    @edits.wrap(Coordinator, "fetch_sub_module")
    def fetch(original: Original, self: Coordinator, *args: Any, **kwargs: Any) -> None:
        try:
            original(self, *args, **kwargs)
        except RuntimeError as error:
            # Since the trace was recorded, another pass type has registered an external parameter on this module.
            # All of the module's parameters are already fetched.
            if not str(error).startswith("tracing error"):
                raise
            self._invalidate_trace()
            original(self, *args, **kwargs)

    @edits.wrap(Coordinator, "__init__")
    def init(original: Original, self: Coordinator, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        self._dscompat_arguments = args, kwargs


def _skip_release(*_: object) -> None:
    pass


def _retain_between_micro_batches(edits: PatchSet) -> None:
    """Keep the parameters of a small trace gathered between micro-batches. The step still frees all of them.

    DeepSpeed searches for a parameter's next use only up to the end of the trace.
    """

    def release_unless_retained(original: Original, self: Coordinator, *args: Any, **kwargs: Any) -> None:
        # This runs for every module of every pass, so it avoids the overhead of a context manager.
        if not vars(self).get("_dscompat_ends_update") and _can_stay_gathered(self):
            vars(self)[_RELEASE_METHOD_NAME] = _skip_release
        try:
            original(self, *args, **kwargs)
        finally:
            vars(self).pop(_RELEASE_METHOD_NAME, None)

    edits.wrap(Coordinator, "release_sub_module")(release_unless_retained)
    if hasattr(Coordinator, "release_backward_leftovers"):
        edits.wrap(Coordinator, "release_backward_leftovers")(release_unless_retained)


def trace_each_evaluation_pass(edits: PatchSet) -> None:
    """Keep a separate trace for each type of evaluation pass.

    Up to 0.15.3 all passes in evaluation mode share one trace, which enabling or disabling an adapter invalidates.
    """
    _allow_several_traces(edits)

    @edits.wrap(DeepSpeedZeRoOffload, "pre_sub_module_forward_function")
    def prepare_forward(original: Original, self: DeepSpeedZeRoOffload, module: nn.Module) -> object:
        if module is self.module and not module.training and not torch.is_grad_enabled():
            current = self.get_param_coordinator(training=False)
            if hasattr(current, "_dscompat_arguments"):
                self.param_coordinators[False] = _select_coordinator(self, current)
        return original(self, module)


def trace_each_pass_type(edits: PatchSet) -> None:
    """Keep a trace per pass type. Forwards between a training forward and its backward extend that forward's trace.

    From 0.15.4 every call of the model restarts a single trace, so a reference pass invalidates the policy's. Any trace
    is safe for any pass: on a mismatch DeepSpeed discards it and fetches on demand.
    """
    _allow_several_traces(edits)
    _retain_between_micro_batches(edits)
    reset_trace = Coordinator.reset_step

    @edits.wrap(Coordinator, "reset_step")
    def defer_reset(original: Original, self: Coordinator) -> None:
        # The root's hook calls this even while a trainer has removed all other hooks to generate.
        if not hasattr(self, "_dscompat_arguments"):
            original(self)

    @edits.wrap(DeepSpeedZeRoOffload, "pre_sub_module_forward_function")
    def prepare_forward(original: Original, self: DeepSpeedZeRoOffload, module: nn.Module) -> object:
        if module is self.module and hasattr(self.param_coordinator, "_dscompat_arguments"):
            forward_count = getattr(self, "_dscompat_open_forwards", 0)
            if 0 < forward_count < _MAX_FORWARDS_PER_TRACE and module.training:
                self._dscompat_open_forwards = forward_count + 1
            else:
                self.param_coordinator = _select_coordinator(self, self.param_coordinator)
                reset_trace(self.param_coordinator)
                self.param_coordinator._dscompat_ends_update = False
                self._dscompat_open_forwards = int(torch.is_grad_enabled() and module.training)
        return original(self, module)

    @edits.wrap(DeepSpeedZeRoOffload, "pre_sub_module_backward_function")
    def prepare_backward(original: Original, self: DeepSpeedZeRoOffload, module: nn.Module) -> object:
        self._dscompat_open_forwards = 0
        optimizer = get_stage3_optimizer(self)
        self.param_coordinator._dscompat_ends_update = optimizer is not None and is_boundary(optimizer)
        return original(self, module)
