"""The root module of an engine: a transformers model with an optional adapter and value head."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from dscompat._support.errors import ConfigError, DataError
from dscompat.data.formats.row_images import Image
from dscompat.models.attention import packed
from dscompat.models.image_inputs import ImageInputs

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PretrainedConfig, PreTrainedModel

T = TypeVar("T")


def _find_outermost(module: nn.Module, module_class: type[nn.Module]) -> list[nn.Module]:
    if isinstance(module, module_class):
        return [module]
    return list(dict.fromkeys(match for child in module.children() for match in _find_outermost(child, module_class)))


def _find_layers(model: nn.Module) -> list[nn.Module]:
    """Return the `GradientCheckpointingLayer`s, or else the members of module lists, as in remote-code models."""
    if marked := _find_outermost(model, GradientCheckpointingLayer):
        return marked
    members = [member for module_list in _find_outermost(model, nn.ModuleList) for member in module_list.children()]
    return [member for member in members if type(member).forward is not nn.Module.forward and any(member.children())]


def _run_checkpointed(forward: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    row = packed.current_row.get()

    def run(*inputs: Any) -> T:
        # The backward pass calls this again, when the row is no longer active.
        with row.activate() if row else nullcontext():
            return forward(*inputs, **kwargs)

    return checkpoint(run, *args, use_reentrant=False)


class ModelWrapper(nn.Module):
    """The root module of an engine. Checkpoints store its weights under `model.` and `v_head.`."""

    def __init__(self, model: PreTrainedModel | PeftModel, *, value_head: bool = False) -> None:
        super().__init__()
        self.model = model
        self.config = model.config
        self.text_config = model.config.get_text_config()
        self.images: ImageInputs | None = None  # set if the run has images
        self.v_head: nn.Module | None = None
        if value_head:
            # The parameter names match the files of TRL and LLaMA-Factory.
            summary = nn.Linear(self.text_config.hidden_size, 1)
            self.v_head = nn.Sequential(OrderedDict(summary=summary))
            for param in self.v_head.parameters():
                nn.init.zeros_(param)
        self.forward_arguments = inspect.signature(self.core.forward).parameters
        self.is_classifier = "SequenceClassification" in type(self.core).__name__
        self.layers = _find_layers(model)
        if isinstance(head := self.head, AuxiliaryTrainingWrapper):  # the trainable-tokens wrapper hides these sizes
            vars(head).update({name: getattr(head.original_module, name) for name in ("in_features", "out_features")})
        self.head_name = next((name for name, module in self.core.named_modules() if module is self.head), "")

    def forward(self, run: Callable[[], T]) -> T:
        """Call `run`. ZeRO-3 starts a pass at a call of the root module, so all submodule calls go through here."""
        return run()

    @property
    def core(self) -> PreTrainedModel:
        """The transformers model, which contains the adapter's layers."""
        return self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model

    @property
    def head(self) -> Any:
        """The output layer: a linear layer, a PEFT wrapper of one, or None."""
        return self.core.get_output_embeddings()

    @cached_property
    def text_configs(self) -> list[PretrainedConfig]:
        """The language model's config and each copy of it in a submodule."""
        configs = [self.text_config, *(vars(module).get("config") for module in self.modules())]
        return list({id(config): config for config in configs if isinstance(config, type(self.text_config))}.values())

    @property
    def pad_token_id(self) -> int | None:
        return getattr(self.text_config, "pad_token_id", None)

    @pad_token_id.setter
    def pad_token_id(self, token_id: int) -> None:
        self.config.pad_token_id = self.text_config.pad_token_id = token_id

    def build_image_inputs(self, ids: Tensor, rows: Sequence[tuple[Image, ...]]) -> dict[str, Any]:
        """Return the model inputs for the images in `rows`. They are on the CPU, as `ids` must be."""
        if self.images is None:
            raise DataError("These rows have images, but the trainer was built for text. Pass them as eval_dataset.")
        return self.images.build_inputs(ids, rows, self._image_dtype)

    @cached_property
    def _image_dtype(self) -> torch.dtype:
        """The model's dtype, cached because the collation thread reads it during a forward pass."""
        return self.core.dtype

    def accepts_argument(self, argument: str) -> bool:
        """Return whether the model's `forward` accepts the keyword `argument`."""
        parameters = self.forward_arguments
        return argument in parameters or any(
            parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
        )

    @property
    def checkpointable_layers(self) -> list[nn.Module]:
        return [layer for layer in self.layers if isinstance(layer, GradientCheckpointingLayer)]

    def list_blocks(self) -> list[nn.Module]:
        """Return the modules that ZeRO-3 gathers as units.

        An output layer that an adapter wraps is included, so that calling its submodules per chunk gathers nothing.
        """
        head = self.head
        is_head_wrapped = head is not None and any(head.children()) and not isinstance(head, AuxiliaryTrainingWrapper)
        layers = self.checkpointable_layers
        return [*layers, head] if is_head_wrapped else layers

    def disable_dropout(self) -> None:
        """Set all dropout probabilities and the router jitter to 0."""
        for module in self.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
            for name in ("attention_dropout", "dropout", "jitter_noise"):
                if isinstance(vars(module).get(name), float):
                    setattr(module, name, 0.0)

    def enable_gradient_checkpointing(self) -> None:
        """Checkpoint each layer inside its hooks, where its weights stay gathered.

        This is correct on every ZeRO stage and DeepSpeed release.
        """
        if not self.layers:
            raise ConfigError(f"'gradient_checkpointing' is set, but {type(self.core).__name__} has no list of layers.")
        for layer in self.layers:
            vars(layer).update(gradient_checkpointing=False, forward=partial(_run_checkpointed, layer.forward))
