"""Repairs for optimizers and optimizer settings that DeepSpeed steps incorrectly."""

from __future__ import annotations

import re
from typing import Any

import torch
from deepspeed.runtime import engine as engine_module
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as Zero2
from torch import Tensor

from dscompat._support.errors import ConfigError, DeepSpeedError
from dscompat._support.log import logger
from dscompat.shims.patching.edits import Original, PatchSet, override_attributes
from dscompat.shims.release import get_installed_version
from dscompat.shims.runtime import master_weights

MAX_FUSED_BUFFER_ELEMENTS = 2**31 - 1
_MATRIX_OPTIMIZER_PATTERN = re.compile("adafactor|muon|shampoo|galore|apollo|lbfgs|adam_?mini|(soap|came|lars|lamb)$")


def _is_deepspeed_muon(optimizer: torch.optim.Optimizer) -> bool:
    return "muon" in type(optimizer).__name__.lower() and any("use_muon" in group for group in optimizer.param_groups)


def reject_matrix_optimizers(edits: PatchSet) -> None:
    """Reject optimizers that need full weight matrices if DeepSpeed flattens the parameters.

    In all releases ZeRO passes the optimizer flat slices, in which rows, columns and per-tensor norms are undefined.
    """

    @edits.wrap(DeepSpeedEngine, "_do_optimizer_sanity_check")
    def check_optimizer(original: Original, self: DeepSpeedEngine, optimizer: torch.optim.Optimizer) -> object:
        wrapper_type, name = original(self, optimizer), type(optimizer).__name__
        is_flat = wrapper_type in (engine_module.ZERO_OPTIMIZATION, engine_module.BFLOAT16)
        if is_flat and _MATRIX_OPTIMIZER_PATTERN.search(name.lower()) and not _is_deepspeed_muon(optimizer):
            raise ConfigError(
                f"{name} needs full weight matrices, but with this config DeepSpeed passes it flat slices. "
                "Use an elementwise optimizer such as AdamW, or ZeRO stage 0 in fp32."
            )
        return wrapper_type


def reject_faulty_muon(edits: PatchSet) -> None:
    """Reject DeepSpeed's Muon.

    In 0.17.6-0.19.7 all but a few configs skip the orthogonalization, repeat it or apply it to part of a matrix.
    """

    @edits.wrap(DeepSpeedEngine, "_do_optimizer_sanity_check")
    def check_optimizer(original: Original, self: DeepSpeedEngine, optimizer: torch.optim.Optimizer) -> object:
        if _is_deepspeed_muon(optimizer) or self.optimizer_name() == "muon":
            raise DeepSpeedError(
                f"Muon trains incorrectly on DeepSpeed {get_installed_version()}. Install DeepSpeed 0.19.8 or newer."
            )
        return original(self, optimizer)


def keep_user_adagrad(edits: PatchSet) -> None:
    """Step the user's Adagrad instance, with the state that DeepSpeed initialized for the flat buffers.

    In all releases stages 1 and 2 build a second Adagrad for those buffers, so the user's instance never steps.
    """

    @edits.wrap(Zero2, "initialize_optimizer_states")
    def initialize(original: Original, self: Zero2) -> None:
        user_optimizer = self.optimizer
        original(self)
        if self.optimizer is not user_optimizer:
            user_optimizer.state, self.optimizer = self.optimizer.state, user_optimizer


def apply_fused_step(edits: PatchSet) -> None:
    """Repeat `FP16_Optimizer.step` without gradient scaling if it found no overflow.

    0.17.6-0.18.1 return after the overflow check regardless of its result. With `use_grad_scaling=False` they continue
    to the update.
    """

    @edits.wrap(FP16_Optimizer, "step")
    def step(original: Original, self: FP16_Optimizer, *args: Any, **kwargs: Any) -> object:
        result = original(self, *args, **kwargs)
        if self.fused_adam_legacy or not self.use_grad_scaling or self.overflow:
            return result
        with override_attributes(self, use_grad_scaling=False):
            return original(self, *args, **kwargs)


