"""The model weights in a trainer's checkpoint, read without an engine."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dscompat._support.errors import CheckpointError
from dscompat.checkpoints import MANIFEST_FILE, ShardReader, decode_state, read_manifest, verify_shard

_MODEL_PREFIX = "model."
_VALUE_HEAD_PREFIX = "v_head."
_PEFT_PREFIX = "base_model.model."
_PEFT_WRAPPERS = ("base_layer", "original_module", "token_adapter")


def is_checkpoint(directory: Path) -> bool:
    """Return whether `directory` contains a dscompat checkpoint and no saved model or adapter."""
    is_model = (directory / "config.json").is_file() or (directory / "adapter_config.json").is_file()
    return (directory / MANIFEST_FILE).is_file() and not is_model


def get_base_weight_name(name: str) -> str:
    """Return the name that a base weight had before PEFT wrapped the model and its layers."""
    if not name.startswith(_PEFT_PREFIX):
        return name
    parts = name.removeprefix(_PEFT_PREFIX).split(".")
    return ".".join(part for part in parts if part not in _PEFT_WRAPPERS)


class StoredCheckpoint:
    """A checkpoint's weights and buffers, by their names in the transformers or PEFT model."""

    lists_all_weights = True  # every weight is in `trained` or in `frozen`

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._manifest = read_manifest(directory)
        self._reader = ShardReader(directory, self._manifest["tensors"])
        state = self._manifest["state"]
        if not isinstance(state, dict) or "trainer" not in state:
            raise CheckpointError(
                f"{directory} was not written by a trainer, so its model is unknown. "
                "Load it with Engine.load_checkpoint, and get the weights from dscompat.full_state_dict."
            )
        self.trainer: str = state["trainer"]
        self.has_model_metadata = "model" in state
        self.settings: dict[str, Any] = state.get("settings", {})  # version 1 stored none
        self.precision: str = self.settings.get("precision", "fp32")
        self.trained = self._get_keys_with_prefix(f"weights/{_MODEL_PREFIX}")
        self._keys = self.trained | self._get_keys_with_prefix(f"buffers/{_MODEL_PREFIX}")
        self.shapes = {name: tuple(self._reader.tensors[key]["shape"]) for name, key in self._keys.items()}
        self.has_adapter = any(name.startswith(_PEFT_PREFIX) for name in self.trained)
        # The first element and the dtype of each frozen weight, by name.
        self.frozen: dict[str, tuple[float, torch.dtype]] = {}
        for name, (value, dtype) in decode_state(self._manifest["frozen"], self._read_tensor).items():
            self.frozen[name.removeprefix(_MODEL_PREFIX)] = (value, getattr(torch, dtype.removeprefix("torch.")))

    def _get_keys_with_prefix(self, prefix: str) -> dict[str, str]:
        return {key.removeprefix(prefix): key for key in self._reader.tensors if key.startswith(prefix)}

    def verify(self) -> None:
        """Verify each shard file against the manifest."""
        for name, record in self._manifest["files"].items():
            if Path(name).name != name:
                raise CheckpointError(f"{self.directory} is damaged: its manifest names a file in another directory.")
            verify_shard(self.directory, name, record)

    def _read_tensor(self, key: str) -> Tensor:
        tensor_metadata = self._reader.tensors[key]
        end = 0
        for piece in sorted(tensor_metadata["pieces"], key=lambda piece: piece["start"]):
            if piece["start"] <= end and piece["file"] in self._manifest["files"]:
                end = max(end, piece["start"] + piece["length"])
        if end != math.prod(tensor_metadata["shape"]):
            raise CheckpointError(f"{self.directory} is damaged: a part of '{key}' is missing.")
        return self._reader.read(key)

    def read(self, name: str) -> Tensor:
        """Return the weight or buffer `name`."""
        return self._read_tensor(self._keys[name])

    def read_value_head(self) -> dict[str, Tensor]:
        """Return the weights of the value head, which are empty if the model has none."""
        keys = self._get_keys_with_prefix(f"weights/{_VALUE_HEAD_PREFIX}")
        return {_VALUE_HEAD_PREFIX + name: self._read_tensor(key) for name, key in keys.items()}

    def read_model_metadata(self) -> dict[str, Any]:
        """Return the model metadata that was recorded at the start of the run."""
        description: dict[str, Any] = decode_state(self._manifest["state"]["model"], self._read_tensor)
        return description

    def extract_files(self, files: dict[str, Tensor], directory: Path) -> Path:
        """Create `directory`, write `files` from the model metadata into it, and return it."""
        directory.mkdir()
        for name, content in files.items():
            path = directory / name
            if not path.resolve().is_relative_to(directory.resolve()):
                raise CheckpointError(f"{self.directory} is damaged: it names a file in another directory.")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.numpy().tobytes())
        return directory
