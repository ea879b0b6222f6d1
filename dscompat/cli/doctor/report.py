"""The structure of the doctor's report. Its keys are those of `doctor --json`."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypedDict

if TYPE_CHECKING:
    from dscompat.shims.config_keys import ConfigProblem


class ErrorSummary(TypedDict):
    """All occurrences of one error in a log."""

    line: int
    text: str
    where: str | None
    ranks: list[int]
    count: int
    kind: str
    ids: list[str]
    progress_after: int


class LogMatch(TypedDict):
    """A known error pattern that occurs in a log."""

    id: str
    line: int
    cause: str
    cure: str
    effect: str
    fatal: bool
    repair_was_on: bool


class FaultStatus(TypedDict):
    """The fields of a `dscompat.Fault`, and its status in this environment."""

    id: str
    releases: str
    condition: str
    symptom: str
    repair: str
    repaired: bool
    effect: str
    active: bool
    met_through: list[str]
    only_explained: bool


class CaseOutcome(TypedDict):
    """The result of one `--verify` case, with or without the repairs."""

    right: bool
    error: float | None
    crash: str | None


class Verification(TypedDict):
    """The result of `--verify`."""

    device: str
    ranks: int
    cases: dict[str, dict[str, CaseOutcome]]  # by case name, then "bare" or "repaired"
    skipped: list[str]


class Report(TypedDict, total=False):
    """The complete report. The command's flags determine which groups of keys are present."""

    verdict: list[str]
    safe: bool

    log_lines: int
    fatal_error: ErrorSummary | None
    other_errors: list[ErrorSummary]
    log: list[LogMatch]

    versions: dict[str, str | None]
    tested: bool
    recommended: str
    faults_of_recommended: int
    device: str | None
    import_error: str | None
    config: str | None
    config_problems: list[ConfigProblem] | None
    repairs_on: bool
    exposed: bool
    faults: list[FaultStatus]

    verify: Verification
