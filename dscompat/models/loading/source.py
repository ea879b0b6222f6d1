"""The location of a model, and the metadata that is available before its weights are loaded."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn
from transformers import (
    AutoConfig,
    AutoProcessor,
    AutoTokenizer,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)
from transformers.utils import cached_file

from dscompat._support.errors import CompatError, ConfigError, ModelError
from dscompat._support.safe_text import get_first_line
from dscompat.models.loading import ownership
from dscompat.models.storage.weight_files import Repository, resolve_if_directory

_DOWNLOAD_OPTIONS = ("revision", "cache_dir", "token")
_REPOSITORY_OPTIONS = ("revision", "subfolder")


@contextmanager
def wrap_load_errors(name: str) -> Iterator[None]:
    """Convert a loader's exception to a one-line `ModelError` for `name`. Out-of-memory errors are not converted."""
    try:
        yield
    except (CompatError, MemoryError):
        raise
    except Exception as error:  # the loaders have no common error class
        if "memory" in str(error).lower():
            raise
        raise ModelError(f"{name} cannot be loaded: {get_first_line(error)}") from None


def find_model_file(name: str, filename: str, options: dict[str, Any]) -> str | None:
    """Return the path of `filename` in the directory or Hub repository `name`, or None if it does not exist."""
    if Path(name).is_dir():
        path = Path(name, filename)
        return str(path) if path.is_file() else None
    try:
        return cached_file(
            name, filename, _raise_exceptions_for_missing_entries=False, **_select_download_options(options)
        )
    except (OSError, ValueError):
        return None


def _select_download_options(options: dict[str, Any]) -> dict[str, Any]:
    return {key: options[key] for key in _DOWNLOAD_OPTIONS if key in options}


