"""The model metadata in a checkpoint, with which it can be exported without any other input."""

from __future__ import annotations

import copy
import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

import peft
import torch
from torch import Tensor
from transformers.dynamic_module_utils import custom_object_save

from dscompat._support.precision import DTYPES
from dscompat.models.storage.weight_files import BASE_FINGERPRINT_FILE, resolve_if_directory

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from dscompat.export.auxiliary_files import AuxiliaryFiles
    from dscompat.models.loading.source import ModelSource

# The loaders keep unknown arguments, and write them to these files.
_SETTINGS_FILES = ("config.json", "generation_config.json", "tokenizer_config.json")
SECRET_ARGUMENTS = ("token", "use_auth_token", "proxies")

# A stored format, described in docs/export.md. The functional syntax is required because `class` is a keyword.
ModelMetadata = TypedDict(
    "ModelMetadata",
    {
        "base": str | None,
        "revision": str | None,
        "unloaded_keys": list[str] | None,
        "starting_adapter": str | None,
        "active_adapters": list[str],
        "class": str,
        "dtype": str,
        "files": dict[str, dict[str, Tensor]],
    },
)


def build_model_metadata(
    model: PreTrainedModel | peft.PeftModel, source: ModelSource, auxiliary_files: AuxiliaryFiles, precision: str
) -> ModelMetadata:
    """Return the value of `state["model"]`. It reads no weights and runs no collective, so any rank may call it."""
    has_adapter = isinstance(model, peft.PeftModel)
    transformers_model = model.get_base_model() if has_adapter else model
    with tempfile.TemporaryDirectory(prefix="dscompat-") as temp_directory:
        directories = {component: Path(temp_directory, component) for component in ("model", "adapter", "tokenizer")}
        for directory in directories.values():
            directory.mkdir()
        _save_configs(transformers_model, directories["model"])
        if has_adapter:
            model.peft_config[model.active_adapters[0]].save_pretrained(directories["adapter"])
        if auxiliary_files.base_fingerprint:
            (directories["adapter"] / BASE_FINGERPRINT_FILE).write_bytes(auxiliary_files.base_fingerprint)
        auxiliary_files.tokenizer_files.save_pretrained(directories["tokenizer"])
        files = {component: _pack_files(directory) for component, directory in directories.items()}
    base = auxiliary_files.base
    revision = getattr(transformers_model.config, "_commit_hash", None) or source.options.get("revision")
    return {
        "base": base.name if base else None,
        "revision": None if base and Path(base.name).is_dir() else revision,
        # Finding these keys requires a model without an adapter, so the export of an adapter computes them.
        "unloaded_keys": None if has_adapter else list(auxiliary_files.unloaded_keys),
        "starting_adapter": resolve_if_directory(source.adapter) if source.adapter else None,
        "active_adapters": list(model.active_adapters) if has_adapter else [],
        "class": type(transformers_model).__name__,
        "dtype": str(DTYPES[precision]).removeprefix("torch."),
        "files": files,
    }


def _save_configs(transformers_model: PreTrainedModel, directory: Path) -> None:
    config = copy.deepcopy(transformers_model.config)
    config.architectures = [type(transformers_model).__name__]
    for instance in (config, transformers_model):
        if getattr(instance, "_auto_class", None):  # loaded with trust_remote_code
            custom_object_save(instance, directory, config=config)
    # Unlike save_pretrained, to_json_file accepts sampling settings that transformers considers inconsistent.
    config.to_json_file(directory / "config.json")
    if transformers_model.can_generate():
        transformers_model.generation_config.to_json_file(directory / "generation_config.json")


def _pack_files(directory: Path) -> dict[str, Tensor]:
    """Return the content of each file as a uint8 tensor, by relative path."""
    files = {}
    for path in sorted(directory.rglob("*")):
        if not path.is_file():
            continue
        content = path.read_bytes()
        if path.name in _SETTINGS_FILES:
            content = _remove_secret_arguments(content)
        tensor = torch.frombuffer(bytearray(content), dtype=torch.uint8) if content else torch.empty(0).byte()
        files[path.relative_to(directory).as_posix()] = tensor
    return files


def _remove_secret_arguments(content: bytes) -> bytes:
    settings = json.loads(content)
    public_settings = {key: value for key, value in settings.items() if key not in SECRET_ARGUMENTS}
    return content if len(public_settings) == len(settings) else json.dumps(public_settings, indent=2).encode()
