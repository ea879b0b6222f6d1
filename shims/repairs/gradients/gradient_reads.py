"""Repairs to `safe_get_full_grad`, with which programs log and inspect gradients."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from deepspeed import utils

from dscompat.shims.patching.edits import Original, PatchSet

if TYPE_CHECKING:
    from torch import Tensor


def read_fp32_accumulator(edits: PatchSet) -> None:
    """Make `safe_get_full_grad` return a copy of the bf16 optimizer's fp32 accumulator.

    Up to 0.19.7 it returns the rank's last bf16 gradient, or adds the accumulator once per rank that has a fragment.
    Every rank stores the full accumulator, so no collective is needed.
    """

    def read_gradient(original: Original, param: Tensor) -> object:
        accumulator = getattr(param, "_hp_grad", None)
        return original(param) if accumulator is None else accumulator.clone().view_as(param)

    # The attribute `utils.tensor_fragment` is a class that shadows the module.
    for module in (utils, import_module("deepspeed.utils.tensor_fragment")):
        edits.wrap(module, "safe_get_full_grad")(read_gradient)
