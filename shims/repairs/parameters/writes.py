"""Repairs for writes to a model's weights after its engine is created, which the next step or gather would revert."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero.partition_parameters import GatheredParameters
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Zero3
from deepspeed.utils import mixed_precision_linkage
from torch import Tensor

from dscompat._support.errors import DistributedError
from dscompat.shims.parameters import gather
from dscompat.shims.patching.edits import Original, PatchSet, override_attributes
from dscompat.shims.runtime import master_weights

if TYPE_CHECKING:
    from dscompat.shims.runtime.engines import ZeroParameter

_INTEGER_DTYPE_BY_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_KEEPS_WRITES_ATTRIBUTE = "_dscompat_keeps_writes"


def _compute_checksum(tensor: Tensor) -> Tensor:
    """Sum the bit patterns of `tensor` with wraparound, which allocates nothing and detects a change of any size."""
    integer_dtype = _INTEGER_DTYPE_BY_SIZE[tensor.element_size()]
    return tensor.detach().view(integer_dtype).sum(dtype=integer_dtype).long()


@dataclass
class _WriteDetector:
    """Detects writes to the model's weights by their addresses and checksums."""

    fragments: list[master_weights.Fragment]
    wrapper: object
    addresses: list[int] | None = None
    checksums: Tensor | None = None

    def _read_state(self) -> tuple[list[int], Tensor]:
        wrapper_state = vars(self.wrapper)
        flat_buffers = next(
            (wrapper_state[name] for name in master_weights.WORKING_BUFFERS if name in wrapper_state), None
        )
        flat_buffers = flat_buffers or [torch.cat([fragment.param.detach().reshape(-1) for fragment in self.fragments])]
        addresses = [fragment.param.data_ptr() for fragment in self.fragments]
        return addresses, torch.stack([_compute_checksum(flat) for flat in flat_buffers])

    def save_state(self) -> None:
        self.addresses, self.checksums = self._read_state()

    def copy_writes(self) -> None:
        addresses, checksums = self._read_state()
        if self.checksums is None or addresses != self.addresses or not torch.equal(checksums, self.checksums):
            for fragment in self.fragments:
                gather.write_master_weights(fragment)


