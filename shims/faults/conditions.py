"""The properties of a DeepSpeed config that the conditions of the fault table test."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ConfigView:
    """A read-only view of a DeepSpeed config. A value of "auto" is treated as the value that triggers a fault."""

    config: dict[str, Any]

    @property
    def zero(self) -> dict[str, Any]:
        return dict(self.config.get("zero_optimization", {}))

    def has_stage(self, *stages: int) -> bool:
        return self.zero.get("stage", 0) in (*stages, "auto")

    def is_enabled(self, section: str) -> bool:
        return bool(self.config.get(section, {}).get("enabled"))

    @property
    def uses_offload(self) -> bool:
        device = (self.zero.get("offload_optimizer") or {}).get("device", "none")
        return device != "none" or bool(self.zero.get("cpu_offload"))

    @property
    def uses_nvme(self) -> bool:
        sections = (self.zero.get(name) or {} for name in ("offload_optimizer", "offload_param"))
        return any(section.get("device") in ("nvme", "auto") for section in sections)

    @property
    def uses_hpz(self) -> bool:
        return self.has_stage(3) and self.zero.get("zero_hpz_partition_size", 1) != 1

    @property
    def accumulates(self) -> bool:
        if "gradient_accumulation_steps" in self.config:
            return bool(self.config["gradient_accumulation_steps"] != 1)
        return {"train_batch_size", "train_micro_batch_size_per_gpu"} <= self.config.keys()

    @property
    def accumulates_in_fp32(self) -> bool:
        return bool(self.config.get("data_types", {}).get("grad_accum_dtype") == "fp32")

    @property
    def has_unsharded_master_copy(self) -> bool:
        return self.has_stage(1, 2) or (self.has_stage(0) and (self.is_enabled("bf16") or self.is_enabled("fp16")))

    @property
    def optimizer(self) -> str | None:
        """The config's optimizer type in lower case, or None if the program passes an optimizer object."""
        type_name = self.config.get("optimizer", {}).get("type")
        return None if type_name is None else str(type_name).lower()

    @property
    def scheduler(self) -> str | None:
        type_name = self.config.get("scheduler", {}).get("type")
        return None if type_name is None else str(type_name)

    @property
    def loads_universal(self) -> bool:
        section = self.config.get("checkpoint")
        return isinstance(section, dict) and bool(section.get("load_universal"))
