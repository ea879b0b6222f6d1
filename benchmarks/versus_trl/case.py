"""The benchmark case that both dscompat and TRL run."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import Any

import torch

import dscompat
from benchmarks import harness

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
NEW_TOKENS, PPO_EPOCHS, GENERATION_COUNT, LEARNING_RATE = 32, 2, 4, 1e-5


@dataclass(frozen=True)
class Case:
    method: str
    lora: bool = True
    reuse: bool = True  # false simulates a model too large to keep resident
    stage: int = 3
    batch: int = 2
    accumulation: int = 2
    checkpointing: bool = False
    model: str = harness.MODEL
    hidden_size: int = 576
    bf16: bool = False
    new_tokens: int = NEW_TOKENS

    @property
    def is_offline(self) -> bool:
        return self.method in ("dpo", "kto")

    def build_deepspeed_config(self) -> dict[str, Any]:
        """Return a DeepSpeed config with LLaMA-Factory's ZeRO-3 settings."""
        budget = 10**9 * self.reuse
        bucket = int(0.9 * self.hidden_size**2) if self.method == "ppo" else "auto"  # TRL 0.9.6 makes a float of it
        zero = {
            "stage": self.stage,
            "overlap_comm": not self.reuse,
            "reduce_bucket_size": self.hidden_size**2,
            "stage3_prefetch_bucket_size": bucket if self.reuse else 0,
            "stage3_param_persistence_threshold": 10 * self.hidden_size,
            "stage3_max_live_parameters": budget,
            "stage3_max_reuse_distance": budget,
        }
        batch: dict[str, Any] = {
            "train_micro_batch_size_per_gpu": self.batch,
            "gradient_accumulation_steps": self.accumulation,
        }
        batch |= {"bf16": {"enabled": True}} if self.bf16 else {}
        return {"zero_optimization": zero, "gradient_clipping": 1.0, "zero_allow_untested_optimizer": True, **batch}

    def build_settings(self, output_directory: str, step_count: int) -> dict[str, Any]:
        """Return the settings that have the same names in dscompat and TRL."""
        method_settings = {
            "dpo": {"max_length": 4096},
            "kto": {"max_length": 4096},
            "grpo": {
                "num_generations": GENERATION_COUNT,
                "max_completion_length": self.new_tokens,
                "shuffle_dataset": False,
            },
            "gkd": {"lmbda": 1.0},
        }
        return {
            "output_dir": output_directory,
            "deepspeed": self.build_deepspeed_config(),
            "max_steps": step_count,
            "learning_rate": LEARNING_RATE,
            "per_device_train_batch_size": self.batch,
            "gradient_accumulation_steps": self.accumulation,
            "lr_scheduler_type": "constant",
            "gradient_checkpointing": self.checkpointing,
            "bf16": self.bf16,
            "logging_steps": 1,
            "save_strategy": "no",
            "disable_tqdm": True,
            "report_to": "none",
            **method_settings.get(self.method, {}),
        }

    def build_peft_config(self) -> Any:
        import peft

        config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
        return config if self.lora else None


def compute_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [len(set(ids)) / NEW_TOKENS for ids in completion_ids]


def initialize_adapter(model: Any, case: Case) -> None:
    """Initialize the adapter identically on both sides. Offline it is nonzero, or any code would give equal losses.

    At that scale KTO's KL estimate is clamped to 0, so it does not matter which rows each side pairs for it.
    """
    standard_deviations = {"lora_A": 0.02, "lora_B": 0.1 * case.is_offline}
    params = {name[name.index("layers.") :]: param for name, param in model.named_parameters() if "lora_" in name}
    with dscompat.gather_params(list(params.values()), modifier_rank=0), torch.no_grad():
        for name, param in params.items():
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            param.copy_(torch.randn(param.shape, generator=generator) * standard_deviations[name.split(".")[-3]])
