"""The settings of the off-policy correction for completions that vLLM or stale weights sampled."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from dscompat._support.errors import ConfigError
from dscompat.config.fields import setting
from dscompat.config.vllm import VllmSettings

_MODES = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")
_CORRECTION_SETTING = "vllm_importance_sampling_correction"
_TRL_SETTINGS = tuple(f"vllm_importance_sampling_{name}" for name in ("mode", "clip_max", "clip_min", "cap"))
_SWIFT_SETTINGS = ("rollout_importance_sampling_mode", "rollout_importance_sampling_threshold")


@dataclass(kw_only=True)
class ImportanceSamplingSettings(VllmSettings):
    """The importance sampling settings.

    TRL and ms-swift define the correction differently, so both sets of keys exist.
    """

    vllm_importance_sampling_correction: bool = setting(
        True, "Apply importance sampling to completions that vLLM or stale weights sampled."
    )
    vllm_importance_sampling_mode: str = setting(
        "sequence_mask",
        "Compute an importance ratio per token or per sequence, and truncate or mask it outside its bounds.",
        *_MODES,
    )
    vllm_importance_sampling_clip_max: float | None = setting(3.0, "Set the importance ratio's upper bound.", gt=0)
    vllm_importance_sampling_clip_min: float | None = setting(None, "Set the importance ratio's lower bound.", ge=0)
    vllm_importance_sampling_cap: float | None = setting(
        None, "Set vllm_importance_sampling_clip_max by its deprecated name.", gt=0
    )
    rollout_importance_sampling_mode: str | None = setting(
        None, "Apply ms-swift's importance sampling, instead of the vllm_importance_sampling settings.", *_MODES
    )
    rollout_importance_sampling_threshold: float = setting(
        2.0, "Set the importance ratio's upper bound for rollout_importance_sampling_mode.", gt=0
    )

    @property
    def _ratio_bounds(self) -> tuple[float | None, float | None]:
        high = self.vllm_importance_sampling_cap or self.vllm_importance_sampling_clip_max
        return self.vllm_importance_sampling_clip_min, high

    def _check_importance_sampling(self) -> None:
        low, high = self._ratio_bounds
        if low is not None and high is not None and low >= high:
            raise ConfigError(f"'vllm_importance_sampling_clip_min' must be below the upper bound, which is {high:g}.")
        truncates = self.vllm_importance_sampling_correction and self.vllm_importance_sampling_mode.endswith("truncate")
        if truncates and low is None and high is None:
            raise ConfigError(
                f"{self.vllm_importance_sampling_mode} needs 'vllm_importance_sampling_clip_max' or "
                "'vllm_importance_sampling_clip_min'."
            )

    def _iter_warnings(self) -> Iterator[str]:
        yield from super()._iter_warnings()
        if not self.use_vllm and self.max_staleness == 0:
            because = "sampling is on-policy without 'use_vllm' or 'max_staleness'"
            yield from self._describe_unused(_CORRECTION_SETTING, *_TRL_SETTINGS, *_SWIFT_SETTINGS, because=because)
            return
        if self.rollout_importance_sampling_mode:
            yield from self._describe_unused(
                _CORRECTION_SETTING, *_TRL_SETTINGS, because="'rollout_importance_sampling_mode' is set"
            )
            return
        yield from self._describe_unused(*_SWIFT_SETTINGS, because="'rollout_importance_sampling_mode' is not set")
        if not self.vllm_importance_sampling_correction:
            yield from self._describe_unused(*_TRL_SETTINGS, because=f"'{_CORRECTION_SETTING}' is false")
        elif self.vllm_importance_sampling_cap:
            because = "its deprecated name 'vllm_importance_sampling_cap' is set too"
            yield from self._describe_unused("vllm_importance_sampling_clip_max", because=because)
