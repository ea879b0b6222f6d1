"""Collation of sample fields into tensors, and transfers between host and device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dscompat.data.sample import Sample


def move_to_device(tensor: Tensor, device: torch.device | str) -> Tensor:
    """Copy `tensor` to `device` asynchronously. A copy from unpinned memory would wait for all queued GPU work."""
    if torch.device(device).type == "cuda":
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=True)


def move_inputs_to_device(inputs: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """Return a copy of `inputs` with all tensors on `device`."""
    return {
        name: move_to_device(value, device) if isinstance(value, Tensor) else value for name, value in inputs.items()
    }


def copy_to_host(tensors: list[Tensor]) -> list[Tensor]:
    """Copy `tensors` to the CPU in fp32, with a single device synchronization."""
    if not tensors:
        return []
    joined = torch.cat([tensor.detach().float().flatten() for tensor in tensors]).cpu()
    parts = joined.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def stack_field(samples: list[Sample], name: str, device: torch.device) -> Tensor:
    """Stack the field `name` of all samples. Shape: [samples, ...]."""
    return move_to_device(torch.tensor([sample.fields[name] for sample in samples]), device)


def pad_per_token(samples: list[Sample], name: str, device: torch.device | str = "cpu") -> Tensor:
    """Pad the per-token field `name` of all completions. Shape: [completions, tokens]."""
    rows = [completion.per_token[name] for sample in samples for completion in sample.completions]
    return move_to_device(_pad_rows(rows, torch.float32), device)


def build_loss_mask(samples: list[Sample]) -> Tensor:
    """Return the padded loss mask. Shape: [completions, tokens]."""
    masks = [completion.mask for sample in samples for completion in sample.completions]
    return _pad_rows([torch.tensor(mask, dtype=torch.bool) for mask in masks], torch.bool)


def build_loss_weights(samples: list[Sample], device: torch.device) -> Tensor | None:
    """Return the padded loss weights, or None if no completion is weighted. Shape: [completions, tokens]."""
    completions = [completion for sample in samples for completion in sample.completions]
    if all(completion.weights is None for completion in completions):
        return None
    rows = [torch.tensor(completion.weights or completion.mask, dtype=torch.float32) for completion in completions]
    return move_to_device(_pad_rows(rows, torch.float32), device)


def _pad_rows(rows: list[Tensor], dtype: torch.dtype) -> Tensor:
    if not rows:  # a rank's shard of a small step can be empty
        return torch.zeros(0, 1, dtype=dtype)
    return pad_sequence(rows, batch_first=True)
