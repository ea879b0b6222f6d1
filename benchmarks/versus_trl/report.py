"""Formatting of both sides' measurements, and checks of their ratios against the targets."""

from __future__ import annotations

from dataclasses import dataclass

from benchmarks.versus_trl.meter import Measurement

_LOSS_TOLERANCE = 1e-3  # of losses near 1, from fp32 sums over hundreds of tokens and after updates by Adam
_MAX_SHARDING_COST = 1.25


@dataclass(frozen=True)
class Targets:
    """The targets, as ratios to TRL."""

    min_speed_up: float | None
    max_bytes_ratio: float | None = None
    max_memory_ratio: float = 1.0


@dataclass(frozen=True)
class TargetCheck:
    name: str
    value: float
    minimum: float | None = None
    maximum: float | None = None
    detail: str = ""

    @property
    def is_met(self) -> bool:
        return (self.minimum is None or self.value >= self.minimum) and (
            self.maximum is None or self.value <= self.maximum
        )

    def __str__(self) -> str:
        bounds = (("at least", self.minimum), ("at most", self.maximum))
        verdicts = (f"; {label} {bound}: {'met' if self.is_met else 'MISSED'}" for label, bound in bounds if bound)
        return f"  {self.name} {self.value:.3g}{self.detail}{''.join(verdicts)}"


def format_measurement(side: str, measurement: Measurement) -> str:
    seconds, tokens, gathers, gigabytes = map(measurement.get_mean, ("seconds", "tokens", "gathers", "GB"))
    gathered = f"{gathers:6.0f} gathers {gigabytes:7.3f} GB"
    return f"  {side:<9}{seconds:7.2f} s {tokens:7.0f} tokens {gathered} {measurement.peak_mib:6.0f} MiB"


def _compare_times(name: str, first: Measurement, second: Measurement, **bound: float | None) -> TargetCheck:
    ratios = [
        first_update["seconds"] / second_update["seconds"]
        for first_update, second_update in zip(first.updates, second.updates, strict=True)
    ]
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
    return TargetCheck(name, first.get_mean("seconds") / second.get_mean("seconds"), detail=spread, **bound)


def compare_with_trl(dscompat_result: Measurement, trl_result: Measurement, targets: Targets) -> list[TargetCheck]:
    return [
        _compare_times("speed-up", trl_result, dscompat_result, minimum=targets.min_speed_up),
        TargetCheck(
            "fraction of TRL's bytes",
            dscompat_result.get_mean("GB") / trl_result.get_mean("GB"),
            maximum=targets.max_bytes_ratio,
        ),
        TargetCheck(
            "fraction of TRL's memory", dscompat_result.peak_mib / trl_result.peak_mib, maximum=targets.max_memory_ratio
        ),
    ]


def compare_losses(dscompat_result: Measurement, trl_result: Measurement) -> TargetCheck:
    difference = max(
        abs(actual - expected) for actual, expected in zip(dscompat_result.losses, trl_result.losses, strict=True)
    )
    loss_text = ", ".join(f"{loss:.4f}" for loss in dscompat_result.losses)
    return TargetCheck("loss difference", difference, maximum=_LOSS_TOLERANCE, detail=f" (of {loss_text})")


def compare_stages(sharded: Measurement, unsharded: Measurement) -> TargetCheck:
    return _compare_times("stage 3 over stage 0", sharded, unsharded, maximum=_MAX_SHARDING_COST)
