"""Full CPU copies of sharded or unsharded weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from dscompat.shims.parameters import fp32_weights, gather


def gather_to_cpu(state_dict: Mapping[str, object], *, keep: bool) -> dict[str, Any] | None:
    """Gather a state dict into CPU memory, one tensor at a time. Call on all ranks.

    Args:
        state_dict: The parameters and buffers by name, as from `state_dict(keep_vars=True)`. Other values are passed
            through.
        keep: Whether this rank stores the copies. A rank that does not only takes part in the collectives.

    Returns:
        The full tensors by name, with tied weights still tied, or None if `keep` is false.
    """
    copies: dict[int, object] = {}
    for value in state_dict.values():
        if not isinstance(value, Tensor):
            copies[id(value)] = value
        elif id(value) not in copies:
            with gather.gather_parameters([value]):
                full_tensor = fp32_weights.get_exact_value(value)
                copies[id(value)] = full_tensor.to("cpu", copy=True) if keep else None
    return {name: copies[id(value)] for name, value in state_dict.items()} if keep else None
