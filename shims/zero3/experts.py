"""Mixture-of-experts blocks, in which ranks may use different parameters in the same pass.

ZeRO requires all ranks to gather and reduce the same parameters in the same order. At stage 3 such a block is marked as
a leaf module.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


class _ZeroGradients(torch.autograd.Function):
    """An identity that adds a zero gradient to every expert, at the same point of the backward on every rank."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, *params: Tensor) -> Tensor:
        ctx.params = params
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return grad, *(torch.zeros_like(param) for param in ctx.params)


def _attach_zero_gradients(block: nn.Module, args: tuple[object, ...]) -> tuple[object, ...] | None:
    trained = [param for param in block.parameters() if param.requires_grad]
    if not (args and isinstance(args[0], Tensor) and trained and torch.is_grad_enabled()):
        return None
    return _ZeroGradients.apply(args[0], *trained), *args[1:]


def find_expert_blocks(module: nn.Module, leaves: Sequence[nn.Module] = ()) -> list[nn.Module]:
    """Return the outermost modules that have an `experts` submodule, without searching inside `leaves`."""
    if any(module is leaf for leaf in leaves):
        return []
    if isinstance(module._modules.get("experts"), nn.Module):
        return [module]
    return [block for child in module.children() for block in find_expert_blocks(child, leaves)]


def find_routed_blocks(model: nn.Module) -> list[nn.Module]:
    """Return the blocks with one module per expert. That excludes DeepSpeed's MoE layers, which it distributes."""
    return [block for block in find_expert_blocks(model) if isinstance(block.experts, nn.ModuleList | nn.ModuleDict)]


def ensure_gradients(block: nn.Module) -> None:
    """Ensure that every trained parameter of `block` receives a gradient in each backward. This is idempotent."""
    if _attach_zero_gradients not in block._forward_pre_hooks.values():
        block.register_forward_pre_hook(_attach_zero_gradients)


def ensure_all_gradients(model: nn.Module) -> None:
    """Apply `ensure_gradients` to every mixture-of-experts block of `model`."""
    for block in find_expert_blocks(model):
        ensure_gradients(block)
