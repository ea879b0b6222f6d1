"""The verdict at the start of the doctor's report."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from dscompat.cli.doctor.report import CaseOutcome, ErrorSummary, Report

_EFFECT_LABELS = {"silent": "incorrect training with no error", "crash": "crashes", "slow": "slowdowns"}


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def format_location(error: ErrorSummary) -> str:
    ranks = error["ranks"]
    if len(ranks) > 4:
        return f"line {error['line']}, on {len(ranks)} ranks"
    if ranks:
        return f"line {error['line']}, {'rank' if len(ranks) == 1 else 'ranks'} {', '.join(map(str, ranks))}"
    return f"line {error['line']}, {error['count']} times" if error["count"] > 1 else f"line {error['line']}"


def _summarize_log(report: Report) -> Iterator[str]:
    if fatal := report["fatal_error"]:
        yield f"Fatal error ({format_location(fatal)}): {fatal['text']}"
    elif not report["log_lines"]:
        yield "The log is empty."
    elif any(match["effect"] == "silent" for match in report["log"]):
        yield "The log shows no fatal error, but the run may have trained incorrectly."
    elif report["log"]:
        yield "The log shows no fatal error."
    else:
        yield "The log shows no fatal error, and no known failure pattern."


def _summarize_faults(report: Report) -> Iterator[str]:
    faults, release = report["faults"], f"DeepSpeed {report['versions']['deepspeed']}"
    scope = f" that {report['config']} can trigger on {report['device']}" if report["config"] else ""
    if not faults:
        yield f"{release} has no known fault{scope}."
        return
    counts = Counter(fault["effect"] for fault in faults)
    effects = ", ".join(f"{label}: {counts[effect]}" for effect, label in _EFFECT_LABELS.items() if counts[effect])
    subject = "Your jobs are EXPOSED"
    if report["repairs_on"]:
        subject = "The repairs are on here. Without them, jobs are exposed"
    yield f"{subject} to {format_count(len(faults), 'known fault')} of {release}{scope} ({effects})."
    unrepaired_ids = [fault["id"] for fault in faults if not fault["repaired"]]
    explained_ids = [fault["id"] for fault in faults if fault["repaired"] and fault["only_explained"]]
    repaired_fraction = f"{len(faults) - len(unrepaired_ids) - len(explained_ids)} of {len(faults)}"
    yield f"Repaired only under `dscompat run -- COMMAND`, `dscompat.patch()` or `dscompat train`: {repaired_fraction}."
    if explained_ids:
        yield f"Only explained there, by a message that names the workaround: {', '.join(explained_ids)}."
    if unrepaired_ids:
        yield f"NOT REPAIRED even there: {', '.join(unrepaired_ids)}."


def _summarize_cases(cases: dict[str, dict[str, CaseOutcome]]) -> str:
    unpatched_count, repaired_count = (
        sum(case[mode]["right"] for case in cases.values()) for mode in ("bare", "repaired")
    )
    counts = (
        f"Of {len(cases)} cases trained here, {unpatched_count} are correct unpatched and {repaired_count} repaired."
    )
    return counts if repaired_count == len(cases) else f"The repairs are NOT ENOUGH on this machine. {counts}"


def _summarize_installation(report: Report) -> Iterator[str]:
    version = report["versions"]["deepspeed"]
    if version is None:
        yield f"DeepSpeed is not installed. Run `pip install deepspeed=={report['recommended']}`."
    elif report["import_error"]:
        yield f"DeepSpeed {version} fails to import, even with the repairs: {report['import_error']}"
    elif problems := report["config_problems"]:
        yield f"{report['config']} has {format_count(len(problems), 'error')}, so its faults are not listed."
        yield from (f"  {problem['message']}" for problem in problems)
    else:
        yield from _summarize_faults(report)
    if "verify" in report:
        yield _summarize_cases(report["verify"]["cases"])
    elif report["device"] and not report["tested"]:
        yield f"dscompat has not been tested on DeepSpeed {version}. `dscompat doctor --verify` checks it."
    if report["config"] and report["config_problems"] is None:
        yield f"The keys of {report['config']} could not be checked against this DeepSpeed."


def build_verdict(report: Report) -> list[str]:
    """Return the lines of the verdict."""
    log_summary = _summarize_log(report) if "log" in report else ()
    installation_summary = _summarize_installation(report) if "faults" in report else ()
    return [*log_summary, *installation_summary]
