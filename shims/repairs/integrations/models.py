"""Repairs to how transformers and PEFT handle sharded weights. Each applies only if the program imports the library."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from deepspeed.runtime.zero import partition_parameters
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.runtime.zero.partition_parameters import GatheredParameters, Init
from torch import nn

from dscompat._support.log import logger
from dscompat.shims.parameters import gather
from dscompat.shims.patching.edits import Original, PatchSet
from dscompat.shims.release import get_installed_version
from dscompat.shims.runtime.engines import is_sharded
from dscompat.shims.zero3 import sharded_init

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def _apply_once_imported(
    edits: PatchSet, owner: type, method: str, package: str, repair: Callable[[PatchSet], None]
) -> None:
    """Apply `repair` at the first call of `method` on `owner` that finds `package` imported."""
    apply_once = cache(repair)

    @edits.wrap(owner, method)
    def apply_before_call(original: Original, *args: Any, **kwargs: Any) -> object:
        if package in sys.modules:
            apply_once(edits)
        return original(*args, **kwargs)


def _is_unavailable(param: torch.Tensor) -> bool:
    return is_sharded(param) and gather.get_status(param) != "AVAILABLE"


def _get_undetected_init_context() -> Init | None:
    """Return the active `zero.Init` context if transformers has no ZeRO-3 config, else None."""
    has_zero3_config = import_module("transformers.integrations.deepspeed").is_deepspeed_zero3_enabled()
    return None if has_zero3_config else partition_parameters.top_level_context


def _patch_model_initialization(edits: PatchSet) -> None:
    model_class = import_module("transformers.modeling_utils").PreTrainedModel
    from_pretrained = vars(model_class)["from_pretrained"].__func__

    def load(cls: type[PreTrainedModel], /, *args: Any, **kwargs: Any) -> object:
        if (init_context := _get_undetected_init_context()) is None or not get_installed_version("accelerate"):
            return from_pretrained(cls, *args, **kwargs)
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "zero_optimization": {"stage": 3},
            "bf16": {"enabled": init_context.dtype == torch.bfloat16},
            "fp16": {"enabled": init_context.dtype == torch.float16},
        }
        with sharded_init.set_transformers_config(config):
            return from_pretrained(cls, *args, **kwargs)

    edits.set(model_class, "from_pretrained", classmethod(wraps(from_pretrained)(load)))

    @edits.wrap(model_class, "_initialize_weights")
    def initialize(original: Original, self: PreTrainedModel, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        # With a ZeRO-3 config, transformers gathers the weights that it writes, except to zero a padding row.
        needs_gather = _get_undetected_init_context() is not None or getattr(module, "padding_idx", None) is not None
        owners = [] if not needs_gather or getattr(module, "_is_hf_initialized", False) else [module]
        unavailable_params = [
            param for owner in owners for param in owner.parameters(recurse=False) if _is_unavailable(param)
        ]
        with GatheredParameters(
            [param for param in unavailable_params if not getattr(param, "_is_hf_initialized", False)], modifier_rank=0
        ):
            original(self, module, *args, **kwargs)


def support_transformers_in_zero_init(edits: PatchSet) -> None:
    """Give transformers a ZeRO-3 config inside a user's `zero.Init`, and gather the weights that it initializes.

    With all releases, transformers does not detect that context, so it initializes and loads empty tensors.
    """
    _apply_once_imported(edits, Init, "__enter__", "transformers", _patch_model_initialization)


def _patch_generate(edits: PatchSet) -> None:
    mixin = import_module("transformers.generation.utils").GenerationMixin
    signature = inspect.signature(mixin.generate)

    @edits.wrap(mixin, "generate")
    def generate(original: Original, self: PreTrainedModel, *args: Any, **kwargs: Any) -> object:
        bound = signature.bind(self, *args, **kwargs)
        if _is_sharded_over_all_ranks(self):
            if bound.arguments.get("synced_gpus") is False:
                logger.warning_once(
                    "`synced_gpus` is enabled: with sharded weights, the job would hang when one rank finishes first."
                )
            bound.arguments["synced_gpus"] = True
            return original(*bound.args, **bound.kwargs)
        return original(self, *args, **kwargs)


def _is_sharded_over_all_ranks(model: PreTrainedModel) -> bool:
    sharded_param = next(filter(_is_unavailable, model.parameters()), None)
    return (
        sharded_param is not None and dist.get_world_size(sharded_param.ds_process_group) == dist.get_world_size() > 1
    )


def synchronize_generation(edits: PatchSet) -> None:
    """Pass `synced_gpus=True` to `generate` if the weights are sharded over all ranks.

    With all releases, `generate` waits for the other ranks by default only if transformers has a ZeRO-3 config.
    """
    _apply_once_imported(
        edits, DeepSpeedZeRoOffload, "setup_zero_stage3_hooks", "transformers.generation.utils", _patch_generate
    )


def _patch_peft_state_dict(edits: PatchSet) -> None:
    @edits.wrap(import_module("peft.peft_model"), "get_peft_model_state_dict")
    def get_state_dict(
        original: Original,
        model: nn.Module,
        state_dict: dict[str, torch.Tensor] | None = None,
        adapter_name: str = "default",
        **kwargs: Any,
    ) -> object:
        adapter_state = original(model, state_dict, adapter_name, **kwargs)
        for key, full_tensor in (state_dict or {}).items():
            name = key.replace(f".modules_to_save.{adapter_name}.", ".")
            if name != key and name in adapter_state:
                adapter_state[name] = full_tensor
        return adapter_state


def save_gathered_modules(edits: PatchSet) -> None:
    """Save PEFT's `modules_to_save` from the gathered state dict.

    PEFT 0.15.0 reads them from the sharded model instead of its `state_dict` argument, so it saves empty tensors.
    """
    _apply_once_imported(edits, DeepSpeedZeRoOffload, "setup_zero_stage3_hooks", "peft", _patch_peft_state_dict)
