"""The copy of an adapter's base model in output_dir, for a base model that cannot be loaded by name."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from dscompat._support.errors import CompatError
from dscompat._support.log import logger
from dscompat._support.managed_directory import BASE_DIRECTORY_PATTERN, ManagedDirectory
from dscompat.export.base_format import restore_base_format
from dscompat.models.loading.loader import silence_transformers
from dscompat.models.loading.source import ModelSource
from dscompat.models.storage import base_fingerprint
from dscompat.models.storage.weight_files import (
    PROCESSOR_FILES,
    TOKENIZER_FILES,
    Repository,
    WeightFiles,
    list_weight_paths,
)
from dscompat.parameters import Fingerprint, compute_tensor_fingerprint, is_sharded

if TYPE_CHECKING:
    from transformers import PretrainedConfig

_COPIED_FILE_PATTERNS = ("*.index.json", "*.py", "generation_config.json", *TOKENIZER_FILES, *PROCESSOR_FILES)
# Arguments of from_pretrained that are stored in the config but do not affect the trained model's outputs.
_IGNORED_OPTIONS_PATTERN = re.compile(
    r".*(dtype|drop|loss|_id$|label).*|architectures|quantization_config|use_cache|output_.*"
)


def store_loaded_model(source: ModelSource, output_directory: Path) -> Path | None:
    """Save the model object that the user passed, unless loading it by name returns the same weights.

    Call this before the adapter is attached. Return the directory, or None if nothing was saved.
    """
    model = source.module
    assert model is not None
    params = dict(model.named_parameters())
    if any(is_sharded(param) or not param.is_floating_point() for param in params.values()):
        return None
    weights = {name: compute_tensor_fingerprint(param) for name, param in params.items()}
    with suppress(CompatError, OSError, ValueError):
        directory = source.repository.find_directory() if source.has_name else None
        if directory and getattr(model.config, "quantization_config", None):
            return None
        files = WeightFiles(Repository(str(directory)), model) if directory else None
        if files and base_fingerprint.find_changed_weight(weights, files) is None:
            return None
    return _store_base(output_directory, (weights, model.config.to_json_string()), model.save_pretrained)


def store_named_model(source: ModelSource, weights: Fingerprint, output_directory: Path) -> Path | None:
    """Link the files of a checkpoint's cached export, or of a model whose config the run overrides.

    Return the directory, or None if nothing was saved.
    """
    is_export = source.checkpoint is not None and source.adapter is None
    config_keys = source.config.to_dict().keys() | {"rope_scaling", "rope_theta"}
    overrides = {key: value for key, value in source.loading_options.items() if key in config_keys}
    overrides = {key: value for key, value in overrides.items() if not _IGNORED_OPTIONS_PATTERN.fullmatch(key)}
    if not (is_export or overrides) or (directory := source.repository.find_directory()) is None:
        return None
    config = type(source.config).from_pretrained(directory, **overrides)
    if not is_export and config.to_json_string() == type(config).from_pretrained(directory).to_json_string():
        return None
    link = partial(_link_files, directory, config, bool(source.options.get("trust_remote_code")))
    return _store_base(output_directory, (weights, config.to_json_string()), link)


def _link_files(directory: Path, config: PretrainedConfig, trust_remote_code: bool, target: Path) -> None:
    small_files = [path for pattern in _COPIED_FILE_PATTERNS for path in directory.glob(pattern)]
    for path in small_files:
        shutil.copyfile(path, target / path.name)
    for path in list_weight_paths(Repository(str(directory))):
        try:
            os.link(path.resolve(), target / path.name)
        except OSError:  # the target is on another file system
            shutil.copyfile(path, target / path.name)
    config.to_json_file(target / "config.json")
    restore_base_format(target, directory, trust_remote_code=trust_remote_code)


def _store_base(output_directory: Path, identity: object, write: Callable[[Path], object]) -> Path:
    """Write a base model to a content-addressed directory, so an overwritten run keeps its base until deletion."""
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:12]
    directory = ManagedDirectory(output_directory.resolve() / f"base-{digest}")
    recorded_names = list(directory.read_record()["files"])
    if not recorded_names or directory.list_managed_files() != recorded_names:
        with directory.create_staging_directory() as staging, silence_transformers():
            write(staging)
            directory.install(staging)
    logger.warning(
        f"the adapter's base model cannot be reloaded by name unchanged, so it is saved in {directory.path}."
    )
    return directory.path


def delete_unused_bases(output_directory: Path, used_names: Collection[str | None]) -> None:
    """Delete the base models stored in `output_directory` that are not in `used_names`."""
    for path in output_directory.resolve().glob("base-*"):
        is_managed = BASE_DIRECTORY_PATTERN.fullmatch(path.name) and not path.is_symlink()
        if is_managed and not any(name and Path(name).name == path.name for name in used_names):
            ManagedDirectory(path).delete()
