"""Repairs to how `engine.backward` scales the loss, and to the 16-bit optimizers outside ZeRO."""

from __future__ import annotations

from typing import Any

import torch
from deepspeed.runtime import engine as engine_module
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer

from dscompat.shims.patching.edits import Original, PatchSet, override_attributes

_STAGE0_WRAPPERS = (FP16_Optimizer, FP16_UnfusedOptimizer)


def divide_loss_once(edits: PatchSet) -> None:
    """Divide the loss by the accumulation count in `engine.backward`, and disable the output hooks during that call.

    0.18.3-0.19.5 divide in a hook on each model output: twice where one output feeds another, and in 0.18.3 even with
    `scale_wrt_gas=False`. All other releases divide the loss, as this repair does.
    """

    @edits.wrap(DeepSpeedEngine, "backward")
    def backward(
        original: Original,
        self: DeepSpeedEngine,
        loss: torch.Tensor,
        retain_graph: bool = False,
        scale_wrt_gas: bool = True,
    ) -> object:
        if scale_wrt_gas and self.gradient_accumulation_steps() > 1:
            loss = loss.float() / self.gradient_accumulation_steps()
        with override_attributes(self, _dscompat_is_loss_divided=True):
            return original(self, loss, retain_graph=retain_graph, scale_wrt_gas=False)

    @edits.wrap(DeepSpeedEngine, "_backward_prologue_per_tensor")
    def skip_output_scaling(original: Original, self: DeepSpeedEngine, grad: torch.Tensor | None) -> object:
        return grad if "_dscompat_is_loss_divided" in vars(self) else original(self, grad)


def divide_each_output_once(edits: PatchSet) -> None:
    """Return each model output as an alias, so that its hook receives only the gradient from outside the model.

    From 0.18.3 a plain `loss.backward()` divides an output that feeds another by the accumulation count twice.
    """
    from torch.utils._pytree import tree_leaves, tree_map

    def has_graph(value: object) -> bool:
        return isinstance(value, torch.Tensor) and value.grad_fn is not None

    def alias_outputs(module: torch.nn.Module, args: object, output: object) -> object:
        if sum(map(has_graph, tree_leaves(output))) < 2:
            return output
        return tree_map(lambda value: _Alias.apply(value) if has_graph(value) else value, output)

    @edits.wrap(DeepSpeedEngine, "forward")
    def forward(original: Original, self: DeepSpeedEngine, /, *args: Any, **kwargs: Any) -> object:
        # Stage 3's hooks already separate the outputs, and stage 0 rejects a plain backward.
        if self.zero_optimization_stage() not in (1, 2) or self.gradient_accumulation_steps() == 1:
            return original(self, *args, **kwargs)
        with self.module.register_forward_hook(alias_outputs):
            return original(self, *args, **kwargs)


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: object, grad: torch.Tensor) -> torch.Tensor:
        return grad


def scale_loss_at_stage0(edits: PatchSet) -> None:
    """Apply the loss scale at stage 0.

    From 0.18.3 stage 0 never multiplies the loss by the scale that its step divides by. The loss's gradient is set, not
    multiplied, so the result stays correct on a release that does apply the scale.
    """

    @edits.wrap(DeepSpeedEngine, "backward")
    def backward(
        original: Original,
        self: DeepSpeedEngine,
        loss: torch.Tensor,
        retain_graph: bool = False,
        scale_wrt_gas: bool = True,
    ) -> object:
        if isinstance(self.optimizer, _STAGE0_WRAPPERS):
            scale = getattr(self.optimizer, "loss_scale_config", self.optimizer).cur_scale
            if self.optimizer.custom_loss_scaler:
                scale = self.optimizer.external_loss_scale
            loss_gradient = scale / self.gradient_accumulation_steps() if scale_wrt_gas else scale
            loss = loss.float().clone()
            loss.register_hook(lambda grad: torch.full_like(grad, loss_gradient))
        return original(self, loss, retain_graph=retain_graph, scale_wrt_gas=scale_wrt_gas)


def clear_gradients_at_stage0(edits: PatchSet) -> None:
    """Clear the gradients of stage 0's 16-bit optimizers after each step.

    0.17.6-0.18.5 keep the bf16 gradients after a step, so the next update adds to them.
    """

    @edits.wrap(DeepSpeedEngine, "_take_model_step")
    def step(original: Original, self: DeepSpeedEngine, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if isinstance(self.optimizer, _STAGE0_WRAPPERS):
            self.optimizer.zero_grad()


def accumulate_before_reducing(edits: PatchSet) -> None:
    """Add the last micro-batch to the fp32 accumulator before it is reduced.

    0.18.3-0.18.9 add it after the reduction. The bf16 gradients are cleared here, so that addition has no effect.
    """

    @edits.wrap(DeepSpeedEngine, "_backward_epilogue")
    def run_epilogue(original: Original, self: DeepSpeedEngine) -> object:
        if isinstance(self.optimizer, BF16_Optimizer):
            self.optimizer.update_hp_grads(clear_lp_grads=True)
        return original(self)


def select_bf16_optimizer(edits: PatchSet) -> None:
    """Select `BF16_Optimizer` if the config requests fp32 accumulation.

    0.17.6-0.18.4 use one identifier for two optimizer types, so they always build the unsharded one that sums in bf16.
    """
    edits.set(engine_module, "DDP_BFLOAT16", "ddp_bf16")
    # These releases never build BF16_Optimizer, so it lacks 0.18.3's loss-scaling attributes. bf16 needs no loss scale.
    edits.set(BF16_Optimizer, "custom_loss_scaler", False)
    edits.set(BF16_Optimizer, "torch_autocast_gradscaler", None)
    edits.set(BF16_Optimizer, "scale_if_loss", lambda self, loss: loss)