def disable_partial_offload(edits: PatchSet) -> None:
    """Set `offload_optimizer.ratio` to 1.

    Up to 0.19.9 a second optimizer steps the parameters that are not offloaded. It is not saved, and it ignores the
    learning-rate schedule.
    """

    @edits.wrap(DeepSpeedEngine, "zero_partial_offload")
    def get_ratio(original: Original, self: DeepSpeedEngine) -> float:
        if original(self) < 1:
            logger.warning_once(
                "'offload_optimizer.ratio' is set to 1: this release trains non-offloaded weights with wrong settings."
            )
        return 1.0


def _list_frozen_fragments(engine: DeepSpeedEngine) -> list[master_weights.Fragment]:
    """Return this rank's fragments of the weights that the optimizer steps although they are frozen."""
    skips_frozen = engine.optimizer is engine.basic_optimizer and not _is_deepspeed_muon(engine.optimizer)
    if skips_frozen or all(param.requires_grad for param in master_weights.list_trained_params(engine)):
        return []
    return [fragment for fragment in master_weights.list_fragments(engine) if not fragment.param.requires_grad]


def restore_frozen_weights(edits: PatchSet) -> None:
    """Restore frozen weights after the torch optimizer's step, before its result is copied to the model.

    In all releases a frozen weight in the optimizer gets a zero gradient, so weight decay and momentum still change it.
    """

    @edits.wrap(DeepSpeedEngine, "_take_model_step")
    def step(original: Original, self: DeepSpeedEngine, *args: Any, **kwargs: Any) -> object:
        if not (frozen_fragments := _list_frozen_fragments(self)):
            return original(self, *args, **kwargs)
        snapshots: list[tuple[Tensor, Tensor]] = []

        def save_frozen(optimizer: torch.optim.Optimizer, *_: object) -> None:
            stepped_ids = {id(flat) for group in optimizer.param_groups for flat in group["params"]}
            for fragment in frozen_fragments:
                flat = fragment.flat
                # A weight that was frozen after its backward has a gradient, which plain PyTorch would apply.
                if id(flat) in stepped_ids and (flat.grad is None or not fragment.slice_flat(flat.grad).any()):
                    snapshots.append((fragment.slice_flat(flat), fragment.slice_flat(flat).clone()))

        def restore_frozen(*_: object) -> None:
            while snapshots:
                master_slice, values = snapshots.pop()
                master_slice.copy_(values)

        with (
            self.basic_optimizer.register_step_pre_hook(save_frozen),
            self.basic_optimizer.register_step_post_hook(restore_frozen),
        ):
            return original(self, *args, **kwargs)


def reject_large_fused_buffers(edits: PatchSet) -> None:
    """Reject FusedAdam if a flat buffer has 2**31 or more elements.

    Up to 0.18.0 its kernel counts elements in 32 bits, and leaves a larger buffer unchanged.
    """

    @edits.wrap(DeepSpeedEngine, "_configure_optimizer")
    def configure(original: Original, self: DeepSpeedEngine, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if not isinstance(self.basic_optimizer, engine_module.FusedAdam):
            return
        flat_buffers = [flat for group in self.basic_optimizer.param_groups for flat in group["params"]]
        flat_buffers += vars(self.optimizer).get("fp32_partitioned_groups_flat", ())
        if (max_size := max((flat.numel() for flat in flat_buffers), default=0)) > MAX_FUSED_BUFFER_ELEMENTS:
            raise DeepSpeedError(
                f"On DeepSpeed {get_installed_version()}, "
                f"FusedAdam cannot update this rank's {max_size:,} weights in one buffer. "
                "Set 'torch_adam: true' in the optimizer's params, or install DeepSpeed 0.18.1 or newer."
            )
