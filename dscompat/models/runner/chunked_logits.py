"""The reduction of hidden states to per-token outputs, without materializing all logits."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
from peft.utils.other import AuxiliaryTrainingWrapper, ModulesToSaveWrapper
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

T = TypeVar("T")
Project = Callable[[Tensor], Tensor]  # hidden states -> logits
Reduce = Callable[[Tensor, slice], Tensor]  # (logits, their slice of the supervised tokens) -> [tokens, outputs]
CHUNK_TOKENS = 1024  # enough rows to amortize reading the output layer


class _PrecomputedGradient(torch.autograd.Function):
    """Connects the first output column to the hidden states through a precomputed gradient."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, outputs: Tensor, hidden_grad: Tensor) -> Tensor:
        ctx.save_for_backward(hidden_grad)
        return outputs.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (hidden_grad,) = ctx.saved_tensors
        return (hidden_grad * grad[:, :1]).to(hidden_grad.dtype), None, None


def _iter_chunks(hidden: Tensor) -> Iterator[tuple[slice, Tensor]]:
    for index, chunk in enumerate(hidden.split(CHUNK_TOKENS)):
        yield slice(index * CHUNK_TOKENS, (index + 1) * CHUNK_TOKENS), chunk


def reduce_in_chunks(project: Project, reduce: Reduce, hidden: Tensor) -> Tensor:
    """Apply `project` and `reduce` to one chunk at a time. The backward pass recomputes each chunk's logits."""

    def reduce_chunk(rows: slice, chunk: Tensor) -> Tensor:
        return reduce(project(chunk), rows)

    run = partial(checkpoint, reduce_chunk, use_reentrant=False) if torch.is_grad_enabled() else reduce_chunk
    return torch.cat([run(rows, chunk) for rows, chunk in _iter_chunks(hidden)])


def _reduce_with_gradients(project: Project, reduce: Reduce, hidden: Tensor) -> tuple[Tensor, Tensor]:
    outputs = []
    hidden_grads = []
    for rows, chunk in _iter_chunks(hidden):
        leaf = chunk.detach().requires_grad_()
        result = reduce(project(leaf), rows)
        hidden_grads.append(torch.autograd.grad(result.sum(), leaf)[0])
        outputs.append(result.detach())
    return torch.cat(outputs), torch.cat(hidden_grads)


def _call_with_forward(head: nn.Module, forward: Callable[[Tensor], T], hidden: Tensor) -> T:
    """Call `head` with `forward` as its forward method, inside the hooks in which ZeRO-3 gathers its weights."""
    original_forward = vars(head).get("forward")
    vars(head)["forward"] = forward
    try:
        return head(hidden)
    finally:
        del vars(head)["forward"]
        if original_forward is not None:
            vars(head)["forward"] = original_forward


def _get_active_layer(head: nn.Module | AuxiliaryTrainingWrapper) -> nn.Module:
    """Return the layer inside PEFT's wrapper that computes the logits, so that a chunk calls no further module."""
    if isinstance(head, ModulesToSaveWrapper):
        names = [] if head.disable_adapters else [name for name in head.active_adapters if name in head.modules_to_save]
        return head.modules_to_save[names[0]] if names else head.original_module
    if isinstance(head, AuxiliaryTrainingWrapper):  # the trainable-tokens wrapper
        return head.original_module if head.token_adapter.disable_adapters else head.token_adapter
    layer: nn.Module = head
    return layer


def apply_head(head: nn.Module, reduce: Reduce, hidden: Tensor, *, single_gradient_column: bool) -> Tensor:
    """Apply `head` and `reduce` to `hidden` in chunks.

    The layer is called once and iterates over the chunks inside that call, because ZeRO-3 requires the same module
    calls on all ranks, whose token counts differ.

    `one_output` means that only the first column has a gradient. For a frozen layer that gradient is computed in the
    forward pass, so the backward pass neither gathers the layer nor recomputes the logits.
    """
    head = _get_active_layer(head)
    is_frozen = not any(param.requires_grad for param in head.parameters())
    # In fp16 a gradient computed before the loss is scaled would underflow.
    if single_gradient_column and is_frozen and torch.is_grad_enabled() and hidden.dtype != torch.float16:
        outputs, hidden_grads = _call_with_forward(
            head, partial(_reduce_with_gradients, head.forward, reduce), hidden.detach()
        )
        return _PrecomputedGradient.apply(hidden, outputs, hidden_grads)
    return _call_with_forward(head, partial(reduce_in_chunks, head.forward, reduce), hidden)
