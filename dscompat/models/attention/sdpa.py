"""Causal attention for the sequences of a packed row, on any device. Tensors have shape [tokens, heads, head_dim]."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import dropout, pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from dscompat.data.batching.collate import move_to_device
from dscompat.models.attention.layout import LENGTH_MULTIPLE, Layout

_QUERY_CHUNK_SIZE = 512


class AttentionOptions(NamedTuple):
    """The attention parameters of one layer."""

    scale: float
    dropout: float = 0.0
    window: int | None = None  # the number of keys visible to a query, including the query's position
    softcap: float | None = None
    sinks: Tensor | None = None  # for each head, a score that takes part in the softmax and has no value


Kernel = Callable[[Tensor, Tensor, Tensor, AttentionOptions], Tensor]
Backend = Callable[[Layout, torch.device], Kernel]


def compute_eager_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: AttentionOptions
) -> Tensor:
    """Compute attention without a fused kernel.

    Tensors are [..., heads, tokens, head_dim], and `mask` broadcasts to the scores.
    """
    scores = (query @ key.mT).float() * options.scale
    if options.softcap:
        scores = (scores / options.softcap).tanh() * options.softcap
    scores = scores + mask
    normalizer = scores.logsumexp(-1, keepdim=True)
    if options.sinks is not None:
        normalizer = torch.logaddexp(normalizer, options.sinks.float()[:, None, None])
    return dropout((scores - normalizer).exp().to(value.dtype), options.dropout) @ value


def repeat_key_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Return `key` and `value` with one head for each head of `query`."""
    repeat_count = query.shape[1] // key.shape[1]
    return (
        (key, value)
        if repeat_count == 1
        else (key.repeat_interleave(repeat_count, 1), value.repeat_interleave(repeat_count, 1))
    )


class BatchedAttention:
    """Runs the sequences as padded batches of plain causal attention: no window, soft cap or sinks."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        by_padded_length: dict[int, list[tuple[Tensor, int]]] = defaultdict(list)
        for indices, unique_length in zip(layout.sequences, layout.get_unique_lengths(), strict=True):
            by_padded_length[len(indices) + -len(indices) % LENGTH_MULTIPLE].append((indices, unique_length))
        self._batches = []
        output_indices = torch.zeros(layout.ids.numel(), dtype=torch.long)
        offset = 0
        for length, sequences in by_padded_length.items():
            # Pad with the sequence's last token, because masking does not hide a NaN from another sequence.
            rows = [pad(indices, (0, length - len(indices)), value=int(indices[-1])) for indices, _ in sequences]
            self._batches.append(move_to_device(torch.stack(rows), device))
            for indices, unique_length in sequences:
                start = len(indices) - unique_length
                output_indices[indices[start:]] = torch.arange(offset + start, offset + len(indices))
                offset += length
        self._output_indices = move_to_device(output_indices, device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        # Not `enable_gqa`: where no fused kernel supports it, torch falls back to one with quadratic memory.
        tensors = (query, *repeat_key_heads(query, key, value))
        outputs = []
        for indices in self._batches:
            q, k, v = (
                tensor.index_select(0, indices.view(-1)).unflatten(0, indices.shape).transpose(1, 2)
                for tensor in tensors
            )
            output = scaled_dot_product_attention(q, k, v, None, options.dropout, True, scale=options.scale)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._output_indices)


class ChunkedAttention:
    """Runs `_QUERY_CHUNK_SIZE` queries at a time against their visible keys. It supports all `AttentionOptions`."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._sequences = [move_to_device(indices, device) for indices in layout.sequences]
        self._chunks: list[tuple[int, int, int]] = []  # the sequence's index, and the span of its queries
        unique_lengths = layout.get_unique_lengths()
        for index, (indices, unique_length) in enumerate(zip(layout.sequences, unique_lengths, strict=True)):
            for start in range(len(indices) - unique_length, len(indices), _QUERY_CHUNK_SIZE):
                self._chunks.append((index, start, min(start + _QUERY_CHUNK_SIZE, len(indices))))
        self._padding_length = layout.ids.numel() - sum(unique_lengths)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        *queries, _ = query.split([*(stop - start for _, start, stop in self._chunks), self._padding_length])
        keys, values = ([tensor.index_select(0, indices) for indices in self._sequences] for tensor in (key, value))
        outputs = []
        for (index, start, stop), chunk in zip(self._chunks, queries, strict=True):
            visible = slice(max(start - options.window + 1, 0) if options.window else 0, stop)
            inputs = (chunk, keys[index][visible], values[index][visible], options)
            # The masks or scores of all chunks would take quadratic memory if they were saved for the backward pass.
            is_recomputed = torch.is_grad_enabled()
            outputs.append(
                checkpoint(_attend_chunk, *inputs, use_reentrant=False) if is_recomputed else _attend_chunk(*inputs)
            )
        return pad(torch.cat(outputs), (0, 0, 0, 0, 0, self._padding_length))


def _attend_chunk(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    """Compute attention for one chunk, whose last query is at the position of the last key."""
    offset = len(key) - len(query)
    negative_infinity = query.new_full((len(query), len(key)), -torch.inf)
    mask = negative_infinity.triu(offset + 1) + negative_infinity.tril(offset - (options.window or len(key)))
    q, k, v = (tensor.transpose(0, 1)[None] for tensor in (query, *repeat_key_heads(query, key, value)))
    if options.softcap or options.sinks is not None:
        output = compute_eager_attention(q, k, v, mask, options)
    else:
        output = scaled_dot_product_attention(q, k, v, mask, options.dropout, scale=options.scale)
    return output[0].transpose(0, 1)


def build_portable_kernel(layout: Layout, device: torch.device) -> Kernel:
    """Return a kernel that uses `BatchedAttention` where it supports the layer, and otherwise `ChunkedAttention`."""
    max_length = max(map(len, layout.sequences))
    batched, chunked = BatchedAttention(layout, device), ChunkedAttention(layout, device)

    def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        is_plain = (options.window or max_length) >= max_length and not options.softcap and options.sinks is None
        return (batched if is_plain else chunked)(query, key, value, options)

    return attend
