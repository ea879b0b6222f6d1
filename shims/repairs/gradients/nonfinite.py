"""Repairs that skip an optimizer step whose gradients are not finite."""

from __future__ import annotations

import math
from typing import Any

import torch
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Zero3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as Zero2

from dscompat._support.log import logger
from dscompat.shims.patching.edits import Original, PatchSet, override_attributes


class _NonFiniteNormError(Exception):
    """Interrupts an optimizer step whose gradient norm is not finite."""


def _warn_skipped_update() -> None:
    logger.warning_once(
        "an update was skipped because its gradients were not finite. The engine counts these in `skipped_steps`."
    )


def skip_nonfinite_zero_step(edits: PatchSet) -> None:
    """Skip a ZeRO step in bf16 or fp32 if the gradient norm is not finite.

    Up to 0.19.7 ZeRO checks for overflow only in fp16, and otherwise replaces a non-finite norm with -1. The step is
    interrupted at the norm, which is equal on all ranks and precedes any change, and is rerun as an overflow.
    """

    def check_norm(original: Original, self: Zero2 | Zero3, *args: Any, **kwargs: Any) -> object:
        gradient_norm = original(self, *args, **kwargs)
        if hasattr(self, "_dscompat_is_stepping") and not 0 <= float(gradient_norm) < math.inf:
            raise _NonFiniteNormError
        return gradient_norm

    def step(original: Original, self: Zero2 | Zero3, *args: Any, **kwargs: Any) -> object:
        if self.dtype == torch.float16:
            return original(self, *args, **kwargs)
        self.overflow = False
        try:
            with override_attributes(self, _dscompat_is_stepping=True):
                return original(self, *args, **kwargs)
        except _NonFiniteNormError:
            _warn_skipped_update()
        self.overflow = True
        with override_attributes(self, check_overflow=lambda *args, **kwargs: None):
            return original(self, *args, **kwargs)

    for optimizer_class in (Zero2, Zero3):
        edits.wrap(optimizer_class, "get_grad_norm_direct")(check_norm)
        edits.wrap(optimizer_class, "complete_grad_norm_calculation_for_cpu_offload")(check_norm)
        edits.wrap(optimizer_class, "step")(step)


def check_overflow_without_norm(edits: PatchSet) -> None:
    """Enable the overflow check if the gradient norm is not computed.

    Outside fp16 only the norm reveals a non-finite gradient, and from 0.19.7 `compute_grad_norm: false` omits it.
    """

    @edits.wrap(Zero2, "step")
    def step(original: Original, self: Zero2, *args: Any, **kwargs: Any) -> object:
        with override_attributes(self, check_grad_overflow=self.check_grad_overflow or not self.compute_grad_norm):
            return original(self, *args, **kwargs)


def skip_nonfinite_unsharded_step(edits: PatchSet) -> None:
    """Skip a step with non-finite gradients for an unwrapped optimizer at stage 0 and for `BF16_Optimizer`.

    No release checks these optimizers. All ranks store the same gradients, so they make the same decision.
    """

    @edits.wrap(DeepSpeedEngine, "_take_model_step")
    def step(original: Original, self: DeepSpeedEngine, *args: Any, **kwargs: Any) -> object:
        optimizer = self.optimizer
        if isinstance(optimizer, BF16_Optimizer):
            gradients, clear_gradients = optimizer.fp32_groups_gradients_flat, optimizer.clear_hp_grads
        elif optimizer is self.basic_optimizer and not vars(self).get("torch_autocast_z0_gradscaler"):
            gradients = [p.grad for p in self.module.parameters() if p.grad is not None and not p.grad.is_sparse]
            clear_gradients = self.zero_grad
        else:
            return original(self, *args, **kwargs)
        # Experts and pipeline stages differ between ranks, which could then disagree about skipping.
        if not gradients or self.has_moe_layers or self.mpu is not None:
            return original(self, *args, **kwargs)
        if torch.stack(torch._foreach_norm(gradients)).isfinite().all():
            return original(self, *args, **kwargs)
        _warn_skipped_update()
        clear_gradients()
        with override_attributes(optimizer, step=lambda: None, overflow=True):
            return original(self, *args, **kwargs)


def skip_clipping_without_gradients(edits: PatchSet) -> None:
    """Skip fp32 gradient clipping if no parameter has a gradient.

    In all releases stage 0 indexes the first gradient, although `zero_grad` or a skipped step may have left none.
    """

    @edits.wrap(DeepSpeedEngine, "clip_fp32_gradients")
    def clip(original: Original, self: DeepSpeedEngine) -> None:
        if self.mpu is not None or any(param.grad is not None for param in self.module.parameters()):
            original(self)
