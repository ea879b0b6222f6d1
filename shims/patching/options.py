"""The options of `patch()`, and the environment variables through which `dscompat run` sets them in every process."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterable
from typing import Literal, TypeAlias, cast, get_args

from dscompat._support.errors import ConfigError
from dscompat.shims.faults import table

CheckMode: TypeAlias = Literal["warn", "strict", "off"]
CHECK_MODES: tuple[CheckMode, ...] = get_args(CheckMode)
CHECK_VARIABLE = "DSCOMPAT_CHECK"
SKIP_VARIABLE = "DSCOMPAT_SKIP_REPAIRS"


def parse_check_mode(value: object, name: str = "check") -> CheckMode:
    """Return `value` as a gradient check mode. `name` identifies the setting in the error message."""
    if value not in CHECK_MODES:
        raise ConfigError(f"{name} must be one of {', '.join(CHECK_MODES)}, not {value!r}.")
    return cast(CheckMode, value)


def resolve_check_mode(requested: CheckMode) -> CheckMode:
    """Return the mode in DSCOMPAT_CHECK, which the command line sets, or else `requested`."""
    return parse_check_mode(os.environ.get(CHECK_VARIABLE) or requested, CHECK_VARIABLE)


def parse_skipped_repairs(fault_ids: str | Iterable[str]) -> frozenset[str]:
    """Return `fault_ids`, and the ids of the faults that share a repair with one of them."""
    fixes = {row.id: row.repair_function for row in table.FAULTS}
    requested_ids = [fault_ids] if isinstance(fault_ids, str) else list(fault_ids)
    for fault_id in requested_ids:
        if fault_id not in fixes:
            matches = difflib.get_close_matches(str(fault_id), fixes, n=1)
            hint = f"Did you mean '{matches[0]}'?" if matches else "`dscompat doctor` lists the ids."
            raise ConfigError(f"{fault_id!r} is not the id of a fault. {hint}")
        if fixes[fault_id] is None:
            raise ConfigError(f"The repair of '{fault_id}' cannot be skipped: DeepSpeed does not import without it.")
    skipped_fixes = {fixes[fault_id] for fault_id in requested_ids}
    return frozenset(fault_id for fault_id, fix in fixes.items() if fix in skipped_fixes)


def read_skipped_repairs() -> frozenset[str]:
    """Return the ids of the faults whose repairs DSCOMPAT_SKIP_REPAIRS disables."""
    return parse_skipped_repairs(filter(None, os.environ.get(SKIP_VARIABLE, "").split(",")))
