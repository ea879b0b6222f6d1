"""Repairs to gradient accumulation and reduction at ZeRO stages 1 and 2."""

from __future__ import annotations

from typing import Any

import torch
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as Zero2

from dscompat.shims.patching.edits import Original, PatchSet, override_attributes
from dscompat.shims.repairs.gradients.accumulation_boundary import force_boundary, is_boundary


def keep_running_sum(edits: PatchSet) -> None:
    """Keep the accumulated gradients until the optimizer step.

    0.17.6-0.18.2 restart the sum on each micro-batch, and up to 0.19.9 it is dropped at a boundary, not at the step.
    Keeping it needs no extra memory, because the gradients that the step reads are views of it.
    """

    @edits.wrap(Zero2, "get_flat_partition")
    def save_sum(original: Original, self: Zero2, *args: Any, **kwargs: Any) -> object:
        group_index = kwargs.get("param_group_idx")
        if group_index is not None and not self.use_grad_accum_attribute:
            vars(self).setdefault("_dscompat_sums", {})[group_index] = self.all_grad_tensors[group_index]
        return original(self, *args, **kwargs)

    @edits.wrap(Zero2, "independent_gradient_partition_epilogue")
    def restore_sums(original: Original, self: Zero2) -> object:
        if not self.cpu_offload:
            self.all_grad_tensors.update(vars(self).pop("_dscompat_sums", {}))
            for group_index, total in self.all_grad_tensors.items():
                if total is not None and self.averaged_gradients.get(group_index) is None:
                    self.averaged_gradients[group_index] = []
        return original(self)

    @edits.wrap(Zero2, "step")
    def step(original: Original, self: Zero2, *args: Any, **kwargs: Any) -> object:
        vars(self).pop("_dscompat_sums", None)
        return original(self, *args, **kwargs)


def fill_empty_partitions(edits: PatchSet) -> None:
    """Return zeros as the gradient of a partition that has no parameters.

    0.17.6-0.18.2 index a partition's first parameter, but a partition can consist only of padding, whose gradient is
    zero.
    """

    @edits.wrap(Zero2, "get_flat_partition")
    def get_partition(
        original: Original, self: Zero2, tensors: list[torch.Tensor], offset: int, size: int, **kwargs: Any
    ) -> object:
        if tensors:
            return original(self, tensors, offset, size, **kwargs)
        zeros = torch.zeros(int(size), dtype=kwargs["dtype"], device=kwargs["device"])
        return [zeros] if kwargs.get("return_tensor_list") else zeros


def _get_offloaded_gradient(optimizer: Zero2, param_id: int) -> tuple[torch.Tensor, int]:
    """Return a parameter's slice of the offloaded fp32 gradient, and that slice's start within the parameter."""
    group_index, start, offset, length = optimizer.grad_position[param_id]
    return optimizer.single_partition_of_fp32_groups[group_index].grad.view(-1).narrow(0, offset, length), start


def sum_offloaded_gradients(edits: PatchSet) -> None:
    """Accumulate offloaded gradients in the fp32 buffer that the step reads, and zero those of unused parameters.

    Up to 0.19.9 the offloaded sum loses micro-batches, and an unused parameter keeps a previous step's gradient.
    DeepSpeed runs each micro-batch as if it were the only one, so it does not accumulate as well.
    """

    @edits.wrap(Zero2, "copy_grads_in_partition")
    def accumulate_gradient(original: Original, self: Zero2, param: torch.Tensor, *args: Any, **kwargs: Any) -> object:
        if not self.cpu_offload:
            return original(self, param, *args, **kwargs)
        summed_ids = vars(self).setdefault("_dscompat_summed", set())
        param_id = self.get_param_id(param)
        overrides: dict[str, object] = {"gradient_accumulation_steps": 1, "micro_step_id": 0}
        if param_id in summed_ids:
            total, start = _get_offloaded_gradient(self, param_id)
            full_gradient = self.get_param_gradient_attribute(param).data.to(self.gradient_accumulation_dtype)
            full_gradient.view(-1).narrow(0, start, total.numel()).add_(
                total.to(full_gradient.device, non_blocking=True)
            )
            overrides["get_param_gradient_attribute"] = lambda _: full_gradient
        summed_ids.add(param_id)
        with override_attributes(self, **overrides), force_boundary(self):
            return original(self, param, *args, **kwargs)

    @edits.wrap(Zero2, "step")
    def step(original: Original, self: Zero2, *args: Any, **kwargs: Any) -> object:
        if self.cpu_offload:
            vars(self).pop("_dscompat_summed", None)
            for param_id in self.grad_position.keys() - self.norm_for_param_grads.keys():
                _get_offloaded_gradient(self, param_id)[0].zero_()
        return original(self, *args, **kwargs)


