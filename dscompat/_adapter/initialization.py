"""Initialization of the process group, of sharded models and of engines."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from dscompat._adapter.engine import Engine
from dscompat._adapter.optimizer import Scheduler, build_scheduler, resolve_optimizer
from dscompat._support import collectives, deepspeed_config, launcher_environment
from dscompat._support.errors import ConfigError, DeepSpeedError
from dscompat._support.precision import DTYPES
from dscompat.shims import config_keys, distributed, driver
from dscompat.shims.patching import options
from dscompat.shims.runtime import master_weights
from dscompat.shims.zero3 import sharded_init


def _find_hidden_size(model: nn.Module) -> int | None:
    for module in model.modules():
        config = vars(module).get("config")
        for candidate in (config, getattr(config, "text_config", None)):
            if isinstance(size := getattr(candidate, "hidden_size", None), int):
                return size
    return None


def _get_model_precision(model: nn.Module) -> str:
    """Return the model's precision name. A model with any 16-bit parameter is 16-bit, even with an fp32 adapter."""
    dtypes = {param.dtype for param in model.parameters()}
    return next((name for name in ("bf16", "fp16") if DTYPES[name] in dtypes), "fp32")


def _prepare_config(
    source: deepspeed_config.ConfigSource, *, dtype: str = "fp32", hidden_size: int | None = None
) -> tuple[dict[str, Any], torch.dtype]:
    """Start the process group, and return the config resolved for the installed release, and its dtype."""
    config = deepspeed_config.read_config(source)
    init_distributed()
    with deepspeed_config.add_error_context(source):
        config = deepspeed_config.resolve_config(
            config, world_size=collectives.get_world_size(), dtype=dtype, hidden_size=hidden_size
        )
        config = config_keys.adapt_config(config)
        precision = deepspeed_config.get_precision(config)
        if not distributed.is_dtype_supported(DTYPES[precision]):
            raise DeepSpeedError(f"'{precision}.enabled' is true, but DeepSpeed cannot run {precision} on this device.")
    return config, DTYPES[precision]


def init_distributed(*, timeout: timedelta | None = None) -> torch.device:
    """Start the default process group as `initialize` does, unless it is already running. Call it on all ranks.

    The tasks of `srun` or `mpirun` become the ranks of one run.

    Args:
        timeout: The timeout of the group's collectives, or None for the default.

    Returns:
        This rank's device.

    Raises:
        DistributedError: The launcher's environment variables are invalid or incomplete.
    """
    launcher_environment.export_rank_variables()
    distributed.init_process_group(timeout)
    return distributed.get_device()


@contextmanager
def zero_init(config: deepspeed_config.ConfigSource) -> Iterator[None]:
    """Build or load models in the config's precision, and at stage 3 shard them as they are created.

    Call it on all ranks. It starts the process group if necessary.

    Args:
        config: A DeepSpeed config as a mapping, the path of a JSON file, or a preset name such as "zero3".

    Raises:
        ConfigError: The config cannot be read, or is invalid.
        DeepSpeedError: DeepSpeed is not installed, or cannot run the config on this device.
    """
    with sharded_init.configure_model_init(*_prepare_config(config)):
        yield


def initialize(
    model: nn.Module,
    config: deepspeed_config.ConfigSource,
    *,
    optimizer: Optimizer | None = None,
    lr_scheduler: Scheduler | Callable[[Optimizer], Scheduler] | None = None,
    trainable: bool = True,
    blocks: Iterable[nn.Module] = (),
    keep_resident: bool = False,
    check: options.CheckMode = "warn",
) -> Engine:
    """Wrap a model in an `Engine`. Call it on all ranks.

    It starts the process group if necessary. The repairs stay active in this process after the first call.

    Args:
        model: The module to train or evaluate.
        config: A DeepSpeed config as a mapping, the path of a JSON file, or a preset name such as "zero3".
        optimizer: A torch optimizer of the model's parameters. The default is built from the config's `optimizer`
            section, or is torch's AdamW if there is none.
        lr_scheduler: A scheduler of `optimizer`, or a function that takes the optimizer and returns a scheduler.
            The default is built from the config's `scheduler` section, if there is one.
        trainable: If False, freeze the model and create an engine without an optimizer.
        blocks: Modules that stage 3 gathers with one all-gather each, such as decoder layers.
        keep_resident: At stage 3, keep weights gathered between passes, up to `stage3_max_live_parameters`.
        check: What a mismatch in the gradient check does: "warn", "strict" or "off".

    Returns:
        The engine.

    Raises:
        ConfigError: An argument or the config is invalid, or they conflict.
        DeepSpeedError: DeepSpeed is not installed, or cannot run the config on this device.
    """
    check = options.resolve_check_mode(options.parse_check_mode(check))
    if not isinstance(model, nn.Module):
        raise ConfigError(f"'model' must be a torch.nn.Module, not {type(model).__name__}.")
    if not trainable and (optimizer is not None or lr_scheduler is not None):
        raise ConfigError("'optimizer' and 'lr_scheduler' must be None for a frozen engine (trainable=False).")
    resolved, dtype = _prepare_config(config, dtype=_get_model_precision(model), hidden_size=_find_hidden_size(model))
    scheduler_section = resolved.pop("scheduler", None)
    gather_options: dict[str, Any] = {"blocks": list(blocks), "keep_resident": keep_resident}
    gather_options["is_prefetch_auto"] = deepspeed_config.is_prefetch_auto(deepspeed_config.read_config(config))
    if not trainable:
        model.requires_grad_(False).eval()
        return Engine(driver.create_engine(model, resolved, dtype, None, trainable=False, **gather_options), 1, None)
    with deepspeed_config.add_error_context(config):
        if scheduler_section is not None and lr_scheduler is not None:
            raise ConfigError("'scheduler' in the config conflicts with the lr_scheduler argument. Remove one of them.")
        optimizer = resolve_optimizer(model, resolved, optimizer)
    native = driver.create_engine(model, resolved, dtype, optimizer, trainable=True, check=check, **gather_options)
    torch_optimizer = master_weights.get_torch_optimizer(native)
    assert torch_optimizer is not None
    initial_learning_rates = [group["lr"] for group in torch_optimizer.param_groups]
    with deepspeed_config.add_error_context(config):
        scheduler = build_scheduler(torch_optimizer, scheduler_section, lr_scheduler)
    return Engine(native, resolved["gradient_accumulation_steps"], scheduler, initial_learning_rates)
