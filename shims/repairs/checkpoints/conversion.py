"""Repairs to `zero_to_fp32`, `ds_to_universal` and the loading of universal checkpoints."""

from __future__ import annotations

import inspect
import re
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.checkpoint import reshape_utils
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Zero3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as Zero2
from deepspeed.utils import zero_to_fp32

from dscompat._support.errors import CheckpointError, DeepSpeedError
from dscompat.shims.checkpoint import safe_unpickling
from dscompat.shims.patching.edits import Original, PatchSet, override_attributes
from dscompat.shims.release import get_installed_version

_CONVERT_FUNCTION_NAME = "convert_zero_checkpoint_to_fp32_state_dict"
_WEIGHT_FILE_PATTERNS = (
    "pytorch_model*.bin",
    "pytorch_model.bin.index.json",
    "model*.safetensors",
    "*.safetensors.index.json",
)


def save_tied_weights(edits: PatchSet) -> None:
    """Save a separate copy of a tied weight under each of its names.

    0.15.3-0.20.2 pass safetensors one tensor under two names, which it rejects. The copies have the same values.
    """

    def save_copies(save: Original, tensors: dict[str, torch.Tensor], *args: Any, **kwargs: Any) -> None:
        first_names = {tensor.data_ptr(): name for name, tensor in reversed(tensors.items())}
        unshared_tensors = {
            name: tensor if first_names[tensor.data_ptr()] == name else tensor.clone()
            for name, tensor in tensors.items()
        }
        save(unshared_tensors, *args, **kwargs)

    @edits.wrap(zero_to_fp32, _CONVERT_FUNCTION_NAME)
    def convert(original: Original, *args: Any, **kwargs: Any) -> object:
        if not get_installed_version("safetensors"):
            return original(*args, **kwargs)
        import safetensors.torch

        save = safetensors.torch.save_file
        with override_attributes(
            safetensors.torch, save_file=lambda *save_args, **save_kwargs: save_copies(save, *save_args, **save_kwargs)
        ):
            return original(*args, **kwargs)


def copy_state_dict_before_sharding(edits: PatchSet) -> None:
    """Pass a shallow copy of the state dict to `to_torch_tensor`.

    0.16.0 plans its shards on empty tensors that it writes into the caller's state dict, and then saves those.
    """

    @edits.wrap(zero_to_fp32, "to_torch_tensor")
    def convert(original: Original, state_dict: dict[str, object], *args: Any, **kwargs: Any) -> object:
        return original(dict(state_dict), *args, **kwargs)


def reject_stale_weight_files(edits: PatchSet) -> None:
    """Raise an error if the output directory still contains weight files that the conversion did not write.

    0.15.3-0.20.2 leave the files of a previous conversion, which `from_pretrained` may prefer to the new ones.
    """
    signature = inspect.signature(getattr(zero_to_fp32, _CONVERT_FUNCTION_NAME))

    @edits.wrap(zero_to_fp32, _CONVERT_FUNCTION_NAME)
    def convert(original: Original, *args: Any, **kwargs: Any) -> object:
        directory = Path(signature.bind(*args, **kwargs).arguments["output_dir"])

        def read_mtimes() -> dict[Path, int]:
            return {
                path: path.stat().st_mtime_ns for pattern in _WEIGHT_FILE_PATTERNS for path in directory.glob(pattern)
            }

        old_mtimes = read_mtimes()
        result = original(*args, **kwargs)
        if stale_names := sorted(path.name for path, _ in old_mtimes.items() & read_mtimes().items()):
            raise CheckpointError(
                f"{directory} also contains stale weight files, which may be loaded instead of the new ones. "
                f"Delete or move {', '.join(stale_names)}."
            )
        return result


def keep_integer_buffers(edits: PatchSet) -> None:
    """Restore the non-floating-point buffers from the checkpoint.

    Up to 0.19.7 every buffer is converted to fp32, which rounds large integers.
    """

    @edits.wrap(zero_to_fp32, "parse_model_states")
    def parse(original: Original, files: list[str]) -> object:
        states = original(files)
        if states and states[0].buffers:
            module_state = safe_unpickling.load_checkpoint_file(Path(files[0]))["module"]
            states[0].buffers.update(
                {key: module_state[key] for key in states[0].buffers if not module_state[key].is_floating_point()}
            )
        return states


