"""The wrappers through which the gradient check observes an engine's calls. They enclose the repairs' wrappers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Zero3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as Zero2
from deepspeed.utils import mixed_precision_linkage
from torch import Tensor
from torch.utils._pytree import tree_leaves

from dscompat.shims.check.checker import attach_checker, find_checker, list_checkers
from dscompat.shims.check.step import CheckedStep
from dscompat.shims.patching.edits import Original, PatchSet, override_attributes
from dscompat.shims.patching.options import CheckMode
from dscompat.shims.runtime import gradient_buffers


def _begin_step(engine: DeepSpeedEngine) -> CheckedStep | None:
    checker = find_checker(engine)
    # A `torch.func` transform accumulates no gradient, and forbids the calls that start a recording.
    return checker.begin_step() if checker and not torch._C._are_functorch_transforms_active() else None


def _measure_scale(step: CheckedStep, loss: object) -> object:
    """Return a copy of `loss`, whose gradient is the scale that DeepSpeed applies to it."""
    if not (isinstance(loss, Tensor) and loss.requires_grad and loss.numel() == 1):
        return loss

    def record_gradient(gradient: Tensor) -> None:
        step.loss_gradient = gradient.float().reshape(())

    loss_copy = loss.clone()
    loss_copy.register_hook(record_gradient)
    return loss_copy


def _wrap_forward_and_backward(edits: PatchSet) -> None:
    @edits.wrap(DeepSpeedEngine, "backward")
    def backward(original: Original, self: DeepSpeedEngine, loss: object, *args: Any, **kwargs: Any) -> object:
        checker = find_checker(self)
        if checker is None or (step := checker.begin_step()) is None:
            return original(self, loss, *args, **kwargs)
        default_weight = 1 / self.gradient_accumulation_steps()
        step.detect_edits()
        step.end_backward(default_weight)  # accounts for any `loss.backward()` before this call
        step.has_edited_gradients |= len(args) > 1  # the position of `scale_wrt_gas` depends on the release
        with override_attributes(checker, is_in_deepspeed=True):
            result = original(self, _measure_scale(step, loss), *args, **kwargs)
        step.end_backward(default_weight if kwargs.get("scale_wrt_gas", True) else 1.0)
        return result

    # From 0.18.3, DeepSpeed also supports `loss.backward()`, and may scale gradients in hooks on the model's outputs.
    scales_outputs = hasattr(DeepSpeedEngine, "_backward_prologue_per_tensor")

    @edits.wrap(DeepSpeedEngine, "forward")
    def forward(original: Original, self: DeepSpeedEngine, /, *args: Any, **kwargs: Any) -> object:
        step = _begin_step(self) if torch.is_grad_enabled() else None
        output = original(self, *args, **kwargs)
        if step is not None and scales_outputs:
            tensors = {id(leaf): leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.grad_fn}
            step.output_scale.register_hooks(list(tensors.values()))
        return output

    if not scales_outputs:
        return

    @edits.wrap(DeepSpeedEngine, "_backward_prologue_per_tensor")
    def record_output_hook(original: Original, self: DeepSpeedEngine, gradient: Tensor | None) -> object:
        result = original(self, gradient)
        if (checker := find_checker(self)) and checker.step:
            checker.step.output_scale.record_hook(gradient, result)
        return result

    @edits.wrap(DeepSpeedEngine, "scale")
    def scale(original: Original, self: DeepSpeedEngine, loss: object) -> object:
        step = _begin_step(self)
        return original(self, _measure_scale(step, loss) if step else loss)


def _wrap_steps(edits: PatchSet) -> None:
    @edits.wrap(DeepSpeedEngine, "allreduce_gradients")
    def reduce_gradients(original: Original, self: DeepSpeedEngine, *args: Any, **kwargs: Any) -> object:
        if (checker := find_checker(self)) is None:
            return original(self, *args, **kwargs)
        checker.has_stepped_since_backward = False
        with override_attributes(checker, is_in_deepspeed=True):
            return original(self, *args, **kwargs)

    @edits.wrap(DeepSpeedEngine, "step")
    def step(original: Original, self: DeepSpeedEngine, *args: Any, **kwargs: Any) -> object:
        if (checker := find_checker(self)) is None:
            return original(self, *args, **kwargs)
        if checker.step:
            checker.step.detect_edits()
            checker.step.end_backward(1 / self.gradient_accumulation_steps())
        checker.has_stepped_since_backward = True
        with override_attributes(checker, is_in_deepspeed=True):
            return original(self, *args, **kwargs)

    @edits.wrap(DeepSpeedEngine, "_take_model_step")
    def check_update(original: Original, self: DeepSpeedEngine, *args: Any, **kwargs: Any) -> object:
        if (checker := find_checker(self)) is None:
            return original(self, *args, **kwargs)
        with checker.check_update():
            return original(self, *args, **kwargs)


def _track_user_edits(edits: PatchSet) -> None:
    """Record the program's edits to gradients and master weights, so that they are not reported as mismatches."""

    def zero_grad(original: Original, self: object, *args: Any, **kwargs: Any) -> object:
        checker = find_checker(self)
        if checker is None or checker.step is None or checker.is_in_deepspeed:
            return original(self, *args, **kwargs)
        last_call = vars(checker.engine.optimizer).get(gradient_buffers.LAST_CALL)
        if not checker.has_stepped_since_backward and last_call != "micro-step":
            checker.step.discard_gradients()
        elif checker.engine.zero_optimization_stage() < 2:  # stages 2 and 3 keep their sums between micro-batches
            checker.step.has_edited_gradients |= checker.step.has_gradients
        return original(self, *args, **kwargs)

    optimizer_wrappers = (Zero2, Zero3, BF16_Optimizer, FP16_Optimizer, FP16_UnfusedOptimizer)
    for owner in (DeepSpeedEngine, torch.nn.Module, torch.optim.Optimizer, *optimizer_wrappers):
        if hasattr(owner, "zero_grad"):
            edits.wrap(owner, "zero_grad")(zero_grad)

    @edits.wrap(gradient_buffers, gradient_buffers.discard_gradients.__name__)
    def discard_gradients(original: Original, engine: DeepSpeedEngine) -> None:
        if (checker := find_checker(engine)) and checker.step:
            checker.step.discard_gradients()
        original(engine)

    def set_gradient(original: Original, *args: Any, **kwargs: Any) -> object:
        for checker in list_checkers():
            if checker.step and any(map(checker.is_trained, (*args, *kwargs.values()))):
                checker.step.has_edited_gradients = True
        return original(*args, **kwargs)

    def set_master(original: Original, *args: Any, **kwargs: Any) -> object:
        for checker in list_checkers():
            checker.has_edited_masters |= any(map(checker.is_trained, (*args, *kwargs.values())))
        return original(*args, **kwargs)

    for setter_owner, name, wrapper in (
        (mixed_precision_linkage, "set_full_hp_grad", set_gradient),
        (Zero3, "set_fp32_grad_for_param", set_gradient),
        (Zero3, "set_local_grad_for_param", set_gradient),
        (mixed_precision_linkage, "set_full_hp_param", set_master),
        (Zero3, "set_full_hp_param", set_master),
        (Zero3, "set_local_hp_param", set_master),
    ):
        if hasattr(setter_owner, name):
            edits.wrap(setter_owner, name)(wrapper)


def install_hooks(edits: PatchSet, get_mode: Callable[[], CheckMode]) -> None:
    """Attach a checker to each subsequently created engine, in the mode that `get_mode` returns at its creation."""

    @edits.wrap(DeepSpeedEngine, "__init__")
    def init(original: Original, self: DeepSpeedEngine, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        attach_checker(self, get_mode())

    _wrap_forward_and_backward(edits)
    _wrap_steps(edits)
    _track_user_edits(edits)
