"""Logging the size of a dataset, the use of its columns, and how its rows were rendered."""

from __future__ import annotations

from dscompat._support.log import logger
from dscompat.data.datasets.preprocessing import DatasetStats
from dscompat.data.formats.column_usage import ColumnUsage, describe_counts
from dscompat.data.io.sources import DatasetSource
from dscompat.data.tokenization.encoder import RowNote

_NOTICES = {
    RowNote.RESTORED: "the chat template leaves out reasoning, text or the end of a turn, which is restored",
    RowNote.SPLIT: "the chat template rewrites earlier turns, so each turn of the assistant is a sample of its own",
    RowNote.CONTROL_TOKENS: "a message spells one of the tokenizer's control tokens, which stays text",
    RowNote.CALLS_AS_JSON: "the chat template has no form for tool calls, so they are written as JSON",
    RowNote.TOOLS_OMITTED: "the chat template leaves out the list of tools",
    RowNote.SYSTEM_OMITTED: "the chat template leaves out a system message",
    RowNote.NO_PROMPT: "the two answers have no prompt, and do not start alike",
}


def format_summary(stats: DatasetStats, max_length: int | None) -> str:
    text = f"{stats.rows:,} rows, {stats.tokens:,} tokens"
    if stats.truncated_rows:
        text += f"; {stats.truncated_rows:,} rows lost {stats.truncated_tokens:,} tokens to the limit of {max_length}"
    if stats.dropped_rows:
        text += f"; {stats.dropped_rows:,} rows above {max_length} tokens were dropped"
    return text


def _collect_findings(stats: DatasetStats) -> set[object]:
    findings: set[object] = {(column, use) for column, uses in stats.columns.items() for use in uses}
    findings |= {note for note in _NOTICES if stats.count_rows_with_note(note)} | set(stats.unused_keys)
    return findings | {name for name in ("truncated_rows", "dropped_rows") if getattr(stats, name)}


class DataReport:
    """Logs the statistics of one dataset. A stream is logged again whenever its rows show a new finding."""

    def __init__(self, sources: list[DatasetSource], max_length: int | None) -> None:
        self._sources = sources
        self._names = ", ".join(source.name for source in sources)
        self._max_length = max_length
        self._reported: set[object] = set()

    def log_initial(self, stats: DatasetStats, *, is_streamed: bool = False) -> None:
        self.log_totals(stats, "streamed, and begins with " if is_streamed else "")
        for source in self._sources:
            files = source.describe_files()
            if files and files != source.name:
                logger.info(f"{source.name}: read {files}.")
        self._log_details(stats)

    def log_if_changed(self, stats: DatasetStats) -> None:
        if not _collect_findings(stats) <= self._reported:
            self.log_totals(stats, "so far ")
            self._log_details(stats)

    def log_totals(self, stats: DatasetStats, prefix: str) -> None:
        logger.info(f"{self._names}: {prefix}{format_summary(stats, self._max_length)}.")

    def _log_details(self, stats: DatasetStats) -> None:
        self._reported |= _collect_findings(stats)
        for line in ColumnUsage.from_dict(stats.columns).format_lines():
            logger.info(f"{self._names}: {line}.")
        if stats.unused_keys:
            logger.warning(
                f"{self._names}: keys that the chat template does not read: {describe_counts(stats.unused_keys)}."
            )
        for note, notice in _NOTICES.items():
            if rows := stats.count_rows_with_note(note):
                logger.warning(
                    f"in {rows:,} of {stats.rows:,} rows, {notice}. "
                    f"The first is {stats.first_note_locations[note.value]}."
                )
