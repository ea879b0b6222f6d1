"""Creation and stepping of a DeepSpeed engine through the calls that behave identically on all releases.

DeepSpeed runs with `gradient_accumulation_steps=1` and explicit accumulation boundaries. The caller scales the loss.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dscompat._support.errors import ConfigError, ModelError
from dscompat._support.log import logger
from dscompat.shims.check import checker
from dscompat.shims.parameters import fp32_names, fp32_weights
from dscompat.shims.patching.options import CheckMode
from dscompat.shims.patching.registry import load_deepspeed
from dscompat.shims.runtime import master_weights, training_state
from dscompat.shims.runtime.engines import find_engines, get_parameter_offload, is_sharded, register_engine
from dscompat.shims.zero3 import experts, hooks, resident_parameters
from dscompat.shims.zero3.fetch_plan import plan_fetching

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine


def _cast_parameters(model: nn.Module, dtype: torch.dtype, stage: int) -> None:
    """Cast the unsharded floating-point parameters to `dtype`, and validate the sharded ones.

    From 0.19.2 DeepSpeed casts nothing in a partly sharded model, so a new adapter would stay in fp32.
    """
    for name, param in model.named_parameters():
        if not is_sharded(param):
            if param.is_floating_point():
                param.data = param.data.to(dtype)
        elif stage != 3:
            raise ConfigError(f"'{name}' is sharded, but 'zero_optimization.stage' is {stage}. Use stage 3.")
        elif param.dtype != dtype:
            problem = f"'{name}' was sharded as {param.dtype}, but the config requires {dtype}."
            raise ConfigError(f"{problem} Load the model with dtype={dtype}.")


def _remove_optimizer_settings(config: dict[str, Any]) -> None:
    """Adapt `config` to a frozen model. DeepSpeed accepts an engine without an optimizer only at stages 0 and 3."""
    zero = config["zero_optimization"]
    for section, key in (
        (config, "optimizer"),
        (config, "scheduler"),
        (zero, "offload_optimizer"),
        (zero, "cpu_offload"),
    ):
        section.pop(key, None)
    if zero["stage"] != 3:
        config["zero_optimization"] = {"stage": 0}


def create_engine(
    model: nn.Module,
    config: dict[str, Any],
    dtype: torch.dtype,
    optimizer: Optimizer | None,
    *,
    trainable: bool,
    blocks: Sequence[nn.Module],
    keep_resident: bool,
    is_prefetch_auto: bool,
    check: CheckMode = "off",
) -> DeepSpeedEngine:
    """Create a DeepSpeed engine for `model`. `config` must come from `adapt_config`, and is not modified.

    `blocks`, `keep_resident` and `is_prefetch_auto` apply at stage 3; see `plan_fetching`.
    """
    deepspeed = load_deepspeed()
    if isinstance(model, deepspeed.DeepSpeedEngine) or (
        hasattr(model, "ds_inflight_param_registry") and find_engines(model.parameters())
    ):
        raise ModelError("This model already belongs to a DeepSpeed engine. Use that engine, or a new model.")
    config = copy.deepcopy(config)
    config["gradient_accumulation_steps"] = 1
    config.pop("train_batch_size", None)
    if not trainable:
        _remove_optimizer_settings(config)
    if config["zero_optimization"].pop("compute_grad_norm", True) is False:
        logger.warning_once(
            "'compute_grad_norm' is enabled: an Engine needs the norm to report it and to skip updates."
        )
    stage = config["zero_optimization"]["stage"]
    fp32_tensors = fp32_names.find_fp32_tensors(model, dtype)
    fp32_weights.save_exact_values([param for param in model.parameters() if param in fp32_tensors], dtype)
    fp32_buffers = {name: buffer.data for name, buffer in model.named_buffers() if buffer in fp32_tensors}
    _cast_parameters(model, dtype, stage)
    fetch_plan = None
    if stage == 3:
        fetch_plan = plan_fetching(model, config["zero_optimization"], blocks, keep_resident, is_prefetch_auto)
        if fetch_plan.warning:
            logger.warning_once(fetch_plan.warning)
    elif stage > 0:
        experts.ensure_all_gradients(model)
    params = [param for param in model.parameters() if param.requires_grad] if trainable and optimizer is None else None
    engine = deepspeed.initialize(model=model, config=config, optimizer=optimizer, model_parameters=params)[0]
    # DeepSpeed does not move the buffers of a sharded model to the device, and up to 0.19.1 casts the buffers of an
    # unsharded model to 16 bits.
    for name, buffer in model.named_buffers():
        buffer.data = fp32_buffers.get(name, buffer.data).to(engine.device)
    fp32_weights.install_hooks(engine)
    hooks.move_recorder_hooks_last(model)
    register_engine(engine)
    checker.attach_checker(engine, check)
    if fetch_plan is not None and fetch_plan.keeps_residents:
        resident_parameters.make_resident(get_parameter_offload(engine), fetch_plan.residents)
    return engine


def set_accumulation_boundary(engine: DeepSpeedEngine, is_boundary: bool) -> None:
    """Declare whether the next backward is the last one before an optimizer step."""
    engine.set_gradient_accumulation_boundary(is_boundary)


def _compute_grad_norm(engine: DeepSpeedEngine) -> float:
    norms = [torch.linalg.vector_norm(param.grad) for param in engine.module.parameters() if param.grad is not None]
    return float(torch.linalg.vector_norm(torch.stack(norms))) if norms else 0.0


def apply_gradients(engine: DeepSpeedEngine) -> float | None:
    """Apply the accumulated gradients. Return their norm before clipping, or None if they were not finite."""
    # Stage 0 in fp32 has no optimizer wrapper, and therefore reports no norm.
    computed_norm = (
        _compute_grad_norm(engine) if engine.optimizer is master_weights.get_torch_optimizer(engine) else None
    )
    # `FP16_UnfusedOptimizer` reports the norm of the loss-scaled gradients.
    is_scaled = type(engine.optimizer).__name__ == "FP16_UnfusedOptimizer"
    scale = training_state.get_loss_scaler(engine).cur_scale if is_scaled else 1
    engine.step()
    resident_parameters.gather_residents(engine.module)
    fp32_weights.refresh_exact_values(engine)
    if not engine.was_step_applied():
        return None
    norm: Tensor | float = engine.get_global_grad_norm() if computed_norm is None else computed_norm
    return float(norm) / scale
