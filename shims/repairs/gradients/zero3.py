"""Repairs to gradient accumulation and reduction at ZeRO stage 3."""

from __future__ import annotations

from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Zero3
from torch import nn

from dscompat.shims.patching.edits import Original, PatchSet, override_attributes
from dscompat.shims.repairs.gradients.accumulation_boundary import force_boundary, is_boundary
from dscompat.shims.runtime import master_weights

if TYPE_CHECKING:
    from dscompat.shims.runtime.engines import ZeroParameter


@dataclass
class _AccumulationState:
    """The progress of gradient accumulation in one optimizer step, by `ds_id`."""

    started_ids: set[int] = field(default_factory=set)  # at least one gradient was accumulated
    ready_ids: set[int] = field(default_factory=set)  # the sum is in the buffer that the step reads


def _get_accumulation_state(optimizer: Zero3) -> _AccumulationState:
    if not hasattr(optimizer, "_dscompat_update"):
        optimizer._dscompat_update = _AccumulationState()
    state: _AccumulationState = optimizer._dscompat_update
    return state


def _accumulate_zeros_for_unused(optimizer: Zero3) -> None:
    ready_ids = _get_accumulation_state(optimizer).ready_ids
    unused_params = [
        param
        for group in optimizer.fp16_groups
        for param in group
        if param.ds_id not in ready_ids and param.requires_grad
    ]
    if not unused_params:
        return
    device = get_accelerator().current_device_name()
    with torch.no_grad(), force_boundary(optimizer):
        for param in unused_params:
            param.grad = torch.zeros_like(param)  # `partition_grads` expects a gradient to release
            zeros = torch.zeros(param.partition_numel(), dtype=optimizer.gradient_accumulation_dtype, device=device)
            optimizer.partition_grads([param], [zeros])
    get_accelerator().synchronize()


def accumulate_per_parameter(edits: PatchSet) -> None:
    """Decide per parameter whether a gradient replaces the sum or is added to it. Unused parameters get zeros.

    Up to 0.19.9 one model-wide counter decides this, so an unused parameter keeps the previous step's gradient, and
    from 0.18.5 a second backward replaces the first.
    """

    @edits.wrap(Zero3, "partition_grads")
    def accumulate_gradients(
        original: Original, self: Zero3, params: list[ZeroParameter], partitions: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        state = _get_accumulation_state(self)
        buffers = []
        for has_started in (False, True):
            indexes = [index for index, param in enumerate(params) if (param.ds_id in state.started_ids) == has_started]
            if indexes:
                with override_attributes(self, micro_step_id=int(has_started)):
                    buffers += original(self, [params[i] for i in indexes], [partitions[i] for i in indexes])
        ids = [param.ds_id for param in params]
        state.started_ids.update(ids)
        if is_boundary(self) or not self.offload_optimizer:
            state.ready_ids.update(ids)
        else:
            state.ready_ids.difference_update(ids)
        return buffers

    @edits.wrap(Zero3, "independent_gradient_partition_epilogue")
    def run_epilogue(original: Original, self: Zero3) -> None:
        original(self)
        if is_boundary(self):
            _accumulate_zeros_for_unused(self)

    @edits.wrap(Zero3, "step")
    def step(original: Original, self: Zero3, *args: Any, **kwargs: Any) -> object:
        # The set is empty if the repair was applied during an update, whose accumulated gradients must be kept.
        if _get_accumulation_state(self).started_ids:
            _accumulate_zeros_for_unused(self)
        self._dscompat_update = _AccumulationState()
        return original(self, *args, **kwargs)

    @edits.wrap(Zero3, "zero_grad")
    def zero_grad(original: Original, self: Zero3, *args: Any, **kwargs: Any) -> object:
        self._dscompat_update = _AccumulationState()
        return original(self, *args, **kwargs)


def refresh_edited_norm(edits: PatchSet) -> None:
    """Recompute a gradient's norm after `safe_set_*_grad` changes the gradient.

    In 0.15.3-0.19.9, clipping with optimizer offload uses norms that were computed during the backward.
    """

    def set_gradient(original: Original, self: Zero3, value: torch.Tensor, param: ZeroParameter) -> None:
        original(self, value, param)
        if self.offload_optimizer and not self.swap_optimizer and param.requires_grad:
            fragment = master_weights.get_stage3_fragment(self, param)
            assert fragment.flat.grad is not None
            norm = torch.linalg.vector_norm(fragment.slice_flat(fragment.flat.grad).double())
            self.norm_for_param_grads[self.get_param_id(param)] = norm.to(get_accelerator().current_device_name())

    for name in ("set_fp32_grad_for_param", "set_local_grad_for_param"):
        if hasattr(Zero3, name):
            edits.wrap(Zero3, name)(set_gradient)


def wait_for_gradient_stream(edits: PatchSet) -> None:
    """Make the reduction stream wait for the stream that computes the gradient.

    Up to 0.18.7 it waits for the default stream, but from torch 2.10 the backward may run on another one.
    """

    @edits.wrap(Zero3, "reduce_independent_p_g_buckets_and_remove_grads")
    def reduce(original: Original, self: Zero3, *args: Any) -> object:
        if self.reduce_and_partition_stream is not None:
            self.reduce_and_partition_stream.wait_stream(get_accelerator().current_stream())
        return original(self, *args)


def drop_predivide_factor(edits: PatchSet) -> None:
    """Set `gradient_predivide_factor` to 1.

    Up to 0.19.9 a factor equal to the world size is divided out and never multiplied back. Stage 3 always divides by
    the world size before it reduces, so the factor prevents no overflow.
    """

    @edits.wrap(Zero3, "__init__")
    def init(original: Original, self: Zero3, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        self.gradient_predivide_factor = 1.0


def reset_bucket_size(edits: PatchSet) -> None:
    """Reset the element count of each empty bucket after a reduction.

    0.17.2 clears a bucket's parameters but not its count, so later gradients are read at wrong offsets.
    """

    @edits.wrap(Zero3, f"_{Zero3.__name__}__reduce_and_partition_ipg_grads")
    def reduce(original: Original, self: Zero3, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        for bucket in self.ipg_buckets.values():
            if not bucket.params:
                bucket.elements = 0


def reload_in_buffer_order(edits: PatchSet) -> None:
    """Make `reload_states` iterate over the parameters in the optimizer's order.

    0.15.2-0.16.4 split the flat buffer of shards in the model's order, but the buffer is in the optimizer's order.
    """

    @edits.wrap(Zero3, "reload_states")
    def reload(original: Original, self: Zero3, *args: Any, **kwargs: Any) -> object:
        trained_params = [param for group in self.fp16_groups for param in group]
        with override_attributes(self, module=SimpleNamespace(parameters=lambda: trained_params)):
            return original(self, *args, **kwargs)


def reset_pending_gradient_counts(edits: PatchSet) -> None:
    """Reset each module's count of pending input gradients when a forward with gradients starts.

    0.16.0-0.16.7 accumulate the count across forwards, so one without a backward keeps the module gathered permanently.
    """

    @edits.wrap(DeepSpeedZeRoOffload, "pre_sub_module_forward_function")
    def reset_count(original: Original, self: DeepSpeedZeRoOffload, module: nn.Module) -> object:
        # A reference pass may come between a forward and its backward, and one forward may call a module twice.
        if module is self.module and torch.is_grad_enabled():
            for submodule in module.modules():
                vars(submodule)["ds_grads_remaining"] = 0
        return original(self, module)
