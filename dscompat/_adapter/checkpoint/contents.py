"""The parts of a model and an optimizer that a checkpoint contains."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from dscompat.shims.runtime import master_weights, training_state

if TYPE_CHECKING:
    from dscompat.shims.runtime.engines import DeepSpeedEngine

# Parameter group keys that are not saved: the parameters, and the kernel selection, which depends on the machine.
UNSAVED_GROUP_KEYS = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")


def list_fragments(native: DeepSpeedEngine) -> list[master_weights.Fragment]:
    """Return this rank's fragments of the trained weights.

    For a frozen engine, return those of all weights, because a write such as a moving average can change any of them.
    """
    return (
        master_weights.list_fragments(native)
        if master_weights.get_torch_optimizer(native)
        else training_state.list_frozen_fragments(native)
    )


def get_persistent_buffers(module: nn.Module) -> dict[str, Tensor]:
    """Return the persistent buffers of `module` and its submodules, by name."""
    return {
        f"{prefix}.{name}".lstrip("."): buffer
        for prefix, submodule in module.named_modules()
        for name, buffer in submodule.named_buffers(recurse=False)
        if name not in submodule._non_persistent_buffers_set
    }


def sample_frozen_weights(module: nn.Module, trained_names: set[str]) -> dict[str, list[Any]]:
    """Return the value and dtype of each frozen weight's first element, which identify the base model.

    Rank 0 always holds that element.
    """
    sample = {}
    for name, param in module.named_parameters():
        shard, _ = training_state.get_working_slice(param)
        if name not in trained_names and shard.numel():
            sample[name] = [float(shard[0]), str(shard.dtype)]
    return sample
