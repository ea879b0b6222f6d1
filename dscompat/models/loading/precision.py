"""The selection of a run's precision."""

from __future__ import annotations

import torch

from dscompat import zero_init
from dscompat._support.errors import CompatError
from dscompat._support.log import logger
from dscompat.config.common import Settings
from dscompat.models.loading.source import ModelSource

# bf16 has fp32's range, so it can replace fp16. fp16 cannot replace bf16.
_PRECISIONS_TO_TRY = {"fp16": ("fp16", "bf16"), "bf16": ("bf16",), "fp32": ()}


def get_default_precision() -> str:
    """Return bf16 on a GPU with bf16 hardware, else fp32."""
    return "bf16" if torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"


def get_requested_precision(args: Settings, policy: ModelSource) -> str | None:
    """Return the precision that `bf16`, `fp16` or the policy's dtype selects, or None if none of them is set."""
    if args.bf16 is not None or args.fp16 is not None:
        return "bf16" if args.bf16 else "fp16" if args.fp16 else "fp32"
    dtype = getattr(policy.module, "dtype", policy.options.get("dtype", policy.options.get("torch_dtype")))
    if dtype is None:
        return None
    name = str(policy.config.dtype if dtype == "auto" else dtype).removeprefix("torch.")
    return {"bfloat16": "bf16", "float16": "fp16"}.get(name, "fp32")


def _is_supported(precision: str) -> bool:
    try:
        with zero_init({precision: {"enabled": True}}):
            return True
    except CompatError:
        return False


def choose_precision(args: Settings, policy: ModelSource, checkpoint_precision: str | None) -> str:
    """Return the requested precision, or a fallback if DeepSpeed cannot run it on this device.

    `checkpoint_precision` is the precision of the checkpoint that the run may resume from. It replaces the default.
    """
    requested = get_requested_precision(args, policy) or checkpoint_precision or get_default_precision()
    precision = next(filter(_is_supported, _PRECISIONS_TO_TRY[requested]), "fp32")
    if precision != requested:
        logger.warning(f"DeepSpeed cannot run {requested} on this device, so the run is in {precision}.")
    return precision
