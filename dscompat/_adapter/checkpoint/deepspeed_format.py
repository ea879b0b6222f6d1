"""The loader of checkpoints in DeepSpeed's format. It validates a checkpoint before it modifies the engine."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dscompat._adapter.checkpoint import contents, files
from dscompat._adapter.checkpoint.load import HYPERPARAMETERS, advance_scheduler
from dscompat._support import collectives
from dscompat._support.errors import CheckpointError, CompatError, get_error_category
from dscompat.shims.checkpoint.zero_checkpoint import TrainedWeight, ZeroCheckpoint, find_tag_directory
from dscompat.shims.runtime import master_weights, training_state

if TYPE_CHECKING:
    from dscompat._adapter.optimizer import Scheduler
    from dscompat.shims.runtime.engines import DeepSpeedEngine

__all__ = ["ZeroCheckpoint", "is_deepspeed_checkpoint", "load_checkpoint"]

# The trainers, and OpenRLHF's actor, keep the transformers model under this name.
_WRAPPER_PREFIX = "model."
# The optimizer state that is required to resume, by the hyperparameter that implies it.
_REQUIRED_STATE = {"betas": "exp_avg", "momentum": "momentum_buffer"}


def is_deepspeed_checkpoint(path: Path) -> bool:
    """Return whether a directory holds a checkpoint in DeepSpeed's format rather than dscompat's.

    Args:
        path: The directory that DeepSpeed's `save_checkpoint` wrote, or one of its tag directories.

    Returns:
        True if it has DeepSpeed's checkpoint files and no dscompat manifest.
    """
    return not (path / files.MANIFEST_FILE).is_file() and find_tag_directory(path) is not None


def _match_names(model_names: list[str], checkpoint: ZeroCheckpoint) -> dict[str, str]:
    """Map each of `model_names` to its name in `checkpoint`. Either side may have the model inside a wrapper."""
    saved_names = checkpoint.trained.keys() | checkpoint.other_weights.keys()
    candidates = [
        {name: name for name in model_names},
        {name: name.removeprefix(_WRAPPER_PREFIX) for name in model_names},
        {name: _WRAPPER_PREFIX + name for name in model_names},
    ]
    return max(candidates, key=lambda names: len(saved_names.intersection(names.values())))


def _find_mismatch(checkpoint: ZeroCheckpoint, params: dict[str, Tensor], trained_names: set[str]) -> str | None:
    if name := min(trained_names ^ checkpoint.trained.keys(), default=None):
        return f"'{name}' is trainable only in {'this model' if name in trained_names else 'the checkpoint'}"
    for name, param in params.items():
        stored = checkpoint.trained[name].value if name in trained_names else checkpoint.other_weights.get(name)
        if stored is None or not (stored.dtype.is_floating_point and param.is_floating_point()):
            continue  # a frozen weight that was not saved, or is quantized
        if stored.shape != (shape := training_state.get_full_shape(param)):
            return f"'{name}' has shape {list(shape)} in this model and {list(stored.shape)} in the checkpoint"
        shard, start = training_state.get_working_slice(param)
        if name not in trained_names and shard.numel():
            stored.read_into(first_element := torch.empty(1), start)
            if not math.isclose(float(first_element), float(shard[0]), rel_tol=2**-7, abs_tol=1e-6):
                return f"the frozen weight '{name}' differs"
    return None


def _select_hyperparameters(
    optimizer: Optimizer, weights_by_group: list[list[TrainedWeight]], *, keep_hyperparameters: bool
) -> list[dict[str, Any]]:
    """Return the hyperparameters that each of the optimizer's groups takes from the checkpoint."""
    hyperparameters_by_group = []
    for group, weights in zip(optimizer.param_groups, weights_by_group, strict=True):
        for weight in weights:
            required_state = {state for key, state in _REQUIRED_STATE.items() if group.get(key) and weight.step != 0}
            is_other_type = "lr" in weight.hyperparameters and ("betas" in group) != ("betas" in weight.hyperparameters)
            if is_other_type or (weight.state and not required_state <= weight.state.keys()):
                raise CheckpointError("was saved with another optimizer type, or with 8-bit state")
        saved = [
            {
                key: weight.hyperparameters[key]
                for key in HYPERPARAMETERS
                if key in weight.hyperparameters and not keep_hyperparameters
            }
            for weight in weights
        ]
        if any(hyperparameters != saved[0] for hyperparameters in saved):
            raise CheckpointError("has other parameter groups. Use the same groups, or pass keep_hyperparameters=True")
        hyperparameters_by_group.append(saved[0] if saved else {})
    return hyperparameters_by_group


