"""Repairs to DeepSpeed's Muon under ZeRO, where the ZeRO optimizer computes the update."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import torch
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Zero3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as Zero2
from torch import Tensor

from dscompat._support.errors import DeepSpeedError
from dscompat.shims.patching.edits import Original, PatchSet, override_attributes
from dscompat.shims.runtime.master_weights import has_muon_group


def copy_gradient_for_update(edits: PatchSet) -> None:
    """Compute Muon's update from a copy of the gradient, one matrix at a time.

    From 0.19.8 each reduction at a boundary mixes momentum into the accumulated gradient in place, and a later one adds
    to that result. DeepSpeed itself restarts from the saved momentum.
    """

    @edits.wrap(Zero2, "get_flat_partition")
    def flatten(original: Original, self: Zero2, *args: Any, **kwargs: Any) -> object:
        if not has_muon_group(self.optimizer):
            return original(self, *args, **kwargs)
        module = import_module("deepspeed.runtime.zero.muon.original_muon")  # importing it earlier takes seconds
        compute_update = module.muon_update

        def compute_update_from_copy(gradient: Tensor, *update_args: Any, **update_kwargs: Any) -> Any:
            return compute_update(gradient.clone(), *update_args, **update_kwargs)

        with override_attributes(module, muon_update=compute_update_from_copy):
            return original(self, *args, **kwargs)


def check_overflow_before_momentum(edits: PatchSet) -> None:
    """Check for overflow before Muon updates its momentum.

    From 0.19.8, outside fp16 at stage 3 or with offload, the momentum is updated before the norm reveals an overflow.
    """

    @edits.wrap(Zero2, "step")
    def step(original: Original, self: Zero2, *args: Any, **kwargs: Any) -> object:
        needs_check = self.check_grad_overflow or (self.cpu_offload and has_muon_group(self.optimizer))
        with override_attributes(self, check_grad_overflow=needs_check):
            return original(self, *args, **kwargs)

    @edits.wrap(Zero3, "_apply_muon_to_accumulated_grads")
    def update(original: Original, self: Zero3) -> None:
        if self.use_muon and (self.dtype == torch.float16 or not self.has_overflow()):
            original(self)


def keep_momentum_in_state(edits: PatchSet) -> None:
    """Disable `save_muon_momentum_buffer_in_memory` unless the optimizer is on NVMe.

    From 0.19.8 it stores the momentum in a buffer that loading a checkpoint does not restore. Only NVMe offload
    benefits from it.
    """

    @edits.wrap(Zero3, "__init__")
    def init(original: Original, self: Zero3, *args: Any, **kwargs: Any) -> None:
        if getattr(kwargs.get("offload_optimizer_config"), "device", None) != "nvme":
            kwargs["save_muon_momentum_buffer_in_memory"] = False
        original(self, *args, **kwargs)


def reject_clipped_updates(edits: PatchSet) -> None:
    """Reject Muon with `gradient_clipping` under ZeRO.

    From 0.19.8 ZeRO clips the orthogonalized update instead of the gradient. Its norm far exceeds any usual limit.
    """

    @edits.wrap(DeepSpeedEngine, "_configure_zero_optimizer")
    def configure(original: Original, self: DeepSpeedEngine, optimizer: torch.optim.Optimizer) -> object:
        if (max_norm := self.gradient_clipping()) > 0 and has_muon_group(optimizer):
            raise DeepSpeedError(
                f"Under ZeRO, DeepSpeed applies gradient_clipping={max_norm} to Muon's update and not to the gradient, "
                "which shrinks every step. Set 'gradient_clipping: 0', or use stage 0."
            )
        return original(self, optimizer)
