"""The recognition of errors in a log, and the selection of the fatal error among them."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from enum import IntEnum

_MAX_EXCERPT_LENGTH = 400
_MIN_RECOVERY_STEPS = 3  # fewer progress lines may come from a slower rank or from buffered output

# Every line that the patterns below match contains one of these. Testing for them first is much faster.
_PREFILTER_SUBSTRINGS = (
    *("rror", "Exception", "Interrupt", "StopIteration", "what()", "Segmentation", "Illegal", "Killed", "oom"),
    *("DUE TO", "exitcode", "return code"),
)
_EXCEPTION = re.compile(
    r"(?<![\w.'\"`=/-])(?:\w+\.)*(?:[A-Z]\w*(?:Error|Exception)|KeyboardInterrupt|StopIteration)(?::\s|:?\s*$)"
    r"|(?<![\w.])Exception: |\bwhat\(\): |dscompat: error: |\b\w+\.py: error: "
)
# Before an exception's name, these mark source code or a message that only mentions it.
_NON_ERROR_PREFIX = re.compile(r"\b(?:raise|except|import|class|INFO|DEBUG)\b|(?i:warn|retry|ignor)|# ")
_TRACEBACK_LAST_LINE = re.compile(r"(?:\w+\.)*[A-Z]\w+: \S")  # an exception with any name
_KILLED = re.compile(
    r"Fatal Python error|Segmentation fault|Bus error|Illegal instruction|\bKilled(?:\s*$|\s{2})|oom[-_]kill"
    r"|DUE TO (?:TIME LIMIT|PREEMPTION|NODE FAILURE)|(?:exitcode\s*:|return code =) -(?:4|7|8|9|11)\b"
)
_EXITED = re.compile(r"(?:exitcode\s*:|exits with return code =) -?[1-9]")
_TIMEOUT_OR_INTERRUPT = re.compile(
    r"collective operation timeout|Timed out waiting|wait timeout after|KeyboardInterrupt"
)
_PEER_FAILURE = re.compile(
    r"Connection (?:closed|reset) by (?:remote )?peer|Broken pipe|ChildFailedError|SignalException"
    r"|CalledProcessError: Command .*(?:torchrun|torch\.distributed|deepspeed|accelerate|\.py\b)"
    r"|NCCL communicator was aborted|remote process exited|ncclRemoteError|[Ff]ailed to recv, got 0 bytes"
    r"|ProcessExitedException|ProcessRaisedException:\s*$"
)
PROGRESS_PATTERN = re.compile(r"loss['\"]?\s*[:= ]\s*['\"]?-?\d|it/s\b|s/it\b")


class ErrorCategory(IntEnum):
    """The categories of errors, closest to the root cause first. `doctor --json` reports the names in lower case."""

    RAISED = 0
    WAITED = 1  # a collective timed out, or the user interrupted the run
    KILLED = 2
    ECHO = 3  # a rank or the launcher detected that another rank has exited
    EXITED = 4


@dataclass
class LoggedError:
    """One occurrence of an error in a log."""

    line_number: int
    text: str
    category: ErrorCategory
    rank: int | None
    progress_count: int  # the number of progress lines before it
    frame: str | None = None  # the innermost frame
    signature_ids: set[str] = field(default_factory=set)

    @property
    def grouping_key(self) -> tuple[ErrorCategory, str]:
        """A key that is equal on each rank that repeats the error, even if sizes and rank indices differ."""
        return self.category, re.sub(r"\d+", "", self.text)[:80]


def format_excerpt(text: str) -> str:
    """Return `text` as one printable line of limited length."""
    text = " ".join(
        "".join(character if character.isprintable() else " " for character in text[: 10 * _MAX_EXCERPT_LENGTH]).split()
    )
    return text if len(text) <= _MAX_EXCERPT_LENGTH else f"{text[:_MAX_EXCERPT_LENGTH]}..."


def classify_error(text: str) -> ErrorCategory:
    return (
        ErrorCategory.WAITED
        if _TIMEOUT_OR_INTERRUPT.search(text)
        else ErrorCategory.ECHO
        if _PEER_FAILURE.search(text)
        else ErrorCategory.RAISED
    )


def parse_error(text: str, *, follows_frames: bool) -> tuple[str, ErrorCategory] | None:
    """Return the excerpt and category of the error in the line `text`, or None if it contains none."""
    if not follows_frames and not any(map(text.__contains__, _PREFILTER_SUBSTRINGS)):
        return None
    if (match := _EXCEPTION.search(text)) and not _NON_ERROR_PREFIX.search(text, 0, match.start()):
        return format_excerpt(text[match.start() :]), classify_error(text)
    if follows_frames and _TRACEBACK_LAST_LINE.match(text) and "Warning" not in text:
        return format_excerpt(text), classify_error(text)
    if _KILLED.search(text):
        return format_excerpt(text), ErrorCategory.KILLED
    if _EXITED.search(text):
        return format_excerpt(text), ErrorCategory.EXITED
    return None


def find_fatal_error(errors: list[LoggedError]) -> LoggedError | None:
    """Return the first error that terminated a rank, from the category closest to the root cause."""
    last_progress_count = max(
        (error.progress_count for error in errors if error.category < ErrorCategory.ECHO), default=0
    )
    unrecovered = [error for error in errors if last_progress_count - error.progress_count < _MIN_RECOVERY_STEPS]
    if not unrecovered:
        return None
    category = min(error.category for error in unrecovered)
    candidates = [error for error in unrecovered if error.category == category]
    if category == ErrorCategory.RAISED:
        # Only the last error of a process can be fatal, and torch prefixes that one with the rank.
        last_error_by_rank = {error.rank: error for error in candidates}
        last_errors = [error for rank, error in last_error_by_rank.items() if rank is not None] or [
            last_error_by_rank[None]
        ]
        grouping_key = min(last_errors, key=lambda error: error.line_number).grouping_key
        candidates = [error for error in candidates if error.grouping_key == grouping_key]
    return candidates[0]
