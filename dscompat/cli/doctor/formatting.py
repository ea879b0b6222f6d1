"""The text format of the doctor's report."""

from __future__ import annotations

from collections.abc import Iterator

from dscompat.cli.doctor.report import CaseOutcome, ErrorSummary, FaultStatus, LogMatch, Report, Verification
from dscompat.cli.doctor.summary import format_count, format_location

_EFFECT_TITLES = {"silent": "Trains incorrectly with no error", "crash": "Crashes", "slow": "Is slow"}
_MAX_OTHER_ERRORS = 5
_UNKNOWN_CAUSE_MESSAGES = {
    "raised": "dscompat does not know this error.",
    "waited": "The run hung or was interrupted, and the log does not show the cause.",
    "killed": "The process was terminated by a signal, with no Python error. Signal 9 often means that RAM ran out.",
    "echo": "This only shows that another process exited or the job was stopped. The log does not show the cause.",
    "exited": "This only shows that a process exited. Its error is not in this log.",
}


def _format_match(match: LogMatch) -> Iterator[str]:
    yield f"  Cause: {match['cause']}."
    if match["repair_was_on"]:
        yield "  The log shows that its repair was already on, so the cause differs or the repair is incomplete."
    else:
        yield f"  Fix:   {match['cure']}."


def _format_fatal_error(error: ErrorSummary, causes: list[LogMatch]) -> Iterator[str]:
    if error["where"]:
        yield f"  Raised at: {error['where']}"
    if error["progress_after"] > 2 and error["kind"] == "raised" and not error["ranks"]:
        yield "  Progress lines follow it, so the run may have recovered."
    # dscompat's errors state their cause. In a traceback they start with the qualified name of their class.
    is_dscompat_error = "CompatError" in error["text"] or error["text"].startswith(("dscompat:", "dscompat."))
    if not causes and not is_dscompat_error:
        yield f"  {_UNKNOWN_CAUSE_MESSAGES[error['kind']]}"
    for index, match in enumerate(causes):
        yield f"\n{'Or' if index else 'Known as'}: {match['id']}"
        yield from _format_match(match)


def _format_log(report: Report) -> Iterator[str]:
    matches_by_cause: dict[str, LogMatch] = {}
    for match in report["log"]:  # several faults can have the same cause
        matches_by_cause.setdefault(match["cause"], match)
    if report["fatal_error"]:
        yield from _format_fatal_error(
            report["fatal_error"], [match for match in matches_by_cause.values() if match["fatal"]]
        )
    # Omit the errors that are only consequences of the fatal error.
    other_errors = [error for error in report["other_errors"] if error["kind"] not in ("echo", "exited")]
    if other_errors:
        yield "\nOther errors:"
        yield from (f"  {format_location(error)}: {error['text']}" for error in other_errors[:_MAX_OTHER_ERRORS])
    if len(other_errors) > _MAX_OTHER_ERRORS:
        yield f"  and {len(other_errors) - _MAX_OTHER_ERRORS} more, which --json lists."
    for match in matches_by_cause.values():
        if not match["fatal"]:
            note = "" if match["effect"] == "crash" else " (a warning: it does not end a run)"
            yield f"\nLine {match['line']}: {match['id']}{note}"
            yield from _format_match(match)


def _format_fault_status(fault: FaultStatus) -> str:
    if not fault["repaired"]:
        return f"NOT REPAIRED: {fault['repair']}"
    if fault["only_explained"]:
        return f"exposed; `dscompat run` only {fault['repair']}"
    return "exposed; repaired under `dscompat run`"


def _format_faults(report: Report) -> Iterator[str]:
    for effect, title in _EFFECT_TITLES.items():
        faults = [fault for fault in report["faults"] if fault["effect"] == effect]
        if faults:
            yield f"\n{title}"
        for fault in faults:
            library_notes = "".join(f" Your {library} triggers it." for library in fault["met_through"])
            yield f"  {fault['id']} ({_format_fault_status(fault)})"
            yield f"      {fault['condition']}: {fault['symptom']}.{library_notes}"
    if report["faults_of_recommended"] < len(report["faults"]):
        fault_count, newest = format_count(report["faults_of_recommended"], "such fault"), report["recommended"]
        yield f"\nThe newest tested release has {fault_count}: `pip install deepspeed=={newest}`."


def _format_outcome(outcome: CaseOutcome) -> str:
    if outcome["right"] or outcome["crash"]:
        return "correct" if outcome["right"] else "CRASH"
    return "WRONG (not finite)" if outcome["error"] is None else f"WRONG ({outcome['error']:.2g})"


def _format_verification(verification: Verification) -> Iterator[str]:
    yield f"\nAgainst plain PyTorch, on {format_count(verification['ranks'], verification['device'] + ' rank')}:"
    incorrect_cases = {
        name: case
        for name, case in verification["cases"].items()
        if not (case["bare"]["right"] and case["repaired"]["right"])
    }
    for name, case in incorrect_cases.items():
        repaired_outcome = f"{_format_outcome(case['repaired'])} {case['repaired']['crash'] or ''}".rstrip()
        yield f"  {name:<34} unpatched: {_format_outcome(case['bare']):<20} repaired: {repaired_outcome}"
    yield f"  {len(verification['cases']) - len(incorrect_cases)} cases are correct with and without the repairs."
    if verification["skipped"]:
        yield f"This device cannot run {', '.join(verification['skipped'])}."


def format_report(report: Report) -> Iterator[str]:
    """Yield the lines of `report`: the verdict, and then the details."""
    verdict = report["verdict"]
    if "log" in report:
        yield verdict[0]
        yield from _format_log(report)
        verdict = verdict[1:]
        if verdict:
            yield ""
    yield from verdict
    if "faults" in report:
        yield "\n" + ", ".join(f"{name} {version or 'not installed'}" for name, version in report["versions"].items())
        if "verify" in report:
            yield from _format_verification(report["verify"])
        if report["device"] and not report["config_problems"]:
            yield from _format_faults(report)
