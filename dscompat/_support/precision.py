"""Floating-point precision: the dtype of each precision name, and the TF32 setting."""

from __future__ import annotations

import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def is_tf32_enabled() -> bool:
    """Return whether CUDA matrix multiplications use TF32.

    torch 2.9 added `fp32_precision`. Once a program has set it, reading `allow_tf32` raises an exception.
    """
    matmul = torch.backends.cuda.matmul
    return bool(matmul.fp32_precision == "tf32" if torch.__version__ >= "2.9" else matmul.allow_tf32)
