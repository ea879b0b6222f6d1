"""The files saved with a model's trained weights, which make it as complete and portable as its base model."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from dscompat._support.errors import CompatError
from dscompat._support.log import logger
from dscompat.export.base_format import restore_base_format
from dscompat.export.shards import append_tensors
from dscompat.models.storage.weight_files import BASE_FINGERPRINT_FILE, Repository, WeightFiles

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from dscompat.models.loading.processor import TokenizerFiles


def list_unloaded_keys(base: Repository | None, model: PreTrainedModel) -> list[str]:
    """Return the keys of `base` that transformers does not load, such as a multi-token prediction layer's."""
    with suppress(CompatError, OSError, ValueError):
        if base and (directory := base.find_directory()):
            base_config = json.loads((directory / "config.json").read_bytes())
            layer_count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
            base_text_config = base_config.get("text_config") or base_config
            is_same_depth = base_text_config.get("num_hidden_layers", layer_count) == layer_count
            is_same_class = type(model).__name__ in (base_config.get("architectures") or ())
            if is_same_class and is_same_depth and "quantization_config" not in base_config:
                return WeightFiles(Repository(str(directory)), model).list_unloaded_keys()
    return []


@dataclass(frozen=True)
class AuxiliaryFiles:
    """The tokenizer's files, the base model's unloaded tensors, and an adapter's fingerprint of its base."""

    tokenizer_files: TokenizerFiles
    base: Repository | None
    unloaded_keys: Sequence[str]
    base_fingerprint: bytes | None

    def write(self, directory: Path, max_shard_bytes: int) -> None:
        """Write the files to `directory`, which must contain the weights and the config."""
        self.tokenizer_files.save_pretrained(directory)
        if self.base_fingerprint:
            (directory / BASE_FINGERPRINT_FILE).write_bytes(self.base_fingerprint)
        if self.base is None:
            return
        base_directory = self.base.find_directory()
        if base_directory is not None:
            trust_remote_code = bool(self.base.options.get("trust_remote_code"))
            restore_base_format(directory, base_directory, trust_remote_code=trust_remote_code)
        if self.unloaded_keys:
            try:
                append_tensors(directory, Repository(str(base_directory)), self.unloaded_keys, max_shard_bytes)
            except CompatError as error:  # raising would lose the trained weights too
                logger.warning(
                    f"the saved model lacks {len(self.unloaded_keys)} untrained tensors of {self.base.name}: {error}"
                )
