"""PEFT adapters, and the use of their base model as the reference."""

from __future__ import annotations

import copy
import difflib
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

import peft
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from dscompat import gather_params
from dscompat._support.errors import ConfigError, ModelError
from dscompat._support.log import logger
from dscompat._support.safe_text import get_first_line
from dscompat.models.loading.ownership import REFERENCE_ADAPTER
from dscompat.models.loading.source import ModelSource, wrap_load_errors
from dscompat.models.tuning import lora_init

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel
    from transformers import PreTrainedModel

# These types do not modify the base model, add no tokens, and need no extra step between updates.
PEFT_TYPES = ("LORA", "OFT", "BOFT", "IA3", "LOKR", "FOURIERFT", "HRA", "MISS")


def _list_params_to_gather(model: PreTrainedModel, config: PeftConfig) -> list[nn.Parameter]:
    """Return the parameters whose values or shapes PEFT reads while it attaches an adapter."""
    if getattr(config, "use_dora", False):
        return list(model.parameters())
    modules = [
        module
        for name, module in model.named_modules()
        if name.endswith(("experts", "gate")) or isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d)
    ]
    params = [param for module in modules for param in module.parameters(recurse=False)]
    if getattr(config, "trainable_token_indices", None):
        embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
        params += [
            param
            for embedding in (*embeddings, model.get_output_embeddings())
            if embedding
            for param in embedding.parameters()
        ]
    return params


def check_peft_config(config: PeftConfig, *, is_new: bool = False) -> None:
    """Raise unless `config` is a supported PEFT config. `is_new` also allows PiSSA and OLoRA initialization."""
    if not isinstance(config, peft.PeftConfig) or config.peft_type not in PEFT_TYPES:
        raise ConfigError(
            "peft_config must be a LoraConfig or have a peft_type in "
            f"{', '.join(PEFT_TYPES[1:])}, not {type(config).__name__}."
        )
    initialization = getattr(config, "init_lora_weights", True)
    preserves_base = isinstance(initialization, bool) or initialization in ("gaussian", "orthogonal")
    if is_new and lora_init.get_init_method(config):
        lora_init.double_rank(copy.copy(config))
        preserves_base = True
    if getattr(config, "bias", "none") != "none" or not preserves_base:
        raise ConfigError("LoRA's 'bias' and 'init_lora_weights' must not modify the base model.")
    if getattr(config, "alora_invocation_tokens", None):
        raise ConfigError("LoRA's 'alora_invocation_tokens' is not supported.")


def check_targets(model: PreTrainedModel, config: PeftConfig, source: ModelSource) -> None:
    """Raise if a name in `target_modules` or `modules_to_save` matches no module.

    PEFT requires only one name to match, so it would silently ignore a misspelled one.
    """
    module_names = [name for name, _ in model.named_modules()]
    param_names = [name for name, _ in model.named_parameters()]
    known_names = [*module_names, *param_names]
    suffixes = {name.rpartition(".")[2] for name in module_names}
    # PEFT adds the usual names of a classifier's head to a config that it has used.
    modules_to_save = set(config.modules_to_save or ()) - {"classifier", "score"}
    targets = set() if isinstance(config.target_modules, str) else set(config.target_modules or ()) - {"all-linear"}
    for key, names in (("target_modules", targets), ("modules_to_save", modules_to_save)):
        for name in sorted(names):
            suffix = f".{name}" if key == "target_modules" else name
            if not any(candidate == name or candidate.endswith(suffix) for candidate in known_names):
                close_matches = difflib.get_close_matches(name, suffixes, n=1)
                hint = f"Did you mean '{close_matches[0]}'?" if close_matches else "Remove it."
                raise ConfigError(f"LoRA's {key} has '{name}', but {source.name} has no such module. {hint}")


def _list_lora_incompatible_modules(model: PreTrainedModel) -> list[str]:
    """Return the linear modules that LoRA must not wrap.

    Routers and grouped layers are not plain linear maps, and Mamba's kernels read `out_proj` without calling it.
    """
    names = []
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and re.search("Router|Gate|Grouped", type(module).__name__):
            names.append(name)
        elif hasattr(module, "A_log") and hasattr(module, "out_proj") and _is_mamba(model):
            names.append(f"{name}.out_proj")
    return names


def _get_linear_layer_names(model: PreTrainedModel) -> set[str]:
    heads = (model.get_output_embeddings(), getattr(model, "score", None))
    modules = [(name, module) for name, module in model.named_modules() if module not in heads]
    return {name.rpartition(".")[2] for name, module in modules if isinstance(module, nn.Linear | Conv1D)}


def _is_mamba(model: PreTrainedModel) -> bool:
    return bool(re.search("mamba|falcon_h1|nemotron_h", model.config.model_type))


def _exclude_modules(config: PeftConfig, names: Sequence[str]) -> None:
    """Add the modules `names` and their submodules to `config.exclude_modules`, for every layer index."""
    if not names:
        return
    patterns = sorted({re.sub(r"\.\d+\b", r".\\d+", re.escape(name)) + r"(\..*)?" for name in names})
    existing = config.exclude_modules or ()
    patterns += [existing] if isinstance(existing, str) else [rf"(.*\.)?{re.escape(name)}" for name in existing]
    config.exclude_modules = "|".join(patterns)


