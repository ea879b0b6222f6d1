"""The freezing of layers and parameters by the settings of LLaMA-Factory and ms-swift."""

from __future__ import annotations

import re
from dataclasses import fields
from itertools import accumulate
from typing import TYPE_CHECKING

from dscompat._support.errors import ConfigError
from dscompat._support.log import logger
from dscompat.config.freezing import FreezingSettings
from dscompat.models.wrapper import ModelWrapper
from dscompat.parameters import get_full_shape

if TYPE_CHECKING:
    from torch import nn

_REGEX_SETTINGS = ("freeze_parameters_regex", "trainable_parameters_regex")


def _find_matching_parameters(
    args: FreezingSettings, key: str, named_params: dict[str, nn.Parameter]
) -> set[nn.Parameter]:
    """Return the parameters that the setting `key` matches.

    An entry without a match raises, because unintended parameters would be trained.
    """
    anchor = "^" if key.endswith("_parameters") else r"(^|\.)"
    matched = set()
    for text in filter(None, [getattr(args, key)] if key in _REGEX_SETTINGS else getattr(args, key) or ()):
        pattern = text if key in _REGEX_SETTINGS else anchor + re.escape(text)
        params = {param for name, param in named_params.items() if re.search(pattern, name)}
        if not params:
            raise ConfigError(
                f"'{key}' has '{text}', which matches no parameter. An example of a parameter name is "
                f"{min(named_params)}."
            )
        matched |= params
    return matched


def _get_trainable_layer_parameters(wrapper: ModelWrapper, args: FreezingSettings, count: int) -> set[nn.Parameter]:
    decoder_modules = set(wrapper.core.get_decoder().modules())
    layers = [layer for layer in wrapper.layers if layer in decoder_modules]
    selected_layers = layers[-count:] if count > 0 else layers[:-count]
    if args._other_keys.get("use_llama_pro"):  # the last layer of each group is the one that was added
        if count < 1 or len(layers) % count:
            raise ConfigError(f"With 'use_llama_pro', 'freeze_trainable_layers' must divide the {len(layers)} layers.")
        stride = len(layers) // count
        selected_layers = layers[stride - 1 :: stride]
    named_params = {
        f"{index}.{name}": param
        for index, layer in enumerate(selected_layers)
        for name, param in layer.named_parameters()
    }
    if args.freeze_trainable_modules in (None, ["all"]) or not named_params:
        return set(named_params.values())
    return _find_matching_parameters(args, "freeze_trainable_modules", named_params)


def freeze_parameters(wrapper: ModelWrapper, args: FreezingSettings) -> None:
    """Set `requires_grad` on the parameters of `wrapper` according to the freezing settings in `args`."""
    keys = [field.name for field in fields(FreezingSettings) if getattr(args, field.name) != field.default]
    if not keys:
        return
    if hasattr(wrapper.model, "peft_config"):
        if trainable := [key for key in keys if key.startswith("trainable") and getattr(args, key)]:
            raise ConfigError(f"'{trainable[0]}' cannot be combined with an adapter. Use lora_modules_to_save.")
        for notice in args._describe_unused(*keys, because="only an adapter is trained"):
            logger.warning(notice)
        return

    named_params = dict(wrapper.core.named_parameters(remove_duplicate=False))
    frozen = _find_matching_parameters(args, "freeze_parameters", named_params) | _find_matching_parameters(
        args, "freeze_parameters_regex", named_params
    )
    params = list(wrapper.core.parameters())
    cumulative_sizes = list(accumulate(get_full_shape(param).numel() for param in params))
    frozen |= {
        param
        for param, cumulative_size in zip(params, cumulative_sizes, strict=True)
        if cumulative_size <= args.freeze_parameters_ratio * cumulative_sizes[-1]
    }
    if args.freeze_trainable_layers is not None:
        trainable_params = _get_trainable_layer_parameters(wrapper, args, args.freeze_trainable_layers)
        trainable_params |= _find_matching_parameters(args, "freeze_extra_modules", named_params)
        if wrapper.is_classifier:  # its head is new
            trainable_params |= set(params) - set(wrapper.core.base_model.parameters())
        frozen |= set(params) - trainable_params
    for param in frozen:
        param.requires_grad_(False)
    for param in _find_matching_parameters(args, "trainable_parameters", named_params) | _find_matching_parameters(
        args, "trainable_parameters_regex", named_params
    ):
        param.requires_grad_(True)
    if not any(param.requires_grad for param in params):
        raise ConfigError(f"With {', '.join(keys)} no trainable parameter remains.")
