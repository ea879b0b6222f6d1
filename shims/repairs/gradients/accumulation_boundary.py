"""The ZeRO optimizers' accumulation boundary flag: an attribute up to 0.19.4, then a method with a setter."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Zero3
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as Zero2


def is_boundary(optimizer: Zero2 | Zero3) -> bool:
    """Return whether the current micro-batch is the last one before the optimizer step."""
    flag = optimizer.is_gradient_accumulation_boundary
    return bool(flag() if callable(flag) else flag)


def _set_boundary(optimizer: Zero2 | Zero3, value: bool) -> None:
    if callable(optimizer.is_gradient_accumulation_boundary):
        optimizer.set_gradient_accumulation_boundary(value)
    else:
        optimizer.is_gradient_accumulation_boundary = value


@contextmanager
def force_boundary(optimizer: Zero2 | Zero3) -> Iterator[None]:
    """Set the accumulation boundary flag of `optimizer` inside the block."""
    was_boundary = is_boundary(optimizer)
    _set_boundary(optimizer, True)
    try:
        yield
    finally:
        _set_boundary(optimizer, was_boundary)
