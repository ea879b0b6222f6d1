"""Repairs to the ops that DeepSpeed compiles on first use."""

from __future__ import annotations

import time
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.git_version_info import installed_ops
from deepspeed.ops.op_builder.builder import OpBuilder
from deepspeed.runtime.engine import DeepSpeedEngine

from dscompat._support.errors import DeepSpeedError
from dscompat._support.log import logger
from dscompat.shims.patching.edits import Original, PatchSet, override_attributes

_BUILD_TIMEOUT_SECONDS = 1800


def _get_cpp_extension() -> ModuleType:
    """Return `torch.utils.cpp_extension`. It is imported on first use, because it loads setuptools."""
    return import_module("torch.utils.cpp_extension")


def _is_toolkit_missing() -> bool:
    """Return whether a CUDA device lacks `nvcc`. A CUDA runtime image has a CUDA_HOME without it."""
    if get_accelerator().device_name() != "cuda" or torch.version.hip:
        return False
    cuda_home = _get_cpp_extension().CUDA_HOME
    return cuda_home is None or not Path(cuda_home, "bin", "nvcc").exists()


def use_torch_adam_without_toolkit(edits: PatchSet) -> None:
    """Set the `torch_adam` option if the CUDA toolkit is missing.

    In all releases Adam in the config selects the FusedAdam op, which must be compiled. torch's Adam computes the same
    update.
    """

    @edits.wrap(DeepSpeedEngine, "_configure_basic_optimizer")
    def configure(original: Original, self: DeepSpeedEngine, *args: Any, **kwargs: Any) -> object:
        options = dict(self.optimizer_params() or {})
        needs_build = not (self.zero_use_cpu_optimizer() or installed_ops.get("fused_adam"))
        is_fused_adam = self.optimizer_name() in ("adam", "adamw") and not options.get("torch_adam")
        # torch's Adam always corrects the bias.
        if not (is_fused_adam and needs_build and options.pop("bias_correction", True) and _is_toolkit_missing()):
            return original(self, *args, **kwargs)
        logger.warning_once("the CUDA toolkit is missing, so the config's optimizer runs on torch's Adam.")
        options = {"weight_decay": 0.0, **options, "torch_adam": True}  # torch's AdamW has a different default
        with override_attributes(self, optimizer_params=lambda: options):
            return original(self, *args, **kwargs)


def build_cpu_ops_without_toolkit(edits: PatchSet) -> None:
    """Build the CPU optimizers without CUDA if the toolkit is missing.

    Up to 0.19.7 they link to CUDA whenever a GPU is present. ZeRO calls only their CPU functions.
    """

    @edits.wrap(import_module(OpBuilder.__module__).TorchCPUOpBuilder, "jit_load")
    def build(original: Original, self: OpBuilder, *args: Any, **kwargs: Any) -> object:
        if not _is_toolkit_missing():
            return original(self, *args, **kwargs)
        with (
            override_attributes(torch.cuda, is_available=lambda: False),
            override_attributes(_get_cpp_extension(), CUDA_HOME=None),
        ):
            return original(self, *args, **kwargs)


def use_torch_cpp_standard(edits: PatchSet) -> None:
    """Remove the `-std=` flags from the compiler options of ops.

    Up to 0.19.9 DeepSpeed passes `-std=c++17`, which overrides the standard that torch sets for its headers.
    """

    def load(original: Original, *args: Any, **kwargs: Any) -> object:
        for key in ("extra_cflags", "extra_cuda_cflags"):
            if kwargs.get(key):
                kwargs[key] = [flag for flag in kwargs[key] if not flag.startswith("-std=")]
        return original(*args, **kwargs)

    @edits.wrap(OpBuilder, "jit_load")
    def build(original: Original, self: OpBuilder, *args: Any, **kwargs: Any) -> object:
        cpp_extension = _get_cpp_extension()
        with override_attributes(cpp_extension, load=partial(load, cpp_extension.load)):
            return original(self, *args, **kwargs)


def report_stale_lock(edits: PatchSet) -> None:
    """Report a build lock file that predates the repair, and raise an error if its age exceeds the build timeout.

    torch waits indefinitely for the lock file of a killed build. The file is not deleted, because a running job may
    hold it.
    """
    start_time = time.time()

    @edits.wrap(OpBuilder, "jit_load")
    def build(original: Original, self: OpBuilder, *args: Any, **kwargs: Any) -> object:
        lock_path = Path(_get_cpp_extension()._get_build_directory(self.name, False)) / "lock"
        with suppress(FileNotFoundError):
            if (age_seconds := start_time - lock_path.stat().st_mtime) > _BUILD_TIMEOUT_SECONDS:
                raise DeepSpeedError(
                    f"The stale lock file {lock_path} of a killed build would block this build. Delete it."
                )
            if age_seconds > 0:
                logger.warning_once(
                    f"waiting for the build lock file {lock_path}. Delete it unless another job is compiling."
                )
        return original(self, *args, **kwargs)
