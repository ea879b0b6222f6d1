"""Construction of the learning-rate scheduler that a config's `scheduler` section specifies."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from dscompat._support.errors import ConfigError


def build_scheduler(section: dict[str, Any], optimizer: Optimizer) -> Any:
    """Build the DeepSpeed or torch scheduler that `section` specifies. DeepSpeed's is not an `LRScheduler`."""
    lr_schedules = import_module("deepspeed.runtime.lr_schedules")
    name = str(section.get("type"))
    scheduler_class = getattr(lr_schedules if name in lr_schedules.VALID_LR_SCHEDULES else lr_scheduler, name, None)
    if scheduler_class is None:
        valid_names = ", ".join(lr_schedules.VALID_LR_SCHEDULES)
        raise ConfigError(f"'scheduler.type' is {name}; use one of {valid_names}, or a torch scheduler.")
    settings = dict(section.get("params", {}))
    if name in ("WarmupLR", "WarmupDecayLR"):
        # Older releases default to 0.001, newer ones to the optimizer's learning rate.
        settings.setdefault("warmup_max_lr", [group["lr"] for group in optimizer.param_groups])
    try:
        return scheduler_class(optimizer, **settings)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"'scheduler.params': {error}") from None
