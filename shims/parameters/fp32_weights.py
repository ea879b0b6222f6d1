"""Weights that stay in fp32 in a 16-bit model, which most releases and stages do not support.

DeepSpeed receives such a weight rounded to 16 bits, and trains it like any other. Each rank keeps a full copy of its
fp32 master weight, which the model reads during the forward and backward passes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dscompat._support.errors import ConfigError
from dscompat._support.log import logger
from dscompat.shims.parameters import gather
from dscompat.shims.runtime import master_weights
from dscompat.shims.runtime.engines import is_sharded

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

_EXACT_VALUE = "_dscompat_fp32"
_running_module_ids: set[int] = set()  # the ids of the modules whose forward or backward is running


def cast_in_place(tensor: Tensor, dtype: torch.dtype) -> None:
    """Cast `tensor` to `dtype` in place, including its shards if it is sharded."""
    if is_sharded(tensor):
        if tensor.ds_tensor.final_location == "nvme":
            raise ConfigError("`offload_param` cannot put this model's fp32 weights on NVMe. Use device 'cpu'.")
        for shard in (tensor.ds_tensor, getattr(tensor, "ds_secondary_tensor", None)):
            if shard is not None:
                rounded = shard.data.to(dtype)
                shard.data = rounded.pin_memory() if shard.is_pinned() else rounded
    tensor.data = tensor.data.to(dtype)


def get_exact_value(param: Tensor) -> Tensor:
    """Return the value of a parameter, in fp32 if the engine keeps that parameter in fp32.

    Elements that were written since the last update return the written value.

    Args:
        param: An unsharded or gathered parameter. For a sharded one, only the dtype of the result is meaningful.

    Returns:
        A detached tensor. It shares storage with `param` unless the parameter is kept in fp32.
    """
    rounded = param.detach()
    exact = getattr(param, _EXACT_VALUE, None)
    if exact is None:
        return rounded
    if exact.shape != rounded.shape:  # sharded, so only the dtype is meaningful
        return rounded.float()
    return torch.where(exact.to(rounded.dtype) == rounded, exact, rounded.float())


class _ExactValue(torch.autograd.Function):
    """Returns the fp32 value of a parameter, and passes the gradient to the rounded parameter."""

    @staticmethod
    def forward(ctx: Any, param: Tensor) -> Tensor:
        ctx.dtype = param.dtype
        return get_exact_value(param)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.to(ctx.dtype)


def _read_parameter(name: str, module: nn.Module) -> Tensor | None:
    if name not in module._parameters:  # torch's parametrize, which PEFT uses, removes it during a forward
        raise AttributeError(name)
    param = module._parameters[name]
    return _ExactValue.apply(param) if _running_module_ids else param


def save_exact_values(params: list[nn.Parameter], dtype: torch.dtype) -> None:
    """Save an fp32 copy of each of `params`, and cast them to `dtype`. Call on all ranks, before engine creation."""
    for param in params:
        with gather.gather_parameters([param]):
            setattr(param, _EXACT_VALUE, param.detach().clone())
        cast_in_place(param, dtype)


def _list_fp32_params(module: nn.Module) -> list[nn.Parameter]:
    return [param for param in module.parameters() if hasattr(param, _EXACT_VALUE)]


def _list_fp32_fragments(engine: DeepSpeedEngine) -> list[master_weights.Fragment]:
    return [fragment for fragment in master_weights.list_fragments(engine) if hasattr(fragment.param, _EXACT_VALUE)]


def install_hooks(engine: DeepSpeedEngine) -> None:
    """Make the modules compute with the fp32 copies, and write those to the master weights of the new `engine`."""
    for param in _list_fp32_params(engine.module):
        setattr(param, _EXACT_VALUE, getattr(param, _EXACT_VALUE).to(engine.device))
    for module in filter(_list_fp32_params, engine.module.modules()):
        module.register_forward_pre_hook(lambda module, _: _running_module_ids.add(id(module)), prepend=True)
        module.register_forward_hook(lambda module, *_: _running_module_ids.discard(id(module)), always_call=True)
        names = [name for name, param in module._parameters.items() if hasattr(param, _EXACT_VALUE)]
        if names:
            cls = type(module)
            properties = {name: property(partial(_read_parameter, name)) for name in names}
            module.__class__ = type(cls.__name__, (cls,), {"__module__": cls.__module__, **properties})
    if _has_master_weights(engine):
        for fragment in _list_fp32_fragments(engine):
            fragment.slice_flat(fragment.flat).copy_(fragment.slice_param(getattr(fragment.param, _EXACT_VALUE)))


def _has_master_weights(engine: DeepSpeedEngine) -> bool:
    if not any(param.requires_grad for param in _list_fp32_params(engine.module)):
        return False
    if getattr(engine.optimizer, "swap_optimizer", False):
        logger.warning_once("the weights that this model keeps in fp32 are rounded: their master weights are on NVMe.")
        return False
    return True


def refresh_exact_values(engine: DeepSpeedEngine) -> None:
    """Update the fp32 copies from the master weights. Call on all ranks after the master weights change."""
    if not _has_master_weights(engine):
        return
    trained = {param: getattr(param, _EXACT_VALUE) for param in _list_fp32_params(engine.module) if param.requires_grad}
    sizes = [exact.numel() for exact in trained.values()]
    # A MAX reduction over -inf is correct whether the ranks hold disjoint or identical fragments.
    flat_buffer = torch.full([sum(sizes)], -math.inf, dtype=torch.float32, device=engine.device)
    parts: dict[Tensor, Tensor] = dict(zip(trained, flat_buffer.split(sizes), strict=True))
    for fragment in _list_fp32_fragments(engine):
        fragment.slice_param(parts[fragment.param]).copy_(fragment.slice_flat(fragment.flat))
    dist.all_reduce(flat_buffer, dist.ReduceOp.MAX)
    for param, exact in trained.items():
        setattr(param, _EXACT_VALUE, parts[param].view_as(exact))


@contextmanager
def use_exact_values(module: nn.Module) -> Iterator[None]:
    """Make `module` read the fp32 copies during a backward, where a recomputed layer may bypass its hooks."""
    _running_module_ids.add(id(module))
    try:
        yield
    finally:
        _running_module_ids.discard(id(module))
