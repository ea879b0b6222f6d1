"""The doctor's exit status and its `safe` key."""

from __future__ import annotations

from dscompat.cli.doctor.report import Report

# Maps each value of --fail-on to the fault effects that fail the check.
FAILING_EFFECTS = {"silent": ("silent",), "crash": ("silent", "crash")}


def _is_unusable(report: Report) -> bool:
    """Return whether the installation or the config has a problem that the repairs do not fix."""
    is_missing = "versions" in report and report["versions"]["deepspeed"] is None
    # Without a config, it is unknown whether a fault's condition holds.
    has_unrepaired_fault = report.get("config") and any(not fault["repaired"] for fault in report["faults"])
    cases = report["verify"]["cases"].values() if "verify" in report else ()
    has_incorrect_case = any(not case["repaired"]["right"] for case in cases)
    return bool(
        is_missing
        or has_unrepaired_fault
        or has_incorrect_case
        or report.get("import_error")
        or report.get("config_problems")
    )


def list_failing_faults(report: Report, fail_on: str) -> list[str]:
    return [
        fault["id"] for fault in report["faults"] if fault["active"] and fault["effect"] in FAILING_EFFECTS[fail_on]
    ]


def is_safe(report: Report) -> bool:
    """Return whether no known fault affects the job. A log alone can show a failure, but cannot show safety."""
    has_failed = report.get("fatal_error") or any(match["effect"] == "silent" for match in report.get("log", ()))
    return "faults" in report and not (has_failed or _is_unusable(report) or list_failing_faults(report, "crash"))


def get_exit_status(report: Report, fail_on: str | None) -> int:
    return int(_is_unusable(report) or bool(fail_on and list_failing_faults(report, fail_on)))
