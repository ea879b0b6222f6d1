"""The dimensions of a model, for FLOP and memory estimates. They do not require loaded weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import nn

from dscompat.models.loading import quantization
from dscompat.models.loading.capabilities import list_layer_configs
from dscompat.models.wrapper import ModelWrapper
from dscompat.parameters import get_full_shape

if TYPE_CHECKING:
    from transformers import PretrainedConfig

_EXPERT_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
EXPERTS_PER_TOKEN_KEYS = ("num_experts_per_tok", "moe_k", "moe_topk", "top_k_experts")


def _get_size(config: PretrainedConfig, names: tuple[str, ...], default: int) -> int:
    """Return the first of the attributes `names` that `config` sets, averaged over layers where they differ."""
    layer_configs = list_layer_configs(config)
    for name in names:
        values = [getattr(layer_config, name, None) for layer_config in layer_configs]
        if sizes := [value for value in values if isinstance(value, int) and value > 0]:
            return sum(sizes) // len(sizes)
    return default


def _get_text_layers(wrapper: ModelWrapper) -> list[nn.Module]:
    """Return the layers of the language model, without those of a vision tower."""
    if wrapper.config is wrapper.text_config:
        return wrapper.layers
    models = (
        submodule
        for submodule in wrapper.modules()
        if isinstance(vars(submodule).get("config"), type(wrapper.text_config))
    )
    text_modules = {module for model in models for module in model.modules()}
    return [layer for layer in wrapper.layers if layer in text_modules]


@dataclass(frozen=True)
class ModelSize:
    """Dimensions and parameter counts. For a mixture of experts, they include only the experts active per token."""

    layer_count: int
    hidden_size: int
    query_width: int
    key_width: int
    mlp_width: int
    vocab_size: int
    active_layer_params: float
    trainable_layer_params: float
    trains_head: bool

    @classmethod
    def from_model(cls, wrapper: ModelWrapper) -> ModelSize:
        """Compute the dimensions of `wrapper`, which may be sharded or on the meta device."""
        config = wrapper.text_config
        hidden = _get_size(config, ("hidden_size",), 1)
        head_count = _get_size(config, ("num_attention_heads",), 1)
        head_dim = _get_size(config, ("head_dim",), hidden // head_count)
        expert_count = _get_size(config, _EXPERT_COUNT_KEYS, 1)
        active_expert_count = min(_get_size(config, EXPERTS_PER_TOKEN_KEYS, 1), expert_count)
        mlp_names = (
            ("moe_intermediate_size", "intermediate_size") if expert_count > 1 else ("intermediate_size", "n_inner")
        )

        layers = _get_text_layers(wrapper)
        active_count = trainable_count = 0.0
        for path, module in (named_module for layer in layers for named_module in layer.named_modules()):
            active_fraction = active_expert_count / expert_count if "experts" in path and "shared" not in path else 1
            for name, param in module.named_parameters(recurse=False):
                is_packed = name == "weight" and quantization.is_quantized(module)
                count = module.in_features * module.out_features if is_packed else get_full_shape(param).numel()
                active_count += active_fraction * count
                trainable_count += active_fraction * count * param.requires_grad
        head = wrapper.head
        return cls(
            layer_count=len(layers),
            hidden_size=hidden,
            query_width=head_count * head_dim,
            key_width=_get_size(config, ("num_key_value_heads",), head_count) * head_dim,
            mlp_width=active_expert_count * _get_size(config, mlp_names, 4 * hidden),
            vocab_size=0 if wrapper.is_classifier else _get_size(config, ("vocab_size",), 0),
            active_layer_params=active_count,
            trainable_layer_params=trainable_count,
            trains_head=head is not None and any(param.requires_grad for param in head.parameters()),
        )

    def compute_layer_flops(self, token_count: float, attended_pair_count: float, *, with_backward: bool) -> float:
        """Return the FLOPs of the layers, without recomputation.

        A matrix product has one gradient if its weight is frozen, and two otherwise.
        """
        attention = 4 * self.layer_count * self.query_width * attended_pair_count
        if not with_backward:
            return 2 * self.active_layer_params * token_count + attention
        return (4 * self.active_layer_params + 2 * self.trainable_layer_params) * token_count + 3 * attention

    def compute_head_flops(self, token_count: float, *, with_backward: bool) -> float:
        """Return the FLOPs of the output layer."""
        matmul_count = 2 + self.trains_head if with_backward else 1
        return 2 * matmul_count * self.hidden_size * self.vocab_size * token_count
