"""Incremental reading of the policy's weights, in the format of a saved model without an adapter."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import torch
from peft.tuners import lora
from peft.utils.other import AuxiliaryTrainingWrapper, ModulesToSaveWrapper
from torch import Tensor, nn

from dscompat import gather_params
from dscompat._support.errors import ModelError
from dscompat.models.loading.quantization import dequantize_weight, is_quantized
from dscompat.models.runner.model_runner import ModelRunner
from dscompat.models.storage.weight_files import convert_to_saved_format
from dscompat.parameters import get_exact_value

if TYPE_CHECKING:
    from transformers import PreTrainedModel

BUCKET_BYTES = 512 * 2**20


class _Weight(NamedTuple):
    name: str  # in the model without an adapter
    tensors: list[Tensor]  # the inputs of `read`, starting with the base weight
    read: Callable[[], Tensor]  # requires `tensors` to be gathered
    read_unmerged: Callable[[], Tensor]


class PolicyWeightReader:
    """Reads the policy's weights with its adapter merged in, without modifying the model."""

    def __init__(self, runner: ModelRunner, bucket_count: int | None = None) -> None:
        self._core = runner.wrapper.core
        self._adapter: str = getattr(runner.wrapper.model, "active_adapter", "")
        self.has_adapter = runner.wrapper.model is not self._core
        _check_tied_embeddings(self._core, self._adapter)

        # vLLM fuses the layers under one parent, such as q, k and v, and can reload them only together.
        groups: dict[tuple[str, ...], list[_Weight]] = defaultdict(list)
        seen = set()
        for weight in _iter_weights(self._core, "", self._adapter, self._core.dtype):
            if id(weight.tensors[0]) not in seen:  # a tied weight is stored once
                groups[tuple(weight.name.split(".")[:-2])].append(weight)
            seen.add(id(weight.tensors[0]))
        self._groups = list(groups.values())
        self._bucket_bytes = BUCKET_BYTES
        if bucket_count is not None:
            self._bucket_bytes = runner.engine.num_parameters() * self._core.dtype.itemsize // bucket_count

    def iter_buckets(self, *, only_trained: bool, merged: bool = True) -> Iterator[dict[str, Tensor]]:
        """Yield the weights in buckets, gathering one group of layers at a time. Iterate on all ranks."""
        bucket: dict[str, Tensor] = {}
        byte_count = 0
        for group in self._groups:
            tensors = [tensor for weight in group for tensor in weight.tensors]
            if only_trained and not any(tensor.requires_grad for tensor in tensors):
                continue
            with torch.no_grad(), gather_params(tensors):
                weights = {weight.name: weight.read() if merged else weight.read_unmerged() for weight in group}
            bucket.update(convert_to_saved_format(self._core, weights))
            byte_count += sum(tensor.nbytes for tensor in weights.values())
            if byte_count >= self._bucket_bytes:
                yield bucket
                bucket = {}
                byte_count = 0
        if bucket:
            yield bucket

    def get_adapter_unsupported_reason(self) -> str | None:
        """Return why the adapter cannot be sent separately, or None if it is plain LoRA on linear layers only."""
        if not self.has_adapter:
            return "the run trains no adapter"
        head = self._core.get_output_embeddings()
        for name, module in self._core.named_modules():
            is_plain = type(module) is lora.Linear and type(module.base_layer) is nn.Linear
            if isinstance(module, AuxiliaryTrainingWrapper | lora.LoraLayer):
                if not is_plain or module is head or "expert" in name or name.endswith((".gate", ".router")):
                    return f"the adapter changes {name}"
                if module.use_dora.get(self._adapter):
                    return "the adapter uses DoRA"
        return None

    @property
    def adapter_rank(self) -> int:
        return max(int(layer.r[self._adapter]) for layer in self._get_lora_layers().values())

    def gather_adapter_tensors(self) -> dict[str, Tensor]:
        """Return the LoRA weights on the CPU, with PEFT's names and each layer's scale applied. Call on all ranks."""
        tensors = {}
        for name, layer in self._get_lora_layers().items():
            down = layer.lora_A[self._adapter].weight
            up = layer.lora_B[self._adapter].weight
            with torch.no_grad(), gather_params([down, up]):
                tensors[f"base_model.model.{name}.lora_A.weight"] = down.to("cpu", copy=True)
                tensors[f"base_model.model.{name}.lora_B.weight"] = (up * layer.scaling[self._adapter]).cpu()
        return tensors

    def _get_lora_layers(self) -> dict[str, lora.LoraLayer]:
        modules = self._core.named_modules()
        return {
            name: layer for name, layer in modules if isinstance(layer, lora.LoraLayer) and self._adapter in layer.r
        }


