"""The buffers in which ZeRO accumulates gradients outside `param.grad`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import torch
from torch.utils._pytree import tree_leaves

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

LAST_CALL = "_dscompat_last_call"
# Optimizer attributes, of which each release has a subset: tensors, or lists and dicts of tensors.
_ACCUMULATOR_ATTRIBUTES = (
    "averaged_gradients",
    "all_grad_tensors",
    "_dscompat_sums",
    "accumulated_grads_in_cpu",
    "grad_partitions_flat_buffer",
    "grad_partitions_flat_buffers",
    "fp32_groups_gradients_flat",
)
_MASTER_ATTRIBUTES = ("single_partition_of_fp32_groups", "fp32_partitioned_groups_flat")


def record_call(optimizer: object, call: Literal["backward", "micro-step", "step"]) -> None:
    """Record the most recent call on `optimizer`. `zero_grad` discards a batch only directly after a backward."""
    if optimizer is not None:
        vars(optimizer)[LAST_CALL] = call


def _zero_tensors(container: object) -> None:
    for leaf in tree_leaves(container):
        if isinstance(leaf, torch.Tensor):
            leaf.zero_()
        elif isinstance(leaf, list):  # a list subclass, which torch's pytree treats as a leaf
            _zero_tensors(list(leaf))


@torch.no_grad()
def discard_gradients(engine: DeepSpeedEngine) -> None:
    """Discard the accumulated gradients. The buffers are zeroed, not freed, so a backward or step may follow."""
    from deepspeed.accelerator import get_accelerator

    get_accelerator().synchronize()
    state = vars(engine.optimizer)
    _zero_tensors([state.get(name) for name in _ACCUMULATOR_ATTRIBUTES])
    _zero_tensors([master.grad for name in _MASTER_ATTRIBUTES for master in state.get(name, ())])
    for key, norm in state.get("norm_for_param_grads", {}).items():
        state["norm_for_param_grads"][key] = torch.zeros_like(norm) if isinstance(norm, torch.Tensor) else 0.0
    if "local_overflow" in state:
        engine.optimizer.local_overflow = False
    for param in engine.module.parameters():
        param.grad = None
        if hasattr(param, "grad_accum"):
            param.grad_accum = None
