"""Patches that make `from_pretrained` load the same values into a sharded model as into an unsharded one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch

from dscompat.shims.parameters import fp32_names, fp32_weights
from dscompat.shims.patching.edits import override_attributes
from dscompat.shims.runtime.engines import is_sharded

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def _load_state_dict(
    dtype: torch.dtype, original: Callable[..., object], model: PreTrainedModel, *args: Any, **kwargs: Any
) -> object:
    """Load the weights, keeping the listed ones in fp32, and drop the weight conversions that were not used.

    Otherwise transformers rounds those weights, and when saving reverts renamings that it never applied.
    """
    if dtype != torch.float32:
        for tensor in fp32_names.find_listed_tensors(model, dtype):
            fp32_weights.cast_in_place(tensor, torch.float32)
    result = original(model, *args, **kwargs)
    if conversions := getattr(model, "_weight_conversions", None):
        model._weight_conversions = [
            conversion for conversion in conversions if not hasattr(conversion, "was_used") or conversion.was_used()
        ]
    return result


@contextmanager
def _expose_full_shapes(model: PreTrainedModel) -> Iterator[None]:
    shards = [(param, param.data) for param in model.parameters() if is_sharded(param)]
    for param, data in shards:
        param.data = data.new_empty(()).expand(param.ds_shape)
    try:
        yield
    finally:
        for param, data in shards:
            param.data = data


def _convert_weights(original: Callable[..., object], model: PreTrainedModel, *args: Any, **kwargs: Any) -> object:
    """Convert weights with the full shapes exposed: a conversion may split or transpose by the parameter's shape."""
    with _expose_full_shapes(model):
        result = original(model, *args, **kwargs)
    return _iter_converted_groups(model, result) if isinstance(result, Iterator) else result


def _iter_converted_groups(model: PreTrainedModel, groups: Iterator[object]) -> Iterator[object]:
    while True:
        with _expose_full_shapes(model):
            group = next(groups, None)
        if group is None:
            return
        yield group


@contextmanager
def patch_sharded_loading(dtype: torch.dtype) -> Iterator[None]:
    """Patch transformers' ZeRO-3 loader inside the context, for a model that runs in `dtype`."""
    patches = (
        ("modeling_utils", "_load_state_dict_into_zero3_model", partial(_load_state_dict, dtype)),
        ("integrations.deepspeed", "_apply_weight_conversions_to_state_dict", _convert_weights),
    )
    with ExitStack() as stack:
        for module_name, name, replacement in patches:
            module = import_module(f"transformers.{module_name}")
            if hasattr(module, name):  # older releases lack them
                stack.enter_context(override_attributes(module, **{name: partial(replacement, getattr(module, name))}))
        yield