def _iter_weights(
    module: nn.Module | lora.LoraLayer, prefix: str, adapter: str, dtype: torch.dtype
) -> Iterator[_Weight]:
    if isinstance(module, ModulesToSaveWrapper):
        yield from _iter_weights(module.modules_to_save[adapter], prefix, adapter, dtype)
    elif isinstance(module, lora.LoraLayer):
        _check_mergeable(module, prefix, adapter)
        adapted_name = prefix + getattr(module, "parameter_name", "weight")
        adapter_params = [param for name, param in module.named_parameters() if name.split(".")[1:2] == [adapter]]
        for weight in _iter_weights(module.base_layer, prefix, adapter, dtype):
            if weight.name == adapted_name and adapter_params:
                read = partial(_compute_merged_weight, module, adapter, weight.read)
                weight = weight._replace(tensors=[*weight.tensors, *adapter_params], read=read)
            yield weight
    elif isinstance(module, AuxiliaryTrainingWrapper):
        tokens = module.token_adapter
        for weight in _iter_weights(tokens.base_layer, prefix, adapter, dtype):
            if weight.name == f"{prefix}weight":
                rows = tokens.trainable_tokens_delta[adapter]
                read = partial(_replace_rows, weight.read, tokens.token_indices[adapter], rows)
                weight = weight._replace(tensors=[*weight.tensors, rows], read=read)
            yield weight
    else:
        buffers = module.named_buffers(recurse=False)
        persistent_buffers = [
            (name, buffer) for name, buffer in buffers if name not in module._non_persistent_buffers_set
        ]
        for name, tensor in chain(module.named_parameters(recurse=False), persistent_buffers):
            is_packed = name == "weight" and is_quantized(module)
            read = partial(dequantize_weight, module, dtype) if is_packed else partial(_copy_tensor, tensor)
            yield _Weight(prefix + name, [tensor], read, read)
        for name, child in module.named_children():
            yield from _iter_weights(child, f"{prefix}{name}.", adapter, dtype)


def _copy_tensor(tensor: Tensor) -> Tensor:
    return get_exact_value(tensor).clone()


def _replace_rows(read_base: Callable[[], Tensor], indices: list[int], rows: Tensor) -> Tensor:
    table = read_base()
    table[indices] = rows.to(table.dtype)
    return table


def _compute_merged_weight(layer: lora.LoraLayer, adapter: str, read_base: Callable[[], Tensor]) -> Tensor:
    """Merge into a copy. PEFT merges in place, and unmerging in 16 bits does not restore the weights exactly."""
    base = read_base()
    if isinstance(layer, lora.ParamWrapper):
        return base + layer.get_delta_weight(adapter)
    if isinstance(layer, lora.Embedding):
        down = layer.lora_embedding_A[adapter]
        up = layer.lora_embedding_B[adapter]
        is_transposed = True
    else:
        down = layer.lora_A[adapter].weight
        up = layer.lora_B[adapter].weight
        is_transposed = layer.fan_in_fan_out

    merged = (base.t() if is_transposed else base).float() + layer.scaling[adapter] * up.float() @ down.float()
    if layer.use_dora.get(adapter):
        magnitude = layer.lora_magnitude_vector[adapter].weight
        merged = merged * (magnitude / merged.norm(dim=1))[:, None]
    return (merged.t() if is_transposed else merged).to(base.dtype).contiguous()


def _check_mergeable(layer: lora.LoraLayer, prefix: str, adapter: str) -> None:
    is_linear = type(layer) is lora.Linear or is_quantized(layer.base_layer)
    is_known = is_linear or type(layer) in (lora.Embedding, lora.ParamWrapper)
    has_dora = bool(layer.use_dora.get(adapter))
    has_other_variant = adapter in layer.lora_variant and not (has_dora and is_linear)
    if not is_known or has_other_variant or layer.lora_bias.get(adapter):
        raise ModelError(
            f"The adapter type on {prefix[:-1]} cannot be merged for vLLM. Use plain LoRA or DoRA on that module."
        )


def _check_tied_embeddings(core: PreTrainedModel, adapter: str) -> None:
    if not getattr(core.config.get_text_config(), "tie_word_embeddings", False):
        return
    embedding, head = (
        next(_iter_weights(module, "", adapter, core.dtype)).tensors
        for module in (core.get_input_embeddings(), core.get_output_embeddings())
    )
    if list(map(id, embedding)) != list(map(id, head)):
        raise ModelError(
            "The adapter updates the embedding and lm_head separately, but vLLM ties them. "
            "Remove both from the adapter, or set ensure_weight_tying=True together with "
            "modules_to_save."
        )
