"""The ownership of a model by a trainer's engine: guards for sharded weights, and transfer to another trainer."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import peft
from torch import Tensor, nn
from transformers import PreTrainedModel

from dscompat._support.errors import ConfigError, ModelError
from dscompat.parameters import gather_to_cpu, get_full_shape, is_sharded

if TYPE_CHECKING:
    from peft import PeftModel

REFERENCE_ADAPTER = "dscompat_reference"
_SNAPSHOT_ATTRIBUTE = "_dscompat_snapshot"
_PREVIOUS_OWNER_ATTRIBUTE = "_dscompat_former_owner"
_OVERRIDDEN_ATTRIBUTES = ("forward", "gradient_checkpointing")


@dataclass
class Ownership:
    """The state of a trainer's ownership of its model."""

    is_released: bool = False  # the model no longer has the engine's parameters and hooks
    is_superseded: bool = False  # another trainer may have changed the model

    def check_attached(self) -> None:
        """Raise if the model was detached from this trainer's engine."""
        if self.is_released:
            raise ConfigError("This trainer's model was passed to another trainer as 'model'. Use that trainer.")

    def check_unchanged(self) -> None:
        """Raise if another trainer may have modified the model."""
        if self.is_superseded:
            raise ConfigError(
                "This trainer's model was passed to another trainer as 'model'. Call save_model() before passing it on."
            )


@dataclass(frozen=True)
class _Snapshot:
    """A module's state before the trainer and the engine add their attributes and hooks."""

    owner: Ownership
    module_class: type
    attribute_names: frozenset[str]
    restored: dict[str, object]


def claim_model(model: nn.Module) -> Ownership:
    """Record the state of `model` for `release_model`. Call it before any hook is added."""
    owner = Ownership()
    for module in model.modules():
        attributes = vars(module)
        if previous_owner := attributes.pop(_PREVIOUS_OWNER_ATTRIBUTE, None):
            previous_owner.is_superseded = True
        restored = {name: attributes[name] for name in _OVERRIDDEN_ATTRIBUTES if name in attributes}
        restored |= {name: copy.copy(value) for name, value in attributes.items() if _is_hook_table(name, value)}
        attributes[_SNAPSHOT_ATTRIBUTE] = _Snapshot(
            owner, type(module), frozenset([*attributes, "peft_config"]), restored
        )
    return owner


def _is_hook_table(name: str, value: object) -> bool:
    return "_hooks" in name and isinstance(value, dict)


def is_claimed(model: nn.Module) -> bool:
    """Return whether a trainer owns any submodule of `model`."""
    return any(_SNAPSHOT_ATTRIBUTE in vars(module) for module in model.modules())


def _copy_parameters(model: nn.Module) -> dict[int, nn.Parameter]:
    """Return unsharded copies by the id of each parameter. The originals carry the engine's gradient hooks."""
    params = dict(model.named_parameters())
    if any(is_sharded(param) and not param.is_floating_point() for param in params.values()):
        raise ModelError(
            "A quantized model that ZeRO-3 has sharded cannot be passed to another trainer. Call save_model() first."
        )
    floating = {name: param for name, param in params.items() if param.is_floating_point()}
    values = gather_to_cpu(floating, keep=True) or {}
    return {id(param): nn.Parameter(values[name], param.requires_grad) for name, param in floating.items()}


def _detach_modules(model: nn.Module, copies: dict[int, nn.Parameter]) -> None:
    """Give each module a new attribute table, without what was added since `claim_model`."""
    for module in model.modules():
        attributes = dict(vars(module))
        if snapshot := attributes.get(_SNAPSHOT_ATTRIBUTE):
            attributes = {name: value for name, value in attributes.items() if name in snapshot.attribute_names}
            attributes |= snapshot.restored | {_PREVIOUS_OWNER_ATTRIBUTE: snapshot.owner}
            module.__class__ = snapshot.module_class
        parameters = {name: copies.get(id(param), param) for name, param in module._parameters.items()}
        object.__setattr__(module, "__dict__", attributes | {"_parameters": parameters})


def _delete_reference_adapter(model: nn.Module | PeftModel) -> None:
    if isinstance(model, peft.PeftModel) and REFERENCE_ADAPTER in model.peft_config:
        trainable = {param: param.requires_grad for param in model.parameters()}
        model.delete_adapter(REFERENCE_ADAPTER)
        for param, requires_grad in trainable.items():
            param.requires_grad_(requires_grad)


def release_model(model: nn.Module) -> None:
    """Detach `model` from its engine in place, with its current weights unsharded on the CPU. Call on all ranks."""
    _detach_modules(model, _copy_parameters(model))
    _delete_reference_adapter(model)
    for module in model.modules():
        if owner := vars(module).get(_PREVIOUS_OWNER_ATTRIBUTE):
            owner.is_released = True


def copy_detached_model(model: nn.Module) -> nn.Module:
    """Return a detached copy of `model`, which stays attached to its engine. Call on all ranks."""
    copies = _copy_parameters(model)
    attached = [(module, type(module), vars(module)) for module in model.modules()]
    try:
        _detach_modules(model, copies)
        released = copy.deepcopy(model, {id(param): param for param in copies.values()})
    finally:
        for module, module_class, attributes in attached:
            module.__class__ = module_class
            object.__setattr__(module, "__dict__", attributes)
    _delete_reference_adapter(released)
    return released


def _check_gathered(tensors: Iterable[Tensor]) -> None:
    if any(tensor.numel() != get_full_shape(tensor).numel() for tensor in tensors):
        raise ModelError(
            "ZeRO-3 has sharded the model's weights, so they would be empty here. Call trainer.save_model() on all "
            "ranks, and merge an adapter with `dscompat export --merge`."
        )


def _check_state_dict(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    if not keep_vars:
        _check_gathered(module.parameters())


def _save_adapter(model: PeftModel, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Call `save` after checking that the adapter's weights are gathered. The base model's may stay sharded."""
    if kwargs.get("state_dict") is None:
        state = kwargs["state_dict"] = model.state_dict(keep_vars=True)
        embeddings = kwargs.get("save_embedding_layers", "auto")
        for name in kwargs.setdefault("selected_adapters", sorted(model.peft_config.keys() - {REFERENCE_ADAPTER})):
            saved = peft.get_peft_model_state_dict(model, dict(state), name, save_embedding_layers=embeddings)
            _check_gathered(saved.values())
    save(*args, **kwargs)


def _merge_adapter(
    model: nn.Module, merge: Callable[..., nn.Module | None], *args: Any, **kwargs: Any
) -> nn.Module | None:
    _check_gathered(model.parameters())
    return merge(*args, **kwargs)


def guard_sharded_weights(model: PreTrainedModel | PeftModel) -> None:
    """Make saving and merging raise while weights are sharded. Gathering would hang if only one rank saves."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):  # PEFT reads the keys of single layers
            module.register_state_dict_pre_hook(_check_state_dict)
    if isinstance(model, peft.PeftModel):
        vars(model)["save_pretrained"] = partial(_save_adapter, model, model.save_pretrained)
        for name in ("merge_and_unload", "merge_adapter"):
            vars(model.base_model)[name] = partial(_merge_adapter, model, getattr(model.base_model, name))
