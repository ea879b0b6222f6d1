"""Repairs to ZeRO-3 for models with frozen weights, as under LoRA."""

from __future__ import annotations

from typing import Any

import torch
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero.linear import LinearFunctionForZeroStage3
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Zero3
from torch import nn

from dscompat.shims.patching.edits import Original, PatchSet
from dscompat.shims.release import get_installed_version, is_in_range
from dscompat.shims.zero3 import hooks


def keep_recomputed_weights(edits: PatchSet) -> None:
    """Keep a module with frozen weights gathered from its recomputation until its backward.

    Up to 0.19.2 the weights are sharded again before non-reentrant checkpointing compares their metadata. The backward
    follows immediately and would gather them again anyway.
    """

    @edits.wrap(DeepSpeedZeRoOffload, "pre_sub_module_forward_function")
    def reset_count(original: Original, self: DeepSpeedZeRoOffload, module: nn.Module) -> object:
        # 0.16.0-0.16.7 would add the recomputed inputs to the pending count, and never release the module.
        if torch._C._current_graph_task_id() != -1:
            vars(module)["ds_grads_remaining"] = 0
        return original(self, module)

    @edits.wrap(DeepSpeedZeRoOffload, "post_sub_module_forward_function")
    def release(original: Original, self: DeepSpeedZeRoOffload, module: nn.Module) -> None:
        is_recomputing = torch._C._current_graph_task_id() != -1
        if not is_recomputing or all(p.requires_grad for p in module.parameters(recurse="_z3_leaf" in vars(module))):
            original(self, module)


class _ContextWithoutBias:
    """A proxy of an autograd context that reports that the bias needs no gradient."""

    def __init__(self, ctx: Any) -> None:
        self._ctx, self.needs_input_grad = ctx, (*ctx.needs_input_grad[:2], False)

    def __getattr__(self, name: str) -> object:
        return getattr(self._ctx, name)


def compute_bias_only_gradient(edits: PatchSet) -> None:
    """Compute the bias gradient of a linear layer whose weight is frozen.

    Up to 0.17.3 that computation reads a variable that is assigned only with the weight's gradient.
    """

    @edits.wrap(LinearFunctionForZeroStage3, "backward")
    def backward(original: Original, ctx: Any, grad: torch.Tensor) -> object:
        if tuple(ctx.needs_input_grad[1:]) != (False, True):
            return original(ctx, grad)
        return original(_ContextWithoutBias(ctx), grad)[0], None, grad.reshape(-1, grad.shape[-1]).sum(0)


def initialize_pending_gradient_count(edits: PatchSet) -> None:
    """Initialize `ds_grads_remaining` on each module when its hooks are registered.

    PEFT's wrappers delegate attribute reads to the inner module, so 0.16.5-0.19.2 use that module's counter before its
    hook has initialized it.
    """

    def register(
        original: Original, self: DeepSpeedZeRoOffload, module: nn.Module, *args: Any, **kwargs: Any
    ) -> object:
        vars(module).setdefault("ds_grads_remaining", 0)
        return original(self, module, *args, **kwargs)

    for name in hooks.REGISTER_METHOD_NAMES:
        if hasattr(DeepSpeedZeRoOffload, name):
            edits.wrap(DeepSpeedZeRoOffload, name)(register)


def remap_sub_groups(edits: PatchSet) -> None:
    """Map each stage-3 sub-group to its original parameter group.

    Up to 0.19.2 a fully frozen group is omitted, so each later group gets the preceding group's hyperparameters.
    """

    @edits.wrap(Zero3, "_create_fp16_partitions_with_defragmentation")
    def create_partitions(original: Original, self: Zero3, *args: Any, **kwargs: Any) -> None:
        groups = self.optimizer.param_groups
        trained_indexes = [index for index, group in enumerate(groups) if any(p.requires_grad for p in group["params"])]
        original(self, *args, **kwargs)
        self.sub_group_to_group_id.update(
            {key: trained_indexes[index] for key, index in self.sub_group_to_group_id.items()}
        )


def drop_frozen_groups(edits: PatchSet) -> None:
    """Empty each fully frozen parameter group, so that DeepSpeed drops it.

    Stages 1 and 2 in all releases, and stage 0 in bf16 up to 0.17.5, cannot flatten such a group.
    """

    @edits.wrap(DeepSpeedEngine, "_configure_optimizer")
    def configure(original: Original, self: DeepSpeedEngine, optimizer: object, *args: Any, **kwargs: Any) -> object:
        stage = self.zero_optimization_stage()
        flattens_groups = stage in (1, 2) or (
            stage == 0 and self.bfloat16_enabled() and is_in_range("0-0.17.5", get_installed_version())
        )
        if isinstance(optimizer, torch.optim.Optimizer) and flattens_groups:
            for group in optimizer.param_groups:
                if not any(param.requires_grad for param in group["params"]):
                    group["params"] = []
        return original(self, optimizer, *args, **kwargs)