def drop_repository_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` without the entries that apply to a single repository."""
    return {key: value for key, value in options.items() if key not in _REPOSITORY_OPTIONS}


@dataclass(frozen=True)
class ModelSource:
    """A model name or directory with an optional adapter, or a model that the user has already loaded."""

    name: str
    adapter: str | None = None
    options: dict[str, Any] = field(default_factory=dict, repr=False)  # for from_pretrained; may contain a token
    module: PreTrainedModel | None = None  # set if the model is already loaded
    adapter_options: dict[str, Any] = field(default_factory=dict, repr=False)
    checkpoint: Path | None = None  # the checkpoint that the model or adapter was exported from
    text_config_changes: dict[str, Any] = field(default_factory=dict)  # overrides applied at load time
    vocab_size: int | None = None  # the size to which the embeddings are resized after loading

    @classmethod
    def resolve(cls, model: object, options: dict[str, Any] | None = None) -> ModelSource:
        """Resolve `model`: a loaded model, the name or directory of a model or adapter, or a (base, adapter) pair.

        A revision in `options` applies to the single name, or to the base model of a pair.
        """
        if isinstance(model, nn.Module) and hasattr(model, "config"):
            if ownership.is_claimed(model):
                ownership.release_model(model)
            name = getattr(model.config, "_name_or_path", "") or type(model).__name__
            return cls(name, module=model)

        options = options or {}
        base, name = model if isinstance(model, tuple) else (None, model)
        name = validate_model_name(name)
        if base is not None:
            base = validate_model_name(base)
        name_options = options if base is None else drop_repository_options(options)
        adapter_config = find_model_file(name, "adapter_config.json", name_options)
        if adapter_config is None and base is not None:
            raise ModelError(f"{name} is not an adapter: it has no adapter_config.json.")
        if adapter_config is None:
            return cls(name, options=options)
        if base is None:
            with wrap_load_errors(adapter_config):
                base = json.loads(Path(adapter_config).read_bytes())["base_model_name_or_path"]
            if not isinstance(base, str) or not base:
                raise ModelError(
                    f"{adapter_config} names no base model. Pass the base model as 'model' and this one as 'adapter'."
                )
            # A local adapter has no revision, so a revision can only refer to its base model.
            options = options if Path(name).is_dir() else drop_repository_options(options)
        return cls(base, name, options, adapter_options=_select_download_options(name_options))

    @property
    def label(self) -> str:
        return self.adapter or self.name

    @property
    def has_name(self) -> bool:
        """Whether the model has a name or path, which one that was built in memory does not."""
        return self.module is None or bool(self.module.config._name_or_path)

    @property
    def repository(self) -> Repository:
        """The repository of the model, without its adapter."""
        revision = self.options.get("revision") or getattr(self.config, "_commit_hash", None)
        return Repository(resolve_if_directory(self.name), self.options | {"revision": revision})

    @property
    def has_adapter(self) -> bool:
        return self.adapter is not None or hasattr(self.module, "peft_config")

    @property
    def attn_implementation(self) -> str | None:
        """The requested attention implementation. "eager" on a loaded model is ignored, as it may be the default."""
        if self.module is None:
            return self.options.get("attn_implementation")
        loaded_with = self.module.config._attn_implementation
        return None if loaded_with == "eager" else loaded_with

    @cached_property
    def config(self) -> PretrainedConfig:
        if self.module is not None:
            return self.module.config
        with wrap_load_errors(self.name):
            config = AutoConfig.from_pretrained(self.name, **self._build_loader_options(self.options))
        config.get_text_config().update(self.text_config_changes)
        if self.vocab_size:
            config.get_text_config().vocab_size = self.vocab_size
        return config

    @property
    def loading_options(self) -> dict[str, Any]:
        changes = self.text_config_changes
        if changes and self.config is not self.config.get_text_config():
            changes = {"text_config": self.options.get("text_config", {}) | changes}
        return self.options | changes

    def list_local_directories(self) -> list[Path]:
        """Return the directories that contain the model's files, including those in the Hub cache."""
        directories = [
            Path(name) for name in (self.name, self.adapter, self.checkpoint) if name and Path(name).is_dir()
        ]
        if self.module is None and (config_file := find_model_file(self.name, "config.json", self.options)):
            directories.append(Path(config_file).parent)
        return directories

    def find_file(self, filename: str) -> str | None:
        """Return the path of `filename` in the adapter if there is one, otherwise in the model, or None."""
        if self.module is not None:
            return None
        if self.adapter is not None:
            return find_model_file(self.adapter, filename, self.adapter_options)
        return find_model_file(self.name, filename, self.options)

    def load_tokenizer(self) -> PreTrainedTokenizerBase:
        """Load the tokenizer of the adapter or the model."""
        if not self.has_name:
            raise ModelError(f"This {self.name} was not loaded by name, so pass its tokenizer as processing_class.")
        return self.load_component("tokenizer", AutoTokenizer, ["tokenizer_config.json"])

    def load_component(
        self, component: str, auto_class: type[AutoTokenizer | AutoProcessor], filenames: Sequence[str]
    ) -> PreTrainedTokenizerBase | ProcessorMixin:
        """Load a tokenizer or processor from the adapter if it has one of `filenames`, otherwise from the model."""
        name = self.name
        options = self.options
        if self.adapter and any(map(self.find_file, filenames)):
            name = self.adapter
            options = self.adapter_options
        with wrap_load_errors(f"The {component} of {name}"):
            return auto_class.from_pretrained(name, **self._build_loader_options(options))

    def _build_loader_options(self, options: dict[str, Any]) -> dict[str, Any]:
        return {"trust_remote_code": self.options.get("trust_remote_code", False), **_select_download_options(options)}


def validate_model_name(model: object) -> str:
    """Return `model` as a string with `~` expanded. Raise if it has another type or is a nonexistent path."""
    if not isinstance(model, str | os.PathLike):
        raise ConfigError(f"A model must be a name, a directory or a transformers model, not {type(model).__name__}.")
    name = str(os.path.expanduser(model))
    is_path = name.startswith((".", "/")) or name.count("/") > 1
    if is_path and not Path(name).is_dir():
        raise ModelError(f"{name}: no such directory.")
    return name


def check_same_vocabulary(role: str, source: ModelSource, policy_tokenizer: PreTrainedTokenizerBase) -> None:
    """Raise if the tokenizer of `source` and `policy_tokenizer` assign conflicting token ids."""
    if not source.has_name:
        return  # there is no tokenizer to compare
    policy_vocab = policy_tokenizer.get_vocab()
    source_vocab = source.load_tokenizer().get_vocab()
    source_ids = set(source_vocab.values())
    for token, token_id in policy_vocab.items():
        # Models of one family may differ in a few added tokens, at ids that the other model leaves unused.
        is_only_added = token not in source_vocab and token_id not in source_ids
        if source_vocab.get(token) != token_id and not is_only_added:
            raise ModelError(
                f"The {role} {source.name} has a different tokenizer from the policy: they differ at {token!r}."
            )