def _parse_file_indexes(path: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", Path(path).name)]


def sort_shards_by_rank(edits: PatchSet) -> None:
    """Sort the ranks' files numerically.

    0.14.0 sorts them lexicographically, so `ds_to_universal` puts rank 10 before rank 2.
    """

    @edits.wrap(reshape_utils, "get_files_with_prefix")
    def list_files(original: Original, *args: Any, **kwargs: Any) -> list[str]:
        return sorted(original(*args, **kwargs), key=_parse_file_indexes)


def reject_three_digit_ranks(edits: PatchSet) -> None:
    """Reject the conversion of a checkpoint of more than 100 ranks.

    Up to 0.14.1 `ds_to_universal` sorts fragments by two-digit ranks, in a script that cannot be patched.
    """

    @edits.wrap(reshape_utils, "get_files_with_prefix")
    def list_files(original: Original, all_files: list[str], prefix: str) -> list[str]:
        paths: list[str] = original(all_files, prefix)
        if any(re.search(r"zero_pp_rank_\d{3}", Path(path).name) for path in paths):
            raise DeepSpeedError(
                f"DeepSpeed {get_installed_version()} converts a checkpoint of more than 100 ranks in the wrong order. "
                "Convert it with DeepSpeed 0.14.2 or newer, or load it unconverted with a dscompat Engine."
            )
        return paths


def keep_master_fragments(edits: PatchSet) -> None:
    """Restore each parameter's link to its fp32 fragment after a universal checkpoint is loaded.

    In 0.14.1-0.19.6 the load points that fragment at one of the parameter's optimizer states.
    """

    def load(original: Original, self: Zero2 | BF16_Optimizer, *args: Any, **kwargs: Any) -> None:
        groups = self.bf16_groups if isinstance(self, BF16_Optimizer) else self.bit16_groups
        links = [
            (group["params"][0], param._hp_mapping, param._hp_mapping.hp_fragment)
            for group, params in zip(self.optimizer.param_groups, groups, strict=True)
            for param in params
            if param._hp_mapping is not None
        ]
        original(self, *args, **kwargs)
        for flat, mapping, fragment in links:
            mapping.hp_fragment = fragment
            mapping.set_optim_state_fragment(flat, self.optimizer.state[flat])

    for owner in (Zero2, BF16_Optimizer):
        edits.wrap(owner, "_load_universal_checkpoint")(load)


def select_universal_shard_by_rank(edits: PatchSet) -> None:
    """Select each tensor's shard by the data-parallel rank.

    In 0.14.5-0.17.6 stage 3 selects it by the local rank, so every node loads the first node's shards.
    """

    @edits.wrap(Zero3, "load_hp_checkpoint_state")
    def load(original: Original, self: Zero3, *args: Any, **kwargs: Any) -> object:
        with override_attributes(deepspeed.comm, get_local_rank=lambda: dist.get_rank(self.dp_process_group)):
            return original(self, *args, **kwargs)


def reject_universal_load_with_several_groups(edits: PatchSet) -> None:
    """Reject loading a universal checkpoint into several parameter groups or sub-groups.

    In 0.14.5-0.17.6 stage 3 reads only the first parameter group, and loads it into the first sub-group.
    """

    @edits.wrap(Zero3, "_load_universal_checkpoint")
    def load(original: Original, self: Zero3, *args: Any, **kwargs: Any) -> object:
        if len(self.fp16_groups) > 1:
            raise DeepSpeedError(
                f"DeepSpeed {get_installed_version()} cannot load a universal checkpoint into several "
                "groups or sub-groups at "
                "stage 3. Install DeepSpeed 0.18.0 or newer, or load the original checkpoint with a dscompat Engine."
            )
        return original(self, *args, **kwargs)


def restore_group_settings(edits: PatchSet) -> None:
    """Restore each parameter group's saved hyperparameters, and give each state a separate step counter.

    In 0.18.0-0.20.3 all groups get the first group's hyperparameters and share one `step` tensor.
    """

    @edits.wrap(Zero3, "_load_universal_checkpoint")
    def load(original: Original, self: Zero3, *args: Any, **kwargs: Any) -> None:
        read_global_state, saved_groups = self._load_global_state_stage3, []

        def record_groups(state: dict[str, Any]) -> None:
            saved_groups.extend(state["optimizer_state_dict"]["param_groups"])
            read_global_state(state)

        with override_attributes(self, _load_global_state_stage3=record_groups):
            original(self, *args, **kwargs)
        if len(saved_groups) == len(self.optimizer.param_groups):
            for group, saved_group in zip(self.optimizer.param_groups, saved_groups, strict=True):
                group.update({key: value for key, value in saved_group.items() if key != "params"})
        for state in self.optimizer.state.values():
            if isinstance(state.get("step"), torch.Tensor):
                state["step"] = state["step"].clone()
