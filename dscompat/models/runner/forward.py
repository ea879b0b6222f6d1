"""A forward pass of a transformers model on a layout, optionally without the output layer."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from dscompat.data.batching.collate import move_inputs_to_device, move_to_device
from dscompat.models.attention.layout import Layout
from dscompat.models.attention.packed import PackedRow
from dscompat.models.wrapper import ModelWrapper

if TYPE_CHECKING:
    from transformers.utils import ModelOutput

_TOKEN_TYPE_ARGUMENTS = ("token_type_ids", "mm_token_type_ids")


@dataclass(frozen=True)
class LogitMap:
    """The transformation that a model applies to its output layer's result to obtain the logits."""

    width: int  # the output layer's out_features
    logit_count: int | None = None  # the number of leading columns that are logits; None for all
    scale: float = 1.0
    softcap: float | None = None

    @property
    def is_identity(self) -> bool:
        return self == LogitMap(self.width)

    def __call__(self, outputs: Tensor) -> Tensor:
        if self.is_identity:
            return outputs
        logits = outputs[..., : self.logit_count].float() * self.scale
        return (logits / self.softcap).tanh() * self.softcap if self.softcap else logits


class _OutputLayerStub(nn.Module):
    """Replaces the output layer. It records its inputs, and returns `stub_output` for a single token."""

    def __init__(self, head: nn.Module, stub_output: Tensor) -> None:
        super().__init__()
        vars(self).update(head=head, stub_output=stub_output, inputs=[])

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["head"], name)  # some models read the layer's dtype

    def forward(self, hidden: Tensor) -> Tensor:
        self.inputs.append(hidden)
        return self.stub_output.to(hidden.device).repeat(len(hidden), 1, 1)


@contextmanager
def bypass_output_layer(wrapper: ModelWrapper, stub_output: Tensor) -> Iterator[list[Tensor]]:
    """Replace the output layer by a stub that returns the vector `stub_output`, and yield the list of its inputs."""
    head = wrapper.head
    parent_name, _, name = wrapper.head_name.rpartition(".")
    children = wrapper.core.get_submodule(parent_name)._modules
    children[name] = stub = _OutputLayerStub(head, stub_output)
    try:
        yield stub.inputs
    finally:
        children[name] = head


def _build_text_inputs(wrapper: ModelWrapper, ids: Tensor) -> dict[str, Any]:
    return {"input_ids": ids} | ({"use_cache": False} if wrapper.accepts_argument("use_cache") else {})


def run_padded(wrapper: ModelWrapper, batch: Layout, device: torch.device, **options: Any) -> ModelOutput:
    """Run the model on a padded layout."""
    inputs = _build_text_inputs(wrapper, move_to_device(batch.ids, device))
    inputs["attention_mask"] = move_to_device(batch.attention_mask, device)
    if wrapper.config is not wrapper.text_config:  # some multimodal models require token types in training
        names = filter(wrapper.forward_arguments.__contains__, _TOKEN_TYPE_ARGUMENTS)
        inputs |= dict.fromkeys(names, torch.zeros_like(inputs["input_ids"]))
    if any(batch.images):
        inputs |= move_inputs_to_device(
            batch.image_inputs or wrapper.build_image_inputs(batch.ids, batch.images), device
        )
    if options.pop("output_hidden_states", False):  # a remote-code model may not accept the argument
        inputs["output_hidden_states"] = True
    return wrapper.model(**inputs, **options)


def run_packed(
    wrapper: ModelWrapper, batch: Layout, device: torch.device, row: PackedRow, span: slice, **options: Any
) -> ModelOutput:
    """Run the model on the tokens of a packed row in `span`.

    A classifier runs without its head, which would pool a single token of the row.
    """
    ids = move_to_device(batch.ids[:, span], device)
    model = wrapper.core.base_model if wrapper.is_classifier else wrapper.model
    with row.activate():
        return model(
            position_ids=move_to_device(batch.positions[:, span], device),
            attention_mask=torch.ones_like(ids),  # otherwise transformers infers the sequence boundaries
            **_build_text_inputs(wrapper, ids),
            **options,
        )
