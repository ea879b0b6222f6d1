"""Initialization of the process group, and access to this rank's device."""

from __future__ import annotations

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from dscompat.shims.network import select_gloo_interface
from dscompat.shims.patching.registry import load_deepspeed


def init_process_group(timeout: timedelta | None = None) -> None:
    """Join the launcher's process group, or create a single-rank group if there is no launcher."""
    deepspeed = load_deepspeed()
    accelerator = deepspeed.get_accelerator()
    backend = accelerator.communication_backend_name()
    accelerator.set_device(int(os.environ.setdefault("LOCAL_RANK", "0")))
    # DeepSpeed's initialization searches for MPI, and in 0.17.3-0.17.5 passes a device id even on a CPU. It reuses an
    # existing process group, so the group is created here.
    if not dist.is_initialized():
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            select_gloo_interface()
            dist.init_process_group(backend, timeout=timeout)
        else:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    deepspeed.init_distributed(dist_backend=backend, auto_mpi_discovery=False, verbose=False)


def get_device() -> torch.device:
    """Return this rank's device. A CPU device has no index."""
    device = torch.device(load_deepspeed().get_accelerator().current_device_name())
    return torch.device("cpu") if device.type == "cpu" else device


def is_dtype_supported(dtype: torch.dtype) -> bool:
    """Return whether DeepSpeed's accelerator supports `dtype`."""
    accelerator = load_deepspeed().get_accelerator()
    if dtype == torch.float16:
        return bool(accelerator.is_fp16_supported())
    return dtype != torch.bfloat16 or bool(accelerator.is_bf16_supported())
