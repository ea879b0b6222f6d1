"""The analysis of a log: its fatal error and the known error patterns."""

from __future__ import annotations

import re
from collections import defaultdict, deque
from dataclasses import dataclass, field

from dscompat.cli.doctor import error_classification, log_reader
from dscompat.cli.doctor.error_classification import ErrorCategory, LoggedError
from dscompat.cli.doctor.report import ErrorSummary, LogMatch, Report
from dscompat.shims.faults.error_patterns import ERROR_PATTERNS, ErrorPattern

_MAX_ERRORS = 2000
_MAX_FRAME_LINES = 40  # the innermost frames distinguish failures
_MAX_CONTINUATION_LINES = 4  # of a multi-line error message
_RANK_PREFIX = re.compile(r"\[rank(\d+)\]: ?")
_FRAME = re.compile(r'File "[^"]+", line \d+(?:, in \S+)?')
_REPAIR_MESSAGE = re.compile(r"dscompat: repairing \d+ faults of DeepSpeed \S+: (.*)")
_SIGNATURE_TEXTS = tuple({text for signature in ERROR_PATTERNS for text in signature.texts})


@dataclass
class _RankState:
    """The parser's state for one rank. The ranks' lines are interleaved in the log."""

    frames: deque[str] = field(default_factory=lambda: deque(maxlen=_MAX_FRAME_LINES))
    in_traceback: bool = False
    is_ignored: bool = False  # Python prints an exception in `__del__` or `atexit`, and continues
    signature_ids: set[str] = field(default_factory=set)  # seen in this traceback, or in those chained before it
    error: LoggedError | None = None
    lines_since_error: int = 0


class _LogParser:
    def __init__(self) -> None:
        self.errors: deque[LoggedError] = deque(maxlen=_MAX_ERRORS)
        self.first_lines: dict[str, int] = {}
        self.repaired_ids: set[str] = set()
        self.progress_count = 0
        self._rank_states: dict[int | None, _RankState] = defaultdict(_RankState)

    def parse_line(self, line_number: int, text: str) -> None:
        rank = None
        if prefix := _RANK_PREFIX.search(text):
            rank, text = int(prefix[1]), text[prefix.end() :]
        state = self._rank_states[rank]
        state.lines_since_error += 1
        self._track_traceback(state, text)
        crash_ids = self._match_signatures(state, line_number, text)
        follows_frames = state.in_traceback and state.frames[-1].startswith("    ")
        if parsed_error := error_classification.parse_error(text, follows_frames=follows_frames):
            self._record_error(
                state, LoggedError(line_number, *parsed_error, rank, self.progress_count, signature_ids=crash_ids)
            )
        elif crash_ids and state.in_traceback:
            state.signature_ids |= crash_ids
        elif (
            crash_ids
            and state.error
            and state.lines_since_error <= _MAX_CONTINUATION_LINES
            and state.error.category < ErrorCategory.ECHO
        ):
            state.error.signature_ids |= crash_ids
            state.lines_since_error = 0
        elif crash_ids:
            excerpt, category = error_classification.format_excerpt(text), error_classification.classify_error(text)
            self._record_error(
                state, LoggedError(line_number, excerpt, category, rank, self.progress_count, signature_ids=crash_ids)
            )
        elif error_classification.PROGRESS_PATTERN.search(text) and not state.in_traceback:
            self.progress_count += 1
        elif repair_match := _REPAIR_MESSAGE.search(text):
            self.repaired_ids = set(repair_match[1].strip().split(", "))
        state.frames.append(text[:500])

    def _track_traceback(self, state: _RankState, text: str) -> None:
        if "Exception ignored" in text:
            state.is_ignored = True
        elif "above exception" in text and state.error:
            state.signature_ids |= state.error.signature_ids
        elif "Traceback (most recent call last)" in text:
            state.in_traceback = True
            state.frames.clear()
            state.frames.append(text)

    def _match_signatures(self, state: _RankState, line_number: int, text: str) -> set[str]:
        """Record the signatures that match `text`, and return the ids of those whose effect is a crash."""
        if not any(map(text.__contains__, _SIGNATURE_TEXTS)):
            return set()
        frames = "\n".join(state.frames)
        matches = [signature for signature in ERROR_PATTERNS if signature.matches(text, frames)]
        for signature in matches:
            self.first_lines.setdefault(signature.id, line_number)
        return {signature.id for signature in matches if signature.effect == "crash"}

    def _record_error(self, state: _RankState, error: LoggedError) -> None:
        error.signature_ids |= state.signature_ids
        if state.in_traceback:
            error.frame = next(reversed(_FRAME.findall("\n".join(state.frames))), None)
        # Overlapping chunks of one line may contain the same error twice.
        if state.error and state.error.line_number == error.line_number:
            state.error.signature_ids |= error.signature_ids
        elif not state.is_ignored:
            self.errors.append(error)
            state.error, state.lines_since_error = error, 0
        state.in_traceback, state.is_ignored, state.signature_ids = False, False, set()


def _summarize_error(occurrences: list[LoggedError], progress_count: int) -> ErrorSummary:
    first = occurrences[0]
    return {
        "line": first.line_number,
        "text": first.text,
        "where": first.frame,
        "ranks": sorted({error.rank for error in occurrences if error.rank is not None}),
        "count": len(occurrences),
        "kind": first.category.name.lower(),
        "ids": [
            signature.id
            for signature in ERROR_PATTERNS
            if any(signature.id in error.signature_ids for error in occurrences)
        ],
        "progress_after": progress_count - occurrences[-1].progress_count,
    }


def analyze_log(path: str) -> Report:
    """Return the keys that `--log` adds to the report."""
    parser, line_number = _LogParser(), 0
    for line_number, text in log_reader.iter_lines(path):
        parser.parse_line(line_number, text)
    root_cause = error_classification.find_fatal_error(list(parser.errors))
    groups = defaultdict(list)
    for error in parser.errors:
        groups[error.grouping_key].append(error)
    fatal = _summarize_error(groups.pop(root_cause.grouping_key), parser.progress_count) if root_cause else None
    fatal_ids = fatal["ids"] if fatal else []

    def get_sort_key(signature: ErrorPattern) -> tuple[bool, bool, int]:
        return signature.id not in fatal_ids, signature.effect == "slow", parser.first_lines[signature.id]

    matched_signatures = sorted(
        (signature for signature in ERROR_PATTERNS if signature.id in parser.first_lines), key=get_sort_key
    )
    return {
        "log_lines": line_number,
        "fatal_error": fatal,
        "other_errors": [_summarize_error(occurrences, parser.progress_count) for occurrences in groups.values()],
        "log": [
            {
                "id": signature.id,
                "line": parser.first_lines[signature.id],
                "cause": signature.cause,
                "cure": signature.remedy,
                "effect": signature.effect,
                "fatal": signature.id in fatal_ids,
                "repair_was_on": signature.repaired and signature.id in parser.repaired_ids,
            }
            for signature in matched_signatures
        ],
    }


def find_log_matches(path: str) -> list[LogMatch]:
    """Return the matching signatures: those of the fatal error first, and those that only slow a run last."""
    return list(analyze_log(path)["log"])
