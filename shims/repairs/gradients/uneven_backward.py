"""The repair for ranks whose backwards reach different parameters at stages 1 and 2, as when one rank has no image."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as Zero2

from dscompat._support.errors import DistributedError
from dscompat.shims.check.autograd_graph import find_reachable_nodes
from dscompat.shims.patching.edits import Original, PatchSet
from dscompat.shims.repairs.gradients.accumulation_boundary import is_boundary
from dscompat.shims.runtime.engines import HAS_UNIFORM_BACKWARDS


def _can_be_uneven(optimizer: object) -> bool:
    if not isinstance(optimizer, Zero2) or optimizer.has_moe_layers or HAS_UNIFORM_BACKWARDS in vars(optimizer):
        return False
    return dist.get_world_size(optimizer.dp_process_group) > 1


def _list_parameters(optimizer: Zero2) -> list[torch.Tensor]:
    return [param for group in optimizer.bit16_groups for param in group]


def _reduce_any(optimizer: Zero2, flags: list[bool]) -> list[int]:
    """Return the elementwise OR of `flags` over the data-parallel ranks."""
    tensor = torch.tensor(flags, dtype=torch.int32, device=optimizer.bit16_groups[0][0].device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group=optimizer.dp_process_group)
    return tensor.tolist()


def _find_leaf_tensor_ids(loss: object) -> set[int]:
    """Return the ids of the leaf tensors in the graph of `loss`. Reentrant checkpointing hides those in a segment."""
    nodes: set[Any] = find_reachable_nodes(root) if (root := getattr(loss, "grad_fn", None)) else set()
    return {id(node.variable) for node in nodes if type(node).__name__ == "AccumulateGrad"}


def reconcile_used_parameters(edits: PatchSet) -> None:
    """Fill gradients that only other ranks have with zeros at stage 1, and raise an error at stage 2.

    In all releases each rank buckets its available gradients, and buckets are summed regardless of their contents.
    Stage 1 reduces after the backward, so zeros can be added first. Stage 2 and `overlap_comm` reduce during it.
    """

    @edits.wrap(Zero2, "reduce_gradients")
    def fill_missing_gradients(original: Original, self: Zero2, *args: Any, **kwargs: Any) -> object:
        if _can_be_uneven(self) and not (self.overlap_comm or self.partition_gradients) and is_boundary(self):
            params = _list_parameters(self)
            local_flags = [self.get_param_gradient_attribute(param) is not None for param in params]
            for param, is_local, is_on_any_rank in zip(
                params, local_flags, _reduce_any(self, local_flags), strict=True
            ):
                if is_on_any_rank and not is_local:
                    name = "grad_accum" if self.use_grad_accum_attribute else "grad"
                    dtype = self.gradient_accumulation_dtype if self.use_grad_accum_attribute else param.dtype
                    setattr(param, name, torch.zeros_like(param, dtype=dtype))
        return original(self, *args, **kwargs)

    @edits.wrap(DeepSpeedEngine, "backward")
    def compare_graphs(original: Original, self: DeepSpeedEngine, loss: object, *args: Any, **kwargs: Any) -> object:
        optimizer = self.optimizer
        reduces_during_backward = _can_be_uneven(optimizer) and (
            optimizer.partition_gradients or (optimizer.overlap_comm and self.is_gradient_accumulation_boundary())
        )
        if reduces_during_backward and not self.pipeline_parallelism:
            params, reached_ids = _list_parameters(optimizer), _find_leaf_tensor_ids(loss)
            is_reached = [id(param) in reached_ids for param in params]
            reduced_flags = _reduce_any(optimizer, [*is_reached, *(not flag for flag in is_reached)])
            for index, param in enumerate(params):
                if reduced_flags[index] and reduced_flags[index + len(params)]:
                    raise DistributedError(
                        f"Only some ranks have used '{self.param_names[param]}', and ZeRO stage 2 would add unrelated "
                        "gradients. Run every module on every rank, with a dummy input whose loss is multiplied by "
                        "0, or use stage 1 without 'overlap_comm'."
                    )
        return original(self, loss, *args, **kwargs)
