"""Detection of the tensors that transformers keeps in fp32 in a 16-bit model, such as expert routers."""

from __future__ import annotations

import copy
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_PEFT_WRAPPERS = re.compile(r"\b(base_layer|original_module|modules_to_save\.\w+)\.")


def _iter_outermost_models(module: nn.Module) -> Iterator[PreTrainedModel]:
    if isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())):
        yield module
    else:
        for child in module.children():
            yield from _iter_outermost_models(child)


def _iter_float_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the floating-point parameters and buffers, except LoRA weights, under their names without an adapter."""
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if tensor.is_floating_point() and "lora_" not in name:
            yield _PEFT_WRAPPERS.sub("", name), tensor


def find_listed_tensors(model: PreTrainedModel, dtype: torch.dtype) -> list[Tensor]:
    """Return the tensors that match the `_keep_in_fp32_modules` patterns of the model's class."""
    patterns = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == torch.float16:
        patterns += model._keep_in_fp32_modules or ()
    pattern = re.compile("|".join(patterns).replace("*", ".*") or "(?!)")
    return [tensor for name, tensor in _iter_float_tensors(model) if pattern.search(name)]


def _find_constructed_tensors(model: PreTrainedModel, dtype: torch.dtype) -> list[Tensor]:
    """Return the tensors that the model's constructor creates in fp32.

    A new instance is built on the meta device, to distinguish them from fp32 layers that the user added.
    """
    candidates = {name: tensor for name, tensor in _iter_float_tensors(model) if tensor.dtype == torch.float32}
    if all("inv_freq" in name for name in candidates):
        return []
    default_dtype = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        config = copy.deepcopy(model.config)
        for sub_config in (config, *(getattr(config, name, None) for name in getattr(config, "sub_configs", ()))):
            if sub_config is not None:
                sub_config.dtype = dtype
        # A class with custom code may require other arguments, or tensors with storage.
        with suppress(Exception), torch.random.fork_rng([]), torch.device("meta"):
            fp32_names = {
                name for name, tensor in _iter_float_tensors(type(model)(config)) if tensor.dtype == torch.float32
            }
            return [tensor for name, tensor in _iter_float_tensors(model) if name in fp32_names and name in candidates]
        return []
    finally:
        torch.set_default_dtype(default_dtype)


def find_fp32_tensors(module: nn.Module, dtype: torch.dtype) -> set[Tensor]:
    """Find the parameters and buffers that transformers keeps in fp32 when a model runs in 16 bits.

    Args:
        module: A transformers model, or a module that contains any number of them.
        dtype: The dtype in which the models run.

    Returns:
        The tensors to keep in fp32, excluding those already cast to 16 bits. Empty if `dtype` is fp32.
    """
    if dtype == torch.float32:
        return set()
    tensors = (
        tensor
        for model in _iter_outermost_models(module)
        for tensor in find_listed_tensors(model, dtype) + _find_constructed_tensors(model, dtype)
    )
    return {tensor for tensor in tensors if tensor.dtype == torch.float32}
