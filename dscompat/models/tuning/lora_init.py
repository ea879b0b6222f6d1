"""PiSSA and OLoRA, which initialize an adapter from a low-rank component of the layer's weight.

PEFT subtracts that component from the base model. Here the adapter has twice the rank, and its second half subtracts
the component and receives no gradient. The base model thus remains the reference, and the result is an ordinary adapter
for it.
"""

from __future__ import annotations

import math
import re
from functools import partial
from typing import TYPE_CHECKING

import torch
from peft.tuners import lora
from torch import Tensor

from dscompat import gather_params
from dscompat._support.errors import ConfigError
from dscompat.parameters import get_exact_value

if TYPE_CHECKING:
    from peft import LoraConfig, PeftConfig, PeftModel


def get_init_method(config: PeftConfig) -> str | None:
    """Return `config.init_lora_weights` if it selects PiSSA or OLoRA, otherwise None."""
    method = str(getattr(config, "init_lora_weights", ""))
    return method if re.fullmatch(r"olora|pissa(_niter_\d+)?", method) else None


def double_rank(config: LoraConfig) -> None:
    """Double the rank of `config` in place, and adjust `lora_alpha` to keep the scale."""
    if config.use_dora or config.rank_pattern or config.alpha_pattern or getattr(config, "target_parameters", None):
        raise ConfigError(
            f"{get_init_method(config)} requires plain LoRA, without use_dora, rank_pattern, "
            "alpha_pattern or target_parameters."
        )
    config.r *= 2
    config.lora_alpha *= math.sqrt(2) if config.use_rslora else 2
    config.init_lora_weights = True


def _compute_factors(weight: Tensor, rank: int, scale: float, method: str) -> tuple[Tensor, Tensor]:
    """Return the initial LoRA matrices A and B."""
    if method == "olora":  # Büyükakyüz 2024, arXiv:2406.01775
        orthonormal, triangular = torch.linalg.qr(weight)
        return triangular[:rank], orthonormal[:, :rank]
    if method == "pissa":  # Meng et al. 2024, arXiv:2404.02948
        left, values, right = torch.linalg.svd(weight, full_matrices=False)
    else:
        left, values, right = torch.svd_lowrank(weight, rank, niter=int(method.rpartition("_")[2]))
        right = right.t()
    roots = (values[:rank] / scale).sqrt()
    return roots[:, None] * right[:rank], left[:, :rank] * roots


def _zero_second_half(dim: int, grad: Tensor) -> Tensor:
    first_half, _ = grad.chunk(2, dim)
    return torch.cat([first_half, torch.zeros_like(first_half)], dim)


def initialize_adapter(model: PeftModel, method: str, device: torch.device) -> None:
    """Initialize an adapter whose config has passed through `double_rank`. Call on all ranks."""
    adapter = model.active_adapter
    for name, layer in model.get_base_model().named_modules():
        if not isinstance(layer, lora.LoraLayer):
            continue
        base = layer.get_base_layer()
        rank = layer.r[adapter] // 2
        if type(layer) is not lora.Linear or rank > min(layer.in_features, layer.out_features):
            raise ConfigError(
                f"{method} requires unquantized linear layers with dimensions of at least the rank "
                f"({rank}), but {name} is not one."
            )
        with gather_params(list(base.parameters())):
            weight = get_exact_value(base.weight).to(device, torch.float32, copy=True)
        down, up = _compute_factors(
            weight.t() if layer.fan_in_fan_out else weight, rank, layer.scaling[adapter], method
        )
        for dim, (module, halves) in enumerate([(layer.lora_A, (down, down)), (layer.lora_B, (up, -up))]):
            param = module[adapter].weight
            param.data.copy_(torch.cat(halves, dim))
            param.register_hook(partial(_zero_second_half, dim))
