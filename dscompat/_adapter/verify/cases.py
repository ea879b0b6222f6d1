"""The training configurations that are verified."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Case:
    """A DeepSpeed config and a training loop whose result is compared with plain PyTorch."""

    name: str
    stage: int
    faults: tuple[str, ...] = ()  # on a release that has one of these, the case fails without its repair
    accumulation_steps: int = 3
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    offload: bool = False
    gradient_clipping: float = 0.0
    zero: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    has_unused_layer: bool = False  # one layer is unused in some micro-batches and in one entire step
    returns_logits: bool = False  # the model returns the logits in addition to the loss
    has_nonfinite_loss: bool = False  # one rank's loss is not finite in one step
    loop_style: Literal["docs", "trainer", "no_sync", "plain_backward", "two_backwards", "two_passes"] = "docs"

    @property
    def tolerance(self) -> float:
        return 1e-4 if self.precision == "fp32" else 0.05

    def build_deepspeed_config(self) -> dict[str, Any]:
        zero = {
            "stage": self.stage,
            "stage3_param_persistence_threshold": 0,  # otherwise a model this small is never sharded
            "reduce_bucket_size": 500,
            "overlap_comm": False,
            **({"offload_optimizer": {"device": "cpu", "pin_memory": False}} if self.offload else {}),
            **self.zero,
        }
        return {
            "train_micro_batch_size_per_gpu": 4,
            "gradient_accumulation_steps": self.accumulation_steps,
            "gradient_clipping": self.gradient_clipping,
            "zero_optimization": zero,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
            "bf16": {"enabled": self.precision == "bf16"},
            "fp16": {"enabled": self.precision == "fp16", "initial_scale_power": 7},
            **self.config,
        }


_FP32_ACCUMULATION = {"data_types": {"grad_accum_dtype": "fp32"}}
_GROWING_LOSS_SCALE: dict[str, Any] = {
    "precision": "fp16",
    "config": {"fp16": {"enabled": True, "initial_scale_power": 5, "loss_scale_window": 1}},
}
_TWO_BACKWARDS: dict[str, Any] = {"accumulation_steps": 1, "loop_style": "two_backwards"}
_TWO_PASSES: dict[str, Any] = {"accumulation_steps": 1, "loop_style": "two_passes"}

CASES = (
    Case("stage0", 0),
    Case("stage1", 1),
    Case("stage2", 2, ("zero2-last-micro-batch",)),
    Case("stage3", 3),
    Case("stage1-offload", 1, offload=True),
    Case("stage2-offload", 2, ("offload-middle-micro-batches",), offload=True),
    Case("stage3-offload", 3, offload=True),
    *(Case(f"stage{stage}-clipped", stage, gradient_clipping=0.1) for stage in range(4)),
    Case("stage0-loss-and-logits", 0, ("divided-twice",), returns_logits=True),
    *(Case(f"stage{stage}-loss-and-logits", stage, returns_logits=True) for stage in (1, 2, 3)),
    Case(
        "stage2-plain-backward", 2, ("plain-backward-divided-twice",), returns_logits=True, loop_style="plain_backward"
    ),
    *(Case(f"stage{stage}-trainer", stage, ("scale-wrt-gas-ignored",), loop_style="trainer") for stage in (1, 3)),
    *(Case(f"stage{stage}-idle", stage, has_unused_layer=True) for stage in range(3)),
    Case("stage1-overlap-idle", 1, ("overlap-idle-parameter",), has_unused_layer=True, zero={"overlap_comm": True}),
    Case("stage2-overlap", 2, zero={"overlap_comm": True}),
    Case("stage3-overlap", 3, zero={"overlap_comm": True}),
    Case("stage3-idle", 3, ("zero3-idle-parameter",), has_unused_layer=True, zero={"stage3_prefetch_bucket_size": 0}),
    Case("stage3-idle-prefetched", 3, has_unused_layer=True),
    Case("stage1-offload-idle", 1, ("offload-idle-parameter",), has_unused_layer=True, offload=True),
    Case(
        "stage2-offload-idle",
        2,
        ("offload-idle-parameter",),
        has_unused_layer=True,
        offload=True,
        gradient_clipping=0.1,
    ),
    Case(
        "stage3-offload-idle", 3, ("zero3-idle-parameter",), has_unused_layer=True, offload=True, gradient_clipping=0.1
    ),
    Case("stage0-two-backwards", 0, **_TWO_BACKWARDS),
    Case("stage1-two-backwards", 1, ("zero2-two-backwards",), **_TWO_PASSES),
    Case("stage2-two-backwards", 2, ("zero2-two-backwards",), **_TWO_BACKWARDS),
    Case("stage3-two-backwards", 3, ("zero3-two-backwards",), **_TWO_BACKWARDS),
    Case("stage2-offload-two-backwards", 2, ("offload-two-backwards",), offload=True, **_TWO_PASSES),
    *(Case(f"stage{stage}-no-sync", stage, ("no-sync-undivided",), loop_style="no_sync") for stage in (0, 1)),
    *(Case(f"stage{stage}-no-sync", stage, ("no-sync-asserts",), loop_style="no_sync") for stage in (2, 3)),
    Case("stage0-bf16", 0, ("stage0-bf16-not-cleared",), precision="bf16"),
    Case("stage1-bf16-fp32-sum", 1, ("bf16-fp32-sum", "bf16-buffer-view"), precision="bf16", config=_FP32_ACCUMULATION),
    *(Case(f"stage{stage}-bf16", stage, precision="bf16") for stage in (1, 2, 3)),
    Case("stage0-fp16", 0, ("stage0-not-scaled",), precision="fp16"),
    *(Case(f"stage{stage}-fp16", stage, precision="fp16") for stage in (2, 3)),
    Case("stage0-fp16-scale-grows", 0, **_GROWING_LOSS_SCALE),
    *(
        Case(f"stage{stage}-fp16-scale-grows", stage, ("loss-scale-grows-early",), **_GROWING_LOSS_SCALE)
        for stage in (2, 3)
    ),
    Case("stage2-not-contiguous", 2, ("not-contiguous",), zero={"contiguous_gradients": False}),
    Case("stage0-not-finite", 0, ("nonfinite-step-unsharded",), has_nonfinite_loss=True),
    *(Case(f"stage{stage}-not-finite", stage, ("nonfinite-step",), has_nonfinite_loss=True) for stage in (2, 3)),
    Case("stage2-offload-not-finite", 2, has_nonfinite_loss=True, offload=True),
    Case("stage3-offload-bf16-not-finite", 3, has_nonfinite_loss=True, offload=True, precision="bf16"),
    Case("stage1-bf16-fp32-sum-not-finite", 1, has_nonfinite_loss=True, precision="bf16", config=_FP32_ACCUMULATION),
)