def remove_unloadable_layers(model: PeftModel, checkpoint_weight_names: list[str]) -> None:
    """Remove the LoRA layers that PEFT would not load from a saved adapter.

    PEFT renames keys for legacy files when it loads an adapter, and in a few families this also matches current names.
    The layers are kept if the checkpoint to resume from contains them.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        saved = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        missing = peft.set_peft_model_state_dict(model, saved).missing_keys
    unloadable = sorted(
        {key.removeprefix("base_model.model.").partition(".lora_A.")[0] for key in missing if ".lora_A." in key}
    )
    if set(unloadable) & {name.partition(".lora_A.")[0] for name in checkpoint_weight_names}:
        logger.warning(
            f"PEFT cannot reload the checkpoint's adapter on {unloadable[0]}. Merge it with `dscompat export`."
        )
        return
    core = model.get_base_model()
    for name in unloadable:
        parent, _, child = name.rpartition(".")
        setattr(core.get_submodule(parent), child, core.get_submodule(name).get_base_layer())
    if unloadable and not any(".lora_A." in name for name, _ in model.named_parameters()):
        raise ModelError(f"PEFT cannot load an adapter of a {type(core).__name__} back. Train all of its weights.")
    if unloadable:
        _exclude_modules(model.active_peft_config, unloadable)
        logger.warning(
            f"{len(unloadable)} layers, such as {unloadable[0]}, get no adapter, because PEFT cannot reload it."
        )


def _load_adapter(model: PreTrainedModel, source: ModelSource, trainable: bool) -> PeftModel:
    assert source.adapter
    with wrap_load_errors(source.adapter):
        config = peft.PeftConfig.from_pretrained(source.adapter, **source.adapter_options)
        check_peft_config(config)
        with gather_params(_list_params_to_gather(model, config)), warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*missing adapter keys")
            return peft.PeftModel.from_pretrained(
                model, source.adapter, is_trainable=trainable, torch_device="cpu", **source.adapter_options
            )


def attach_adapter(
    model: PreTrainedModel,
    source: ModelSource,
    config: PeftConfig | None,
    *,
    trainable: bool,
    task: str,
    seed: int,
    frozen_modules: Sequence[str] = (),
) -> PreTrainedModel | PeftModel:
    """Attach the adapter of `source`, or else a new one from `config` that excludes `frozen_modules`."""
    if source.has_adapter:
        if trainable:
            suffix = "" if config is None else " Its saved LoRA settings override the specified ones."
            log = logger.info if config is None else logger.warning
            log(f"training continues with the adapter of {source.label}.{suffix}")
        if source.adapter:
            return _load_adapter(model, source, trainable)
        check_peft_config(model.active_peft_config)
    elif config is not None:
        check_peft_config(config, is_new=True)
        check_targets(model, config, source)
        config = copy.deepcopy(config)
        config.task_type = config.task_type or task
        if lora_init.get_init_method(config):
            lora_init.double_rank(config)
        has_all_linear = "all-linear" in (config.target_modules or ())
        if has_all_linear and not isinstance(config.target_modules, str):  # PEFT accepts it only as a string
            config.target_modules = set(config.target_modules) - {"all-linear"} | _get_linear_layer_names(model)
        _exclude_modules(config, [*frozen_modules, *(_list_lora_incompatible_modules(model) if has_all_linear else ())])
        with gather_params(_list_params_to_gather(model, config)), warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="fan_in_fan_out|You have passed exclude_modules")
            torch.manual_seed(seed)
            try:
                return peft.get_peft_model(model, config)
            except ValueError as error:
                raise ConfigError(f"The LoRA settings do not fit {source.name}: {get_first_line(error)}") from None
    return model


@contextmanager
def _preserve_requires_grad(model: nn.Module) -> Iterator[None]:
    """Restore `requires_grad` on exit, because PEFT changes it whenever it switches adapters."""
    saved_flags = [(param, param.requires_grad) for param in model.parameters()]
    try:
        yield
    finally:
        for param, requires_grad in saved_flags:
            param.requires_grad_(requires_grad)


def add_reference_adapter(model: PeftModel) -> None:
    """Add a frozen copy of the active adapter as the reference. Call before the engine is created."""
    trained_adapter = model.active_adapter
    existing = {id(param) for param in model.parameters()}
    with _preserve_requires_grad(model), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        params = _list_params_to_gather(model, model.active_peft_config)
        for module in model.modules():
            if isinstance(module, peft.utils.other.AuxiliaryTrainingWrapper):
                params += module.parameters()
        with gather_params(params):
            model.add_adapter(REFERENCE_ADAPTER, copy.deepcopy(model.active_peft_config))
            for name, param in model.named_parameters():
                if id(param) not in existing:
                    param.requires_grad_(False)
                    original = model.get_parameter(name.replace(REFERENCE_ADAPTER, trained_adapter))
                    param.data = original.detach().clone()


@contextmanager
def use_reference_weights(model: PeftModel) -> Iterator[None]:
    """Switch `model` to its initial weights: the frozen adapter copy if there is one, otherwise the base model."""
    with _preserve_requires_grad(model), ExitStack() as stack:
        if REFERENCE_ADAPTER in model.peft_config:
            stack.callback(model.set_adapter, model.active_adapter)
            model.set_adapter(REFERENCE_ADAPTER)
        else:
            stack.callback(model.base_model.enable_adapter_layers)
            model.base_model.disable_adapter_layers()
        yield
