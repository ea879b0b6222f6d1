"""The inspection of the installed DeepSpeed: its version, its import and its faults."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Any, cast

from dscompat import detect
from dscompat._adapter.detection import build_fault
from dscompat._support import deepspeed_config
from dscompat.cli import run
from dscompat.cli.doctor import probe
from dscompat.cli.doctor.report import FaultStatus, Report
from dscompat.shims import release
from dscompat.shims.faults import affected_libraries, table
from dscompat.shims.faults.conditions import ConfigView
from dscompat.shims.faults.error_patterns import DIAGNOSTIC_ONLY_FAULTS
from dscompat.shims.patching import options

if TYPE_CHECKING:
    from dscompat.shims.config_keys import ConfigProblem

_PACKAGES = ("torch", "deepspeed", "transformers", "accelerate", "peft", "trl")


def _filter_faults(
    faults: list[table.FaultSpec], config: dict[str, Any] | None, device: str | None
) -> list[table.FaultSpec]:
    if config is None:
        return faults
    device_type = None if device is None else "cpu" if device == "cpu" else "gpu"
    return [
        fault
        for fault in faults
        if fault.is_triggered_by(ConfigView(config))
        and (None in (fault.device, device_type) or fault.device == device_type)
    ]


def _build_fault_status(fault: table.FaultSpec) -> FaultStatus:
    is_repaired = fault.repaired and run.is_active() and fault.id not in options.read_skipped_repairs()
    status = {
        "effect": fault.effect,
        "active": not is_repaired,
        "met_through": affected_libraries.find_affected_libraries(fault.id),
        "only_explained": fault.id in DIAGNOSTIC_ONLY_FAULTS,
    }
    return cast("FaultStatus", asdict(build_fault(fault)) | status)


def _list_config_problems(
    config: dict[str, Any] | None, key_problems: list[ConfigProblem] | None
) -> list[ConfigProblem] | None:
    messages = deepspeed_config.list_invalid_values(config) if config else []
    value_problems: list[ConfigProblem] = [
        {"key": message.split("'")[1], "nearest": None, "message": message} for message in messages
    ]
    return [*(key_problems or ()), *value_problems] or key_problems


def inspect_installation(config_name: str | None, config: dict[str, Any] | None) -> Report:
    """Return the report's keys for the installation. With `config`, list only the faults that can affect it."""
    stack = detect()
    probe_result: probe.ProbeResult = probe.probe_deepspeed(config) if stack.deepspeed else {}
    faults = _filter_faults(table.get_installed_faults(), config, probe_result.get("device"))
    newest_faults = _filter_faults(table.select_faults(release.NEWEST_VERSION), config, probe_result.get("device"))
    return {
        "versions": {
            name: str(version) if (version := release.get_installed_version(name)) else None for name in _PACKAGES
        },
        "tested": stack.tested,
        "recommended": str(release.NEWEST_VERSION),
        "faults_of_recommended": len(newest_faults),
        "device": probe_result.get("device"),
        "import_error": probe_result.get("import_error"),
        "config": config_name,
        "config_problems": _list_config_problems(config, probe_result.get("config_problems")),
        "repairs_on": run.is_active(),
        "exposed": bool(faults),
        "faults": [_build_fault_status(fault) for fault in faults],
    }
