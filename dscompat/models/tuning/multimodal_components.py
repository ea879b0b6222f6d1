"""The components of an image-text model (vision tower, projector, language model), and their freezing."""

from __future__ import annotations

import re

from torch import nn
from transformers import PreTrainedModel

from dscompat._support.errors import ConfigError
from dscompat.config.common import Settings
from dscompat.config.fields import was_given

FREEZE_SETTINGS = ("freeze_vision_tower", "freeze_multi_modal_projector", "freeze_language_model")
_PROJECTOR_PATTERN = re.compile("merger|projector|connector|aligner|vision_adapter|embed_vision|embed_audio")


def _is_language_model(module: nn.Module, model: PreTrainedModel) -> bool:
    has_text_config = isinstance(module, PreTrainedModel) and isinstance(
        module.config, type(model.config.get_text_config())
    )
    return has_text_config or module is model.get_output_embeddings() or module is getattr(model, "score", None)


def _map_components(
    module: nn.Module, model: PreTrainedModel, prefix: str = "", *, in_tower: bool = False
) -> dict[str, str]:
    """Map each outermost module or parameter that belongs to a single component to that component, by name."""
    default_component = "vision_tower" if in_tower else "multi_modal_projector"
    components = {prefix + name: default_component for name, _ in module.named_parameters(recurse=False)}
    for name, child in module.named_children():
        descendants = list(child.named_modules())
        is_tower = in_tower or bool(re.search("vis|tower|encoder", name))
        if _is_language_model(child, model):
            components[prefix + name] = "language_model"
        elif _PROJECTOR_PATTERN.search(name):
            components[prefix + name] = "multi_modal_projector"
        elif any(
            _is_language_model(descendant, model) or _PROJECTOR_PATTERN.search(path) for path, descendant in descendants
        ):
            components |= _map_components(child, model, f"{prefix}{name}.", in_tower=is_tower)
        else:
            components[prefix + name] = "vision_tower" if is_tower else default_component
    return components


def list_component_names(model: PreTrainedModel, component: str) -> list[str]:
    """Return the names of the outermost modules and parameters of `component`."""
    return [name for name, candidate in _map_components(model, model).items() if candidate == component]


def list_frozen_names(
    model: PreTrainedModel, args: Settings, checkpoint_weight_names: list[str], *, has_images: bool
) -> list[str]:
    """Return the names of the modules and parameters to freeze.

    Without images, the vision tower and the projector receive no gradient, so they are frozen regardless of the
    settings.
    """
    components = _map_components(model, model)
    is_frozen = {component: getattr(args, f"freeze_{component}") for component in components.values()}
    if not has_images:
        is_frozen |= dict.fromkeys(is_frozen.keys() - {"language_model"}, True)
    for name, component in components.items():
        if not was_given(args, f"freeze_{component}") and any(
            is_descendant(weight, name) for weight in checkpoint_weight_names
        ):
            is_frozen[component] = False
    embedding = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
    if not any(
        is_descendant(embedding, name) for name, component in components.items() if component == "language_model"
    ):
        if args.freeze_language_model or (has_images and any(is_frozen.values())):
            raise ConfigError(f"The components of {type(model).__name__} cannot be identified, so none can be frozen.")
        return []
    if all(is_frozen.values()):
        raise ConfigError("'freeze_language_model' is true, and no other component of the model is trained.")
    return [name for name, component in components.items() if is_frozen[component]]


def is_descendant(name: str, ancestor: str) -> bool:
    """Return whether the dotted `name` equals `ancestor` or is nested in it."""
    return name == ancestor or name.startswith(f"{ancestor}.")


def freeze_components(model: nn.Module, names: list[str]) -> None:
    """Freeze all parameters in the modules or parameters `names`."""
    for name, param in model.named_parameters(remove_duplicate=False):
        if any(is_descendant(name, ancestor) for ancestor in names):
            param.requires_grad_(False)
