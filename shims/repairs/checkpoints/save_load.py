"""Repairs to `save_checkpoint` and `load_checkpoint`."""

from __future__ import annotations

import glob
import inspect
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime import engine as engine_module
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
from deepspeed.runtime.zero.config import ZeroStageEnum
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as Zero2
from deepspeed.utils import zero_to_fp32
from deepspeed.utils.tensor_fragment import fragment_address

from dscompat._support.errors import DeepSpeedError
from dscompat._support.log import logger
from dscompat.shims.patching.edits import Original, PatchSet, override_attributes
from dscompat.shims.release import get_installed_version


def allow_deepspeed_classes(edits: PatchSet) -> None:
    """Allow DeepSpeed's pickled classes in `torch.load`.

    Up to 0.15.4 checkpoints contain objects that torch 2.6 and newer reject. Only those classes are allowed, and only
    while a checkpoint is loaded.
    """

    def load(original: Original, *args: Any, **kwargs: Any) -> object:
        # On exit, `safe_globals` removes every class passed to it, so those that the user has allowed are excluded.
        allowed_classes = torch.serialization.get_safe_globals()
        checkpoint_classes = (LossScaler, DynamicLossScaler, ZeroStageEnum, fragment_address, set)
        with torch.serialization.safe_globals([cls for cls in checkpoint_classes if cls not in allowed_classes]):
            return original(*args, **kwargs)

    edits.wrap(DeepSpeedEngine, "load_checkpoint")(load)
    edits.wrap(zero_to_fp32, "parse_model_states")(load)
    edits.wrap(zero_to_fp32, "parse_optim_states")(load)


def load_sharded_weights(edits: PatchSet) -> None:
    """Load the stage-3 weights of the requested tag when optimizer states are not loaded.

    Up to 0.19.8 `load_module_only=True` reads no weights, and `load_optimizer_states=False` ignores the tag. The former
    is converted to the latter, which does read the weights, and the tag is passed to its reader.
    """
    signature = inspect.signature(DeepSpeedEngine._load_checkpoint)

    @edits.wrap(DeepSpeedEngine, "_load_checkpoint")
    def load(original: Original, self: DeepSpeedEngine, *args: Any, **kwargs: Any) -> object:
        if self.zero_optimization_stage() != 3 or self.load_universal_checkpoint():
            return original(self, *args, **kwargs)
        bound = signature.bind(self, *args, **kwargs)
        if bound.arguments.get("load_module_only"):
            bound.arguments["load_optimizer_states"] = False
        read_state_dict = engine_module.get_fp32_state_dict_from_zero_checkpoint

        def read_requested_tag(checkpoint_dir: str) -> object:
            return read_state_dict(checkpoint_dir, tag=str(bound.arguments["tag"]))

        with override_attributes(engine_module, get_fp32_state_dict_from_zero_checkpoint=read_requested_tag):
            return original(*bound.args, **bound.kwargs)


def reject_partial_nvme_load(edits: PatchSet) -> None:
    """Reject a load that excludes the optimizer state if the optimizer is on NVMe.

    Up to 0.19.8 every load copies all of the checkpoint's swap files, which contain the optimizer state.
    """
    signature = inspect.signature(DeepSpeedEngine.load_checkpoint)

    @edits.wrap(DeepSpeedEngine, "load_checkpoint")
    def load(original: Original, self: DeepSpeedEngine, *args: Any, **kwargs: Any) -> object:
        arguments = signature.bind(self, *args, **kwargs).arguments
        skips_state = arguments.get("load_module_only") or not arguments.get("load_optimizer_states", True)
        if skips_state and getattr(self.optimizer, "swap_optimizer", False):
            raise DeepSpeedError(
                f"With the optimizer on NVMe, DeepSpeed {get_installed_version()} loads its state despite "
                "`load_module_only` and "
                "`load_optimizer_states=False`. Load the weights before `initialize`, or install 0.19.9 or newer."
            )
        return original(self, *args, **kwargs)


def keep_stage0_optimizer_state(edits: PatchSet) -> None:
    """Save and restore the state of stage 0's unsharded bf16 optimizer.

    0.17.6-0.18.4 treat every bf16 optimizer as sharded, so at stage 0 its state is neither saved nor restored.
    """

    def call_as_unsharded(original: Original, self: DeepSpeedEngine, *args: Any, **kwargs: Any) -> object:
        if self.zero_optimization() or not self.bfloat16_enabled() or isinstance(self.optimizer, BF16_Optimizer):
            return original(self, *args, **kwargs)
        with override_attributes(self, bfloat16_enabled=lambda: False, save_zero_checkpoint=False):
            return original(self, *args, **kwargs)

    edits.wrap(DeepSpeedEngine, "save_checkpoint")(call_as_unsharded)
    edits.wrap(DeepSpeedEngine, "load_checkpoint")(call_as_unsharded)


def disable_unloadable_elastic_checkpoint(edits: PatchSet) -> None:
    """Disable `elastic_checkpoint` if the resulting checkpoint could not be loaded.

    In all releases it loads only if the optimizer stores `step` in its parameter groups, which no torch optimizer does.
    """

    @edits.wrap(Zero2, "state_dict")
    def state_dict(original: Original, self: Zero2) -> object:
        if not self.elastic_checkpoint or "step" in self.optimizer.param_groups[0]:
            return original(self)
        logger.warning_once(
            "'elastic_checkpoint' is disabled: DeepSpeed cannot load an elastic checkpoint of this optimizer."
        )
        with override_attributes(self, elastic_checkpoint=False):
            return original(self)


def write_latest_after_barrier(edits: PatchSet) -> None:
    """Write the `latest` file atomically, after all ranks have saved.

    Up to 0.19.9 rank 0 writes it once its files are complete, so after a kill it can name an incomplete checkpoint.
    """
    signature = inspect.signature(DeepSpeedEngine.save_checkpoint)

    @edits.wrap(DeepSpeedEngine, "save_checkpoint")
    def save(original: Original, self: DeepSpeedEngine, *args: Any, **kwargs: Any) -> object:
        bound = signature.bind(self, *args, **kwargs)
        # A decoupled writer commits later, and writes the file then.
        if not bound.arguments.get("save_latest", True) or getattr(self.checkpoint_engine, "is_decoupled", bool)():
            return original(self, *args, **kwargs)
        bound.arguments["save_latest"] = False
        result = original(*bound.args, **bound.kwargs)  # it ends with a barrier
        if (self.local_rank if self.use_node_local_storage() else self.global_rank) == 0:
            tag, directory = bound.arguments.get("tag"), Path(bound.arguments["save_dir"])
            temporary_path = directory / f"latest.{self.global_rank}.partial"
            temporary_path.write_text(f"global_step{self.global_steps}" if tag is None else str(tag))
            temporary_path.replace(directory / "latest")
        dist.barrier()
        return result


def escape_checkpoint_paths(edits: PatchSet) -> None:
    """Escape glob characters in the checkpoint directory and tag.

    Up to 0.20.3 both are interpreted as a glob pattern, so `run[1]` loads the model of `run1`.
    """

    @edits.wrap(DeepSpeedEngine, "_get_all_ckpt_names")
    def find_checkpoint_files(
        original: Original, self: DeepSpeedEngine, directory: str | os.PathLike[str], tag: object
    ) -> object:
        return original(self, glob.escape(os.fspath(directory)), glob.escape(str(tag)))
