"""Fused GPU attention kernels for a packed row. Tensors have shape [tokens, heads, head_dim]."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from dscompat.data.batching.collate import move_to_device
from dscompat.models.attention.layout import Layout
from dscompat.models.attention.sdpa import AttentionOptions

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


class _VarlenAttention:
    """Attends from each sequence's unique tokens to all of its tokens, including a shared prompt.

    With fewer queries than keys, these kernels align the causal mask with the last key.
    """

    _BOUND_NAMES: tuple[str, ...]  # the parameters for the queries' and keys' offsets, then their maximum lengths

    def __init__(self, layout: Layout, device: torch.device, function: Callable[..., Tensor]) -> None:
        unique_lengths = layout.get_unique_lengths()
        lengths = [len(indices) for indices in layout.sequences]
        self._function = function
        self._token_count = sum(unique_lengths)
        self._key_indices = None if unique_lengths == lengths else move_to_device(torch.cat(layout.sequences), device)
        offsets = [torch.tensor([0, *accumulate(values)], dtype=torch.int32) for values in (unique_lengths, lengths)]
        bounds = (*(move_to_device(values, device) for values in offsets), max(unique_lengths), max(lengths))
        self._bounds = dict(zip(self._BOUND_NAMES, bounds, strict=True))

    def _build_arguments(self, options: AttentionOptions) -> dict[str, Any]:
        raise NotImplementedError

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if options.sinks is not None:
            raise NotImplementedError("attention sinks are not supported")
        if self._key_indices is None:
            key, value = key[: self._token_count], value[: self._token_count]
        else:
            key, value = key.index_select(0, self._key_indices), value.index_select(0, self._key_indices)
        # In latent attention the value dimension is smaller than the key dimension, which the kernels reject.
        value_dim = value.shape[2]
        if value_dim < key.shape[2]:
            value = pad(value, (0, key.shape[2] - value_dim))
        arguments = self._build_arguments(options) | self._bounds
        if options.window:
            arguments["window_size"] = (options.window - 1, 0)
        output = self._function(query[: self._token_count], key, value, **arguments)
        output = output[0] if isinstance(output, tuple) else output  # FlashAttention 4 adds the log-sum-exp
        return pad(output[..., :value_dim], (0, 0, 0, 0, 0, len(query) - self._token_count))


class FlashAttention(_VarlenAttention):
    """Calls the `flash_attn_varlen_func` of FlashAttention 2, 3 or 4, whose parameter orders differ."""

    _BOUND_NAMES = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")

    def _build_arguments(self, options: AttentionOptions) -> dict[str, Any]:
        optional = {"dropout_p": options.dropout, "softcap": options.softcap}  # a kernel that lacks one raises
        return {"softmax_scale": options.scale, "causal": True} | {k: v for k, v in optional.items() if v}


@cache
def _has_parameter(function: Callable[..., Tensor], name: str) -> bool:
    return name in inspect.signature(function).parameters


class TorchVarlenAttention(_VarlenAttention):
    """Calls `torch.nn.attention.varlen.varlen_attn`."""

    _BOUND_NAMES = ("cu_seq_q", "cu_seq_k", "max_q", "max_k")

    def _build_arguments(self, options: AttentionOptions) -> dict[str, Any]:
        if options.softcap or options.dropout:
            raise NotImplementedError("soft capping and dropout are not supported")
        # Releases of torch without `enable_gqa` pass shared key heads to the kernel unchecked, which supports them.
        grouped = {"enable_gqa": True} if _has_parameter(self._function, "enable_gqa") else {}
        return {"scale": options.scale, "window_size": (-1, 0), **grouped}


@cache
def _compile_flex() -> tuple[Callable[..., BlockMask], Callable[..., tuple[Tensor, Tensor]]]:
    """Compile `create_block_mask` and `flex_attention`. Uncompiled, both allocate a dense matrix."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    return torch.compile(create_block_mask, dynamic=True), torch.compile(flex_attention, dynamic=True)


class FlexAttention:
    """Runs flex attention on the packed row without copying it.

    A key is visible from its position up to the end of the last sequence that contains it.
    """

    def __init__(self, layout: Layout, device: torch.device) -> None:
        last_query_indices = torch.arange(layout.ids.numel())
        for indices in layout.sequences:
            last_query_indices[indices] = indices[-1].item()
        self._last_query_indices = move_to_device(last_query_indices, device)
        self._positions = move_to_device(layout.positions[0], device)
        self._create_mask, self._attend = _compile_flex()
        self._masks: dict[int | None, BlockMask] = {}

    def _get_block_mask(self, window: int | None) -> BlockMask:
        last_query_indices = self._last_query_indices
        positions = self._positions

        def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            visible = (key <= query) & (query <= last_query_indices[key])
            return visible & (positions[query] - positions[key] < window) if window else visible

        if window not in self._masks:
            length = len(positions)
            self._masks[window] = self._create_mask(is_visible, None, None, length, length, device=positions.device)
        return self._masks[window]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if options.dropout:
            raise NotImplementedError("dropout is not supported")
        softcap = options.softcap or 0.0

        def apply_softcap(score: Tensor, *_: Tensor) -> Tensor:
            return (score / softcap).tanh() * softcap

        output, normalizer = self._attend(
            *(tensor.transpose(0, 1)[None] for tensor in (query, key, value)),
            score_mod=apply_softcap if softcap else None,
            block_mask=self._get_block_mask(options.window),
            scale=options.scale,
            enable_gqa=True,
            return_lse=True,
        )
        if options.sinks is not None:
            # A sink scales the softmax weights of all keys by the same factor.
            output = output * (normalizer - options.sinks[:, None]).sigmoid()[..., None].to(output.dtype)
        return output[0].transpose(0, 1)
