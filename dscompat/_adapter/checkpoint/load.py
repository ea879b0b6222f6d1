"""The loader of dscompat's checkpoints. It validates a checkpoint before it modifies the engine."""

from __future__ import annotations

import math
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from dscompat._adapter.checkpoint import contents, files, state_encoding
from dscompat._adapter.checkpoint.save import resolve_checkpoint_path
from dscompat._support import collectives
from dscompat._support.errors import CheckpointError
from dscompat._support.random_state import restore_random_state
from dscompat.shims.runtime import master_weights, training_state

if TYPE_CHECKING:
    from dscompat._adapter.optimizer import Scheduler
    from dscompat.shims.runtime.engines import DeepSpeedEngine

HYPERPARAMETERS = ("lr", "initial_lr", "betas", "eps", "weight_decay", "momentum")


def _verify_files(path: Path) -> dict[str, Any]:
    """Verify all files of the checkpoint, and return its manifest. Call it on all ranks, which divide the reading."""
    path = resolve_checkpoint_path(path)
    with collectives.raise_on_all_ranks(f"Reading {path}", CheckpointError):
        manifest = files.read_manifest(path)
        for name in sorted(manifest["files"])[collectives.get_rank() :: collectives.get_world_size()]:
            files.verify_shard(path, name, manifest["files"][name])
    return manifest


def _find_mismatch(
    module: nn.Module, trained_names: set[str], manifest: dict[str, Any], frozen: dict[str, Any]
) -> str | None:
    saved_names = set(manifest["scalars"])
    if trained_names != saved_names:
        name = min(trained_names ^ saved_names)
        return f"'{name}' is trainable only in {'this model' if name in trained_names else 'the checkpoint'}"
    shapes = {
        f"weights/{name}": training_state.get_full_shape(param)
        for name, param in module.named_parameters()
        if name in trained_names
    }
    shapes |= {f"buffers/{name}": buffer.shape for name, buffer in contents.get_persistent_buffers(module).items()}
    for key, shape in shapes.items():
        if (saved_shape := manifest["tensors"].get(key, {}).get("shape")) != list(shape):
            return (
                f"'{key.partition('/')[2]}' has shape {list(shape)} in this model and {saved_shape} in the checkpoint"
            )
    if collectives.get_rank() == 0:
        for name, (value, dtype) in contents.sample_frozen_weights(module, trained_names).items():
            saved_value, saved_dtype = frozen.get(name, (math.nan, dtype))
            tolerance = 0 if dtype == saved_dtype else 2**-7
            if not math.isclose(value, saved_value, rel_tol=tolerance, abs_tol=tolerance * 1e-4):
                return f"the frozen weight '{name}' differs"
    return None


def _load_optimizer_state(
    optimizer: Optimizer,
    fragments: dict[str, master_weights.Fragment],
    scalars: dict[str, Any],
    reader: files.ShardReader,
) -> None:
    elementwise_keys = {key.split("/")[1] for key in reader.tensors if key.startswith("optimizer/")}
    is_step_on_device = any(group.get("fused") or group.get("capturable") for group in optimizer.param_groups)
    optimizer.state.clear()
    for name, fragment in fragments.items():
        flat = fragment.flat
        for key, scalar in scalars[name].items():
            value = scalar["value"]
            if scalar["tensor"]:
                value = torch.tensor(value, dtype=torch.float32, device=flat.device if is_step_on_device else "cpu")
            optimizer.state[flat][key] = value
        for key in elementwise_keys:
            if f"optimizer/{key}/{name}" in reader.tensors:
                if key not in optimizer.state[flat]:
                    optimizer.state[flat][key] = torch.zeros_like(flat)
                reader.read_into(
                    fragment.slice_flat(optimizer.state[flat][key]), f"optimizer/{key}/{name}", fragment.start
                )


def _advance_to_saved_step(scheduler: Scheduler, saved_state: dict[str, Any]) -> None:
    """Step a new scheduler as often as the saved one was stepped, even if their types differ."""
    if "last_epoch" in saved_state:
        step_count = saved_state["last_epoch"]
    elif "last_batch_iteration" in saved_state:  # DeepSpeed's schedules, which count from -1
        step_count = saved_state["last_batch_iteration"] + 1
    else:
        raise CheckpointError(
            "The saved scheduler state has neither 'last_epoch' nor 'last_batch_iteration', "
            "so keep_hyperparameters=True cannot advance the new scheduler to the saved step."
        )
    advance_scheduler(scheduler, step_count)


