"""Leaf modules: blocks that ZeRO-3 gathers with one collective and one set of hooks each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dscompat._support.errors import ModelError


def _track_input(block: nn.Module, args: tuple[object, ...]) -> tuple[object, ...] | None:
    """Make the first input of `block` require a gradient, if no input does.

    DeepSpeed reduces a leaf's gradients when its input receives one. Otherwise it raises or reduces too early.
    """
    if not torch.is_grad_enabled() or any(isinstance(arg, Tensor) and arg.requires_grad for arg in args):
        return None
    if not any(param.requires_grad for param in block.parameters()):
        return None
    if not (args and isinstance(args[0], Tensor) and args[0].is_floating_point()):
        raise ModelError(f"{type(block).__name__} is in `blocks`, so its first argument must be a float tensor.")
    return args[0].detach().requires_grad_().view_as(args[0]), *args[1:]


def _count_param_references(module: nn.Module) -> Counter[int]:
    return Counter(id(param) for _, param in module.named_parameters(remove_duplicate=False))


def mark_leaves(model: nn.Module, blocks: Sequence[nn.Module]) -> None:
    """Validate `blocks` and mark them as leaf modules. Call before the engine is created."""
    model_counts = _count_param_references(model)
    for block in blocks:
        block_counts = _count_param_references(block)
        for name, param in block.named_parameters():
            if id(param) not in model_counts:
                raise ModelError(f"A {type(block).__name__} in `blocks` is not part of the model.")
            if param.requires_grad and block_counts[id(param)] != model_counts[id(param)]:
                raise ModelError(f"'{name}' is trained and tied to a weight outside its block. Omit that block.")
    for block in blocks:
        block._z3_leaf = True  # type: ignore[assignment]
        block.register_forward_pre_hook(_track_input)


def has_leaf_overlap(model: nn.Module, block: nn.Module) -> bool:
    """Return whether `block` contains, or is contained in, a leaf module of `model`."""
    leaves = (module for module in model.modules() if vars(module).get("_z3_leaf"))
    return any(block in leaf.modules() or leaf in block.modules() for leaf in leaves)


def is_tied_outside(model: nn.Module, block: nn.Module) -> bool:
    """Return whether a parameter of `block` is also used elsewhere in `model`."""
    model_counts = _count_param_references(model)
    return any(count != model_counts[key] for key, count in _count_param_references(block).items())


def list_gather_units(module: nn.Module) -> list[list[nn.Parameter]]:
    """Return the groups of parameters that are gathered together, in module order."""
    if vars(module).get("_z3_leaf"):
        return [list(module.parameters())]
    return [
        list(module.parameters(recurse=False)),
        *(unit for child in module.children() for unit in list_gather_units(child)),
    ]