def keep_direct_writes(edits: PatchSet) -> None:
    """Copy direct writes to the master weights before a step or a checkpoint. A checksum detects the writes.

    Below stage 3, all releases step and save an fp32 copy of the model, which `load_state_dict` does not update.
    """

    @edits.wrap(DeepSpeedEngine, "_configure_optimizer")
    def configure(original: Original, self: DeepSpeedEngine, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        is_supported = not any(getattr(self._config.zero_config, name, None) for name in ("zenflow", "reflow"))
        is_wrapped = type(self.optimizer).__name__ in master_weights.UNSHARDED_WEIGHT_WRAPPERS
        if is_wrapped and is_supported and (fragments := master_weights.list_fragments(self)):
            setattr(self, master_weights.WRITE_DETECTOR, _WriteDetector(fragments, self.optimizer))

    @edits.wrap(DeepSpeedEngine, "_take_model_step")
    def step(original: Original, self: DeepSpeedEngine, *args: Any, **kwargs: Any) -> object:
        if (detector := vars(self).get(master_weights.WRITE_DETECTOR)) is None:
            return original(self, *args, **kwargs)
        detector.copy_writes()
        result = original(self, *args, **kwargs)
        detector.save_state()
        return result

    @edits.wrap(DeepSpeedEngine, "save_checkpoint")
    def save(original: Original, self: DeepSpeedEngine, *args: Any, **kwargs: Any) -> object:
        master_weights.copy_direct_writes(self)
        return original(self, *args, **kwargs)

    @edits.wrap(mixed_precision_linkage, "set_full_hp_param")
    def set_master(original: Original, param: Tensor, value: Tensor, optim_state_key: str | None = None) -> None:
        original(param, value, optim_state_key)
        if optim_state_key is None:  # otherwise the model's stale value would be detected as a write
            param.data.copy_(value.reshape(param.shape))


def _compare_writes_across_ranks(
    params: Sequence[ZeroParameter], checksums: Tensor, is_written: Tensor
) -> tuple[list[bool], list[bool]]:
    """Return, for each of `params`, whether any rank wrote to it, and whether its values are equal on all ranks."""
    maxima = torch.stack([is_written.long(), checksums, -checksums])
    dist.all_reduce(maxima, dist.ReduceOp.MAX, group=params[0].ds_process_group)
    return maxima[0].bool().tolist(), (maxima[1] == -maxima[2]).tolist()


def keep_writes_without_rank(edits: PatchSet) -> None:
    """Keep what all ranks write inside `GatheredParameters` without `modifier_rank`, as a moving average does.

    All releases discard those writes. Frozen weights of a trainable engine are excluded: trainers temporarily merge an
    adapter into them, and rely on the resulting rounding errors being discarded.
    """

    @edits.wrap(DeepSpeedEngine, "__init__")
    def mark_writable(original: Original, self: DeepSpeedEngine, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        is_frozen = master_weights.get_torch_optimizer(self) is None
        has_adapter = any(hasattr(module, "base_layer") for module in self.module.modules())
        for param in self.module.parameters() if self.zero_optimization_stage() == 3 else ():
            if param.is_floating_point() and param.element_size() > 1:
                setattr(param, _KEEPS_WRITES_ATTRIBUTE, param.requires_grad or (is_frozen and not has_adapter))

    @edits.wrap(GatheredParameters, "__enter__")
    def enter_context(original: Original, self: GatheredParameters) -> object:
        params = self.params if self.enabled and self.src_rank is None else ()
        tracked_params = [param for param in params if getattr(param, _KEEPS_WRITES_ATTRIBUTE, False)]
        # A single rank may read weights that are already gathered, and must not wait for the other ranks.
        is_collective = any(gather.get_status(param) == "NOT_AVAILABLE" for param in params)
        result = original(self)
        if tracked_params:
            self._dscompat_entered = (
                tracked_params,
                is_collective,
                torch.stack([*map(_compute_checksum, tracked_params)]),
            )
        return result

    @edits.wrap(GatheredParameters, "__exit__")
    def exit_context(original: Original, self: GatheredParameters, *exc_info: object) -> object:
        tracked_params, is_collective, old_checksums = vars(self).pop("_dscompat_entered", ((), False, None))
        if not tracked_params or any(exc_info):
            return original(self, *exc_info)
        # A forward inside the block frees the weights again.
        checksums = [
            _compute_checksum(param) if gather.get_status(param) == "AVAILABLE" else old_checksum
            for param, old_checksum in zip(tracked_params, old_checksums, strict=True)
        ]
        new_checksums = torch.stack(checksums)
        is_written, is_same = (new_checksums != old_checksums).tolist(), [True] * len(tracked_params)
        if is_collective:
            is_written, is_same = _compare_writes_across_ranks(
                tracked_params, new_checksums, new_checksums != old_checksums
            )
        written_indexes = [index for index, flag in enumerate(is_written) if flag]
        if not all(is_same[index] for index in written_indexes):
            original(self, *exc_info)
            raise DistributedError(
                "The ranks wrote different values inside `GatheredParameters`, so the write is lost. "
                "Pass `modifier_rank`, the rank whose values are kept."
            )
        gather.store_writes([tracked_params[index] for index in written_indexes])
        with override_attributes(self, _param_versions=None):
            return original(self, *exc_info)


def pad_full_values(edits: PatchSet) -> None:
    """Pad a full value to a multiple of the world size before stage 3 shards it.

    All releases split it into equal shards without padding, which fails unless the world size divides its size.
    """

    def set_padded(
        original: Original, self: Zero3, value: Tensor, param: ZeroParameter, *args: Any, **kwargs: Any
    ) -> object:
        if value.numel() != param.ds_numel:
            return original(self, value, param, *args, **kwargs)
        padded_size = param.partition_numel() * dist.get_world_size(param.ds_process_group)
        padded = torch.nn.functional.pad(value.flatten(), (0, padded_size - value.numel()))
        with override_attributes(param, ds_numel=padded_size):
            return original(self, padded, param, *args, **kwargs)

    for name in ("set_full_hp_param", "set_fp32_grad_for_param"):
        if hasattr(Zero3, name):
            edits.wrap(Zero3, name)(set_padded)
