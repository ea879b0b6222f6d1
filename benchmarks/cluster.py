"""Estimate the cost of Llama 8B and 70B on 8 to 256 GPUs, as `--dry-run` does. No weights are loaded."""

from __future__ import annotations

from typing import Any

import peft
import transformers

from dscompat._support import deepspeed_config
from dscompat.planning import traffic
from dscompat.planning.advice import GIB
from dscompat.planning.memory import estimate_device_memory, estimate_host_memory
from dscompat.planning.plan import MicroBatchSize, ModelPlan, Plan
from dscompat.trainers import DPOConfig

_SIZE_NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
LLAMAS = {"8B": (4096, 14336, 32, 32), "70B": (8192, 28672, 80, 64)}
PAIR = MicroBatchSize(token_count=3072, scored_token_count=2048, max_sequence_length=2048)


def build_llama_config(size: str) -> Any:
    return transformers.LlamaConfig(
        **dict(zip(_SIZE_NAMES, LLAMAS[size], strict=True)), num_key_value_heads=8, vocab_size=128256
    )


def _build_plan(size: str, world_size: int, *, has_lora: bool) -> Plan:
    lora = peft.LoraConfig(r=16, target_modules="all-linear") if has_lora else None
    models = {"policy": ModelPlan(build_llama_config(size), "CausalLM", lora=lora)}
    if not has_lora:
        models["reference"] = models["policy"]
    args = DPOConfig(per_device_train_batch_size=1, gradient_accumulation_steps=2, gradient_checkpointing=True)
    return Plan(
        models,
        args,
        deepspeed_config.read_config("zero3"),
        "bf16",
        world_size,
        PAIR,
        {"policy" if has_lora else "reference": 1},
    )


def build_table_rows() -> list[list[str]]:
    rows = []
    for size in LLAMAS:
        for has_lora in (True, False):
            for world_size in (8, 64, 256):
                plan = _build_plan(size, world_size, has_lora=has_lora)
                memory = [
                    f"{sum(estimate_memory(plan).values()) / GIB:.1f}"
                    for estimate_memory in (estimate_device_memory, estimate_host_memory)
                ]
                counts = [
                    str(estimate_traffic(plan).call_count)
                    for estimate_traffic in (traffic.estimate_gathers, traffic.estimate_reductions)
                ]
                received = f"{traffic.estimate_received_bytes(plan) / GIB:.0f}"
                rows.append(
                    [f"{size}, {'LoRA' if has_lora else 'all weights'}", str(world_size), *memory, *counts, received]
                )
    return rows


if __name__ == "__main__":
    print("Run | GPUs | GiB per GPU | Host GiB per rank | All-gathers | Reductions | GiB received per rank")
    for cells in build_table_rows():
        print(" | ".join(cells))
