"""Converting a user's model argument to a ModelSource. A checkpoint is exported to a cache first."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from torch import nn

from dscompat.checkpoints import MANIFEST_FILE
from dscompat.export.cache import export_to_cache
from dscompat.models.loading import ownership
from dscompat.models.loading.source import ModelSource, drop_repository_options, validate_model_name
from dscompat.models.storage.stored_zero_checkpoint import needs_zero_shards

ModelName: TypeAlias = str | os.PathLike[str]
ModelArgument: TypeAlias = nn.Module | ModelName | tuple[ModelName | None, ModelName]

_POLICY_ONLY_OPTIONS = ("quantization_config", "load_in_4bit", "load_in_8bit", "architectures")


def resolve_model(model: ModelArgument, options: dict[str, Any] | None = None) -> ModelSource:
    """Return the source of `model`.

    Args:
        model: A loaded model; the name or directory of a model, an adapter or a checkpoint; or a (base, adapter) pair.
        options: Keyword arguments for `from_pretrained`.
    """
    base, name = model if isinstance(model, tuple) else (None, model)
    if not isinstance(name, str | os.PathLike):
        return ModelSource.resolve(model, options)
    directory = Path(validate_model_name(name))
    base_name = None if base is None else validate_model_name(base)
    is_checkpoint = (directory / MANIFEST_FILE).is_file() and not (directory / "config.json").is_file()
    if not (is_checkpoint or needs_zero_shards(directory)):
        return ModelSource.resolve(model, options)
    exported = str(export_to_cache(directory, options or {}, base_name))
    source = ModelSource.resolve(exported if base_name is None else (base_name, exported), options)
    return replace(source, checkpoint=directory)


def resolve_auxiliary_model(
    model: ModelArgument,
    policy_options: dict[str, Any] | None,
    policy: ModelSource | None = None,
    model_options: dict[str, Any] | None = None,
) -> ModelSource:
    """Return the source of a reference, teacher or reward model.

    Args:
        model: As for `resolve_model`.
        policy_options: The policy's `from_pretrained` options. Its revision and quantization apply only if `model`
            names the same repository as `policy`.
        policy: The source of the policy.
        model_options: Options that override `policy_options`.
    """
    portable_options = drop_repository_options(policy_options or {})
    shared_options = {key: value for key, value in portable_options.items() if key not in _POLICY_ONLY_OPTIONS}
    if isinstance(model, nn.Module) and ownership.is_claimed(model):  # its trainer may continue to use it
        model = ownership.copy_detached_model(model)
    source = resolve_model(model, shared_options | (model_options or {}))
    if policy is not None and source.module is None and source.name == policy.name:
        return replace(source, options=policy.options | (model_options or {}))
    return source
