"""Repairs to the start-up and tensor constructors of `zero.Init`, and to the cleanup of a destroyed engine."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero import parameter_offload, partition_parameters
from deepspeed.runtime.zero.partition_parameters import Init
from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator

from dscompat.shims.patching.edits import Original, PatchSet

_DEFAULT_DTYPE_ATTRIBUTE = "_dscompat_default_dtype"


def keep_explicit_dtypes(edits: PatchSet) -> None:
    """Keep an explicit `dtype` argument of tensor constructors inside `zero.Init`.

    Up to 0.20.2 every new floating-point tensor is cast, even `arange(dtype=torch.float32)` for a rotary table.
    Parameters are still cast, because stage 3 stores them all in one buffer.
    """

    @edits.wrap(partition_parameters, "zero_wrapper_for_fp_tensor_constructor")
    def wrap_constructor(
        original: Original, constructor: Original, target_fp_dtype: torch.dtype | None, **options: Any
    ) -> Callable[..., object]:
        casting_constructor = original(constructor, target_fp_dtype, **options)

        def construct(*args: Any, **kwargs: Any) -> object:
            dtype = kwargs.get("dtype")
            selected_constructor = (
                casting_constructor
                if dtype is None or target_fp_dtype is None
                else original(constructor, dtype, **options)
            )
            return selected_constructor(*args, **kwargs)

        setattr(construct, _DEFAULT_DTYPE_ATTRIBUTE, target_fp_dtype)
        return construct

    @edits.wrap(Init, "_convert_to_deepspeed_param")
    def convert(original: Original, self: Init, param: torch.Tensor) -> object:
        if (dtype := getattr(torch.empty, _DEFAULT_DTYPE_ATTRIBUTE, None)) and param.is_floating_point():
            param.data = param.data.to(dtype)
        return original(self, param)


def start_process_group_first(edits: PatchSet) -> None:
    """Initialize the process group before `zero.Init` validates the config.

    All releases check the batch size first, against a world size of 1.
    """
    signature = inspect.signature(Init.__init__)

    @edits.wrap(Init, "__init__")
    def init(original: Original, *args: Any, **kwargs: Any) -> None:
        if signature.bind(*args, **kwargs).arguments.get("enabled", True) and not deepspeed.comm.is_initialized():
            deepspeed.init_distributed()
        original(*args, **kwargs)


def _remove_references(engine: DeepSpeedEngine) -> None:
    optimizer, module = vars(engine).get("optimizer"), engine._modules.get("module")
    if module is None:
        return
    for name in ("module_forward_pre_hook", "module_forward_post_hook"):
        if (hook := vars(engine).get(name)) is not None:
            hook.remove()
    for name in ("_dscompat_checker", "_dscompat_write_detector"):
        vars(engine).pop(name, None)
    for param in module.parameters():
        # A later engine may be using the model.
        for name in [name for name, value in vars(param).items() if value is optimizer is not None]:
            delattr(param, name)
    if type(optimizer).__name__ in ("DeepSpeedZeroOptimizer_Stage3", "DeepSpeedZeRoOffload"):
        with suppress(ValueError):
            parameter_offload.FWD_MODULE_STACK.remove(module)
        for method in vars(PartitionedParameterCoordinator).values():
            getattr(method, "cache_clear", lambda: None)()


def free_destroyed_engines(edits: PatchSet) -> None:
    """Remove the references to the optimizer when an engine is destroyed.

    Up to 0.19.9 the model's parameters and hooks, and two global caches, keep it alive.
    """

    @edits.wrap(DeepSpeedEngine, "destroy")
    def destroy(original: Original, self: DeepSpeedEngine) -> None:
        original(self)
        if "_dscompat_destroyed" not in vars(self) and "_modules" in vars(self):
            vars(self)["_dscompat_destroyed"] = True  # `__del__` calls it again
            _remove_references(self)