def reduce_unused_parameters(edits: PatchSet) -> None:
    """Reduce the accumulated gradients of parameters that the last micro-batch did not use.

    In all releases stage 1 with `overlap_comm` reduces only from gradient hooks, which do not run for them.
    """

    @edits.wrap(Zero2, "reduce_independent_p_g_buckets_and_remove_grads")
    def mark_reduced(original: Original, self: Zero2, param: torch.Tensor, group_index: int) -> object:
        if self.overlap_comm and not self.partition_gradients:
            vars(self).setdefault("_dscompat_reduced", set()).add(id(param))
        return original(self, param, group_index)

    @edits.wrap(Zero2, "reduce_gradients")
    def reduce(original: Original, self: Zero2, *args: Any, **kwargs: Any) -> object:
        if self.overlap_comm and not self.partition_gradients and is_boundary(self):
            reduced_ids = vars(self).get("_dscompat_reduced", ())
            for group_index, params in enumerate(self.bit16_groups):
                for param in params:
                    if id(param) not in reduced_ids and self.get_gradient_for_reduction(param) is not None:
                        self.reduce_ready_partitions_and_remove_grads(param, group_index)
            vars(self).pop("_dscompat_reduced", None)
        return original(self, *args, **kwargs)


def detach_flat_buffers(edits: PatchSet) -> None:
    """Detach the flat weight buffers.

    0.18.7-0.18.9 leave them in the autograd graph, which forbids gloo's in-place writes to their views.
    """

    @edits.wrap(Zero2, "flatten_dense_tensors_aligned")
    def flatten(original: Original, self: Zero2, *args: Any, **kwargs: Any) -> object:
        return original(self, *args, **kwargs).detach()


def key_buckets_by_communication_dtype(edits: PatchSet) -> None:
    """Look up gradient buckets by the communication dtype.

    0.17.2-0.18.1 key the buckets by that dtype, but two methods look them up by the parameter's dtype.
    """

    @edits.wrap(Zero2, "reduce_ipg_grads")
    def reduce(original: Original, self: Zero2) -> None:
        large_params = self.extra_large_param_to_reduce.values()
        self.extra_large_param_to_reduce = {self.get_param_comm_dtype(param): param for param in large_params}
        original(self)

    @edits.wrap(Zero2, "report_ipg_memory_usage")
    def report(original: Original, self: Zero2, tag: str, elements: int, dtype: torch.dtype | None = None) -> None:
        original(self, tag, elements, dtype if dtype in self.ipg_buckets else None)


def sum_in_requested_dtype(edits: PatchSet) -> None:
    """Cast stage 2's gradients to `grad_accum_dtype` before they are accumulated.

    Up to 0.19.7 later micro-batches are added to the first one's gradient, which has the dtype of the weights.
    """
    method_name = "get_all_grad_tensors" if hasattr(Zero2, "get_all_grad_tensors") else "get_flat_partition"

    @edits.wrap(Zero2, method_name)
    def cast_gradients(original: Original, self: Zero2, *args: Any, **kwargs: Any) -> object:
        gradients = original(self, *args, **kwargs)
        if not (self.partition_gradients and isinstance(gradients, list)):
            return gradients
        return [gradient.to(self.gradient_accumulation_dtype) for gradient in gradients]


def synchronize_overflow(edits: PatchSet) -> None:
    """All-reduce the overflow flag at stage 1, as stage 2 does.

    In 0.17.1-0.17.6 each rank checks only its partition, so some ranks step and others do not.
    """

    @edits.wrap(Zero2, "has_overflow")
    def has_overflow(original: Original, self: Zero2, partition_gradients: bool = True) -> object:
        return original(self, partition_gradients=True)
