"""The results file of `python -m benchmarks.gpu`, and its table in the docs."""

from __future__ import annotations

import json
from collections import Counter
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
PATH = Path(__file__).with_name("results.json")
MIN_SPEED_UP, MAX_MEMORY_RATIO = 2, 0.5  # the targets, as ratios to TRL
_LOSS_TOLERANCE = 0.05  # relative, in bf16


def _compute_loss_difference(method: str, sides: dict[str, Any]) -> float:
    """Return the largest relative loss difference, or 0 for GRPO, whose two sides sample different completions."""
    pairs = zip(sides["dscompat"]["losses"], sides["trl"]["losses"], strict=True) if method != "grpo" else ()
    return max((abs(actual - expected) / max(abs(expected), 1) for actual, expected in pairs), default=0)


def has_failures(report: dict[str, Any]) -> bool:
    """Return whether a test or run failed, or the losses differ. A missed target is not a failure."""
    has_failed_check = any(outcome.startswith("failed") for outcome in report["checks"].values())
    speeds = report["speed"].items()
    return has_failed_check or any(
        "error" in sides or not _compute_loss_difference(name, sides) <= _LOSS_TOLERANCE for name, sides in speeds
    )


def _format_row(method: str, sides: dict[str, Any]) -> list[str]:
    if "error" in sides:
        return [method.upper(), "", "", "", "", "", sides["error"].replace("|", " ")]
    dscompat_result, trl_result = sides["dscompat"], sides["trl"]
    speed_up, memory_ratio = (
        trl_result["seconds"] / dscompat_result["seconds"],
        dscompat_result["peak_mib"] / trl_result["peak_mib"],
    )
    return [
        method.upper(),
        f"{speed_up:.2f}",
        f"{dscompat_result['seconds']:.2f} / {trl_result['seconds']:.2f}",
        f"{memory_ratio:.2f}",
        f"{dscompat_result['peak_mib']:,.0f} / {trl_result['peak_mib']:,.0f}",
        "" if method == "grpo" else f"{_compute_loss_difference(method, sides):.0e}",
        "met" if speed_up >= MIN_SPEED_UP and memory_ratio <= MAX_MEMORY_RATIO else "missed",
    ]


def format_markdown(report: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {report['versions'][name]}" for name in ("torch", "deepspeed", "trl"))
    counts = Counter(outcome.partition(":")[0] for outcome in report["checks"].values())
    header = [
        "Method",
        "Speed-up",
        "Seconds a step",
        "Share of TRL's memory",
        "Peak MiB",
        "Gap in the losses",
        "Target",
    ]
    table = [header, ["---"] * len(header), *(_format_row(method, sides) for method, sides in report["speed"].items())]
    lines = [
        f"On {report['ranks']} x {report['device']}, with {versions}, on {report['date']}. "
        f"It took {report['seconds']} s.",
        f"Tests: {', '.join(f'{count} {outcome}' for outcome, count in counts.items())}.",
        "",
        *(f"| {' | '.join(cells)} |" for cells in table),
        "",
        *(f"- `{name}` {outcome}" for name, outcome in report["checks"].items() if outcome != "passed"),
    ]
    return "\n".join(lines).rstrip() + "\n"


def format_for_docs() -> str:
    if not PATH.exists():
        return "**Unmeasured.** The command has not run on a GPU yet.\n"
    return format_markdown(json.loads(PATH.read_text()))