def _load_optimizer_state(optimizer: Optimizer, fragments: list[tuple[master_weights.Fragment, TrainedWeight]]) -> None:
    is_step_on_device = any(group.get("fused") or group.get("capturable") for group in optimizer.param_groups)
    has_tensor_step = any(cls.__module__.startswith("torch.optim.") for cls in type(optimizer).__mro__[:-2])
    optimizer.state.clear()
    for fragment, weight in fragments:
        flat = fragment.flat
        state = optimizer.state[flat]
        if weight.step is not None and weight.state:
            step = torch.tensor(weight.step, dtype=torch.float32, device=flat.device if is_step_on_device else "cpu")
            state["step"] = step if has_tensor_step else int(weight.step)
        for key, stored in weight.state.items():
            if key not in state:
                state[key] = torch.zeros_like(flat)
            stored.read_into(fragment.slice_flat(state[key]), fragment.start)


def load_checkpoint(
    path: Path,
    native: DeepSpeedEngine,
    scheduler: Scheduler | None,
    *,
    keep_hyperparameters: bool,
    scheduler_step_count: int | None = None,
) -> tuple[int, dict[str, Any]]:
    """Load the checkpoint into an engine that has not stepped, and return the global step and the `client_state`.

    Call it on all ranks. The scheduler loads the saved state if it is of the same type. Otherwise it is advanced by
    `scheduler_step_count` steps, by default the number of updates that the saved run applied.
    """
    optimizer = master_weights.get_torch_optimizer(native)
    with collectives.raise_on_all_ranks(f"Reading {path}", CheckpointError):
        if optimizer is None:
            raise CheckpointError(f"{path} is a checkpoint of a trainable engine, but this one is frozen.")
        checkpoint = ZeroCheckpoint(path)
        model_params, buffers = dict(native.module.named_parameters()), contents.get_persistent_buffers(native.module)
        saved_names = _match_names([*model_params, *buffers], checkpoint)
        params = {saved_names[name]: param for name, param in model_params.items()}
        names = {id(param): name for name, param in params.items()}
        groups = [[names[id(param)] for param in group] for group in master_weights.list_param_groups(native)]
        trained_names = [name for group in groups for name in group]
        if not checkpoint.has_named_state:
            checkpoint.assign_state_names(trained_names)
        if reason := _find_mismatch(checkpoint, params, set(trained_names)):
            raise CheckpointError(f"{path} is a checkpoint of another model: {reason}.")
        try:
            weights_by_group = [[checkpoint.trained[name] for name in group] for group in groups]
            hyperparameters = _select_hyperparameters(
                optimizer, weights_by_group, keep_hyperparameters=keep_hyperparameters
            )
        except CompatError as error:
            raise get_error_category(error)(f"{path} {error}.") from None

    training_state.free_gathered_params(native)
    with collectives.raise_on_all_ranks(f"Reading {path}", CheckpointError), torch.no_grad():
        for name in trained_names:
            checkpoint.trained[name].value.read_into(*training_state.get_working_slice(params[name]))
        fragments = [
            (fragment, checkpoint.trained[names[id(fragment.param)]])
            for fragment in master_weights.list_fragments(native)
        ]
        for fragment, weight in fragments:
            weight.value.read_into(fragment.slice_flat(fragment.flat), fragment.start)
        for name, buffer in buffers.items():
            if stored := checkpoint.buffers.get(saved_names[name]):
                buffer.copy_(stored.read())
        _load_optimizer_state(optimizer, fragments)
        scheduler_state = checkpoint.scheduler_state or {}
        if scheduler and not keep_hyperparameters and scheduler_state.keys() == scheduler.state_dict().keys():
            scheduler.load_state_dict(scheduler_state)
        elif scheduler:
            step_count = checkpoint.applied_step_count if scheduler_step_count is None else scheduler_step_count
            advance_scheduler(scheduler, step_count)
        for group, saved in zip(optimizer.param_groups, hyperparameters, strict=True):
            group.update(saved)
        training_state.restore_loss_scale(native, checkpoint.loss_scale)
    return checkpoint.global_step, checkpoint.client_state
