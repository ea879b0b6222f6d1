"""Attention over a packed row, registered with transformers as the implementation "dscompat".

The model requests its masks from that implementation, receives a `_Mask`, and passes it to each attention layer. The
model thus determines which layers have a sliding window. A model that uses the mask in any other way fails the probe
and runs on padded batches.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PretrainedConfig

from dscompat._support.errors import ModelError
from dscompat.models.attention import ulysses
from dscompat.models.attention.backend_selection import LayerShape
from dscompat.models.attention.layout import Layout
from dscompat.models.attention.sdpa import AttentionOptions, Backend

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_IMPLEMENTATION_NAME = "dscompat"
_IGNORED_TENSOR_ARGUMENTS = ("position_ids", "cache_position", "token_type_ids", "mm_token_type_ids")
current_row: ContextVar[PackedRow | None] = ContextVar("current_row", default=None)


class PackedRow:
    """Computes the attention of one packed row, and records each layer's call so that a bypass is detected."""

    def __init__(
        self,
        layout: Layout,
        device: torch.device,
        backend: Backend,
        configs: list[PretrainedConfig],
        group: ProcessGroup | None,
    ) -> None:
        self.layers: list[LayerShape] = []
        self._kernel = backend(layout, device)
        self._configs = configs
        self._group = group

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Route the language model's attention through this row, and restore its implementation on exit."""
        previous_names = [config._attn_implementation_internal for config in self._configs]
        token = current_row.set(self)
        for config in self._configs:
            config._attn_implementation_internal = _IMPLEMENTATION_NAME
        try:
            yield
        finally:
            current_row.reset(token)
            for config, name in zip(self._configs, previous_names, strict=True):
                config._attn_implementation_internal = name

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, *, has_dropout: bool
    ) -> Tensor:
        """Compute attention. Inputs are [1, heads, tokens, head_dim]; the output is [1, tokens, heads, head_dim]."""
        query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        features = (has_dropout, bool(options.window), bool(options.softcap), options.sinks is not None)
        self.layers.append(
            LayerShape(query.shape[1], key.shape[1], key.shape[2], value.shape[2], value.dtype, *features)
        )
        query, key = query.to(value.dtype), key.to(value.dtype)
        if self._group is None:
            return self._kernel(query, key, value, options)[None]

        if options.sinks is not None:
            options = options._replace(sinks=ulysses.select_local_heads(options.sinks, self._group))
        q, k, v = ulysses.scatter_heads(query, key, value, self._group)
        output = self._kernel(q, k, v, options)
        return ulysses.gather_heads(output, query.shape[1], self._group)[None]


@dataclass(frozen=True)
class _Mask:
    row: PackedRow
    window: int | None


def _make_mask(*, local_size: int | None = None, **_: object) -> _Mask:
    row = current_row.get()
    assert row is not None
    return _Mask(row, local_size)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: object,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, _Mask):
        raise ModelError("its attention builds custom masks")
    for name, argument in kwargs.items():
        if isinstance(argument, Tensor) and name not in _IGNORED_TENSOR_ARGUMENTS:
            raise ModelError(f"its attention needs '{name}'")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    options = AttentionOptions(scale, dropout, attention_mask.window, softcap, s_aux)
    output = attention_mask.row.attend(query, key, value, options, has_dropout=_has_dropout(module))
    return output.contiguous(), None


def _has_dropout(module: nn.Module) -> bool:
    """Return whether `module` uses dropout in training, for which the kernel is selected. The probe disables it."""
    rates = [getattr(module, name, 0.0) for name in ("attention_dropout", "attn_dropout", "dropout")]
    return any(getattr(rate, "p", rate) for rate in rates)


AttentionInterface.register(_IMPLEMENTATION_NAME, _attend)
AttentionMaskInterface.register(_IMPLEMENTATION_NAME, _make_mask)
