"""Construction of an engine's optimizer and scheduler, from arguments or from the config's sections."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from dscompat._support.errors import ConfigError
from dscompat._support.log import logger
from dscompat.shims.runtime import lr_schedules


class Scheduler(Protocol):
    """The methods that an engine needs of a learning rate scheduler. Those of torch and DeepSpeed have them."""

    def step(self) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: dict[str, Any], /) -> None: ...


def _build_adamw(params: Iterable[nn.Parameter], **settings: Any) -> Optimizer:
    # Fused kernels ship with torch, so nothing is compiled. From 2.4 they also run on a CPU, which offload requires.
    return torch.optim.AdamW(params, **{"fused": torch.__version__ >= "2.4" or None, **settings})


def _build_from_section(section: dict[str, Any], params: list[nn.Parameter]) -> Optimizer | None:
    """Build the torch equivalent of an `optimizer` section, or return None for a type that only DeepSpeed has."""
    optimizer_type, settings = str(section.get("type", "")).lower(), dict(section.get("params", {}))
    if not optimizer_type:
        raise ConfigError("'optimizer.type' is missing.")
    if optimizer_type not in ("adam", "adamw", "sgd"):
        return None
    if "lr" not in settings:
        raise ConfigError("'optimizer.params.lr' must be a number; only a trainer can resolve \"auto\".")
    is_decoupled = settings.pop("adam_w_mode", True) or optimizer_type == "adamw"
    settings.pop("torch_adam", None)
    known_settings = inspect.signature(torch.optim.SGD if optimizer_type == "sgd" else torch.optim.Adam).parameters
    for key in settings.keys() - known_settings.keys():
        raise ConfigError(f"'optimizer.params.{key}' is not a setting of {section['type']}.")
    if "betas" in settings:
        settings["betas"] = tuple(settings["betas"])
    build = torch.optim.SGD if optimizer_type == "sgd" else _build_adamw if is_decoupled else torch.optim.Adam
    try:
        return build(params, **{"weight_decay": 0.0, **settings})
    except (TypeError, ValueError) as error:
        raise ConfigError(f"'optimizer.params': {error}") from None


def resolve_optimizer(model: nn.Module, config: dict[str, Any], user_optimizer: Optimizer | None) -> Optimizer | None:
    """Return the torch optimizer for `model`, or None if DeepSpeed has to build it.

    The `optimizer` section is removed from `config`, unless the result is None.
    """
    trainable_params = [param for param in model.parameters() if param.requires_grad]
    if not trainable_params:
        raise ConfigError("the model has no trainable parameter. For a frozen model pass trainable=False.")
    if user_optimizer is not None:
        if "optimizer" in config:
            raise ConfigError("'optimizer' in the config conflicts with the optimizer argument. Remove one of them.")
        model_param_ids = {id(param) for param in model.parameters()}
        for group in user_optimizer.param_groups:
            if any(id(param) not in model_param_ids for param in group["params"]):
                raise ConfigError("the optimizer holds a parameter that does not belong to the model.")
            # Stage 3 skips a group of frozen parameters, and gives the next group its settings.
            group["params"] = [param for param in group["params"] if param.requires_grad]
        return user_optimizer
    if "optimizer" not in config:
        logger.warning_once("no optimizer was passed or configured, so torch's AdamW is used with its defaults.")
        return _build_adamw(trainable_params)
    if optimizer := _build_from_section(config["optimizer"], trainable_params):
        del config["optimizer"]
    return optimizer


def build_scheduler(
    optimizer: Optimizer,
    section: dict[str, Any] | None,
    user_scheduler: Scheduler | Callable[[Optimizer], Scheduler] | None,
) -> Scheduler | None:
    """Return the scheduler that `section` describes, or else `user_scheduler`, which is called if it is a factory."""
    if section is not None:
        return lr_schedules.build_scheduler(section, optimizer)
    return user_scheduler(optimizer) if callable(user_scheduler) else user_scheduler
