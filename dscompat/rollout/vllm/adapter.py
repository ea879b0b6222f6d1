"""The export of a LoRA adapter to vLLM, which is far smaller than the merged weights."""

from __future__ import annotations

import json
from pathlib import Path

from torch import Tensor

from dscompat._support.errors import ConfigError
from dscompat.export.shards import save_tensors

SUPPORTED_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # values of vLLM's max_lora_rank


def should_send_adapter(enable_lora: bool | None, unsupported_reason: str | None) -> bool:
    """Return whether to send the adapter separately instead of merged. `enable_lora` is `vllm_enable_lora`."""
    if enable_lora and unsupported_reason:
        raise ConfigError(f"'vllm_enable_lora' is true, but {unsupported_reason}. Remove the setting.")
    return enable_lora is not False and unsupported_reason is None


def save_adapter(tensors: dict[str, Tensor], rank: int, directory: Path) -> None:
    """Save an adapter in PEFT's format. The tensors already include their scale, so `lora_alpha` equals `rank`."""
    targets = sorted({name.split(".")[-3] for name in tensors})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "adapter_config.json").write_text(json.dumps(config))
    save_tensors(tensors, directory / "adapter_model.safetensors")