def advance_scheduler(scheduler: Scheduler, step_count: int) -> None:
    """Step `scheduler` `step_count` times, without stepping its optimizer."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*lr_scheduler.step")  # torch expects an optimizer step first
        for _ in range(step_count):
            scheduler.step()


def read_state(path: Path) -> dict[str, Any]:
    """Verify a checkpoint's files, and read its `state` without modifying any engine. Call it on all ranks.

    Args:
        path: The checkpoint directory.

    Returns:
        The `state` that was saved with the checkpoint.

    Raises:
        CheckpointError: A file of the checkpoint is missing or damaged.
    """
    manifest = _verify_files(path)
    reader = files.ShardReader(resolve_checkpoint_path(path), manifest["tensors"])
    return state_encoding.decode_state(manifest["state"], reader.read)


def load_checkpoint(
    path: Path, native: DeepSpeedEngine, scheduler: Scheduler | None, keep_hyperparameters: bool
) -> tuple[int, dict[str, Any]]:
    """Load the checkpoint into `native`, and return the global step and the saved `state`. Call it on all ranks."""
    path = resolve_checkpoint_path(path)
    manifest = _verify_files(path)
    module, optimizer = native.module, master_weights.get_torch_optimizer(native)
    param_groups = optimizer.param_groups if optimizer else []
    names = {id(param): name for name, param in module.named_parameters()}
    fragments = {names[id(fragment.param)]: fragment for fragment in contents.list_fragments(native)}
    trained_names = {name for names_of_rank in collectives.all_gather_values(list(fragments)) for name in names_of_rank}
    reader = files.ShardReader(path, manifest["tensors"])

    def decode(value: object) -> Any:
        return state_encoding.decode_state(value, reader.read)

    with collectives.raise_on_all_ranks(f"Reading {path}", CheckpointError):
        if bool(manifest["param_groups"]) != (optimizer is not None):
            saved_type, engine_type = ("trainable", "frozen") if optimizer is None else ("frozen", "trainable")
            raise CheckpointError(f"{path} is a checkpoint of a {saved_type} engine, but this one is {engine_type}.")
        if reason := _find_mismatch(module, trained_names, manifest, decode(manifest["frozen"])):
            raise CheckpointError(f"{path} is a checkpoint of another model: {reason}.")
        saved_groups = decode(manifest["param_groups"])
        if len(saved_groups) != len(param_groups) or any(
            ("betas" in saved) != ("betas" in group) for saved, group in zip(saved_groups, param_groups, strict=True)
        ):
            raise CheckpointError(f"{path} was saved with another optimizer, or with other parameter groups.")
        if (scheduler is None) != (manifest["scheduler"] is None):
            raise CheckpointError(
                f"{path} was saved {'with' if scheduler is None else 'without'} a scheduler, unlike this run."
            )

    training_state.free_gathered_params(native)
    with collectives.raise_on_all_ranks(f"Reading {path}", CheckpointError), torch.no_grad():
        for name, param in module.named_parameters():
            if name in trained_names:
                shard, start = training_state.get_working_slice(param)
                reader.read_into(shard, f"weights/{name}", start)
        for name, fragment in fragments.items():
            reader.read_into(fragment.slice_flat(fragment.flat), f"weights/{name}", fragment.start)
        for name, buffer in contents.get_persistent_buffers(module).items():
            buffer.copy_(reader.read(f"buffers/{name}"))
        if optimizer is not None:
            _load_optimizer_state(optimizer, fragments, manifest["scalars"], reader)
        for group, saved in zip(param_groups, saved_groups, strict=True):
            kept_keys = HYPERPARAMETERS if keep_hyperparameters else ()
            group.update({key: value for key, value in saved.items() if key not in kept_keys})
        if scheduler is not None and keep_hyperparameters:
            _advance_to_saved_step(scheduler, decode(manifest["scheduler"]))
        elif scheduler is not None:
            scheduler.load_state_dict(decode(manifest["scheduler"]))
        training_state.restore_loss_scale(native, manifest["loss_scale"])
        if optimizer is not None and len(manifest["random"]) == collectives.get_world_size():
            restore_random_state(decode(manifest["random"][collectives.get_rank()]), native.device)
        state = decode(manifest["state"])
    return manifest["global_step"], state
