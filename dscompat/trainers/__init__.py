"""RLHF trainers on the dscompat adapter, with TRL's names for arguments, settings and metrics."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dscompat import repair_next_import
from dscompat.config.methods import (
    CPOConfig,
    DPOConfig,
    GKDConfig,
    GRPOConfig,
    KTOConfig,
    ORPOConfig,
    PPOConfig,
    RewardConfig,
    RLOOConfig,
    SFTConfig,
)
from dscompat.trainers.hf_compat import trl_helpers

if TYPE_CHECKING:
    from dscompat.trainers.api import (
        CPOTrainer,
        DPOTrainer,
        GKDTrainer,
        GRPOTrainer,
        KTOTrainer,
        ORPOTrainer,
        PPOTrainer,
        RewardTrainer,
        RLOOTrainer,
        SFTTrainer,
    )

__all__ = [
    "CPOConfig",
    "CPOTrainer",
    "DPOConfig",
    "DPOTrainer",
    "GKDConfig",
    "GKDTrainer",
    "GRPOConfig",
    "GRPOTrainer",
    "KTOConfig",
    "KTOTrainer",
    "ORPOConfig",
    "ORPOTrainer",
    "PPOConfig",
    "PPOTrainer",
    "RLOOConfig",
    "RLOOTrainer",
    "RewardConfig",
    "RewardTrainer",
    "SFTConfig",
    "SFTTrainer",
]
repair_next_import()


def __getattr__(name: str) -> Any:
    if name in trl_helpers.NAMES:
        return trl_helpers.load_helper(name)
    # Trainers load torch, which the command line's help must not wait for.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("dscompat.trainers.api"), name)
