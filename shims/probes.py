"""Checks that an untested DeepSpeed release has the attributes that the adapter requires."""

from __future__ import annotations

import warnings
from functools import cache
from importlib import import_module
from operator import attrgetter

from dscompat._support.errors import DeepSpeedError, UntestedVersionWarning
from dscompat.shims.release import NEWEST_VERSION, OLDEST_VERSION, get_installed_version, is_tested

# Module -> required attributes. Names separated by "|" are alternatives.
REQUIRED_ATTRIBUTES = {
    "deepspeed.runtime.engine": (
        "DeepSpeedEngine.set_gradient_accumulation_boundary",
        "DeepSpeedEngine.get_global_grad_norm",
        "DeepSpeedEngine.was_step_applied",
    ),
    "deepspeed.runtime.zero.parameter_offload": (
        "FWD_MODULE_STACK",
        "DeepSpeedZeRoOffload.get_param_coordinator",
        "DeepSpeedZeRoOffload.pre_sub_module_forward_function",
        "DeepSpeedZeRoOffload._register_deepspeed_module|DeepSpeedZeRoOffload._register_hooks_recursively",
    ),
    "deepspeed.runtime.zero.partitioned_param_coordinator": (
        "PartitionedParameterCoordinator.reset_step",
        "PartitionedParameterCoordinator._invalidate_trace",
        "PartitionedParameterCoordinator.fetch_sub_module",
        "PartitionedParameterCoordinator.release_sub_module",
        "PartitionedParameterCoordinator._PartitionedParameterCoordinator__release_param",
    ),
    "deepspeed.runtime.zero.partition_parameters": ("ZeroParamStatus", "Init._remove_tensor_creation_wrappers"),
    "deepspeed.runtime.zero.stage3": ("DeepSpeedZeroOptimizer_Stage3.get_param_id",),
}


def _has_attribute(module: str, name: str) -> bool:
    try:
        attrgetter(name)(import_module(module))
    except (ImportError, AttributeError):
        return False
    return True


def find_missing_attributes() -> list[str]:
    """Return the entries of `REQUIRED_ATTRIBUTES` that the installed release lacks."""
    return [
        f"{module}.{requirement}"
        for module, requirements in REQUIRED_ATTRIBUTES.items()
        for requirement in requirements
        if not any(_has_attribute(module, name) for name in requirement.split("|"))
    ]


@cache
def check_release() -> None:
    """Warn once about an untested release, and raise for an unsupported one. DeepSpeed must be imported."""
    version = get_installed_version()
    if is_tested(version):
        return
    remedy = f"Run `pip install deepspeed=={NEWEST_VERSION}`."
    if version is None:
        raise DeepSpeedError(f"DeepSpeed was imported but is not installed, so its release is unknown. {remedy}")
    if version < OLDEST_VERSION:
        raise DeepSpeedError(
            f"DeepSpeed {version} is older than {OLDEST_VERSION}, the oldest supported release. {remedy}"
        )
    if missing := find_missing_attributes():
        raise DeepSpeedError(f"DeepSpeed {version} is untested and lacks {', '.join(missing)}. {remedy}")
    warnings.warn(
        f"dscompat is tested on DeepSpeed {OLDEST_VERSION} to {NEWEST_VERSION}, not on {version}. "
        "`dscompat doctor --verify` checks it against plain PyTorch.",
        UntestedVersionWarning,
        stacklevel=2,
    )
