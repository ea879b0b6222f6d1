"""Process-wide repairs of DeepSpeed, for code that does not use dscompat's API."""

from __future__ import annotations

from collections.abc import Iterable

from dscompat._adapter.detection import detect
from dscompat._support.log import logger
from dscompat.shims.patching import options, registry
from dscompat.shims.patching.registry import repair_next_import

__all__ = ["Patch", "patch", "repair_next_import"]


class Patch:
    """The handle that `patch` returns. As a context manager, it calls `undo` on exit.

    Attributes:
        applied: The ids of the faults that this patch repairs.
    """

    def __init__(self, applied: tuple[str, ...]) -> None:
        self.applied = applied

    def undo(self) -> None:
        """Restore DeepSpeed's original methods, unless another Patch or `initialize` still needs the repairs."""
        registry.release_repairs(self)

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def patch(*, check: options.CheckMode = "warn", skip_repairs: Iterable[str] = ()) -> Patch:
    """Repair the installed DeepSpeed for every caller in this process, now or when it is imported.

    Args:
        check: What a mismatch in the gradient check does, in engines created later: "warn", "strict" or "off".
        skip_repairs: The ids of faults that stay unrepaired in this process, until this patch is undone.

    Returns:
        A handle that lists the repaired faults and can undo the repairs. Without DeepSpeed, nothing is repaired.

    Raises:
        ConfigError: `check` is invalid, or `skip_repairs` contains an unknown fault id.
    """
    request = registry.RepairRequest(options.parse_skipped_repairs(skip_repairs), options.parse_check_mode(check))
    stack, skipped = detect(), request.skipped | registry.get_skipped_repairs()
    handle = Patch(tuple(fault.id for fault in stack.faults if fault.repaired and fault.id not in skipped))
    if stack.deepspeed is None:
        logger.warning_once("DeepSpeed is not installed, so there is nothing to repair.")
        return handle
    registry.acquire_repairs(handle, request)
    logger.warning_once(
        f"repairing {len(handle.applied)} faults of DeepSpeed {stack.deepspeed}: {', '.join(handle.applied)}"
    )
    if unrepaired := [fault.id for fault in stack.faults if fault.id in skipped]:
        logger.warning_once(f"not repairing, as requested: {', '.join(unrepaired)}")
    return handle
