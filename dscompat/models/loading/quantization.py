"""ZeRO support for models that bitsandbytes quantizes to 4 or 8 bits.

The bitsandbytes layers keep references to their full weights, which defeats sharding, and modify them in place on some
CPUs. The replacement forward method reads a weight only while its layer runs.
"""

from __future__ import annotations

import sys
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig

from dscompat._support.errors import ConfigError, ModelError
from dscompat._support.log import logger
from dscompat._support.safe_text import get_first_line
from dscompat.models.loading.source import ModelSource

_LOAD_FLAGS = ("load_in_4bit", "load_in_8bit")
_DEFAULT_INT8_THRESHOLD = 6.0


def _is_bitsandbytes(config: object) -> bool:
    values = config if isinstance(config, dict) else getattr(config, "__dict__", {})
    return any(values.get(key) or values.get(f"_{key}") for key in _LOAD_FLAGS)


def resolve_quantization_options(options: dict[str, Any], source: ModelSource, dtype: torch.dtype) -> bool:
    """Convert the quantization entries of `options` to a config in place, and return whether bitsandbytes is used."""
    flags = {key: True for key in _LOAD_FLAGS if options.pop(key, None)}
    config = options.pop("quantization_config", None) or flags
    is_used = _is_bitsandbytes(config) or _is_bitsandbytes(getattr(source.config, "quantization_config", None))
    if is_used and find_spec("bitsandbytes") is None:
        raise ModelError(f"{source.name} requires bitsandbytes for quantization. Run: pip install bitsandbytes")
    if config and isinstance(config, dict) and config.get("quant_method", "bitsandbytes") == "bitsandbytes":
        config = _build_config(config, dtype)
    if getattr(config, "llm_int8_threshold", _DEFAULT_INT8_THRESHOLD) != _DEFAULT_INT8_THRESHOLD:
        logger.warning("'llm_int8_threshold' has no effect, because only weights are in 8 bits, never activations.")
    if config:
        options["quantization_config"] = config
    return is_used


def _build_config(values: dict[str, Any], dtype: torch.dtype) -> BitsAndBytesConfig:
    if not _is_bitsandbytes(values):
        raise ConfigError("'quantization_config' needs load_in_4bit or load_in_8bit.")
    if unknown := values.keys() - BitsAndBytesConfig().to_dict().keys():
        raise ConfigError(f"'quantization_config' has '{min(unknown)}', which BitsAndBytesConfig does not accept.")
    if values.get("bnb_4bit_quant_type", "nf4") not in ("nf4", "fp4"):
        raise ConfigError(f"'bnb_4bit_quant_type' must be nf4 or fp4, not {values['bnb_4bit_quant_type']!r}.")
    try:
        return BitsAndBytesConfig.from_dict({"bnb_4bit_compute_dtype": dtype, **values})
    except (TypeError, ValueError, AttributeError) as error:
        raise ConfigError(f"'quantization_config' is not valid: {get_first_line(error)}") from None


def is_quantized(layer: nn.Module) -> bool:
    """Return whether `layer` is a bitsandbytes linear layer."""
    layers = sys.modules.get("bitsandbytes.nn")
    return layers is not None and isinstance(layer, layers.Linear4bit | layers.Linear8bitLt)


def _is_4bit(layer: Any) -> bool:
    return hasattr(layer, "quant_storage")


def dequantize_weight(layer: Any, dtype: torch.dtype) -> Tensor:
    """Return the layer's weight in `dtype`. The weight must be gathered."""
    weight = layer.weight.data
    if _is_4bit(layer):
        return sys.modules["bitsandbytes"].functional.dequantize_4bit(weight, layer.weight.quant_state).to(dtype)
    return (weight * (layer.state.SCB[:, None] / 127)).to(dtype)


class _QuantizedLinear(torch.autograd.Function):
    """Multiplies the input by the layer's weight, which is dequantized again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Any) -> Tensor:
        ctx.layer = layer
        if _is_4bit(layer):  # matmul_4bit has a faster kernel for single tokens
            packed = layer.weight.data.view(1, -1)  # with a storage dtype other than uint8, it has several columns
            return sys.modules["bitsandbytes"].matmul_4bit(x, packed, quant_state=layer.weight.quant_state)
        return nn.functional.linear(x, dequantize_weight(layer, x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ dequantize_weight(ctx.layer, grad.dtype), None


def _run_quantized_layer(layer: Any, x: Tensor) -> Tensor:
    output = _QuantizedLinear.apply(x.to(getattr(layer, "compute_dtype", None) or x.dtype), layer)
    return (output if layer.bias is None else output + layer.bias).to(x.dtype)


def prepare_layers(model: nn.Module, name: str) -> bool:
    """Make the quantized layers of `model` compatible with ZeRO, and return whether there are any."""
    for key, param in model.named_parameters():
        if param.is_floating_point() and param.element_size() == 1:
            raise ModelError(
                f"{name} stores '{key}' in {param.dtype}, which DeepSpeed would convert without its scales. "
                "Load a copy of the model in 16 bits."
            )
    layers: list[Any] = list(filter(is_quantized, model.modules()))
    for layer in layers:
        weight = layer.weight
        if _is_4bit(layer):
            weight.data = weight.data.view(torch.uint8)  # DeepSpeed would cast packed bytes that have a float dtype
            weight.quant_storage = layer.quant_storage = torch.uint8
        elif layer.state.has_fp16_weights:
            raise ConfigError("'llm_int8_has_fp16_weight' keeps the weights in 16 bits. Remove it.")
        else:
            layer.state.SCB = weight.SCB = layer.state.SCB if weight.SCB is None else weight.SCB
            layer.state.CB = weight.CB = None
        vars(layer)["forward"] = partial(_run_quantized_layer, layer)
    return bool(layers)
