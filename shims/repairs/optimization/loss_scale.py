"""Repairs to fp16's dynamic loss scale."""

from __future__ import annotations

from typing import Any

from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Zero3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as Zero2

from dscompat.shims.patching.edits import Original, PatchSet, override_attributes


def defer_loss_scale_growth(edits: PatchSet) -> None:
    """Defer the loss scale's update until after a step without overflow.

    In all releases a step that doubles the scale then uses the new value to unscale gradients computed with the old
    one. An overflow is still reported to the scaler immediately, because such a step returns early.
    """

    def step(
        original: Original, self: Zero2 | Zero3 | FP16_Optimizer | FP16_UnfusedOptimizer, *args: Any, **kwargs: Any
    ) -> object:
        update_scale, deferred_calls = self._update_scale, []

        def defer_update(overflow: bool = False) -> None:
            if overflow:
                update_scale(overflow)
            else:
                deferred_calls.append(overflow)

        with override_attributes(self, _update_scale=defer_update):
            result = original(self, *args, **kwargs)
        if deferred_calls and not self.overflow:
            update_scale(False)
        return result

    for optimizer_class in (Zero2, Zero3, FP16_Optimizer, FP16_UnfusedOptimizer):
        edits.wrap(optimizer_class, "step")(step)
