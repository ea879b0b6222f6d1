"""A LoRA layer that accumulates the low-rank term in place.

PEFT allocates, scales and adds a separate tensor of the size of the layer's output.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn


class _FusedLoraLinear(torch.autograd.Function):
    """A linear layer with LoRA. It saves the weights, not views, which would keep alive storage that ZeRO-3 frees."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        output = x.new_empty(*x.shape[:-1], weight.shape[0])
        flat_output = output.view(-1, weight.shape[0])
        # The rank is the row dimension of the low-rank products, which is up to 4x faster on a CPU.
        low_rank = down.mm(rows.t()).mul_(scale)
        if bias is None:
            torch.mm(rows, weight.t(), out=flat_output)
        else:
            torch.addmm(bias, rows, weight.t(), out=flat_output)
        flat_output.addmm_(low_rank.t(), up.t())
        ctx.save_for_backward(x, low_rank, weight, down, up)
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, low_rank, weight, down, up = ctx.saved_tensors
        grad = grad.reshape(-1, grad.shape[-1])
        grad_low_rank = up.t().mm(grad.t()).mul_(ctx.scale)
        grad_x = grad.mm(weight).addmm_(grad_low_rank.t(), down).view(x.shape) if ctx.needs_input_grad[0] else None
        grad_down = grad_low_rank.mm(x.reshape(-1, x.shape[-1]))
        grad_up = low_rank.mm(grad).t().contiguous()
        return grad_x, None, None, grad_down, grad_up, None


def _get_fusable_adapter(layer: lora.Linear, x: Tensor) -> str | None:
    """Return the single active adapter if this call is plain LoRA on a frozen base layer, otherwise None."""
    if layer.disable_adapters or layer.merged or len(layer.active_adapters) != 1:
        return None
    (name,) = layer.active_adapters
    if name not in layer.lora_A or layer.use_dora.get(name) or name in getattr(layer, "lora_variant", ()):
        return None
    base = layer.base_layer
    up = layer.lora_B[name]
    has_dropout = layer.training and getattr(layer.lora_dropout[name], "p", 0)
    is_frozen = not (base.weight.requires_grad or (base.bias is not None and base.bias.requires_grad))
    has_uniform_dtype = x.dtype == base.weight.dtype == up.weight.dtype and not torch.is_autocast_enabled(x.device.type)
    return name if is_frozen and has_uniform_dtype and not has_dropout and up.bias is None else None


def _run_lora_layer(
    layer: lora.Linear, original_forward: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    if args or kwargs or (name := _get_fusable_adapter(layer, x)) is None:
        return original_forward(x, *args, **kwargs)
    base = layer.base_layer
    down = layer.lora_A[name]
    up = layer.lora_B[name]
    return _FusedLoraLinear.apply(x, base.weight, base.bias, down.weight, up.weight, layer.scaling[name])


def install_fused_forward(blocks: list[nn.Module]) -> None:
    """Replace the forward method of the LoRA layers in `blocks`.

    The submodules' weights are read without calling them, which is only valid in a block that ZeRO-3 gathers as a unit.
    """
    for layer in (module for block in blocks for module in block.modules()):
        if type(layer) is lora.Linear and type(layer.base_layer) is nn.Linear:
            vars(layer)["forward"] = partial(_run_lora_layer, layer, layer.forward)
