"""The repair that makes `zero_grad` discard a batch, whether it is called on the engine, module or optimizer."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any

import torch
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Zero3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as Zero2

from dscompat._support.log import logger
from dscompat.shims.patching.edits import Original, PatchSet, override_attributes
from dscompat.shims.runtime import gradient_buffers

_ACCUMULATING_OPTIMIZERS = (Zero2, Zero3, BF16_Optimizer)
# Keyed by an engine's module and optimizers. An attribute would be copied and pickled with those objects.
_engines: weakref.WeakKeyDictionary[object, weakref.ref[DeepSpeedEngine]] = weakref.WeakKeyDictionary()


def _find_engine(owner: object) -> DeepSpeedEngine | None:
    engine_ref = _engines[owner] if isinstance(owner, Hashable) and owner in _engines else None
    return engine_ref and engine_ref()


def _discard_batch(engine: DeepSpeedEngine | None) -> None:
    if engine is None:
        return
    last_call = vars(engine.optimizer).get(gradient_buffers.LAST_CALL)
    if last_call == "backward":
        if not engine.is_gradient_accumulation_boundary():
            logger.warning_once(
                "zero_grad() after a backward discarded all gradients of the current update, as it does in PyTorch."
            )
        gradient_buffers.discard_gradients(engine)
    elif last_call == "micro-step" and engine.zero_optimization_stage() > 1:
        # Training loops that call `zero_grad` for every micro-batch rely on this.
        logger.warning_once(
            "zero_grad() between two micro-batches keeps the accumulated gradients, as unpatched DeepSpeed does."
        )


def discard_accumulated_gradients(edits: PatchSet) -> None:
    """Make `zero_grad` after a backward also zero ZeRO's accumulation buffers.

    In all releases it clears only `param.grad`, after ZeRO has moved the gradients into those buffers.
    """

    @edits.wrap(DeepSpeedEngine, "_configure_optimizer")
    def register_engine(original: Original, self: DeepSpeedEngine, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.optimizer is not self.basic_optimizer:
            for owner in (self.module, self.optimizer, self.basic_optimizer):
                _engines[owner] = weakref.ref(self)

    @edits.wrap(DeepSpeedEngine, "allreduce_gradients")
    def record_backward(original: Original, self: DeepSpeedEngine, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        gradient_buffers.record_call(self.optimizer, "backward")

    @edits.wrap(DeepSpeedEngine, "step")
    def record_micro_step(original: Original, self: DeepSpeedEngine, *args: Any, **kwargs: Any) -> object:
        gradient_buffers.record_call(self.optimizer, "micro-step")
        return original(self, *args, **kwargs)

    @edits.wrap(DeepSpeedEngine, "load_checkpoint")
    def discard_after_load(original: Original, self: DeepSpeedEngine, *args: Any, **kwargs: Any) -> object:
        path, state = original(self, *args, **kwargs)
        if path is not None and _find_engine(self.optimizer) is self:
            gradient_buffers.discard_gradients(self)  # the gradients belong to the replaced weights
        return path, state

    def step(original: Original, self: Zero2 | Zero3 | BF16_Optimizer, *args: Any, **kwargs: Any) -> object:
        gradient_buffers.record_call(self, "step")
        return original(self, *args, **kwargs)

    @edits.wrap(Zero2, "independent_gradient_partition_epilogue")
    def ignore_internal_zero_grad(original: Original, self: Zero2) -> object:
        with override_attributes(self, **{gradient_buffers.LAST_CALL: None}):
            return original(self)

    def zero_grad(original: Original, self: object, *args: Any, **kwargs: Any) -> object:
        _discard_batch(_find_engine(self.optimizer if isinstance(self, DeepSpeedEngine) else self))
        return original(self, *args, **kwargs)

    @edits.wrap(torch.optim.Optimizer, "zero_grad")
    def zero_torch_optimizer_grad(original: Original, self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
        # Under ZeRO the torch optimizer has flat master weights, whose gradients are buffers that offload reuses.
        if (engine := _find_engine(self)) is None:
            original(self, *args, **kwargs)
        else:
            _discard_batch(engine)

    for optimizer_class in _ACCUMULATING_OPTIMIZERS:
        edits.wrap(optimizer_class, "step")(step)
    if not hasattr(BF16_Optimizer, "zero_grad"):  # up to 0.16.4
        edits.set(BF16_Optimizer, "zero_grad", lambda self, set_to_none=True: None)
    for owner in (DeepSpeedEngine, torch.nn.Module, *_ACCUMULATING_OPTIMIZERS):
        edits.wrap(owner, "zero_grad")(zero_grad)
