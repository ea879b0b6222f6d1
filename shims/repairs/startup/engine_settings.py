"""Repairs during engine initialization: overrides of unsafe settings, and protection of buffers from casts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.engine import DeepSpeedEngine

from dscompat._support.log import logger
from dscompat.shims.patching.edits import Original, PatchSet

if TYPE_CHECKING:
    from torch import nn


def _is_cpu() -> bool:
    return bool(get_accelerator().device_name() == "cpu")


def force_contiguous_gradients(edits: PatchSet) -> None:
    """Enable `contiguous_gradients` on a CPU at stages 1 and 2.

    Up to 0.19.7 the non-contiguous path never writes the reduced gradients back on a CPU. It only saves memory.
    """

    @edits.wrap(DeepSpeedEngine, "zero_contiguous_gradients")
    def is_contiguous(original: Original, self: DeepSpeedEngine) -> bool:
        if not original(self) and _is_cpu() and self.zero_optimization_stage() in (1, 2):
            logger.warning_once(
                "'contiguous_gradients' is enabled: without it this release does not reduce gradients on a CPU."
            )
            return True
        return bool(original(self))


def disable_overlap_comm(edits: PatchSet) -> None:
    """Disable `overlap_comm` on a GPU at stages 1 and 2.

    Up to 0.19.7 they reuse buffers that the reduction stream is still reading. The setting affects only speed.
    """

    @edits.wrap(DeepSpeedEngine, "zero_overlap_comm")
    def should_overlap(original: Original, self: DeepSpeedEngine) -> bool:
        if original(self) and not _is_cpu() and self.zero_optimization_stage() in (1, 2):
            logger.warning_once(
                "'overlap_comm' is disabled: it can produce NaN at stages 1 and 2 before DeepSpeed 0.19.8."
            )
            return False
        return bool(original(self))


def keep_rotary_buffers(edits: PatchSet) -> None:
    """Restore the dtype and values of the `inv_freq` buffers after the engine casts the model.

    Up to 0.19.1 buffers are cast with the weights. Rotary embedding code computes in fp32 regardless.
    """

    @edits.wrap(DeepSpeedEngine, "_configure_distributed_model")
    def configure(original: Original, self: DeepSpeedEngine, model: nn.Module) -> None:
        rotary_buffers = [
            (module, name, buffer)
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if "inv_freq" in name
        ]
        original(self, model)
        for module, name, buffer in rotary_buffers:
            setattr(module, name, buffer.to(getattr(module, name).device))


def warn_sequence_parallel_averaging(edits: PatchSet) -> None:
    """Warn that stage 3 averages gradients over sequence-parallel ranks, where it should sum them, up to 0.19.9.

    This is not repaired, because some trainers already compensate, and the correction would then apply twice.
    """

    @edits.wrap(DeepSpeedEngine, "_configure_zero_optimizer")
    def configure(original: Original, self: DeepSpeedEngine, optimizer: object) -> object:
        if self.zero_optimization_stage() == 3 and getattr(self, "sequence_parallel_size", 1) > 1:
            logger.warning_once(
                "with sequence parallelism this release's ZeRO-3 averages gradients where it should sum them. "
                "Unless your trainer compensates for that, install DeepSpeed 0.20.2 or newer."
            )
        return original(self, optimizer)
