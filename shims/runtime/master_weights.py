"""Access to this rank's master weights in each of DeepSpeed's optimizer wrappers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from dscompat._support.errors import DeepSpeedError
from dscompat.shims.release import get_installed_version, is_in_range
from dscompat.shims.runtime.engines import is_sharded

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3

    from dscompat.shims.runtime.engines import ZeroParameter

# The wrappers that keep an fp32 copy of unsharded weights, and the attributes with their flat working buffers.
UNSHARDED_WEIGHT_WRAPPERS = ("DeepSpeedZeroOptimizer", "BF16_Optimizer", "FP16_Optimizer", "FP16_UnfusedOptimizer")
WORKING_BUFFERS = ("bit16_groups_flat", "bf16_groups_flat", "fp16_groups_flat")
WRITE_DETECTOR = "_dscompat_write_detector"  # the engine attribute that `repairs.parameters.writes` sets


@dataclass(frozen=True)
class Fragment:
    """A slice of a parameter: elements `start` to `start + length` of the flattened `param`, at `offset` in `flat`."""

    param: Tensor
    flat: Tensor  # the tensor that the torch optimizer updates, and the key of its state
    offset: int
    start: int
    length: int

    def slice_flat(self, flat_buffer: Tensor) -> Tensor:
        """Return this fragment's view of `flat_buffer`, which has the layout of `flat`."""
        return flat_buffer.detach().view(-1).narrow(0, self.offset, self.length)

    def slice_param(self, full_tensor: Tensor) -> Tensor:
        """Return this fragment's elements of `full_tensor`, which has the full shape of `param`."""
        return full_tensor.detach().reshape(-1).narrow(0, self.start, self.length)


def get_torch_optimizer(engine: DeepSpeedEngine) -> Optimizer | None:
    """Return the optimizer inside DeepSpeed's wrapper, or None for a frozen engine."""
    return vars(engine).get("basic_optimizer")


def has_muon_group(optimizer: object) -> bool:
    """Return whether DeepSpeed's Muon updates one of the parameter groups of the torch `optimizer`."""
    return any(group.get("use_muon") for group in getattr(optimizer, "param_groups", ()))


def copy_direct_writes(engine: DeepSpeedEngine) -> None:
    """Update the master weights with what the program has written to the model since the last step."""
    if detector := vars(engine).get(WRITE_DETECTOR):
        detector.copy_writes()


def has_master_copy(stage: int, *, is_fp32: bool) -> bool:
    """Return whether the optimizer updates a separate copy of the weights, on the installed DeepSpeed release.

    Args:
        stage: The ZeRO stage.
        is_fp32: Whether the model is trained in fp32.

    Returns:
        False if the optimizer directly updates the weights that the forward pass uses.
    """
    return not is_fp32 or stage in (1, 2) or (stage == 3 and not is_in_range("0.20.2+", get_installed_version()))


def get_shard_range(param: ZeroParameter) -> tuple[int, int]:
    """Return the start and length of this rank's ZeRO-3 shard of `param`, excluding padding."""
    size = param.partition_numel()
    start = min(dist.get_rank(param.ds_process_group) * size, param.ds_numel)
    return start, min(size, param.ds_numel - start)


def get_stage3_fragment(optimizer: DeepSpeedZeroOptimizer_Stage3, param: ZeroParameter) -> Fragment:
    """Return this rank's fragment of the sharded `param` in the master weights of `optimizer`."""
    if optimizer.swap_optimizer:
        raise DeepSpeedError(
            "Weights that `offload_optimizer` keeps on NVMe cannot be read or written. Use device 'cpu'."
        )
    group, offset, _ = optimizer.grad_position[optimizer.get_param_id(param)]
    return Fragment(param, optimizer.fp32_partitioned_groups_flat[group], offset, *get_shard_range(param))


def _iter_flat_fragments(
    groups: list[list[Tensor]], working_buffers: list[Tensor], masters: list[Tensor], ranks: list[int]
) -> Iterator[Fragment]:
    for params, working_flat, master, rank in zip(groups, working_buffers, masters, ranks, strict=False):
        partition_start = rank * master.numel()
        for param in params:
            # Parameters are views of the flat buffer, in an order that `round_robin_gradients` changes.
            param_start = cast(int, param.storage_offset() - working_flat.storage_offset())
            low, high = (
                max(param_start, partition_start),
                min(param_start + param.numel(), partition_start + master.numel()),
            )
            if low < high:
                yield Fragment(param, master, low - partition_start, low - param_start, high - low)


def list_param_groups(engine: DeepSpeedEngine) -> list[list[Tensor]]:
    """Return, for each of the torch optimizer's groups, the parameters that the engine updates on any rank."""
    base_optimizer, attributes = get_torch_optimizer(engine), vars(engine.optimizer or engine)
    if base_optimizer is None:
        return []
    groups = next(
        (attributes[name] for name in ("bit16_groups", "bf16_groups", "fp16_groups") if name in attributes), None
    )
    if groups is None or "sub_group_to_group_id" not in attributes:
        return list(groups or [group["params"] for group in base_optimizer.param_groups])
    merged: list[list[Tensor]] = [[] for _ in base_optimizer.param_groups]
    for sub_group, group in attributes["sub_group_to_group_id"].items():
        merged[group] += groups[sub_group]
    return merged


def list_trained_params(engine: DeepSpeedEngine) -> list[Tensor]:
    """Return the parameters that the engine updates on any rank."""
    return [param for group in list_param_groups(engine) for param in group]


def list_fragments(engine: DeepSpeedEngine) -> list[Fragment]:
    """Return this rank's fragments of the master weights of all trained parameters."""
    base_optimizer, wrapper = get_torch_optimizer(engine), engine.optimizer
    if base_optimizer is None:
        return []
    attributes = vars(wrapper)
    if wrapper is base_optimizer:
        return [Fragment(p, p, 0, 0, p.numel()) for group in base_optimizer.param_groups for p in group["params"]]
    if "fp32_partitioned_groups_flat" in attributes:
        return [get_stage3_fragment(wrapper, p) for group in wrapper.fp16_groups for p in group if is_sharded(p)]
    if "fp32_groups" in attributes:
        pairs = zip(wrapper.fp16_groups, wrapper.fp32_groups, strict=True)
        return [Fragment(p, master, 0, 0, p.numel()) for pair in pairs for p, master in zip(*pair, strict=True)]
    for prefix, masters in (
        ("bit16", "single_partition_of_fp32_groups"),
        ("bf16", "fp32_groups_flat_partition"),
        ("fp16", "fp32_groups_flat"),
    ):
        if masters in attributes:
            ranks = [dist.get_rank(group) for group in attributes.get("real_dp_process_group", ())]
            groups, working_buffers = attributes[f"{prefix}_groups"], attributes[f"{prefix}_groups_flat"]
            return list(_iter_flat_fragments(groups, working_buffers, attributes[masters], ranks or [0] * len(groups)))
    raise DeepSpeedError(f"The master weight layout of {type(wrapper).__name__} is not supported.")
