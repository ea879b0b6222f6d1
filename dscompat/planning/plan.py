"""The properties of a run that determine its costs: its models on the meta device, its batches and its ranks."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import peft
import torch
from torch import Tensor, nn

from dscompat._support import deepspeed_config
from dscompat._support.precision import DTYPES
from dscompat.config.common import Settings
from dscompat.config.deepspeed import divide_live_parameter_budget
from dscompat.export.lazy_model import build_meta_model
from dscompat.models.loading.loader import silence_transformers
from dscompat.models.loading.size import ModelSize
from dscompat.models.tuning import freezing
from dscompat.models.wrapper import ModelWrapper
from dscompat.parameters import FetchPlan, plan_fetching

if TYPE_CHECKING:
    from transformers import PretrainedConfig

_DEFAULT_REDUCE_BUCKET_SIZE = 5 * 10**8  # DeepSpeed's default, in elements


@dataclass(frozen=True)
class ModelPlan:
    """The specification of one of the run's models."""

    config: PretrainedConfig
    class_name: str  # "CausalLM", "ImageTextToText" or "SequenceClassification"
    bits: int | None = None  # per weight, if the model is quantized
    lora: peft.PeftConfig | None = None
    deepspeed_config: dict[str, Any] | None = None  # overrides that of the run
    trust_remote_code: bool = False


class MicroBatchSize(NamedTuple):
    """The token counts of a micro-batch."""

    token_count: int
    scored_token_count: int  # the tokens that need logits
    max_sequence_length: int


@dataclass(frozen=True)
class Plan:
    """The inputs of the cost estimates."""

    models: dict[str, ModelPlan]  # by role, with the policy first
    args: Settings
    deepspeed_config: dict[str, Any]
    precision: str
    world_size: int
    micro_batch: MicroBatchSize  # the largest of the run
    inference_pass_counts: dict[str, int]  # forward passes without gradients per step, by role
    updates_per_step: int = 1
    generation_batch_size: int = 0  # the sequences that one rank generates concurrently
    device_bytes: int = 0  # the memory of one GPU, of which a colocated vLLM reserves a fraction

    @property
    def element_size(self) -> int:
        """The size of one weight or activation element, in bytes."""
        return DTYPES[self.precision].itemsize

    @cached_property
    def engines(self) -> dict[str, EnginePlan]:
        """The engine of each model, by role."""
        return {role: EnginePlan(model, self, is_trainable=role == "policy") for role, model in self.models.items()}


def count_bytes(tensors: Iterable[Tensor]) -> int:
    """Return the total size of `tensors` in bytes."""
    return sum(tensor.nbytes for tensor in tensors)


class EnginePlan:
    """A model on the meta device, with the sharding, offloading and fetching that its engine would use."""

    def __init__(self, model: ModelPlan, plan: Plan, *, is_trainable: bool) -> None:
        self.wrapper = _build_meta_wrapper(model, DTYPES[plan.precision], is_trainable=is_trainable)
        if is_trainable and model.lora is None:
            freezing.freeze_parameters(self.wrapper, plan.args)
        self.size = ModelSize.from_model(self.wrapper)
        self.quantization_scale_bytes = _simulate_quantization(self.wrapper, model.bits) if model.bits else 0
        self.params = list(self.wrapper.parameters())
        self.trainable_params = [param for param in self.params if param.requires_grad]

        config = copy.deepcopy(model.deepspeed_config or plan.deepspeed_config)
        zero_config = config["zero_optimization"]
        self.stage = zero_config["stage"] if is_trainable or zero_config["stage"] == 3 else 0
        self.offloads_weights = self.stage == 3 and _is_offloaded(zero_config, "offload_param")
        self.offloads_optimizer = is_trainable and self.stage > 0 and _is_offloaded(zero_config, "offload_optimizer")
        keep_resident = plan.args.keep_weights_resident and (is_trainable or not self.offloads_weights)
        if keep_resident:
            config = divide_live_parameter_budget(config, len(plan.models))
        is_prefetch_auto = deepspeed_config.is_prefetch_auto(config)
        config = deepspeed_config.resolve_config(config, world_size=plan.world_size, hidden_size=self.size.hidden_size)
        self.zero_config = config["zero_optimization"]
        self.reduce_bucket_size: int = self.zero_config.get("reduce_bucket_size", _DEFAULT_REDUCE_BUCKET_SIZE)
        self.fetch_plan = FetchPlan([], set(self.params), 0)
        if self.stage == 3:
            blocks = self.wrapper.list_blocks()
            self.fetch_plan = plan_fetching(self.wrapper, self.zero_config, blocks, keep_resident, is_prefetch_auto)


def _is_offloaded(zero_config: dict[str, Any], section: str) -> bool:
    return bool((zero_config.get(section) or {}).get("device", "none") != "none")


def _build_meta_wrapper(plan: ModelPlan, dtype: torch.dtype, *, is_trainable: bool) -> ModelWrapper:
    with silence_transformers(), warnings.catch_warnings(), torch.device("meta"):
        warnings.simplefilter("ignore")
        model = build_meta_model(plan.config, plan.class_name, plan.trust_remote_code)
        if plan.lora is not None:
            model = peft.get_peft_model(model, copy.deepcopy(plan.lora))
    wrapper = ModelWrapper(model.to(dtype))
    return wrapper if is_trainable else wrapper.requires_grad_(False)


def _simulate_quantization(wrapper: ModelWrapper, bits: int) -> int:
    """Pack the linear weights as bitsandbytes would, and return the bytes of the scales, which are not sharded."""
    scale_bytes = 0
    for name, module in (named_module for layer in wrapper.layers for named_module in layer.named_modules()):
        if type(module) is nn.Linear and "lora_" not in name:
            element_count = module.weight.numel()
            scale_bytes += element_count // 16 if bits == 4 else 0
            packed = torch.empty(element_count * bits // 8, dtype=torch.uint8, device="meta")
            module.weight = nn.Parameter(packed, requires_grad=False)
    return scale_bytes
