"""The selection of an attention kernel, by comparing each candidate with eager attention on the device."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor
from transformers.modeling_flash_attention_utils import lazy_import_flash_attention

from dscompat._support.log import logger
from dscompat._support.random_state import preserve_random_state
from dscompat._support.safe_text import get_first_line
from dscompat.data.sample import Completion, Sample
from dscompat.models.attention import gpu_kernels, layout, sdpa
from dscompat.models.attention.layout import Layout
from dscompat.models.attention.sdpa import AttentionOptions, Backend, Kernel

_TRIAL_WINDOW = 48  # shorter than the trial's sequences
_TRIAL_SOFTCAP = 2.0  # low enough to affect scores of magnitude 1


class LayerShape(NamedTuple):
    """The dimensions and features of one attention layer, which a kernel must support."""

    head_count: int
    key_head_count: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype
    has_dropout: bool
    has_window: bool
    has_softcap: bool
    has_sinks: bool


def _build_flash_attention(implementation: str, batch: Layout, device: torch.device) -> Kernel:
    """Build the kernel for `implementation`, an `attn_implementation` that names a package or a Hub kernel."""
    (_, varlen_function, *_), _ = lazy_import_flash_attention(implementation)
    return gpu_kernels.FlashAttention(batch, device, varlen_function)


def _build_torch_varlen(batch: Layout, device: torch.device) -> Kernel:
    return gpu_kernels.TorchVarlenAttention(batch, device, import_module("torch.nn.attention.varlen").varlen_attn)


def list_candidates(requested: str | None, device: torch.device) -> dict[str, Backend]:
    """Return the fused kernels of `device`, best first. `requested` is the user's `attn_implementation`."""
    if device.type != "cuda":
        return {}
    candidates: dict[str, Backend] = {}
    if requested == "flex_attention":
        candidates["flex attention"] = gpu_kernels.FlexAttention
    elif requested and ("flash" in requested or "/" in requested):
        candidates[requested] = partial(_build_flash_attention, requested)
    return candidates | {"torch's varlen attention": _build_torch_varlen, "flex attention": gpu_kernels.FlexAttention}


def _build_trial_layout() -> Layout:
    """Return a layout with shared prompts, padding, and lengths below and above a kernel's block size."""
    lengths = {70: (90, 3), 5: (40,)}
    samples = [
        Sample([prompt] * prompt, tuple(Completion.create_supervised([0] * length) for length in completions))
        for prompt, completions in lengths.items()
    ]
    return layout.build_packed_layout(samples, layout.LENGTH_MULTIPLE)


def _compute_reference_attention(
    batch: Layout, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
) -> Tensor:
    """Compute eager attention for one sequence at a time."""
    tensors = (query, *sdpa.repeat_key_heads(query, key, value))
    output = query.new_zeros(*query.shape[:2], value.shape[2])
    for indices in batch.sequences:
        indices = indices.to(query.device)
        negative_infinity = query.new_full((len(indices), len(indices)), -torch.inf)
        mask = negative_infinity.triu(1) + negative_infinity.tril(-(options.window or len(indices)))
        q, k, v = (tensor[indices].transpose(0, 1) for tensor in tensors)
        output = output.index_copy(0, indices, sdpa.compute_eager_attention(q, k, v, mask, options).transpose(0, 1))
    return output


@torch.enable_grad()
def compute_relative_error(backend: Backend, shape: LayerShape, device: torch.device) -> float:
    """Return the largest relative error of `backend` against eager attention, over the output and the gradients."""
    batch = _build_trial_layout()
    token_count = batch.ids.numel()
    generator = torch.Generator().manual_seed(0)
    sizes = [
        (shape.head_count, shape.key_dim),
        (shape.key_head_count, shape.key_dim),
        (shape.key_head_count, shape.value_dim),
    ]
    inputs = [torch.randn(token_count, *size, generator=generator) for size in sizes]
    if shape.has_sinks:
        inputs.append(torch.randn(shape.head_count, generator=generator) + 3)
    is_token = batch.attention_mask.view(-1, 1, 1).to(device)
    output_grad = torch.randn(token_count, shape.head_count, shape.value_dim, generator=generator).to(device)

    def run_kernel(kernel: Kernel, dtype: torch.dtype, dropout: float = 0.0) -> list[Tensor]:
        leaves = [tensor.to(device, shape.dtype).to(dtype).detach().requires_grad_() for tensor in inputs]
        options = AttentionOptions(
            scale=1.5 * shape.key_dim**-0.5,
            dropout=dropout,
            window=_TRIAL_WINDOW if shape.has_window else None,
            softcap=_TRIAL_SOFTCAP if shape.has_softcap else None,
            sinks=leaves[3] if shape.has_sinks else None,
        )
        output = kernel(leaves[0], leaves[1], leaves[2], options) * is_token
        return [output, *torch.autograd.grad((output * output_grad).sum(), leaves)]

    kernel = backend(batch, device)
    if shape.has_dropout:
        with preserve_random_state(device):
            run_kernel(kernel, shape.dtype, dropout=0.1)
    pairs = zip(
        run_kernel(kernel, shape.dtype),
        run_kernel(partial(_compute_reference_attention, batch), torch.float32),
        strict=True,
    )
    return torch.stack([(actual - expected).norm() / expected.norm() for actual, expected in pairs]).max().item()


def _find_rejection_reason(backend: Backend, shapes: Collection[LayerShape], device: torch.device) -> str | None:
    for shape in shapes:
        try:
            error = compute_relative_error(backend, shape, device)
        except Exception as exception:  # kernels have no common exception class
            return get_first_line(exception).rstrip(".")
        if not error < (5e-3 if shape.dtype == torch.float32 else 5e-2):
            return f"it differs from eager attention by {error:.1%}"
    return None


def select_backend(backends: dict[str, Backend], shapes: Collection[LayerShape], device: torch.device) -> Backend:
    """Return the first of `backends` that is correct for all `shapes`, or else the sdpa backend."""
    rejected = []
    name: str
    for name, backend in [*backends.items(), ("sdpa", sdpa.build_portable_kernel)]:
        if backend is sdpa.build_portable_kernel or not (reason := _find_rejection_reason(backend, shapes, device)):
            break
        rejected.append(f"{name} ({reason})")
    if rejected:
        logger.warning(f"attention runs on {name}, because the startup check rejected {' and '.join(rejected)}.")
    return backend
