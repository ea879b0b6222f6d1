"""Repairs to the 16-bit optimizers outside ZeRO."""

from __future__ import annotations

from functools import partial
from typing import Any

from deepspeed.runtime import bf16_optimizer
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer

from dscompat.shims.patching.edits import Original, PatchSet, override_attributes


def skip_initialization_step(edits: PatchSet) -> None:
    """Skip the optimizer step that `FP16_UnfusedOptimizer` takes during initialization.

    All releases step once on zero gradients to allocate the state. That decays the weights, and Adam counts it as a
    step.
    """

    @edits.wrap(FP16_UnfusedOptimizer, "initialize_optimizer_states")
    def initialize(original: Original, self: FP16_UnfusedOptimizer) -> None:
        with override_attributes(self.optimizer, step=lambda *args, **kwargs: None):
            original(self)


def allow_zero_gradient_norm(edits: PatchSet) -> None:
    """Replace a gradient norm of 0 with 1e-30.

    Up to 0.19.7 the bf16 optimizer's step asserts a positive norm, but the norm is 0 when all rewards are equal.
    """

    @edits.wrap(bf16_optimizer, "get_global_norm_of_tensors")
    def compute_norm(original: Original, *args: Any, **kwargs: Any) -> object:
        gradient_norm = original(*args, **kwargs)
        return gradient_norm + 1e-30 if gradient_norm == 0 else gradient_norm


def pass_retain_graph(edits: PatchSet) -> None:
    """Pass `retain_graph` to the bf16 optimizer's `backward`.

    Up to 0.16.4 the engine omits that argument at stage 0.
    """

    @edits.wrap(DeepSpeedEngine, "backward")
    def backward(original: Original, self: DeepSpeedEngine, *args: Any, **kwargs: Any) -> object:
        optimizer = self.optimizer
        if not (kwargs.get("retain_graph") and isinstance(optimizer, bf16_optimizer.BF16_Optimizer)):
            return original(self, *args, **kwargs)
        with override_attributes(optimizer, backward=partial(optimizer.backward, retain_graph=True)):
            return original(self, *args, **kwargs)
