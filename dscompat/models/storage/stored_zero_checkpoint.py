"""The model weights in a checkpoint that DeepSpeed or transformers' Trainer wrote."""

from __future__ import annotations

import ctypes
import mmap
import sys
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dscompat.checkpoints import ZeroCheckpoint, is_deepspeed_checkpoint

_WRAPPER_PREFIXES = ("model.model.", "model.base_model.", "model.transformer.")  # as in OpenRLHF's actor
_ADAPTER_MARKERS = (".lora_", ".modules_to_save.", ".trainable_tokens_delta.")
_MADV_PAGEOUT = 21  # Linux reclaims the pages and keeps their content


def _release_pages(tensor: Tensor) -> None:
    """Evict a memory-mapped `tensor` from resident memory, which cluster schedulers count against a job's limit."""
    if sys.platform == "linux":
        misalignment = tensor.data_ptr() % mmap.PAGESIZE
        address, length = tensor.data_ptr() - misalignment, tensor.nbytes + misalignment
        ctypes.CDLL(None).madvise(ctypes.c_void_p(address), ctypes.c_size_t(length), _MADV_PAGEOUT)


def _has_consolidated_weights(directory: Path) -> bool:
    """Return whether `directory` contains unsharded weights.

    At stage 3, Trainer by default saves either no model with the shards, or an adapter of empty tensors.
    """
    for path in (*directory.glob("model*.safetensors"), *directory.glob("adapter_model.safetensors")):
        try:
            with safe_open(path, "pt") as file:
                return any(all(file.get_slice(key).get_shape()) for key in file.keys())  # noqa: SIM118
        except SafetensorError:
            return False
    return any(directory.glob("pytorch_model*.bin"))


def needs_zero_shards(directory: Path) -> bool:
    """Return whether the weights in `directory` have to be assembled from DeepSpeed's files."""
    return is_deepspeed_checkpoint(directory) and not _has_consolidated_weights(directory)


class StoredZeroCheckpoint:
    """A DeepSpeed checkpoint with the part of the `StoredCheckpoint` interface that an export uses."""

    trainer = ""
    has_model_metadata = False

    def __init__(self, directory: Path) -> None:
        checkpoint = ZeroCheckpoint(directory)
        self.directory = directory
        self.precision = checkpoint.precision
        weights = {name: weight.value for name, weight in checkpoint.trained.items()} | checkpoint.other_weights
        prefix = "model." if any(name.startswith(_WRAPPER_PREFIXES) for name in weights) else ""
        self.has_adapter = any(marker in name for name in weights for marker in _ADAPTER_MARKERS)
        self.frozen: dict[str, tuple[float, torch.dtype]] = {}
        # An adapter's base is only compared with the base model. Other frozen weights are exported as they are stored.
        for name, stored in checkpoint.other_weights.items() if self.has_adapter else ():
            if not any(marker in name for marker in _ADAPTER_MARKERS) and weights.pop(name).shape.numel():
                stored.read_into(first := torch.empty(1, dtype=stored.dtype))
                self.frozen[name.removeprefix(prefix)] = (float(first), stored.dtype)
        self.lists_all_weights = bool(self.frozen) or not self.has_adapter  # Trainer omits an adapter's base
        self.trained = {name.removeprefix(prefix): stored for name, stored in weights.items()}
        self._stored = self.trained | {name.removeprefix(prefix): buffer for name, buffer in checkpoint.buffers.items()}
        self.shapes = {name: tuple(stored.shape) for name, stored in self._stored.items()}

    def read(self, name: str) -> Tensor:
        tensor = self._stored[name].read()
        for part in self._stored[name].parts:
            _release_pages(part)
        return tensor

    def read_value_head(self) -> dict[str, Tensor]:
        return {}
