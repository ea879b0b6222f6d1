"""The differentiable collectives of sequence parallelism (Ulysses, Jacobs et al. 2023)."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from dscompat.data.batching.collate import move_to_device
from dscompat.models.attention.sdpa import repeat_key_heads

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class _AllToAll(torch.autograd.Function):
    """An all-to-all. The operation is self-inverse, so the backward pass applies it to the gradient."""

    @staticmethod
    def forward(ctx: Any, shards: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        shards = shards.contiguous()
        received = torch.empty_like(shards)
        dist.all_to_all_single(received, shards, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(grad, ctx.group), None


class _AllReduceSum(torch.autograd.Function):
    """A sum over ranks. All ranks compute the same loss from it, so the backward pass needs no communication."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor, group: ProcessGroup) -> Tensor:
        total = shard.clone()
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def scatter_heads(query: Tensor, key: Tensor, value: Tensor, group: ProcessGroup) -> list[Tensor]:
    """Redistribute [local tokens, all heads, head_dim] to [all tokens, local heads, head_dim].

    If the group size does not divide the head count, zero-valued heads are appended.
    """
    group_size = group.size()
    if padding_head_count := -query.shape[1] % group_size:
        query, key, value = (
            pad(tensor, (0, 0, 0, padding_head_count)) for tensor in (query, *repeat_key_heads(query, key, value))
        )
    repeat_count = math.lcm(key.shape[1], group_size) // key.shape[1]
    heads = [query, key.repeat_interleave(repeat_count, 1), value.repeat_interleave(repeat_count, 1)]
    shards = [tensor.unflatten(1, (group_size, -1)).transpose(0, 1) for tensor in heads]
    received = _AllToAll.apply(torch.cat(shards, 2), group).flatten(0, 1)
    return list(received.split([shard.shape[2] for shard in shards], 1))


def select_local_heads(per_head: Tensor, group: ProcessGroup) -> Tensor:
    """Select this rank's entries of `per_head`, as `scatter_heads` distributes the heads."""
    return pad(per_head, (0, -len(per_head) % group.size())).chunk(group.size())[group.rank()]


def gather_heads(output: Tensor, head_count: int, group: ProcessGroup) -> Tensor:
    """Invert `scatter_heads`."""
    received = _AllToAll.apply(output.unflatten(0, (group.size(), -1)), group)
    return received.transpose(0, 1).flatten(1, 2)[:, :head_count]


def gather_rows(shard: Tensor, is_local: Tensor, group: ProcessGroup) -> Tensor:
    """Return the rows of all ranks. `is_local` is a CPU mask of the rows that `shard` contains."""
    local_indices = move_to_device(is_local.nonzero().view(-1), shard.device)
    zeros = shard.new_zeros(len(is_local), *shard.shape[1:])
    return _AllReduceSum.apply(zeros.index_copy(0, local_indices, shard), group)
