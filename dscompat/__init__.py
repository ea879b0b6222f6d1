"""A stable API over every supported DeepSpeed release.

Importing the package loads neither torch nor DeepSpeed, and patches nothing.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dscompat._support.errors import (
    CheckpointError,
    CompatError,
    ConfigError,
    DataError,
    DeepSpeedError,
    DistributedError,
    ModelError,
    RolloutError,
    TrainingError,
    UntestedVersionWarning,
)

if TYPE_CHECKING:
    from dscompat._adapter.detection import Fault, Stack, detect
    from dscompat._adapter.engine import Engine
    from dscompat._adapter.functions import (
        disable_no_sync,
        full_state_dict,
        gather_params,
        register_hooks,
        remove_hooks,
        reset_trace_cache,
        unwrap_for_generation,
    )
    from dscompat._adapter.initialization import init_distributed, initialize, zero_init
    from dscompat._adapter.patch import Patch, patch, repair_next_import

__version__ = "0.3.0"
__all__ = [
    "CheckpointError",
    "CompatError",
    "ConfigError",
    "DataError",
    "DeepSpeedError",
    "DistributedError",
    "Engine",
    "Fault",
    "ModelError",
    "Patch",
    "RolloutError",
    "Stack",
    "TrainingError",
    "UntestedVersionWarning",
    "detect",
    "disable_no_sync",
    "full_state_dict",
    "gather_params",
    "init_distributed",
    "initialize",
    "patch",
    "register_hooks",
    "remove_hooks",
    "repair_next_import",
    "reset_trace_cache",
    "unwrap_for_generation",
    "zero_init",
]

# The modules that do not import torch come first, so that accessing their names does not load it.
_MODULES = ("detection", "patch", "functions", "engine", "initialization")


def __getattr__(name: str) -> Any:
    if name in __all__:
        for module_name in _MODULES:
            module = import_module(f"dscompat._adapter.{module_name}")
            if hasattr(module, name):
                globals()[name] = getattr(module, name)
                return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
